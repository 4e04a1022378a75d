#include "comm/transports/net/messages.hpp"

#include <algorithm>
#include <array>
#include <utility>

namespace sw::net {
namespace {

// A large message goes in chunks, whose ends show that it is moving.
constexpr std::size_t kChunkBytes = std::size_t{4} << 20;
constexpr double kInquirySeconds = 0.25;
// What a peer sent before it went has arrived by then.
constexpr double kLastBytesSeconds = 0.5;

}  // namespace

Messages::End::End(Session& session, const SignedMessage& message)
    : session_(session),
      message_(message),
      transfers_(session.worker),
      next_inquiry_(kInquirySeconds) {
  const bool sends = message.sends;
  mine_.assign(message.signature);
  transfers_.receive(message.peer, sends ? Phase::recv_signature : Phase::send_signature, &theirs_,
                     sizeof theirs_);
  transfers_.send(message.peer, sends ? Phase::send_signature : Phase::recv_signature, &mine_,
                  sizeof mine_);
  if (!sends || message.bytes() < kPacedBytes) start_data();
}

void Messages::End::start_data() {
  auto* data = static_cast<std::byte*>(message_.data);
  for (std::size_t done = 0; done < message_.bytes(); done += kChunkBytes) {
    const std::size_t bytes = std::min(kChunkBytes, message_.bytes() - done);
    if (message_.sends) {
      transfers_.send(message_.peer, Phase::message, data + done, bytes);
    } else {
      transfers_.receive(message_.peer, Phase::message, data + done, bytes);
    }
  }
}

Progress Messages::End::advance() {
  const Ticket before = std::exchange(finished_, transfers_.finished());
  if (finished_ == before) return Progress::none;
  if (!std::exchange(matched_, true)) {  // The first transfer is the peer's signature.
    session_.compare(mine_, message_.peer, theirs_, nullptr);
    if (message_.sends && message_.bytes() >= kPacedBytes) start_data();
  }
  return finished_ == transfers_.ticket() ? Progress::done : Progress::some;
}

void Messages::End::check_peer(double seconds) {
  Health& health = session_.health;
  const int peer = message_.peer;
  if (!matched_) session_.check_refusal(health.roster().rank, mine_, nullptr);
  const bool stuck = seconds > kGraceSeconds;
  if (const auto gone = session_.liveness.departure_of(peer)) {
    if (!stuck || gone->since.elapsed() < kLastBytesSeconds) return;
    const bool left = gone->state == Link::State::open;
    health.raise(health.peer_error(peer, left ? "left the job" : fate_of(gone->state), &mine_));
  }
  if (next_inquiry_.expired()) {
    session_.liveness.inquire(peer);
    next_inquiry_ = Deadline(kInquirySeconds);
  }
  // Rank 0 may have gone, and then only the connection tells. It gets time to answer first.
  if (const auto broken = stuck ? transfers_.find_break() : std::nullopt) {
    if (!broken_since_) broken_since_.emplace(kLastBytesSeconds);
    if (broken_since_->expired()) health.raise(session_.unreachable(*broken, mine_));
  }
  if (seconds > health.limits().timeout)
    health.raise(health.timeout_error(std::array{peer}, mine_));
}

void Messages::run() {
  const auto advance = [this] {
    const bool moved = lanes_.advance();
    if (lanes_.done()) return Progress::done;
    return moved ? Progress::some : Progress::none;
  };
  session_.wait(advance, [this](double seconds) {
    lanes_.for_each([seconds](End& end, const SignedMessage&) { end.check_peer(seconds); });
  });
}

}  // namespace sw::net
