#pragma once

#include <poll.h>

#include <chrono>
#include <optional>
#include <span>
#include <string>

#include "base/settings.hpp"
#include "comm/meeting/address.hpp"
#include "comm/meeting/frame.hpp"
#include "comm/meeting/socket.hpp"

namespace sw::net {

// A connection that carries frames and never blocks. Over TCP the kernels at its ends probe each
// other, so a stopped process keeps it open while a dead machine or a cut cable ends it.
class Link {
 public:
  enum class State { open, closed, silent, garbled };

  Link() = default;
  // A machine that acknowledges nothing for `silence` seconds is gone.
  explicit Link(Socket socket, double silence = kDefaultSilence);
  // Starts connecting. A failure shows as a link that ends.
  static Link to(const Address& address, double silence = kDefaultSilence);

  // Allows large frames, once the peer has proved that it holds the token.
  void trust() { parser_.set_limit(kMaxMemberBytes); }

  // What the socket won't take now waits for a later flush() or receive().
  void send(FrameType type, std::string_view payload);
  // Sends what it can, and returns whether nothing is left.
  bool flush();
  // Frames that arrived before the link ended are still delivered.
  std::optional<Frame> receive();
  void close();
  // Gives up the socket, for another protocol. No frame may be half sent or half received.
  Socket release();

  // The state changes only when receive() finds no frame.
  [[nodiscard]] State state() const { return state_; }
  [[nodiscard]] bool open() const { return state_ == State::open; }
  // The errno that ended it, or 0.
  [[nodiscard]] int error() const { return error_; }
  [[nodiscard]] pollfd interest() const;
  [[nodiscard]] Address local_address() const { return Address::of(socket_.get()); }

 private:
  void end(State state);

  Socket socket_;
  State state_ = State::closed;
  int error_ = 0;
  FrameParser parser_;
  std::string outbox_;
};

// "exited", or "stopped answering".
const char* fate_of(Link::State state);

inline constexpr std::chrono::milliseconds kNoLimit{-1};

// Sleeps until one of `interests` is ready, or for `limit`.
void wait_for_any(std::span<pollfd> interests, std::chrono::milliseconds limit);

}  // namespace sw::net
