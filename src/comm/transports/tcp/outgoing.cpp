#include "comm/transports/tcp/outgoing.hpp"

#include <linux/sockios.h>
#include <netinet/tcp.h>
#include <sys/ioctl.h>

#include <algorithm>
#include <array>

namespace sw::tcp {
namespace {

// A listener drops a connection whose rank was stopped while it joined, or that strangers crowd
// out.
constexpr int kMaxAttempts = 16;

}  // namespace

Outgoing::Outgoing(const net::Address& address, int peer, const net::WireOptions& options)
    : address_(address), options_(options), key_(options.key_of(peer)) {
  connect();
}

void Outgoing::connect() {
  ++attempts_;
  responder_.reset();
  link_ = net::Link::to(address_, options_.limits.silence);
  if (!link_.open()) end(reason_for(link_.error()));
}

std::uint64_t Outgoing::send(Phase phase, const void* data, std::size_t bytes) {
  Sequence& sequence = sequences_[phase];
  if (bytes >= net::kPacedBytes) sequence.unasked.push_back(sequence.started);
  queue_.push_back(
      {{bytes, static_cast<std::uint8_t>(phase)}, static_cast<const std::byte*>(data)});
  if (queue_.size() == 1) write();
  return sequence.started++;
}

bool Outgoing::done(Phase phase, std::uint64_t number) const {
  const Sequence& sequence = sequences_.at(phase);
  return number < sequence.written &&
         (sequence.unasked.empty() || number < sequence.unasked.front());
}

void Outgoing::serve() {
  if (link_.open()) join();
  if (socket_) read_answers();
  write();
}

void Outgoing::join() {
  try {
    while (const std::optional<net::Frame> frame = link_.receive()) handle(*frame);
  } catch (const Error& error) {
    return end(error.what());
  }
  if (socket_ || link_.open()) return;
  const int error = link_.error();
  const bool dropped = error == 0 || error == ECONNRESET || error == EPIPE;
  dropped&& attempts_ < kMaxAttempts ? connect() : end(reason_for(error));
}

void Outgoing::handle(const net::Frame& frame) {
  if (frame.type == net::FrameType::challenge && !responder_) {
    link_.send(net::FrameType::join, responder_.emplace(frame.payload, options_.self, key_).join());
    return;
  }
  if (frame.type != net::FrameType::welcome || !responder_) {
    fail(SW_ERROR_PEER, "what listens there did not admit this rank");
  }
  static_cast<void>(responder_->accept(frame.payload));
  responder_.reset();
  socket_ = link_.release();
  // The kernel would take a stopped rank's full buffer for silence. So only the other end, which
  // has next to nothing to send, watches for that.
  const int off = 0;
  setsockopt(socket_.get(), IPPROTO_TCP, TCP_USER_TIMEOUT, &off, sizeof off);
  setsockopt(socket_.get(), SOL_SOCKET, SO_KEEPALIVE, &off, sizeof off);
}

void Outgoing::write() {
  while (socket_ && !queue_.empty()) {
    Message& message = queue_.front();
    const std::size_t of_header = std::min(message.written, sizeof message.header);
    const std::size_t of_data = message.written - of_header;
    std::array parts{
        iovec{reinterpret_cast<std::byte*>(&message.header) + of_header,
              sizeof message.header - of_header},
        iovec{const_cast<std::byte*>(message.data) + of_data, message.header.bytes - of_data}};
    msghdr envelope{};
    envelope.msg_iov = parts.data();
    envelope.msg_iovlen = parts.size();
    const ssize_t sent = sendmsg(socket_.get(), &envelope, MSG_NOSIGNAL);
    if (sent < 0) {
      if (const int error = errno; !is_transient(error)) {
        read_answers();  // They may complete earlier messages.
        end(reason_for(error));
      }
      return;
    }
    message.written += static_cast<std::size_t>(sent);
    if (message.written < sizeof message.header + message.header.bytes) return;
    ++sequences_.at(static_cast<Phase>(message.header.phase)).written;
    queue_.pop_front();
  }
}

void Outgoing::read_answers() {
  std::array<Phase, 256> answers{};
  const ssize_t got = recv(socket_.get(), answers.data(), answers.size(), 0);
  if (got < 0 && is_transient(errno)) return;
  if (got <= 0) return end(reason_for(got < 0 ? errno : 0));
  for (const Phase phase : std::span(answers).first(static_cast<std::size_t>(got))) {
    std::deque<std::uint64_t>& unasked = sequences_[phase].unasked;
    if (unasked.empty()) return end("it sent bytes that make no sense");
    unasked.pop_front();
  }
}

void Outgoing::end(std::string_view reason) {
  if (fault_.empty()) fault_ = cat("TCP to ", address_.text(), ": ", reason);
  link_ = {};
  socket_ = {};
}

pollfd Outgoing::interest() const {
  if (link_.open()) return link_.interest();
  return {socket_.get(), static_cast<short>(queue_.empty() ? POLLIN : POLLIN | POLLOUT), 0};
}

bool Outgoing::drained() const {
  int unsent = 0;
  return !socket_ || ioctl(socket_.get(), SIOCOUTQNSD, &unsent) != 0 || unsent == 0;
}

}  // namespace sw::tcp
