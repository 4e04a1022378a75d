#include "perf/peers/bare_loop.hpp"

#include <fcntl.h>
#include <hwy/cache_control.h>
#include <hwy/highway.h>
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

BareLoop::BareLoop(sw_comm* comm, bool streaming)
    : comm_(comm), info_(info_of(comm)), streaming_(streaming) {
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

// A rank fills its own output. But where all ranks would repeat one sum, or the root would work
// alone on what all give, they share the work and write into each other's memory.
void BareLoop::prepare(const std::vector<Call>& calls) {
  const Call& call = calls.front();
  const Description& kind = describe(call.collective);
  const bool to_root = kind.route == Route::to_root;
  const auto send = on_all_ranks(call.send);
  const auto recv = on_all_ranks(call.recv);
  const int rank = info_.rank;
  moves_.clear();
  if (!kind.has(kReduces)) {
    for (const Piece& piece : to_root ? call.gives : call.takes) {
      const float* input = send[piece.giver] + piece.send_offset;
      float* output = recv[piece.taker] + piece.recv_offset;
      if (input != output) moves_.push_back({{input}, {output}, piece.count});
    }
    return;
  }
  const std::int64_t whole = call.count * (kind.has(kSendParts) ? info_.world_size : 1);
  const std::int64_t begin = whole * rank / info_.world_size;
  Move& move = moves_.emplace_back();
  move.count = whole * (rank + 1) / info_.world_size - begin;
  for (const float* input : send) move.inputs.push_back(input + begin);
  if (kind.has(kSendParts)) {
    move.outputs = {recv[rank]};
  } else {
    for (const Piece& piece : call.gives) move.outputs.push_back(recv[piece.taker] + begin);
    if (!to_root) std::swap(move.outputs[0], move.outputs[rank]);
  }
}

void BareLoop::barrier() {
  arrivals_[info_.rank]->store(++barriers_, std::memory_order_release);
  for (const auto* arrival : arrivals_) {
    for (int spins = 0; arrival->load(std::memory_order_acquire) < barriers_; ++spins) {
      if (spins > 4096) sched_yield();
    }
  }
}

void BareLoop::store(const Move& move, std::int64_t begin, std::int64_t end) {
  if (move.inputs.size() == 1) {
    std::memcpy(move.outputs[0] + begin, move.inputs[0] + begin, (end - begin) * sizeof(float));
    return;
  }
  for (std::int64_t at = begin; at < end; at += kBlock) {
    const std::int64_t length = std::min(kBlock, end - at);
    float* const out = move.outputs[0] + at;
    const float* first = move.inputs[0] + at;
    for (std::size_t input = 1; input < move.inputs.size(); ++input, first = out) {
      const float* next = move.inputs[input] + at;
#pragma GCC ivdep
      for (std::int64_t i = 0; i < length; ++i) out[i] = first[i] + next[i];
    }
    for (std::size_t other = 1; other < move.outputs.size(); ++other) {
      std::memcpy(move.outputs[other] + at, out, length * sizeof(float));
    }
  }
}

void BareLoop::stream(const Move& move) {
  namespace hn = hwy::HWY_NAMESPACE;
  const hn::ScalableTag<float> tag;
  const auto lanes = static_cast<std::int64_t>(hn::Lanes(tag));
  // Streaming stores must be aligned. The outputs lie at one offset in their mappings.
  const auto first = reinterpret_cast<std::intptr_t>(move.outputs[0]) / std::int64_t{sizeof(float)};
  const std::int64_t begin = std::min(move.count, (lanes - first % lanes) % lanes);
  const std::int64_t end = begin + (move.count - begin) / lanes * lanes;
  store(move, 0, begin);
  for (std::int64_t at = begin; at < end; at += lanes) {
    auto sum = hn::LoadU(tag, move.inputs[0] + at);
    for (std::size_t input = 1; input < move.inputs.size(); ++input) {
      sum = hn::Add(sum, hn::LoadU(tag, move.inputs[input] + at));
    }
    for (float* output : move.outputs) hn::Stream(sum, tag, output + at);
  }
  store(move, end, move.count);
  hwy::FlushStream();
}

void BareLoop::launch() {
  barrier();
  for (const Move& move : moves_) streaming_ ? stream(move) : store(move, 0, move.count);
  barrier();
}

}  // namespace sw::perf
