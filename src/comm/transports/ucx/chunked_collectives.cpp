#include <algorithm>
#include <array>
#include <vector>

#include "comm/transports/ucx/algorithms.hpp"

namespace sw::ucx {
namespace {

// How many chunks are on their way from each peer at once.
constexpr std::size_t kDepth = 2;
// A chunk is small enough to be still in the cache when it is summed. With many ranks it shrinks to
// fit the budget, but never below the size at which sends are paced.
constexpr std::size_t kMaxChunkBytes = std::size_t{512} << 10;
constexpr std::size_t kScratchBudget = std::size_t{16} << 20;
constexpr std::size_t kPageBytes = 4096;

std::size_t chunk_bytes_for(int size) {
  const std::size_t share = kScratchBudget / (kDepth * std::max(size - 1, 1));
  return std::clamp(share / kPageBytes * kPageBytes, kPacedBytes, kMaxChunkBytes);
}

struct ByteRange {
  std::size_t offset = 0;
  std::size_t bytes = 0;
};

// The part of the whole buffer that each rank owns: its input to a gather, or what it reduces or
// passes on.
std::vector<ByteRange> parts_of(const Collective& collective, int size) {
  const bool per_rank = collective.kind == CollectiveKind::all_gather ||
                        collective.kind == CollectiveKind::reduce_scatter;
  const std::size_t element = size_of(collective.type);
  const std::size_t share = round_up(ceil_div(collective.count, size), 64);
  std::vector<ByteRange> parts;
  std::size_t offset = 0;
  for (int rank = 0; rank < size; ++rank) {
    const std::size_t count =
        per_rank ? count_of(collective, rank) : std::min(share, collective.count - offset);
    parts.push_back({offset * element, count * element});
    offset += count;
  }
  return parts;
}

// One collective on one rank. Step s deals with chunk s of every part.
class Steps {
 public:
  Steps(Exchange& exchange, Workers& workers, const Collective& collective, std::size_t chunk_bytes,
        std::byte* slots)
      : exchange_(exchange),
        worker_(exchange.worker()),
        workers_(workers),
        collective_(collective),
        rank_(exchange.rank()),
        size_(exchange.size()),
        send_(static_cast<const std::byte*>(collective.send)),
        recv_(static_cast<std::byte*>(collective.recv)),
        chunk_bytes_(chunk_bytes),
        slots_(slots),
        parts_(parts_of(collective, size_)),
        sources_(size_) {}

  void all_gather() {
    const auto input = [&](std::size_t step) { return send_ + step * chunk_bytes_; };
    overlap(
        [&](std::size_t step) {
          share(step, input(step));
          copy_locally(input(step), chunk(rank_, step));
        },
        [](std::size_t) {});
  }

  void reduce_scatter() {
    const std::size_t widening = collective_.widen ? sizeof(float) / size_of(collective_.type) : 1;
    overlap([&](std::size_t step) { scatter(step); },
            [&](std::size_t step) { reduce(step, recv_ + step * chunk_bytes_ * widening); });
  }

  void all_reduce() {
    overlap([&](std::size_t step) { scatter(step); },
            [&](std::size_t step) {
              std::byte* result = recv_ + chunk(rank_, step).offset;
              reduce(step, result);
              share(step, result);
            });
  }

  // The root sends each part to its owner alone, who passes it on, so no rank sends much more than
  // the buffer's size.
  void broadcast() {
    const int root = collective_.root;
    if (rank_ == root) {
      overlap([&](std::size_t step) { send_from_root(step); }, [](std::size_t) {});
      return;
    }
    overlap(
        [&](std::size_t step) {
          const ByteRange mine = chunk(rank_, step);
          worker_.receive(root, Phase::scatter, recv_ + mine.offset, mine.bytes);
          const ByteRange roots = chunk(root, step);
          worker_.receive(root, Phase::scatter, recv_ + roots.offset, roots.bytes);
        },
        [&](std::size_t step) { share(step, recv_ + chunk(rank_, step).offset, root); });
  }

 private:
  // Runs finish(s) once the transfers of start(s) are done, with kDepth steps started ahead. Every
  // rank starts step s having waited only for earlier steps, so the ranks can't deadlock.
  template <class Start, class Finish>
  void overlap(const Start& start, const Finish& finish) {
    const std::size_t steps =
        ceil_div(std::ranges::max(parts_, {}, &ByteRange::bytes).bytes, chunk_bytes_);
    std::array<Ticket, kDepth> tickets{};
    for (std::size_t step = 0; step < steps + kDepth; ++step) {
      Ticket& ticket = tickets.at(step % kDepth);
      if (step >= kDepth) {
        exchange_.wait(ticket);
        finish(step - kDepth);
      }
      if (step < steps) {
        start(step);
        ticket = worker_.ticket();
      }
    }
    exchange_.wait(worker_.ticket());
  }

