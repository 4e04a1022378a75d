#include "comm/transports/net/exchange.hpp"

#include <array>
#include <utility>

namespace sw::net {
namespace {

// How long rank 0 gets to say what went wrong.
constexpr double kVerdictSeconds = kRollCallSeconds + 1;

}  // namespace

Exchange::Exchange(Session& session, const Call& call)
    : session_(session),
      liveness_(session.liveness),
      health_(session.health),
      call_(call),
      transfers_(session.worker),
      arrival_(health_.limits().timeout) {
  // No rank ends a call before all have begun it, so a rank that is dead by now fails this one.
  check_deaths();
  liveness_.enter_call(call_.signature.number);
}

void Exchange::wait(Ticket ticket) {
  Ticket finished = 0;
  const auto advance = [&] {
    const Ticket before = std::exchange(finished, transfers_.finished());
    if (finished >= ticket) return Progress::done;
    return finished > before ? Progress::some : Progress::none;
  };
  session_.wait(advance, [this](double seconds) { explain_stall(seconds); });
}

void Exchange::explain_stall(double seconds) {
  const Signature& mine = call_.signature;
  if (!arrived_) session_.check_refusal(rank(), mine, call_.advice);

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
  if (const auto broken = stuck ? transfers_.find_break() : std::nullopt) {
    const Error error = session_.unreachable(*broken, mine);
    await_verdict(liveness_.complain(error), error);
  }
  if (arrived_ ? seconds > health_.limits().timeout : arrival_.expired()) {
    await_verdict(liveness_.report_overdue(mine),
                  Error(SW_ERROR_TIMEOUT, cat(name_of(mine), ", ", describe(mine),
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

}  // namespace sw::net
