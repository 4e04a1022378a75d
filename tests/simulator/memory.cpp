#include "simulator/memory.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <tuple>
#include <utility>

#include "base/dtype.hpp"

namespace sw::sim {
namespace {

constexpr std::size_t kArenaBytes = std::size_t{64} << 30;
// Whole huge pages make changing the protection cheap.
constexpr std::size_t kGranule = std::size_t{2} << 20;
constexpr std::size_t kMostBytesFilled = std::size_t{64} << 20;

std::uintptr_t number(const void* address) { return reinterpret_cast<std::uintptr_t>(address); }
void* pointer(std::uintptr_t address) { return reinterpret_cast<void*>(address); }

}  // namespace

void violation(const std::string& text) {
  std::fprintf(stderr, "simulator: %s\n", text.c_str());
  std::abort();
}

Memory::Memory() {
  void* arena = mmap(nullptr, kArenaBytes + kGranule, PROT_NONE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (arena == MAP_FAILED) violation("no address space for device memory");
  madvise(arena, kArenaBytes + kGranule, MADV_HUGEPAGE);
  arena_ = high_water_ = round_up(number(arena), kGranule);
}

void* Memory::allocate(std::size_t bytes, int device) {
  if (bytes > kArenaBytes) return nullptr;
  std::uintptr_t begin = arena_;
  for (auto next = regions_.lower_bound(arena_);
       next != regions_.end() && next->first <= begin + bytes; ++next) {
    begin = round_up(next->second.end + 1, kGranule);  // A gap, so that an overrun is seen.
  }
  if (begin + bytes > arena_ + kArenaBytes) return nullptr;
  regions_[begin] = {begin, begin + bytes, device};
  close();
  high_water_ = std::max(high_water_, round_up(begin + bytes, kGranule));
  open();
  return std::memset(pointer(begin), 0xFF, std::min(bytes, kMostBytesFilled));
}

bool Memory::pin(void* data, std::size_t bytes) {
  const auto next = regions_.lower_bound(number(data));
  if (find(data) != nullptr || (next != regions_.end() && next->first < number(data) + bytes)) {
    return false;
  }
  regions_[number(data)] = {number(data), number(data) + bytes, Region::kPinned};
  return true;
}

void Memory::release(void* data, bool pinned) {
  const auto found = regions_.find(number(data));
  if (found == regions_.end() || (found->second.device == Region::kPinned) != pinned) {
    violation(pinned ? "unpinning memory that is not pinned" : "freeing what is no allocation");
  }
  const std::size_t bytes = found->second.end - found->first;
  if (pinned && msync(data, bytes, MS_ASYNC) != 0) violation("pinned memory was unmapped");
  if (!pinned) madvise(data, round_up(bytes, kGranule), MADV_DONTNEED);
  regions_.erase(found);
}

const Region* Memory::find(const void* address) const {
  const auto after = regions_.upper_bound(number(address));
  if (after == regions_.begin()) return nullptr;
  const Region& region = std::prev(after)->second;
  return number(address) < region.end ? &region : nullptr;
}

std::size_t Memory::bytes_on(int device) const {
  std::size_t bytes = 0;
  for (const auto& [begin, region] : regions_) {
    if (region.device == device) bytes += region.end - begin;
  }
  return bytes;
}

std::size_t Memory::count(bool pinned) const {
  return std::ranges::count_if(regions_, [&](const auto& entry) {
    return (entry.second.device == Region::kPinned) == pinned;
  });
}

void Memory::open() {
  if (std::exchange(open_, true)) return;
  mprotect(pointer(arena_), high_water_ - arena_, PROT_READ | PROT_WRITE);
}

void Memory::close() {
  if (std::exchange(open_, false)) mprotect(pointer(arena_), high_water_ - arena_, PROT_NONE);
}

Access reads(const void* data, std::size_t bytes) {
  return {number(data), number(data) + bytes, false};
}

Access writes(const void* data, std::size_t bytes) {
  return {number(data), number(data) + bytes, true};
}

std::uintptr_t first_conflict(const Accesses& first, const Accesses& second) {
  for (const Access& a : first) {
    for (const Access& b : second) {
      const std::uintptr_t begin = std::max(a.begin, b.begin);
      if ((a.write || b.write) && begin < std::min(a.end, b.end)) return begin;
    }
  }
  return 0;
}

bool AccessLog::add(const Access& access) {
  const auto guess = [&](std::uintptr_t end) -> std::uint32_t& {
    return by_end_[((end * 2 + (access.write ? 1 : 0)) * 0x9E3779B97F4A7C15) >> 52];
  };
  const std::uint32_t index = guess(access.begin);
  if (index < ranges_.size() && ranges_[index].end == access.begin &&
      ranges_[index].write == access.write) {
    ranges_[index].end = access.end;
    guess(access.end) = index;
    return false;
  }
  if (ranges_.size() >= merge_at_) merge();
  guess(access.end) = static_cast<std::uint32_t>(ranges_.size());
  ranges_.push_back(access);
  return true;
}

void AccessLog::merge() {
  std::ranges::sort(ranges_, {}, [](const Access& a) { return std::tuple(a.write, a.begin); });
  Accesses merged;
  for (const Access& range : ranges_) {
    if (!merged.empty() && merged.back().write == range.write && range.begin <= merged.back().end) {
      merged.back().end = std::max(merged.back().end, range.end);
    } else {
      merged.push_back(range);
    }
  }
  ranges_ = std::move(merged);
  merge_at_ = std::max(merge_at_, 2 * ranges_.size());
}

Accesses AccessLog::take() {
  merge();
  return std::exchange(ranges_, {});
}

}  // namespace sw::sim
