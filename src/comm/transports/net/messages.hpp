#pragma once

#include "comm/transports/net/session.hpp"

namespace sw::net {

// A group of sends and receives. The two ends of a message send each other their signatures. Small
// data follows at once, and large data when the signatures match.
class Messages {
 public:
  Messages(Session& session, std::span<const SignedMessage> messages)
      : session_(session), lanes_(session, messages) {}

  void run();

 private:
  class End {
   public:
    End(Session& session, const SignedMessage& message);
    Progress advance();
    // Throws if the message, which has stood still for that long, can never end.
    void check_peer(double seconds);

   private:
    void start_data();

    Session& session_;
    const SignedMessage& message_;
    Transfers transfers_;
    Signature mine_{};
    Signature theirs_{};
    Ticket finished_ = 0;
    bool matched_ = false;
    Deadline next_inquiry_;
    std::optional<Deadline> broken_since_;
  };

  Session& session_;
  Lanes<End, Session> lanes_;
};

}  // namespace sw::net
