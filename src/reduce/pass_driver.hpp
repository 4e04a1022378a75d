#pragma once

#include "partition/prefetcher.hpp"
#include "reduce/reducer.hpp"

namespace sw {

// Takes a prefetcher, a reducer or both through passes. Only a driver changes the pass's state, and
// it does so before it tells them.
class PassDriver {
 public:
  // Either may be null.
  PassDriver(PassState& state, Prefetcher* prefetcher, Reducer* reducer);

  void begin(Pass pass, Sync sync, Stream& stream);
  void enter(Id unit, Stream& stream);
  void leave(Id unit, Stream& stream);
  void end(Stream& stream);

 private:
  [[nodiscard]] Company company(Id unit) const;

  PassState& state_;
  Prefetcher* prefetcher_;
  Reducer* reducer_;
  std::vector<Track> tracks_;
};

}  // namespace sw
