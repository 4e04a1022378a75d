#include "comm/transports/net/session.hpp"

#include <unistd.h>

namespace sw::net {
namespace {

// A wait spins for several times what going to sleep and waking up again would cost.
constexpr double kSpinSeconds = 100e-6;

}  // namespace

double spin_seconds_for(const Roster& roster) {
  return roster.local_size() <= sysconf(_SC_NPROCESSORS_ONLN) ? kSpinSeconds : 0;
}

void Session::compare(const Signature& mine, int peer, const Signature& theirs,
                      const char* advice) {
  if (mine.matches(theirs)) return;
  const int rank = health.roster().rank;
  // If the numbers differ, the rank that is ahead has refused a call. Its announcement has the
  // reason, so wait a little for it.
  for (const Deadline deadline(kGraceSeconds); mine.number != theirs.number;) {
    if (mine.number < theirs.number) {
      check_refusal(rank, mine, advice);
    } else {
      check_refusal(peer, theirs, advice);
    }
    if (deadline.expired()) break;
    health.check();
    std::this_thread::sleep_for(kNap);
  }
  health.raise(mismatch_error(rank, mine, peer, theirs, advice));
}

void Session::check_refusal(int caller, const Signature& made, const char* advice) {
  if (const auto refusal = liveness.refusal_of(made)) {
    health.raise(mismatch_error(caller, made, refusal->rank, refusal->signature, advice));
  }
}

Error Session::unreachable(const Transfers::Break& broken, const Signature& during) const {
  const std::string fate =
      cat("could not be reached from rank ", health.roster().rank, " (", broken.reason, ")");
  return health.peer_error(broken.peer, fate.c_str(), &during);
}

}  // namespace sw::net
