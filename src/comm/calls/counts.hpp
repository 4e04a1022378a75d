// An all-to-all with listed counts has different counts on each rank, so no signature covers them.
#pragma once

#include <algorithm>
#include <vector>

#include "comm/calls/lowering.hpp"
#include "comm/transports/transport.hpp"

namespace sw {

inline bool has_counts_by_pair(std::span<const Collective> group) {
  return std::ranges::any_of(group, &Collective::counts_by_pair);
}

class CountComparer {
 public:
  // Each two ranks compare what one sends with what the other expects, in an extra run of the call.
  // Returns the call's group with `origins` and `count` filled in, which is valid until the next
  // use.
  std::span<const Collective> run(const Call& call, HostTransport& transport, const Roster& roster);

 private:
  // What a rank tells one peer about one collective.
  struct Terms {
    Piece gives;
    std::size_t takes;
    std::size_t longest;
  };

  // These are reused, to spare allocations.
  std::vector<Collective> group_;
  std::vector<Terms> terms_;
};

}  // namespace sw
