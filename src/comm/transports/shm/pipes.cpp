#include "comm/transports/shm/pipes.hpp"

#include <algorithm>
#include <bit>

namespace sw::shm {
namespace {

// The receiver can start on a chunk while the sender copies the next.
constexpr std::size_t kChunkBytes = std::size_t{64} << 10U;

// With many ranks the rings shrink, to bound what one rank can need.
std::size_t ring_bytes_for(int ranks) {
  constexpr std::size_t kAllRings = std::size_t{16} << 20U;
  return std::clamp(std::bit_floor(kAllRings / static_cast<std::size_t>(ranks)), 2 * kChunkBytes,
                    8 * kChunkBytes);
}

}  // namespace

// One message at one end of its pipe.
class Pipes::End {
 public:
  End(Pipes& pipes, const SignedMessage& message)
      : pipes_(pipes),
        memory_(pipes_.memory_),
        message_(message),
        pipe_(pipes_.pipe_of(message)),
        turn_(++pipe_.turn),
        mine_(pipe_.mine.envelope(turn_)),
        theirs_(pipe_.theirs.envelope(turn_)),
        data_(static_cast<std::byte*>(message.data)),
        bytes_(message.bytes()),
        start_(pipe_.position),
        stores_(memory_.stores_for(2 * bytes_)) {
    pipe_.position += round_up(bytes_, kLine);
    if (message.sends) offer();
    mine_.signature.assign(message.signature);
    publish(mine_.turn, turn_);
  }

  Progress advance() {
    const bool matches_now = !matched_ && match();
    const bool moved = message_.sends ? send() : matched_ && receive();
    if (matched_ && done_ == bytes_) return Progress::done;
    return matches_now || moved ? Progress::some : Progress::none;
  }

  void check_peer() const {
    pipes_.waiter_.check_absent(message_.peer, pipe_.theirs.refusals, message_.signature);
  }

 private:
  // The store is sequentially consistent, so the peer sees it unless this rank sees it asleep.
  void publish(std::atomic<std::uint64_t>& word, std::uint64_t value) const {
    pipes_.waiter_.finish_reading();
    word = value;
    pipes_.control_.status(message_.peer).messages.ring();
  }

  void offer() {
    if (bytes_ > kStagedBytes) source_ = memory_.locate(data_, bytes_);
    if (!source_ && bytes_ > 0) {
      if (pipe_.ring.data == nullptr) pipe_.ring = memory_.make_region(pipes_.ring_bytes_);
      stage();
    }
    mine_.source = source_;
    mine_.ring_offset = pipe_.ring.offset;
    mine_.staged.store(done_, std::memory_order_relaxed);
  }

  bool match() {
    if (theirs_.turn != turn_) return false;
    Waiter::start_reading();
    pipes_.waiter_.compare(message_.signature, message_.peer, theirs_.signature,
                           pipe_.theirs.refusals, nullptr);
    if (!message_.sends) source_ = theirs_.source;
    return matched_ = true;
  }

  // The next chunk ends with the ring, if not before.
  [[nodiscard]] std::size_t ring_place() const {
    return (start_ + done_) & (pipes_.ring_bytes_ - 1);
  }
  [[nodiscard]] std::size_t chunk() const {
    return std::min({kChunkBytes, bytes_ - done_, pipes_.ring_bytes_ - ring_place()});
  }

  bool has_received(std::uint64_t position) {
    if (pipe_.received < position) pipe_.received = pipe_.theirs.received;
    Waiter::start_reading();
    return pipe_.received >= position;
  }

  bool stage() {
    const std::size_t bytes = chunk();
    const std::uint64_t end = start_ + done_ + bytes;
    if (bytes == 0 || (end > pipes_.ring_bytes_ && !has_received(end - pipes_.ring_bytes_)))
      return false;
    memory_.stage(data_ + done_, pipe_.ring.data + ring_place(), bytes);
    done_ += bytes;
    return true;
  }

  bool send() {
    if (source_) {
      if (has_received(pipe_.position)) done_ = bytes_;
      return false;
    }
    if (!stage()) return false;
    publish(mine_.staged, done_);
    return true;
  }

  bool receive() {
    if (bytes_ == 0) return false;
    if (source_) {
      memory_.workers().copy(pipe_.view.find(source_.position(), bytes_), data_, bytes_, stores_);
      done_ = bytes_;
    } else {
      const std::size_t bytes = chunk();
      if (staged_ < done_ + bytes) staged_ = theirs_.staged;
      if (staged_ < done_ + bytes) return false;
      Waiter::start_reading();
      cpu::copy(pipe_.view.find(theirs_.ring_offset + ring_place(), bytes), data_ + done_, bytes,
                stores_);
      done_ += bytes;
    }
    publish(pipe_.mine.received, start_ + round_up(done_, kLine));
    return true;
  }

  Pipes& pipes_;
  PeerMemory& memory_;
  const SignedMessage& message_;
  Pipe& pipe_;
  const std::uint64_t turn_;
  Envelope& mine_;
  Envelope& theirs_;
  std::byte* const data_;
  const std::size_t bytes_;
  const std::uint64_t start_;
  const cpu::Stores stores_;
  SourceLocation source_;
  bool matched_ = false;
  std::size_t done_ = 0;
  std::size_t staged_ = 0;  // What the receiver last saw of the sender's progress.
};

Pipes::Pipes(const ControlBlock& control, Waiter& waiter, PeerMemory& memory, const Roster& roster)
    : control_(control),
      waiter_(waiter),
      memory_(memory),
      rank_(roster.rank),
      ring_bytes_(ring_bytes_for(roster.size())),
      pipes_(2 * roster.members.size()) {}

Pipes::Pipe& Pipes::pipe_of(const Message& message) {
  std::unique_ptr<Pipe>& pipe = pipes_[message.lane()];
  if (!pipe) {
    PipeEnds& ends =
        message.sends ? control_.pipe(rank_, message.peer) : control_.pipe(message.peer, rank_);
    pipe = std::make_unique<Pipe>(Pipe{message.sends ? ends.sender : ends.receiver,
                                       message.sends ? ends.receiver : ends.sender,
                                       memory_.view_of(message.peer)});
  }
  return *pipe;
}

void Pipes::run(std::span<const SignedMessage> messages, bool background) {
  Lanes<End, Pipes> lanes(*this, messages);
  const auto diagnose = [&] {
    Stall stall{};
    lanes.for_each([&](const End& end, const SignedMessage& message) {
      end.check_peer();
      if (stall.absent.empty()) stall = {{message.peer}, &message.signature};
    });
    return stall;
  };
  while (!lanes.done()) {
    waiter_.wait(
        control_.status(rank_).messages, background, [&] { return lanes.advance(); }, diagnose);
  }
}

void Pipes::announce_refusal(const Signature& refusal) const {
  PipeEnds& ends = control_.pipe(refusal.sender, refusal.receiver);
  const bool sends = refusal.sender == rank_;
  (sends ? ends.sender : ends.receiver).refusals.add(refusal);
  wake_all(control_.status(sends ? refusal.receiver : refusal.sender).messages.futex);
}

}  // namespace sw::shm
