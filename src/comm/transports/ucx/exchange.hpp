#pragma once

#include "comm/health/health.hpp"
#include "comm/health/liveness.hpp"
#include "comm/transports/ucx/worker.hpp"

namespace sw::ucx {

// How long a wait polls before it sleeps: not at all where ranks share processors.
double spin_seconds_for(const Roster& roster);

// The transfers of one call. Its waits turn whatever stops them into an error that names the cause.
class Exchange {
 public:
  Exchange(Worker& worker, net::Liveness& liveness, Health& health, const Call& call,
           double spin_seconds);

  [[nodiscard]] int rank() const { return health_.roster().rank; }
  [[nodiscard]] int size() const { return health_.roster().size(); }
  [[nodiscard]] const Call& call() const { return call_; }
  [[nodiscard]] Worker& worker() const { return worker_; }

  void wait(Ticket ticket);
  // Fails unless `peer` has made the same call.
  void compare(int peer, const Signature& theirs);
  // Every rank is in the call. From here on the timeout counts only time in which nothing moves.
  void all_arrived() { arrived_ = true; }

 private:
  void explain_stall(double seconds);
  void check_deaths();
  void check_refusal(std::uint64_t number, int caller, const Signature& made);
  [[noreturn]] void await_verdict(bool asked, const Error& otherwise);

  Worker& worker_;
  net::Liveness& liveness_;
  Health& health_;
  const Call& call_;
  double spin_seconds_;
  Deadline arrival_;
  bool arrived_ = false;
};

}  // namespace sw::ucx
