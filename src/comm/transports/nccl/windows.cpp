// A session's symmetric windows: memory that every rank maps, and addresses by its own offsets.
#include "base/hash.hpp"
#include "comm/transports/nccl/session.hpp"
#include "device/cuda/reclaimer.hpp"

namespace sw::nccl {
namespace {

constexpr int kSymmetric = 1;  // NCCL_WIN_COLL_SYMMETRIC, which older headers lack.

// NCCL has no use for windows in the calls that carry out the others. Teams have no windows.
bool may_use_windows(const Collective& c) {
  return !c.teams && c.send_starts.empty() && c.recv_starts.empty() &&
         (c.kind == CollectiveKind::all_gather || c.kind == CollectiveKind::reduce_scatter ||
          c.kind == CollectiveKind::all_reduce);
}

}  // namespace

// Each rank's NCCL finds room for a new window among its own open ones, and multicast assumes that
// all ranks have found the same.
std::uint64_t Session::hash_windows() const {
  std::uint64_t hash = 0;
  for (const auto& [data, window] : windows_) hash += hash_value(window.number);
  return hash;
}

std::uint64_t Session::open_windows() {
  cuda::reclaimer::collect();
  const std::lock_guard lock(mutex_);
  return hash_windows();
}

void Session::make_window(const Buffer& memory, std::uint64_t open, const Check& check) {
  const std::lock_guard lock(mutex_);
  check();
  require_state(hash_windows() == open, "a window was freed while another was being made");
  ncclComm_t comm = handle();
  const cuda::Gpu::Scope scope(*gpu_);
  // Copy engines never look for an abort, nor do symmetric kernels before NCCL 2.29.7.
  gpu_->expect_unstoppable_work();
  // A nonblocking communicator writes the handle later, so that goes straight into the map.
  Window& window = windows_[memory.data()] = {memory.size(), ++windows_made_};
  await_result(
      nccl_.register_window(comm, memory.data(), memory.size(), &window.handle, kSymmetric),
      "to register a window", check);
}

std::string Session::places_in_windows(std::span<const Collective> group, int rank) {
  if (windows_made_ == 0) return {};
  const std::lock_guard lock(mutex_);
  std::string places;
  const auto add = [&](const char* role, const void* data) {
    const auto after = windows_.upper_bound(data);
    if (after == windows_.begin()) return;
    const auto& [begin, window] = *std::prev(after);
    const auto offset =
        reinterpret_cast<std::uintptr_t>(data) - reinterpret_cast<std::uintptr_t>(begin);
    if (offset < window.bytes) places += cat(role, " window ", window.number, "+", offset);
  };
  for (const Collective& c : group) {
    if (!may_use_windows(c) || c.count == 0) continue;
    // In place, the smaller buffer is this rank's stretch of the larger one.
    const std::size_t mine = rank * c.count * size_of(c.type);
    const auto lies_in = [&](const void* piece, const void* whole) {
      return piece == static_cast<const std::byte*>(whole) + mine;
    };
    if (c.kind == CollectiveKind::all_gather && lies_in(c.send, c.recv)) {
      add(" in", c.recv);
    } else if (c.kind == CollectiveKind::reduce_scatter && lies_in(c.recv, c.send)) {
      add(" in", c.send);
    } else {
      add(" from", c.send);
      add(" into", c.recv);
    }
  }
  return places;
}

}  // namespace sw::nccl
