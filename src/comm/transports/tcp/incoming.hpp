#pragma once

#include <poll.h>

#include <deque>
#include <map>
#include <memory>

#include "comm/meeting/socket.hpp"
#include "comm/transports/tcp/protocol.hpp"

namespace sw::tcp {

// One peer's messages to this rank, on the connection that the peer makes. A message that comes
// before its receive is kept, since those behind it may be awaited.
class Incoming {
 public:
  void open(net::Socket socket) { socket_ = std::move(socket); }

  // Returns the message's number in its phase.
  std::uint64_t receive(Phase phase, void* data, std::size_t room);
  [[nodiscard]] bool done(Phase phase, std::uint64_t number) const;
  // Deals with whatever its socket is ready for. Small messages are read several at a time, through
  // `staging`.
  void serve(std::span<std::byte> staging);

  // The descriptor is negative unless it is connected.
  [[nodiscard]] pollfd interest() const;
  [[nodiscard]] const std::string& fault() const { return fault_; }

 private:
  struct Early {
    std::unique_ptr<std::byte[]> data;
    std::size_t bytes;
  };
  // The messages of one phase. At most one of the two queues has entries.
  struct Sequence {
    std::uint64_t asked = 0;
    std::uint64_t delivered = 0;
    std::deque<std::span<std::byte>> waiting;  // Receives whose messages have not begun.
    std::deque<Early> early;                   // Messages that no receive has taken.
  };

  [[nodiscard]] bool in_data() const { return header_read_ == sizeof header_; }
  [[nodiscard]] std::span<std::byte> unread();
  void consume(std::span<const std::byte> bytes);
  void advance(std::size_t bytes);
  void begin_message();
  bool accept(Phase phase, std::size_t bytes, std::size_t room);
  void write_answers();
  void end(std::string_view reason);

  net::Socket socket_;
  std::map<Phase, Sequence> sequences_;
  std::string answers_;
  std::string fault_;
  bool garbled_ = false;

  // The message that is being read.
  MessageHeader header_{};
  std::size_t header_read_ = 0;
  std::byte* target_ = nullptr;
  std::size_t data_read_ = 0;
  bool taken_ = false;  // The target is a receive's, and not an early message's.
};

}  // namespace sw::tcp
