#pragma once

#include <deque>
#include <map>
#include <optional>

#include "comm/meeting/link.hpp"
#include "comm/transports/tcp/protocol.hpp"

namespace sw::tcp {

// This rank's messages to one peer, on a connection that it makes itself.
class Outgoing {
 public:
  // Starts connecting. `options` must outlive it.
  Outgoing(const net::Address& address, int peer, const net::WireOptions& options);

  // Returns the message's number in its phase.
  std::uint64_t send(Phase phase, const void* data, std::size_t bytes);
  [[nodiscard]] bool done(Phase phase, std::uint64_t number) const;
  // Deals with whatever its socket is ready for.
  void serve();

  // The descriptor is negative once the connection has broken.
  [[nodiscard]] pollfd interest() const;
  // Counts the sockets that it has made, which may all have had the same descriptor.
  [[nodiscard]] int attempts() const { return attempts_; }
  [[nodiscard]] const std::string& fault() const { return fault_; }
  // Whether the kernel has sent all that it was given.
  [[nodiscard]] bool drained() const;

 private:
  struct Message {
    MessageHeader header;
    const std::byte* data;
    std::size_t written = 0;  // Of the header and the data.
  };
  // The messages of one phase.
  struct Sequence {
    std::uint64_t started = 0;
    std::uint64_t written = 0;
    std::deque<std::uint64_t> unasked;  // The paced ones that no receive has taken.
  };

  void connect();
  void join();
  void handle(const net::Frame& frame);
  void write();
  void read_answers();
  void end(std::string_view reason);

  net::Address address_;
  const net::WireOptions& options_;
  net::Key key_;
  int attempts_ = 0;
  net::Link link_;  // Until the peer has admitted this rank.
  std::optional<net::Responder> responder_;
  net::Socket socket_;  // From then on.
  std::deque<Message> queue_;
  std::map<Phase, Sequence> sequences_;
  std::string fault_;
};

}  // namespace sw::tcp
