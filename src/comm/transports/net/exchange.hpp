#pragma once

#include "comm/transports/net/session.hpp"

namespace sw::net {

// The transfers of one call. Its waits turn whatever stops them into an error that names the cause.
class Exchange {
 public:
  Exchange(Session& session, const Call& call);

  [[nodiscard]] int rank() const { return health_.roster().rank; }
  [[nodiscard]] int size() const { return health_.roster().size(); }
  [[nodiscard]] const Call& call() const { return call_; }
  [[nodiscard]] Transfers& transfers() { return transfers_; }

  void wait(Ticket ticket);
  // Fails unless `peer` has made the same call.
  void compare(int peer, const Signature& theirs) {
    session_.compare(call_.signature, peer, theirs, call_.advice);
  }
  // Every rank is in the call. From here on the timeout counts only time in which nothing moves.
  void all_arrived() { arrived_ = true; }

 private:
  void explain_stall(double seconds);
  void check_deaths();
  [[noreturn]] void await_verdict(bool asked, const Error& otherwise);

  Session& session_;
  Liveness& liveness_;
  Health& health_;
  const Call& call_;
  Transfers transfers_;
  Deadline arrival_;
  bool arrived_ = false;
};

}  // namespace sw::net
