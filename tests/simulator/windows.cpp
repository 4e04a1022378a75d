// Symmetric windows, and the collectives that NCCL runs in them.
#include <algorithm>

#include "simulator/communicator.hpp"

namespace sw::sim {
namespace {

constexpr std::size_t kWindowStride = std::size_t{1} << 40;

std::optional<std::size_t> place_of(const Communicator& comm, const Access& access) {
  for (const auto& [data, window] : comm.windows) {
    if (access.begin < window.memory.begin || access.begin >= window.memory.end) continue;
    if (access.end > window.memory.end) violation("a buffer runs past the end of its window");
    return window.place + (access.begin - window.memory.begin);
  }
  return std::nullopt;
}

}  // namespace

ncclResult_t register_window(Machine::Lock& machine, const std::shared_ptr<Communicator>& comm,
                             void* data, std::size_t bytes) {
  if (version(machine) < 22703) violation("this version of NCCL has no windows");
  if (!registry().allocations.contains(data)) violation("a window is not from ncclMemAlloc");
  if (comm->state != Communicator::State::ready || comm->stopped) {
    violation("a window is made on a communicator that is not ready");
  }
  // Each rank takes the first room that it has, and asks no other.
  Window window{writes(data, bytes), 0};
  const auto taken = [&](const auto& entry) { return entry.second.place == window.place; };
  while (std::ranges::any_of(comm->windows, taken)) window.place += kWindowStride;
  comm->offer = comm->windows[data] = window;
  ++comm->windows_offered;
  ++machine->held.registrations;
  return launch_group(machine, comm);
}

// On hardware, ranks whose places differ overwrite each other's memory. Here they wait for ever.
void use_windows(Machine::Lock& machine, const Communicator& comm, Launch<Transfer>& launch) {
  Shape& shape = launch.operation.shape;
  if (comm.size == 1 || shape.kind == Kind::broadcast || shape.kind == Kind::reduce) return;
  std::optional<std::size_t> send = place_of(comm, launch.accesses.front());
  std::optional<std::size_t> recv = place_of(comm, launch.accesses.back());
  if (!send || !recv) return;
  const std::size_t mine = comm.rank * shape.count * size_of(shape.type);
  if (shape.kind == Kind::all_gather && *send == *recv + mine) send = recv;
  if (shape.kind == Kind::reduce_scatter && *recv == *send + mine) recv = send;
  shape.places = {*send, *recv};
  const bool copies = comm.copy_engines && shape.kind == Kind::all_gather;
  shape.algorithm = copies ? Algorithm::copy_engine : Algorithm::symmetric;
  ++machine->calls[copies ? "copy engine" : "symmetric kernel"];
}

bool ignores_abort(const Machine& machine, Algorithm algorithm) {
  const int code =
      machine.faults.nccl_version != 0 ? machine.faults.nccl_version : NCCL_VERSION_CODE;
  return algorithm == Algorithm::copy_engine || (algorithm == Algorithm::symmetric && code < 22907);
}

}  // namespace sw::sim
