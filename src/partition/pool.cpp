#include "partition/pool.hpp"

#include "shard/footprint.hpp"

namespace sw {
namespace {

void await_reuse(const EventPtr& done, Stream& stream) {
  if (done) stream.wait(*done);
}

}  // namespace

PoolPlan::PoolPlan(const std::vector<Need>& needs, std::size_t ring_bytes) {
  std::size_t sharing = 0;
  for (const Need& need : needs) {
    sizes.push_back(round_up(need.bytes, kBufferAlignment));
    if (!need.home) sharing += sizes.back();
  }
  const bool all_fit = sharing <= ring_bytes;
  Extent extent;
  for (const Need& need : needs) {
    homes.emplace_back();
    if (need.home || all_fit) homes.back() = extent.add(need.bytes);
  }
  ring.begin = extent.add(all_fit ? 0 : ring_bytes);
  ring.end = extent.bytes();
}

Pool::Pool(Communicator& comm, PoolPlan plan)
    : comm_(comm),
      plan_(std::move(plan)),
      memory_(comm.allocate(plan_.ring.end)),
      cursor_(plan_.ring.begin) {
  for (Id part = 0; part < plan_.sizes.size(); ++part) {
    const std::optional<std::size_t>& home = plan_.homes[part];
    if (home && plan_.sizes[part] > 0) blocks_[*home].bytes = plan_.sizes[part];
  }
  if (!plan_.ring.empty()) blocks_[plan_.ring.begin].bytes = plan_.ring.size();
}

std::byte* Pool::take(Id part, Stream& stream) {
  const std::size_t bytes = plan_.sizes[part];
  if (const std::optional<std::size_t>& home = plan_.homes[part])
    return claim(*home, bytes, stream);
  if (ring_held_ + bytes > plan_.ring.size()) return take_spill(bytes, stream);

  std::optional<std::size_t> offset = find_room(bytes, cursor_);
  if (!offset) offset = find_room(bytes, plan_.ring.begin);
  if (!offset) return take_spill(bytes, stream);
  cursor_ = *offset + bytes;
  return claim(*offset, bytes, stream);
}

std::byte* Pool::take_at(End end, std::size_t bytes, Stream& stream) {
  bytes = round_up(bytes, kBufferAlignment);
  if (ring_held_ + bytes > plan_.ring.size()) return take_spill(bytes, stream);
  const auto offset = end == End::low ? find_room(bytes, plan_.ring.begin) : find_last_room(bytes);
  return offset ? claim(*offset, bytes, stream) : take_spill(bytes, stream);
}

std::byte* Pool::take_spill(std::size_t bytes, Stream& stream) {
  bytes = round_up(bytes, kBufferAlignment);
  Spill spill;
  // Blocks are reused at their exact size only, so a step that repeats finds all of its own again.
  if (const auto idle = idle_spill_.find(bytes); idle != idle_spill_.end()) {
    await_reuse(idle->second.done, stream);
    spill.memory = std::move(idle->second.memory);
    idle_spill_.erase(idle);
  } else {
    spill.memory = comm_.allocate(bytes);
    spill_bytes_ += bytes;
  }
  std::byte* data = spill.memory.data();
  lent_spill_.emplace(data, std::move(spill));
  return data;
}

void Pool::give(std::byte* data, EventPtr done) {
  if (auto lent = lent_spill_.extract(data)) {
    const std::size_t bytes = lent.mapped().memory.size();
    idle_spill_.emplace(bytes, Spill{std::move(lent.mapped().memory), std::move(done)});
    return;
  }
  const auto offset = static_cast<std::size_t>(data - memory_.data());
  Block& block = blocks_.at(offset);
  block = {block.bytes, false, std::move(done)};
  if (offset >= plan_.ring.begin) ring_held_ -= block.bytes;
}

void Pool::trim() {
  for (auto entry = idle_spill_.begin(); entry != idle_spill_.end();) {
    Spill& spill = entry->second;
    if (std::exchange(spill.taken_lately, false) || !spill.done->done()) {
      ++entry;
      continue;
    }
    spill_bytes_ -= entry->first;
    entry = idle_spill_.erase(entry);
  }
}

std::optional<std::size_t> Pool::find_room(std::size_t bytes, std::size_t from) const {
  std::size_t start = from;
  for (auto entry = blocks_.lower_bound(from); entry != blocks_.end(); ++entry) {
    const std::size_t end = entry->first + entry->second.bytes;
    if (entry->second.held) {
      start = end;
    } else if (end - start >= bytes) {
      return start;
    }
  }
  return std::nullopt;
}

std::optional<std::size_t> Pool::find_last_room(std::size_t bytes) const {
  std::size_t end = plan_.ring.end;
  const auto last = std::make_reverse_iterator(blocks_.lower_bound(plan_.ring.begin));
  for (auto entry = blocks_.rbegin(); entry != last; ++entry) {
    const auto& [start, block] = *entry;
    if (block.held) {
      end = start;
    } else if (end - start >= bytes) {
      return end - bytes;
    }
  }
  return std::nullopt;
}

std::byte* Pool::claim(std::size_t offset, std::size_t bytes, Stream& stream) {
  const std::size_t end = offset + bytes;
  auto entry = std::prev(blocks_.upper_bound(offset));
  if (const std::size_t before = offset - entry->first; before > 0) {
    const Block rest{std::exchange(entry->second.bytes, before) - before, false,
                     entry->second.done};
    entry = blocks_.emplace(offset, rest).first;
  }
  while (entry != blocks_.end() && entry->first < end) {
    const Block old = entry->second;
    const std::size_t old_end = entry->first + old.bytes;
    await_reuse(old.done, stream);
    entry = blocks_.erase(entry);
    if (old_end > end) entry = blocks_.emplace(end, Block{old_end - end, false, old.done}).first;
  }
  blocks_[offset] = {bytes, true, nullptr};
  if (offset >= plan_.ring.begin) ring_held_ += bytes;
  return memory_.data() + offset;
}

}  // namespace sw