  [[nodiscard]] ByteRange chunk(int rank, std::size_t step) const {
    const ByteRange& part = parts_[rank];
    const std::size_t begin = std::min(step * chunk_bytes_, part.bytes);
    return {part.offset + begin, std::min(chunk_bytes_, part.bytes - begin)};
  }

  // Each rank begins with its own neighbour, so that they don't all turn to the same one.
  [[nodiscard]] int peer_at(int distance) const { return (rank_ + distance) % size_; }

  [[nodiscard]] std::byte* slot(int distance, std::size_t step) const {
    return slots_ + (step % kDepth * (size_ - 1) + distance - 1) * chunk_bytes_;
  }

  void copy_locally(const std::byte* source, ByteRange range) {
    if (range.bytes > 0 && source != recv_ + range.offset) {
      workers_.copy(source, recv_ + range.offset, range.bytes);
    }
  }

  // Sends this rank's chunk to the others, and takes theirs into place.
  void share(std::size_t step, const std::byte* mine, int excepted = -1) {
    for (int distance = 1; distance < size_; ++distance) {
      const int peer = peer_at(distance);
      if (peer == excepted) continue;
      const ByteRange theirs = chunk(peer, step);
      worker_.receive(peer, Phase::gather, recv_ + theirs.offset, theirs.bytes);
      worker_.send(peer, Phase::gather, mine, chunk(rank_, step).bytes);
    }
  }

  // Sends each rank this rank's values for its chunk, and takes their values for this rank's.
  void scatter(std::size_t step) {
    for (int distance = 1; distance < size_; ++distance) {
      const int peer = peer_at(distance);
      const ByteRange theirs = chunk(peer, step);
      worker_.receive(peer, Phase::scatter, slot(distance, step), chunk(rank_, step).bytes);
      worker_.send(peer, Phase::scatter, send_ + theirs.offset, theirs.bytes);
    }
  }

  void reduce(std::size_t step, std::byte* destination) {
    const ByteRange mine = chunk(rank_, step);
    if (mine.bytes == 0) return;
    sources_[rank_] = send_ + mine.offset;
    for (int distance = 1; distance < size_; ++distance) {
      sources_[peer_at(distance)] = slot(distance, step);
    }
    workers_.reduce(
        reduction_of(collective_, sources_, destination, mine.bytes / size_of(collective_.type)));
  }

  void send_from_root(std::size_t step) {
    const ByteRange mine = chunk(rank_, step);
    for (int distance = 1; distance < size_; ++distance) {
      const int peer = peer_at(distance);
      const ByteRange theirs = chunk(peer, step);
      worker_.send(peer, Phase::scatter, send_ + theirs.offset, theirs.bytes);
      worker_.send(peer, Phase::scatter, send_ + mine.offset, mine.bytes);
      copy_locally(send_ + theirs.offset, theirs);
    }
    copy_locally(send_ + mine.offset, mine);
  }

  Exchange& exchange_;
  Worker& worker_;
  Workers& workers_;
  const Collective& collective_;
  const int rank_;
  const int size_;
  const std::byte* const send_;
  std::byte* const recv_;
  const std::size_t chunk_bytes_;
  std::byte* const slots_;
  const std::vector<ByteRange> parts_;
  std::vector<const void*> sources_;
};

}  // namespace

ChunkedCollectives::ChunkedCollectives(int size)
    : chunk_bytes_(chunk_bytes_for(size)), slots_(kDepth * (size - 1) * chunk_bytes_) {}

void ChunkedCollectives::run(Exchange& exchange, Workers& workers, const Collective& collective) {
  Steps steps(exchange, workers, collective, chunk_bytes_, slots_.data());
  switch (collective.kind) {
    case CollectiveKind::all_gather:
      return steps.all_gather();
    case CollectiveKind::reduce_scatter:
      return steps.reduce_scatter();
    case CollectiveKind::all_reduce:
      return steps.all_reduce();
    case CollectiveKind::broadcast:
      return steps.broadcast();
    case CollectiveKind::barrier:
      return;
  }
}

}  // namespace sw::ucx
