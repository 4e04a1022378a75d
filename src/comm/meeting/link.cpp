#include "comm/meeting/link.hpp"

#include <netinet/tcp.h>

#include <array>
#include <cerrno>

namespace sw::net {
namespace {

void set_option(int socket, int level, int name, int value) {
  setsockopt(socket, level, name, &value, sizeof value);
}

bool means_silence(int error) {
  return error == ETIMEDOUT || error == EHOSTUNREACH || error == ENETUNREACH;
}

}  // namespace

// A Unix socket needs none of these options, and refuses or ignores them.
Link::Link(Socket socket, double silence) : socket_(std::move(socket)), state_(State::open) {
  set_option(socket_.get(), IPPROTO_TCP, TCP_NODELAY, 1);
  set_option(socket_.get(), IPPROTO_TCP, TCP_KEEPIDLE, 1);
  set_option(socket_.get(), IPPROTO_TCP, TCP_KEEPINTVL, 1);
  set_option(socket_.get(), IPPROTO_TCP, TCP_USER_TIMEOUT, static_cast<int>(silence * 1000));
  set_option(socket_.get(), SOL_SOCKET, SO_KEEPALIVE, 1);
}

Link Link::to(const Address& address, double silence) {
  Link link;
  if (Socket socket = connect_to(address, link.error_)) return Link(std::move(socket), silence);
  link.close();
  return link;
}

void Link::send(FrameType type, std::string_view payload) {
  if (!open()) return;
  outbox_ += encode(type, payload);
  flush();
}

bool Link::flush() {
  if (outbox_.empty()) return true;
  const ssize_t sent = ::send(socket_.get(), outbox_.data(), outbox_.size(), MSG_NOSIGNAL);
  if (sent >= 0) {
    outbox_.erase(0, static_cast<std::size_t>(sent));
  } else if (errno != EAGAIN && errno != EINTR) {
    if (error_ == 0) error_ = errno;
    outbox_.clear();
  }
  if (outbox_.empty()) outbox_.shrink_to_fit();
  return outbox_.empty();
}

std::optional<Frame> Link::receive() {
  flush();
  std::array<char, 16384> bytes;  // NOLINT(cppcoreguidelines-pro-type-member-init)
  while (open()) {
    try {
      if (std::optional<Frame> frame = parser_.next()) return frame;
    } catch (const Error&) {
      end(State::garbled);
      break;
    }
    const ssize_t got = recv(socket_.get(), bytes.data(), bytes.size(), 0);
    if (got > 0) {
      parser_.feed({bytes.data(), static_cast<std::size_t>(got)});
    } else if (got < 0 && (errno == EAGAIN || errno == EINTR)) {
      break;
    } else {
      if (got < 0 && error_ == 0) error_ = errno;
      close();
    }
  }
  return std::nullopt;
}

void Link::close() { end(means_silence(error_) ? State::silent : State::closed); }

Socket Link::release() {
  state_ = State::closed;
  return std::move(socket_);
}

void Link::end(State state) {
  state_ = state;
  socket_ = {};
  outbox_.clear();
}

pollfd Link::interest() const {
  return {socket_.get(), static_cast<short>(outbox_.empty() ? POLLIN : POLLIN | POLLOUT), 0};
}

const char* fate_of(Link::State state) {
  if (state == Link::State::garbled) return "sent bytes that make no sense";
  return state == Link::State::silent ? "stopped answering (its machine or its link is down)"
                                      : "exited";
}

void wait_for_any(std::span<pollfd> interests, std::chrono::milliseconds limit) {
  if (poll(interests.data(), interests.size(), static_cast<int>(limit.count())) < 0 &&
      errno != EINTR) {
    fail_errno("can't wait for the other ranks' connections");
  }
}

}  // namespace sw::net
