#include <algorithm>
#include <array>
#include <vector>

#include "comm/transports/net/algorithms.hpp"

namespace sw::net {
namespace {

// How many chunks are on their way from each peer at once.
constexpr std::size_t kDepth = 2;
// A chunk is small enough to be still in the cache when it is summed. With many ranks it shrinks to
// fit the budget, but never below the size at which sends are paced.
constexpr std::size_t kMaxChunkBytes = std::size_t{512} << 10;
constexpr std::size_t kScratchBudget = std::size_t{16} << 20;
constexpr std::size_t kPageBytes = 4096;

std::size_t chunk_bytes_for(int size) {
  const std::size_t share = kScratchBudget / (kDepth * size);
  return std::clamp(share / kPageBytes * kPageBytes, kPacedBytes, kMaxChunkBytes);
}

// One collective on one rank. Step s deals with chunk s of every piece.
class Steps {
 public:
  Steps(Exchange& exchange, Workers& workers, const Move& move, std::size_t chunk_bytes,
        std::byte* slots)
      : exchange_(exchange),
        transfers_(exchange.transfers()),
        workers_(workers),
        rank_(move.rank),
        size_(move.size),
        chunk_bytes_(chunk_bytes),
        slots_(slots),
        sources_(size_) {}

  void run(const Move& move) {
    overlap(move, [&](std::size_t step) { finish(move, step); });
  }

  void run(const Relay& relay) {
    overlap(relay.spread, [&](std::size_t step) {
      start(relay.collect, step, Phase::collect, finish(relay.spread, step));
    });
  }

 private:
  // Runs then(s) once the transfers of step s are done, with kDepth steps started ahead. Every rank
  // starts step s having waited only for earlier steps, so the ranks can't deadlock.
  template <class Then>
  void overlap(const Move& move, const Then& then) {
    const std::size_t steps = ceil_div(move.longest * move.element, chunk_bytes_);
    std::array<Ticket, kDepth> tickets{};
    for (std::size_t step = 0; step < steps + kDepth; ++step) {
      Ticket& ticket = tickets.at(step % kDepth);
      if (step >= kDepth) {
        exchange_.wait(ticket);
        then(step - kDepth);
      }
      if (step < steps) {
        start(move, step, Phase::spread);
        ticket = transfers_.ticket();
      }
    }
    exchange_.wait(transfers_.ticket());
  }

  [[nodiscard]] Piece chunk(const Move& move, Piece piece, std::size_t step) const {
    const std::size_t length = chunk_bytes_ / move.element;
    return piece.slice(step * length, length);
  }

  // Slot 0 holds a result that this rank only passes on.
  [[nodiscard]] std::byte* slot(int distance, std::size_t step) const {
    return slots_ + (step % kDepth * size_ + distance) * chunk_bytes_;
  }

  // Starts a step's transfers. `held` is this rank's chunk, if the move passes on a result.
  void start(const Move& move, std::size_t step, Phase phase, const std::byte* held = nullptr) {
    const auto source_of = [&](Piece piece) {
      return held != nullptr ? held : move.source + piece.begin * move.element;
    };
    // Each rank begins with its own neighbour, so that they don't all turn to the same one.
    for (int distance = 1; distance < size_; ++distance) {
      const int peer = (rank_ + distance) % size_;
      if (const Piece in = chunk(move, move.takes(peer), step); in.count > 0) {
        std::byte* to = move.reduces ? slot(distance, step) : move.result + in.begin * move.element;
        transfers_.receive(move.rank_of(peer), phase, to, in.count * move.element);
      }
      if (const Piece out = chunk(move, move.gives(peer), step); out.count > 0) {
        transfers_.send(move.rank_of(peer), phase, source_of(out), out.count * move.element);
      }
    }
    const Piece own = chunk(move, move.takes(rank_), step);
    if (move.reduces || own.count == 0 || move.in_place()) return;
    workers_.copy(source_of(chunk(move, move.gives(rank_), step)),
                  move.result + own.begin * move.element, own.count * move.element);
  }

  // Completes a step whose transfers are done. For a move with one piece of result, returns the
  // chunk.
  const std::byte* finish(const Move& move, std::size_t step) {
    const Piece own = chunk(move, {0, move.result_count()}, step);
    if (own.count == 0) return nullptr;
    std::byte* result =
        move.result == nullptr ? slot(0, step) : move.result + own.begin * move.result_element();
    if (!move.reduces) return result;
    sources_[rank_] = move.source + chunk(move, move.gives(rank_), step).begin * move.element;
    for (int distance = 1; distance < size_; ++distance) {
      sources_[(rank_ + distance) % size_] = slot(distance, step);
    }
    workers_.reduce(move.reduction(sources_, result, own.count));
    return result;
  }

  Exchange& exchange_;
  Transfers& transfers_;
  Workers& workers_;
  const int rank_;
  const int size_;
  const std::size_t chunk_bytes_;
  std::byte* const slots_;
  std::vector<const void*> sources_;
};

}  // namespace

ChunkedCollectives::ChunkedCollectives(int size)
    : chunk_bytes_(chunk_bytes_for(size)), slots_(kDepth * size * chunk_bytes_) {}

void ChunkedCollectives::run(Exchange& exchange, Workers& workers, const Move& move) {
  Steps steps(exchange, workers, move, chunk_bytes_, slots_.data());
  // Between two ranks, a relay sends no less unless both give and both take.
  const bool rooted = move.givers.only != kNoRank || move.takers.only != kNoRank;
  if (!move.whole() || move.size < (rooted ? 3 : 2)) return steps.run(move);
  steps.run(relay(move));
  if (move.givers.only == move.rank && !move.in_place()) {
    workers.copy(move.source, move.result, move.longest * move.element);
  }
}

}  // namespace sw::net
