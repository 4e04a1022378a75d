#include "checkpoint/snapshot.hpp"

namespace sw::checkpoint {
namespace {

// Computed values stay in the cache between their passes. Others are quickest in one large copy.
constexpr std::size_t kComputedPieceBytes = std::size_t{1} << 20;

// Wider types first, which aligns every copy with no gaps.
std::vector<Source*> widest_first(std::span<Source> sources) {
  std::vector<Source*> order;
  for (Source& source : sources) order.push_back(&source);
  std::ranges::stable_sort(order, std::greater(),
                           [](const Source* source) { return source->type.element.bytes; });
  return order;
}

void require_snapshot_room(Optimizer& optimizer, std::size_t need, std::size_t held) {
  const MemoryPlan& plan = optimizer.plan();
  std::size_t room = optimizer.comm().device().available_bytes(Tier::host) + held;
  if (const std::optional<std::size_t> limit = plan.limits.host) {
    room = std::min(room, *limit - std::min(*limit, plan.footprint.bytes.host));
  }
  if (need <= room) return;
  fail(SW_ERROR_MEMORY, "a background save needs ", format_bytes(need),
       " of host memory for its snapshot, but the host limit and the free memory leave ",
       format_bytes(room), "; nothing has changed, so make a blocking save instead");
}

}  // namespace

void Snapshot::reserve(Optimizer& optimizer, std::span<const Source> sources, const Label& label) {
  std::size_t need = 0;
  for (const Source& source : sources) {
    if (source.home == Source::Home::shards) need += source.type.bytes();
  }
  const bool grows = need > bytes();
  Communicator& everyone = optimizer.slices().everyone();
  // Ranks of a machine share its free memory, so all look before any allocates.
  everyone.agree(label, [&] {
    if (grows) require_snapshot_room(optimizer, need, bytes());
  });
  everyone.agree(label, [&] {
    if (!grows) return;
    shards_ = {};
    shards_ = optimizer.comm().device().allocate(need, Tier::host);
  });
}

void Snapshot::take(std::span<Source> sources) {
  std::size_t used = 0;
  for (Source* source : widest_first(sources)) {
    if (source->home == Source::Home::disk) continue;
    const std::size_t total = source->type.bytes();
    const std::size_t width = source->type.element.bytes;
    std::byte* copy = source->home == Source::Home::shards
                          ? shards_.data() + std::exchange(used, used + total)
                          : extras_.emplace_back(total).data();
    const std::size_t piece = source->computed ? kComputedPieceBytes : total;
    for (std::size_t at = 0; at < total; at += piece) {
      source->read(at / width, std::min(piece, total - at) / width, copy + at);
    }
    source->read = nullptr;
    source->copy = copy;
  }
}

}  // namespace sw::checkpoint
