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

// One collective on one rank. In step s, stage k starts on chunk s - k * kDepth of each stretch.
class Steps {
 public:
  Steps(Exchange& exchange, Workers& workers, const Move& move, Route route,
        std::size_t chunk_bytes, std::byte* slots)
      : exchange_(exchange),
        workers_(workers),
        move_(move),
        route_(std::move(route)),
        chunk_bytes_(chunk_bytes),
        length_(chunk_bytes / route_.widest),
        chunks_(ceil_div(route_.longest, length_)),
        slots_(slots) {}

  // Every rank starts a step having waited only for earlier steps, so the ranks can't deadlock, and
  // both ends start their transfers in one order.
  void run() {
    const std::size_t stages = route_.stages.size();
    std::array<Ticket, kDepth> tickets{};
    for (std::size_t step = 0; step < chunks_ + stages * kDepth; ++step) {
      Ticket& ticket = tickets.at(step % kDepth);
      exchange_.wait(ticket);
      // The later stages come first, since they read slots that the earlier ones fill again.
      for (std::size_t stage = stages; stage-- > 0;) at(step, stage, stage + 1, &Steps::finish);
      for (std::size_t stage = 0; stage < stages; ++stage) at(step, stage, stage, &Steps::start);
      ticket = exchange_.transfers().ticket();
    }
  }

 private:
  using Work = void (Steps::*)(const Route::Stage&, std::size_t);

  void at(std::size_t step, std::size_t stage, std::size_t lag, Work work) {
    const std::size_t first = lag * kDepth;
    if (step >= first && step - first < chunks_) (this->*work)(route_.stages[stage], step - first);
  }

  [[nodiscard]] std::size_t count(const Route::Stretch& stretch, std::size_t chunk) const {
    return Piece{0, stretch.count}.slice(chunk * length_, length_).count;
  }

  [[nodiscard]] std::span<std::byte> bytes(const Route::Stretch& stretch, std::size_t chunk) const {
    const std::size_t size = count(stretch, chunk) * stretch.element;
    if (size == 0) return {};
    if (stretch.slot < 0) return {stretch.data + chunk * length_ * stretch.element, size};
    return {slots_ + (stretch.slot * kDepth + chunk % kDepth) * chunk_bytes_, size};
  }

  void start(const Route::Stage& stage, std::size_t chunk) {
    for (const auto& [peer, stretch] : stage.receives) {
      const std::span<std::byte> in = bytes(stretch, chunk);
      exchange_.transfers().receive(peer, Phase::chunk, in.data(), in.size());
    }
    for (const auto& [peer, stretch] : stage.sends) {
      const std::span<std::byte> out = bytes(stretch, chunk);
      exchange_.transfers().send(peer, Phase::chunk, out.data(), out.size());
    }
    for (const auto& [from, to] : stage.copies) {
      const std::span<std::byte> own = bytes(to, chunk);
      if (!own.empty()) workers_.copy(bytes(from, chunk).data(), own.data(), own.size());
    }
  }

  void finish(const Route::Stage& stage, std::size_t chunk) {
    for (const Route::Sum& sum : stage.sums) {
      const std::size_t elements = count(sum.result, chunk);
      if (elements == 0) continue;
      terms_.clear();
      for (const Route::Stretch& term : sum.terms) terms_.push_back(bytes(term, chunk).data());
      workers_.reduce(
          reduction(move_, sum.kind, terms_, bytes(sum.result, chunk).data(), elements));
    }
  }

  Exchange& exchange_;
  Workers& workers_;
  const Move& move_;
  const Route route_;
  const std::size_t chunk_bytes_;
  const std::size_t length_;  // Of a chunk, in elements.
  const std::size_t chunks_;
  std::byte* const slots_;
  std::vector<const void*> terms_;
};

}  // namespace

ChunkedCollectives::ChunkedCollectives(const Roster& roster, SumOrder order)
    : machines_(roster.machine_numbers()),
      order_(order),
      chunk_bytes_(chunk_bytes_for(roster.size())),
      slots_(kDepth * slots_for_each_rank(order) * roster.size() * chunk_bytes_) {}

void ChunkedCollectives::run(Exchange& exchange, Workers& workers, const Move& move) {
  if (move.longest == 0) return;
  Steps(exchange, workers, move, route(move, machines_, order_), chunk_bytes_, slots_.data()).run();
}

}  // namespace sw::net
