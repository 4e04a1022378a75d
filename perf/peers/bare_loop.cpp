#include "perf/peers/bare_loop.hpp"

#include <fcntl.h>
#include <sched.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <stdexcept>
#include <string>
#include <system_error>

namespace sw::perf {
namespace {

// A block stays in the first-level cache while ranks are added to it and it is copied out.
constexpr std::int64_t kBlock = 2048;

void require(bool succeeded, const char* what) {
  if (!succeeded) throw std::system_error(errno, std::generic_category(), what);
}

// As the library's buffers have them, so that the comparison is of the loops.
Memory map_with_huge_pages(int file, std::size_t bytes) {
  constexpr std::size_t kHugePage = std::size_t{2} << 20;
  constexpr int kCollapse = 25;  // MADV_COLLAPSE
  const std::size_t reserved = bytes + kHugePage;
  void* const start = mmap(nullptr, reserved, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  require(start != MAP_FAILED, "mmap");
  void* data = start;
  std::size_t room = reserved;
  std::align(kHugePage, bytes, data, room);
  require(mmap(data, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file, 0) == data,
          "mmap");
  madvise(data, bytes / kHugePage * kHugePage, kCollapse);
  return {data, [start, reserved](void*) { munmap(start, reserved); }};
}

}  // namespace

BareLoop::BareLoop(sw_comm* comm) : comm_(comm), info_(info_of(comm)) {
  allocate(sizeof(std::atomic<std::uint64_t>));
  for (const Memory& memory : mappings_.back()) {
    arrivals_.push_back(static_cast<std::atomic<std::uint64_t>*>(memory.get()));
  }
}

Memory BareLoop::allocate(std::int64_t bytes) {
  const int own = memfd_create("bare-loop", MFD_CLOEXEC);
  require(own >= 0 && posix_fallocate(own, 0, bytes) == 0, "memfd");
  using Address = std::array<std::int32_t, 2>;
  const Address mine = {getpid(), own};
  std::vector<Address> all(info_.world_size);
  check(sw_all_gather(&mine, all.data(), 2, SW_INT32, comm_, nullptr));

  Mapping& mapping = mappings_.emplace_back();
  for (const Address& address : all) {
    const auto path = "/proc/" + std::to_string(address[0]) + "/fd/" + std::to_string(address[1]);
    const int file = open(path.c_str(), O_RDWR | O_CLOEXEC);
    require(file >= 0, path.c_str());
    mapping.push_back(map_with_huge_pages(file, bytes));
    close(file);
  }
  check(sw_barrier(comm_, nullptr));
  close(own);
  return mapping[info_.rank];
}

std::vector<float*> BareLoop::on_all_ranks(const void* own) const {
  for (const Mapping& mapping : mappings_) {
    if (mapping[info_.rank].get() != own) continue;
    std::vector<float*> all;
    for (const Memory& memory : mapping) all.push_back(static_cast<float*>(memory.get()));
    return all;
  }
  throw std::logic_error("the bare loop needs its own memory");
}

void BareLoop::prepare(const std::vector<Call>& calls) {
  call_ = calls.front();
  send_ = on_all_ranks(call_.send);
  recv_ = on_all_ranks(call_.recv);
}

void BareLoop::barrier() {
  arrivals_[info_.rank]->store(++barriers_, std::memory_order_release);
  for (const auto* arrival : arrivals_) {
    for (int spins = 0; arrival->load(std::memory_order_acquire) < barriers_; ++spins) {
      if (spins > 4096) sched_yield();
    }
  }
}

void BareLoop::sum(std::int64_t begin, std::int64_t count, float* __restrict out) const {
  const float* first = send_[0] + begin;
  const float* second = send_[1] + begin;
  for (std::int64_t i = 0; i < count; ++i) out[i] = first[i] + second[i];
  for (int rank = 2; rank < info_.world_size; ++rank) {
    const float* next = send_[rank] + begin;
    for (std::int64_t i = 0; i < count; ++i) out[i] += next[i];
  }
}

void BareLoop::launch() {
  const int rank = info_.rank;
  const int ranks = info_.world_size;
  const std::int64_t count = call_.count;
  float* out = recv_[rank];
  barrier();
  if (call_.collective == Collective::all_gather) {
    for (int peer = 0; peer < ranks; ++peer) {
      std::memcpy(out + peer * count, send_[peer], count * sizeof(float));
    }
  } else if (call_.collective == Collective::reduce_scatter) {
    for (std::int64_t at = 0; at < count; at += kBlock) {
      sum(rank * count + at, std::min(kBlock, count - at), out + at);
    }
  } else {
    const std::int64_t end = count * (rank + 1) / ranks;
    for (std::int64_t at = count * rank / ranks; at < end; at += kBlock) {
      const std::int64_t length = std::min(kBlock, end - at);
      sum(at, length, out + at);
      for (float* other : recv_) {
        if (other != out) std::memcpy(other + at, out + at, length * sizeof(float));
      }
    }
  }
  barrier();
}

}  // namespace sw::perf
