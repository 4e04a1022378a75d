#pragma once

#include "partition/prefetcher.hpp"
#include "passes/protocol.hpp"
#include "reduce/reducer.hpp"

namespace sw {

// The values are those of the C API, which explains them.
enum class Join : std::int32_t { all, forward };

// Takes a prefetcher, a reducer or both through passes. In a pass that gathers, they follow the
// protocol's course, which all ranks share. In any other, they follow the caller.
class PassDriver {
 public:
  // One of the last two may be null.
  PassDriver(const ShardStore& store, PassState& state, Prefetcher* prefetcher, Reducer* reducer);
  PassDriver(const PassDriver&) = delete;
  PassDriver& operator=(const PassDriver&) = delete;
  ~PassDriver();

  // Only these change the pass's state.
  void begin(Tracks tracks, Pass pass, Sync sync, Stream& stream);
  void enter(Tracks tracks, Id unit, Stream& stream);
  void leave(Tracks tracks, Id unit, Stream& stream);
  void end(Tracks tracks, Stream& stream);

  void join(Join until, Stream& stream);

 private:
  using Kind = Protocol::Request::Kind;

  // Those of a call's tracks that follow the course.
  [[nodiscard]] Tracks on_course(Tracks tracks) const;
  // Fails every rank.
  void refuse(const std::string& what);
  void serve_hold(Id unit, Stream& stream);
  void serve(Precedence winner, Stream& stream);
  // Takes the protocol's actions until it is done with the request.
  void run(const Protocol::Request& request, Stream& stream);
  void take(const Protocol::Action& action, Stream& stream);
  void bid(const Protocol::Bid& bid, Stream& stream);
  void share_paths();
  [[nodiscard]] Precedence precedence(Precedence::Level level) const;

  // What the prefetcher and the reducer are told.
  void tell_begin(const Opening& opening, bool held, Stream& stream);
  void tell_visit(const Visit& visit, Stream& stream);
  void tell_end(Tracks tracks, bool maybe_late, Stream& stream);

  const ShardStore& store_;
  Communicator& comm_;
  PassState& state_;
  Prefetcher* prefetcher_;
  Reducer* reducer_;
  Protocol protocol_;

  // An evaluation that was not expected, or that may use only units which the caller holds,
  // involves no other rank until it lacks one.
  std::optional<Opening> postponed_;
  Tracks ending_ = Tracks::none;         // Those that the caller is ending.
  std::uint64_t calls_before_pass_ = 0;  // Once there are more, all ranks are known to be in it.
  bool any_late_ = false;                // Whether any rank had late gradients at the last bid.
};

}  // namespace sw
