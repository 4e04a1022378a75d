#include "comm/transports/shm/arena.hpp"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cerrno>

#include "base/error.hpp"

namespace sw::shm {
namespace {

constexpr std::size_t kRangeBytes = std::size_t{1} << 44U;
constexpr std::size_t kFirstSegment = std::size_t{64} << 20U;
// MADV_POPULATE_WRITE and MADV_COLLAPSE, which older headers lack.
constexpr int kPopulateWrite = 23;
constexpr int kCollapse = 25;

std::size_t round_down(std::size_t value, std::size_t unit) { return value / unit * unit; }

std::size_t page_size() { return static_cast<std::size_t>(sysconf(_SC_PAGESIZE)); }

[[noreturn]] void fail_to_allocate(std::size_t bytes) {
  fail(SW_ERROR_MEMORY, "can't allocate ", format_bytes(bytes), " of shared memory");
}

}  // namespace

Mapping::Mapping(const Descriptor& file, std::size_t offset, std::size_t bytes, bool writable) {
  const std::size_t reserved = bytes + kHugePage;
  void* start =
      mmap(nullptr, reserved, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) fail_errno(cat("can't map ", format_bytes(bytes), " of shared memory"));
  const auto address = reinterpret_cast<std::uintptr_t>(start);
  std::byte* aligned = static_cast<std::byte*>(start) + (round_up(address, kHugePage) - address);
  memory_ = Buffer(aligned, bytes, [start, reserved] { munmap(start, reserved); });
  if (mmap(aligned, bytes, writable ? PROT_READ | PROT_WRITE : PROT_READ, MAP_SHARED | MAP_FIXED,
           file.get(), static_cast<off_t>(offset)) == MAP_FAILED) {
    fail_errno(cat("can't map ", format_bytes(bytes), " of shared memory"));
  }
  // A core dump would allocate every page of the sparse file.
  madvise(aligned, bytes, MADV_DONTDUMP);
}

Descriptor Arena::make_file(int ranks, std::size_t control_bytes) {
  const std::size_t control = round_up(control_bytes, kHugePage);
  std::size_t bytes = control + static_cast<std::size_t>(ranks) * kRangeBytes;
  // Passing the limit on a file's size would raise SIGXFSZ.
  rlimit limit{};
  if (getrlimit(RLIMIT_FSIZE, &limit) == 0) bytes = std::min<std::size_t>(bytes, limit.rlim_cur);
  if (bytes < control) {
    fail(SW_ERROR_MEMORY, "shared memory needs a file of ", format_bytes(control),
         " but the limit is ", format_bytes(bytes), "; raise `ulimit -f`");
  }
  Descriptor file(memfd_create("shardwire", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (!file || ftruncate(file.get(), static_cast<off_t>(bytes)) != 0 ||
      fcntl(file.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0) {
    fail_errno("can't make shared memory");
  }
  return file;
}

Arena::Arena(Descriptor file, int ranks, std::size_t control_bytes)
    : file_(std::move(file)), first_range_(round_up(control_bytes, kHugePage)) {
  struct stat status {};
  if (fstat(file_.get(), &status) != 0) fail_errno("can't read the size of shared memory");
  const std::size_t ranges = static_cast<std::size_t>(status.st_size) - first_range_;
  range_bytes_ = round_down(ranges / static_cast<std::size_t>(ranks), kHugePage);
}

void Arena::take_pages(std::size_t offset, std::size_t bytes) const {
  if (TEMP_FAILURE_RETRY(
          fallocate(file_.get(), 0, static_cast<off_t>(offset), static_cast<off_t>(bytes))) != 0) {
    fail_to_allocate(bytes);
  }
}

Heap::Heap(std::shared_ptr<const Arena> arena, int rank)
    : arena_(std::move(arena)), range_(arena_->range_of(rank)), owner_(getpid()) {}

Buffer Heap::allocate(std::size_t bytes) {
  const std::size_t padded = round_up(bytes, kBufferAlignment);
  const std::size_t offset = reserve(padded);
  Buffer buffer(address_of(offset), bytes,
                [heap = shared_from_this(), offset, padded] { heap->release(offset, padded); });
  commit(offset, padded);
  return buffer;
}

SharedRegion Heap::make_region(std::size_t bytes) {
  const std::size_t offset = reserve(bytes);
  commit(offset, bytes);
  return {address_of(offset), offset};
}

std::optional<std::uint64_t> Heap::locate(const void* data, std::size_t bytes) const {
  const std::size_t count = segment_count_.load(std::memory_order_acquire);
  for (const Segment& segment : std::span(segments_).first(count)) {
    const std::size_t inside = reinterpret_cast<std::uintptr_t>(data) -
                               reinterpret_cast<std::uintptr_t>(segment.mapping.data());
    if (inside < segment.mapping.size() && bytes <= segment.mapping.size() - inside) {
      return segment.offset + inside;
    }
  }
  return std::nullopt;
}

std::size_t Heap::reserve(std::size_t bytes) {
  const std::size_t alignment = bytes >= kHugePage ? kHugePage : kBufferAlignment;
  const auto fits = [&](const auto& gap) {
    return round_up(gap.first, alignment) + bytes <= gap.first + gap.second;
  };
  const std::lock_guard lock(mutex_);
  auto gap = std::ranges::find_if(gaps_, fits);
  if (gap == gaps_.end()) {
    grow(bytes);
    gap = std::prev(gaps_.end());
  }
  const std::size_t offset = round_up(gap->first, alignment);
  const std::size_t after = gap->first + gap->second - (offset + bytes);
  if (after > 0) gaps_.emplace(offset + bytes, after);
  gap->second = offset - gap->first;
  if (gap->second == 0) gaps_.erase(gap);
  return offset;
}

void Heap::grow(std::size_t bytes) {
  const std::size_t room = arena_->range_bytes() - std::min(end_, arena_->range_bytes());
  if (bytes > room) {
    fail(SW_ERROR_MEMORY, "a buffer needs ", format_bytes(bytes), " but this rank has ",
         format_bytes(room), " of shared memory left; raise `ulimit -f` if it is set");
  }
  const std::size_t size =
      std::min(room, std::max({round_up(bytes, kHugePage), end_, kFirstSegment}));
  const std::size_t index = segment_count_.load(std::memory_order_relaxed);
  segments_.at(index) = {end_, Mapping(arena_->file(), range_ + end_, size, true)};
  segment_count_.store(index + 1, std::memory_order_release);
  gaps_.emplace(end_, size);
  end_ += size + kHugePage;  // The space between keeps gaps of two segments from merging.
}

// Takes the pages now, on the owner's NUMA node, so that a shortage is an error and not a SIGBUS.
void Heap::commit(std::size_t offset, std::size_t bytes) {
  // Huge pages are many times quicker to map and free, and shared memory rarely gets them unasked.
  // MADV_COLLAPSE makes one only around a page that exists. Where that fails, small pages serve.
  for (std::size_t done = 0; done + kHugePage <= bytes; done += kHugePage) {
    std::byte* page = address_of(offset + done);
    if (madvise(page, 1, kPopulateWrite) != 0 || madvise(page, kHugePage, kCollapse) != 0) break;
  }
  const std::size_t begin = round_down(offset, page_size());
  const std::size_t size = round_up(offset + bytes, page_size()) - begin;
  if (madvise(address_of(begin), size, kPopulateWrite) == 0) return;
  if (errno != EINVAL) fail_to_allocate(bytes);
  arena_->take_pages(range_ + begin, size);  // Kernels before 5.14 don't know that advice.
}

void Heap::release(std::size_t offset, std::size_t bytes) noexcept {
  if (getpid() != owner_) return;
  const std::lock_guard lock(mutex_);
  auto gap = gaps_.emplace(offset, bytes).first;
  if (const auto next = std::next(gap); next != gaps_.end() && next->first == offset + bytes) {
    gap->second += next->second;
    gaps_.erase(next);
  }
  if (gap != gaps_.begin()) {
    if (const auto before = std::prev(gap); before->first + before->second == offset) {
      before->second += gap->second;
      gaps_.erase(gap);
      gap = before;
    }
  }
  // The pages that the buffer touched and that no other buffer does.
  const std::size_t page = page_size();
  const std::size_t begin = std::max(round_down(offset, page), round_up(gap->first, page));
  const std::size_t end =
      std::min(round_up(offset + bytes, page), round_down(gap->first + gap->second, page));
  if (begin < end) {
    fallocate(arena_->file().get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE,
              static_cast<off_t>(range_ + begin), static_cast<off_t>(end - begin));
  }
}

std::byte* Heap::address_of(std::size_t offset) const {
  std::size_t index = segment_count_.load(std::memory_order_acquire) - 1;
  while (segments_[index].offset > offset) --index;
  return segments_[index].mapping.data() + (offset - segments_[index].offset);
}

void PeerView::widen(std::size_t bytes) {
  const std::size_t size =
      std::min(arena_->range_bytes(), std::max(std::bit_ceil(bytes), kFirstSegment));
  view_ = Mapping(arena_->file(), arena_->range_of(rank_), size, false);
}

}  // namespace sw::shm
