#include "comm/transports/ucx/exchange.hpp"

#include <unistd.h>

#include <array>
#include <utility>

namespace sw::ucx {
namespace {

// A wait spins for several times what going to sleep and waking up again would cost.
constexpr double kSpinSeconds = 100e-6;
// A rank may exit as soon as its own part of the last call is done. Its exit fails a call only once
// the call has stood still for this long.
constexpr double kGraceSeconds = 1;
// How long rank 0 gets to say what went wrong.
constexpr double kVerdictSeconds = net::kRollCallSeconds + 1;
constexpr std::chrono::milliseconds kNap{2};

}  // namespace

double spin_seconds_for(const Roster& roster) {
  return roster.local_size() <= sysconf(_SC_NPROCESSORS_ONLN) ? kSpinSeconds : 0;
}

Exchange::Exchange(Worker& worker, net::Liveness& liveness, Health& health, const Call& call,
                   double spin_seconds)
    : worker_(worker),
      liveness_(liveness),
      health_(health),
      call_(call),
      spin_seconds_(spin_seconds),
      arrival_(health.limits().timeout) {
  health_.check();
  // No rank ends a call before all have begun it, so a rank that is dead by now fails this one.
  check_deaths();
  liveness_.enter_call(call_.signature.number);
}

// Only a finished transfer ends a stall, because progress() also reports connections that break.
// The spin does not yield, which on a busy machine would give away a whole time slice.
void Exchange::wait(Ticket ticket) {
  Deadline spin(spin_seconds_);
  Deadline stall(0);
  for (Ticket finished = worker_.finished(); finished < ticket;) {
    health_.check();
    const bool moved = worker_.progress();
    const Ticket before = std::exchange(finished, worker_.finished());
    if (finished > before) stall = Deadline(0);
    if (moved) {
      spin = Deadline(spin_seconds_);
    } else if (finished < ticket && spin.expired()) {
      explain_stall(stall.elapsed());
      worker_.sleep();
    }
  }
}

void Exchange::explain_stall(double seconds) {
  const Signature& mine = call_.signature;
  if (!arrived_) check_refusal(mine.number, rank(), mine);

  const bool stuck = seconds > kGraceSeconds;
  if (const std::optional<Error> failure = liveness_.held_failure()) {
    if (stuck) health_.raise(*failure);
    return;
  }
  if (const auto death = liveness_.death()) {
    if (stuck && death->since.elapsed() > kGraceSeconds) check_deaths();
    return;
  }
  if (const std::optional<int> leaver = liveness_.left_before(mine.number)) {
    health_.raise(health_.peer_error(*leaver, "left the job", &mine));
  }
  if (const std::optional<Worker::Break> broken = stuck ? worker_.find_break() : std::nullopt) {
    const std::string fate =
        cat("could not be reached from rank ", rank(), " (UCX: ", broken->reason, ")");
    const Error error = health_.peer_error(broken->peer, fate.c_str(), &mine);
    await_verdict(liveness_.complain(error), error);
  }
  if (arrived_ ? seconds > health_.limits().timeout : arrival_.expired()) {
    await_verdict(liveness_.report_overdue(mine),
                  Error(SW_ERROR_TIMEOUT, cat("call ", mine.number, ", ", describe(mine),
                                              ", stood still after rank 0 had left the job")));
  }
}

// What this rank sees may be the mere effect of a failure elsewhere, which rank 0 would know of.
// If rank 0 says nothing, it is the one that stalls the job.
void Exchange::await_verdict(bool asked, const Error& otherwise) {
  if (!asked) {
    check_deaths();
    health_.raise(otherwise);
  }
  for (const Deadline deadline(kVerdictSeconds); !deadline.expired();) {
    health_.check();
    check_deaths();
    std::this_thread::sleep_for(kNap);
  }
  health_.raise(health_.timeout_error(std::array{0}, call_.signature));
}

void Exchange::check_deaths() {
  if (const auto death = liveness_.death()) {
    health_.raise(health_.peer_error(death->rank, fate_of(death->state), &call_.signature));
  }
}

void Exchange::check_refusal(std::uint64_t number, int caller, const Signature& made) {
  if (const auto refusal = liveness_.refusal_of(number)) {
    health_.raise(mismatch_error(caller, made, refusal->rank, refusal->signature, call_.advice));
  }
}

void Exchange::compare(int peer, const Signature& theirs) {
  const Signature& mine = call_.signature;
  if (mine.matches(theirs)) return;
  // If the call numbers differ, the rank that is ahead has refused a call. Its announcement has the
  // reason, so wait a little for it.
  for (const Deadline deadline(kGraceSeconds); mine.number != theirs.number;) {
    if (mine.number < theirs.number) {
      check_refusal(mine.number, rank(), mine);
    } else {
      check_refusal(theirs.number, peer, theirs);
    }
    if (deadline.expired()) break;
    health_.check();
    std::this_thread::sleep_for(kNap);
  }
  health_.raise(mismatch_error(rank(), mine, peer, theirs, call_.advice));
}

}  // namespace sw::ucx
