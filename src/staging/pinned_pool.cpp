#include "staging/pinned_pool.hpp"

#include <algorithm>

#include "device/host_memory.hpp"

namespace sw {
namespace {

// Sizes that never repeat would otherwise fill the machine with idle blocks.
constexpr std::size_t kHeldPerPeak = 4;

// Work that failed has ended too. Its error belongs to whoever waits for its stream.
bool has_ended(Event& event) {
  try {
    return event.done();
  } catch (const Error&) {
    return true;
  }
}

}  // namespace

PinnedPool::~PinnedPool() {
  for (Block& block : idle_) {
    try {
      if (has_ended(*block.released)) continue;
      const std::unique_ptr<Stream> stream = comm_->device().create_stream("pool");
      stream->wait(*block.released);
      comm_->drain(*stream);
    } catch (const std::exception&) {  // A device that has failed copies no more.
    }
  }
}

void* PinnedPool::acquire(std::size_t bytes) {
  if (bytes == 0) return nullptr;
  const std::size_t length = round_up(bytes, page_bytes());
  const std::size_t needed = in_use_.in_use() + length;
  if (needed > limit_) {
    fail(SW_ERROR_MEMORY, "the pinned pool needs ", format_bytes(needed), " with this block of ",
         format_bytes(length), ", but its limit is ", format_bytes(limit_),
         "; release blocks or raise the limit");
  }
  const std::size_t budget = std::min(limit_, kHeldPerPeak * std::max(in_use_.peak(), needed));
  auto block = find_idle(length, held_ + length > budget);
  if (block != idle_.end()) {
    wait_for(*block);
    ++reuses_;
  } else {
    shrink_to(budget - length);
    block = add_idle(length);
  }
  void* data = block->memory.data();
  in_use_.add(acquired_.emplace(data, std::move(*block)).first->second.memory.size());
  idle_.erase(block);
  return data;
}

void PinnedPool::release(void* data, Stream& stream) {
  if (data == nullptr) return;
  const auto found = acquired_.find(data);
  require(found != acquired_.end(), "data is not an acquired block of this pool");
  stream.record(*found->second.released);
  in_use_.subtract(idle_.emplace_back(std::move(found->second)).memory.size());
  acquired_.erase(found);
}

void PinnedPool::shrink_to(std::size_t bytes) {
  while (held_ > bytes && !idle_.empty()) {
    wait_for(idle_.front());
    held_ -= idle_.front().memory.size();
    idle_.pop_front();
  }
}

Counters PinnedPool::counters() const {
  Ledger& ledger = *comm_->device().ledger();
  return {counter("bytes_in_use", in_use_.in_use()),
          counter("bytes_held", held_),
          counter("allocations", allocations_),
          counter("reuses", reuses_),
          counter("pinned_bytes", ledger.pinned().in_use()),
          counter("pageable_bytes", ledger.pageable().in_use())};
}

// The tightest fit that is free now, or else the fitting block that was released first.
PinnedPool::Blocks::iterator PinnedPool::find_idle(std::size_t length, bool may_wait) {
  auto best = idle_.end();
  auto busy = idle_.end();
  for (auto block = idle_.begin(); block != idle_.end(); ++block) {
    const std::size_t size = block->memory.size();
    if (size < length || size > length + length / 8) continue;
    if (best != idle_.end() && size >= best->memory.size()) continue;
    if (has_ended(*block->released)) {
      best = block;
      if (size == length) break;
    } else if (busy == idle_.end()) {
      busy = block;
    }
  }
  return best == idle_.end() && may_wait ? busy : best;
}

PinnedPool::Blocks::iterator PinnedPool::add_idle(std::size_t length) {
  Device& device = comm_->device();
  Buffer memory;
  try {
    memory = device.allocate(length, Tier::host);
  } catch (const Error& error) {
    if (error.status() != SW_ERROR_MEMORY || idle_.empty()) throw;
    shrink_to(0);
    memory = device.allocate(length, Tier::host);
  }
  const auto block = idle_.insert(idle_.end(), {std::move(memory), device.create_event()});
  held_ += length;
  ++allocations_;
  return block;
}

void PinnedPool::wait_for(Block& block) {
  try {
    if (!has_ended(*block.released)) comm_->wait(*block.released);
  } catch (const Error&) {
    if (!has_ended(*block.released)) throw;
  }
}

}  // namespace sw
