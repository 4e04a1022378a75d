// The part of NCCL that Shardwire, its tests and its benchmarks call.
#include <nccl.h>

#include <algorithm>
#include <cstdlib>
#include <thread>
#include <utility>

#include "simulator/machine.hpp"
#include "simulator/wire.hpp"

namespace sw::sim {
namespace {

struct Launch {
  const char* what;
  Transfer transfer;
  Accesses accesses;
  std::shared_ptr<Stream> stream;
};

// It outlives its handle for as long as its work is queued.
struct Communicator {
  enum class State { starting, ready, launching };

  std::shared_ptr<Wire> wire;
  int rank = 0;
  int size = 0;
  int device = 0;
  bool blocking = true;
  State state = State::starting;
  ncclResult_t error = ncclSuccess;
  bool stopped = false;  // Aborted, revoked or destroyed: its work ends at once, unfinished.
  bool revoked = false;
  bool in_revoke = false;
  bool in_group = false;
  bool in_blocking_call = false;
  std::set<Algorithm> connected;
  int polls_left = 0;
  std::vector<Launch> launches;
  std::deque<Mark> queued;
  std::map<void*, Access> registrations;
  std::thread proxy;
};
using State = Communicator::State;

struct Registry {
  std::map<ncclComm_t, std::shared_ptr<Communicator>> handles;
  std::string last_error;
};

Registry& registry() {
  static auto* const instance = new Registry;
  return *instance;
}

struct Group {
  int depth = 0;
  ncclResult_t error = ncclSuccess;
  ncclComm_t comm = nullptr;
};
thread_local Group group;

std::shared_ptr<Communicator> checked(ncclComm_t handle) {
  const auto found = registry().handles.find(handle);
  if (found == registry().handles.end()) violation("an ncclComm_t is used that does not exist");
  return found->second;
}

ncclResult_t refuse(ncclResult_t result, std::string why) {
  registry().last_error = std::move(why);
  return result;
}

template <class Body>
ncclResult_t call(const char* function, const Body& body) {
  Machine::Lock machine;
  const auto planned = static_cast<ncclResult_t>(machine->enter(function));
  return planned != ncclSuccess ? refuse(planned, "a simulated fault") : body(machine);
}

// A real GPU runs a collective while its host does something else, such as wait for a peer.
void run_proxy(const std::shared_ptr<Communicator>& comm) {
  Machine::Lock machine;
  while (!comm->stopped) {
    const std::uint32_t seen = comm->wire->futex();
    bool blocked = false;
    while (!blocked && !comm->queued.empty() && comm->wire->others_wait()) {
      const Mark next = comm->queued.front();
      blocked = !machine->advance(next);
      if (!blocked) comm->queued.pop_front();
    }
    machine.without([&] { comm->wire->sleep(seen, blocked ? 2 : 500); });
  }
}

void put_on_streams(Machine& machine, const std::shared_ptr<Communicator>& comm) {
  while (!comm->queued.empty() && comm->queued.front().reached()) comm->queued.pop_front();
  for (Launch& launch : comm->launches) {
    launch.transfer.shape.group_size = comm->launches.size();
    auto run = [&machine, comm, transfer = launch.transfer](Accesses&) mutable {
      if (comm->stopped) return true;
      const std::uint32_t seen = comm->wire->futex();
      const bool runs = !machine.faults.nccl_stalled && !machine.faults.nccl_broken;
      if (runs && comm->wire->advance(transfer)) return true;
      machine.wait_for_ranks = [wire = comm->wire, seen] { wire->sleep(seen, 2); };
      return false;
    };
    comm->queued.push_back(
        machine.submit(launch.stream, {.what = launch.what,
                                       .run = run,
                                       .accesses = launch.accesses,
                                       .after = comm->queued.empty() ? Mark{} : comm->queued.back(),
                                       .after_is_promised = false}));
  }
  comm->launches.clear();
  if (comm->wire->others_wait()) comm->wire->wake_all();
}

int version(const Machine::Lock& machine) {
  return machine->faults.nccl_version != 0 ? machine->faults.nccl_version : NCCL_VERSION_CODE;
}

// The choice follows the size of the whole group. The thresholds are low enough for small tests.
void choose_algorithms(Communicator& comm) {
  std::size_t bytes = 0;
  for (const Launch& launch : comm.launches) {
    bytes += launch.transfer.shape.count * size_of(launch.transfer.shape.type);
  }
  for (Launch& launch : comm.launches) {
    Shape& shape = launch.transfer.shape;
    const bool rooted = shape.kind == Kind::broadcast || shape.kind == Kind::reduce;
    const bool large_floats = bytes >= 16 << 10 && shape.type >= ncclFloat16;
    shape.algorithm = Algorithm::ring;
    if (!rooted && bytes < 512) shape.algorithm = Algorithm::tree;
    if (!rooted && large_floats) shape.algorithm = Algorithm::nvls;
  }
}

// An algorithm's first use waits for every rank and takes device memory. One rank only copies.
ncclResult_t connect(Machine::Lock& machine, Communicator& comm) {
  for (const Launch& launch : comm.launches) {
    const Algorithm algorithm = launch.transfer.shape.algorithm;
    if (comm.size == 1 || comm.connected.contains(algorithm)) continue;
    if (!comm.wire->connect(algorithm)) return ncclInProgress;
    if (machine->bytes_in_use() + kConnectionBytes > machine->faults.device_bytes) {
      return comm.error = refuse(ncclUnhandledCudaError, "Cuda failure 2 'out of memory'");
    }
    comm.connected.insert(algorithm);
    machine->nccl_bytes += kConnectionBytes;
    ++machine->calls["connect"];
  }
  return ncclSuccess;
}

// What NCCL does in the background happens here, when it is asked about.
ncclResult_t progress(Machine::Lock& machine, const std::shared_ptr<Communicator>& comm) {
  if (machine->faults.nccl_broken && comm->error == ncclSuccess) {
    comm->error = refuse(ncclSystemError, "a simulated network failure");
  }
  if (comm->error != ncclSuccess) return comm->error;
  if (comm->state == State::ready) return ncclSuccess;
  if (comm->stopped) return refuse(ncclInternalError, "the call was interrupted");
  if (comm->polls_left-- > 0) return ncclInProgress;
  if (!comm->blocking && version(machine) / 100 == 226) return ncclInProgress;  // 2.26 may hang.
  Wire& wire = *comm->wire;
  if (comm->state == State::starting) {
    if (!wire.all_reached(Wire::joined)) return ncclInProgress;
    if (wire.twin() >= 0) return comm->error = refuse(ncclInvalidUsage, "Duplicate GPU detected");
  } else {
    if (const ncclResult_t result = connect(machine, *comm); result != ncclSuccess) return result;
    put_on_streams(*machine.operator->(), comm);
  }
  comm->state = State::ready;
  return ncclSuccess;
}

ncclResult_t begin(Machine::Lock& machine, const std::shared_ptr<Communicator>& comm, State state) {
  comm->state = state;
  if (!comm->blocking) {
    comm->polls_left = machine->draw(1);
    if (state == State::launching) ++machine->calls["launch thread"];
    return ncclInProgress;
  }
  comm->in_blocking_call = true;
  ncclResult_t result = ncclInProgress;
  while ((result = progress(machine, comm)) == ncclInProgress) machine.nap();
  comm->in_blocking_call = false;
  return result;
}

ncclResult_t end_group(Machine::Lock& machine) {
  if (--group.depth > 0) return ncclSuccess;
  const Group ended = std::exchange(group, {});
  if (ended.comm == nullptr) return ended.error;
  const auto comm = checked(ended.comm);
  comm->in_group = false;
  if (ended.error == ncclSuccess && machine->faults.context_broken) {
    comm->error = refuse(ncclUnhandledCudaError, "Cuda failure 700 'an illegal memory access'");
  }
  choose_algorithms(*comm);
  if (ended.error == ncclSuccess) return begin(machine, comm, State::launching);
  comm->launches.clear();
  return ended.error;
}

Accesses accesses_of(const Communicator& comm, const Transfer& transfer) {
  const Shape& shape = transfer.shape;
  const std::size_t part = shape.count * size_of(shape.type);
  const bool root = shape.root == comm.rank;
  Access in = reads(transfer.send, shape.kind == Kind::broadcast && !root ? 0 : part);
  Access out = writes(transfer.recv, shape.kind == Kind::reduce && !root ? 0 : part);
  bool in_place = in.begin == out.begin;
  if (shape.kind == Kind::all_gather) {
    out.end = out.begin + comm.size * part;
    in_place = in.begin == out.begin + comm.rank * part;
  } else if (shape.kind == Kind::reduce_scatter) {
    in.end = in.begin + comm.size * part;
    in_place = out.begin == in.begin + comm.rank * part;
  }
  if (!in_place && first_conflict({in}, {out}) != 0) violation("a collective's buffers overlap");
  return {in, out};
}

ncclResult_t add(Machine::Lock& machine, Communicator& comm, Launch launch, cudaStream_t stream) {
  if (comm.revoked) return refuse(ncclInvalidUsage, "the communicator was revoked");
  if (comm.state != State::ready || comm.stopped) {
    violation("a collective is called on a communicator that is not ready");
  }
  Shape& shape = launch.transfer.shape;
  if (shape.op == ncclAvg) violation("ncclAvg rounds 1/W, and can skip elements");
  if (shape.root < 0 || shape.root >= comm.size) return refuse(ncclInvalidArgument, "invalid root");
  launch.stream = machine->resolve(stream, comm.device);
  if (launch.stream->device != comm.device) violation("a collective's stream is of another GPU");
  launch.accesses = accesses_of(comm, launch.transfer);
  for (const Launch& other : comm.launches) {
    if (first_conflict(other.accesses, launch.accesses) == 0) continue;
    violation("collectives of one group, which run at once, touch the same bytes");
  }
  shape.registered = std::ranges::any_of(comm.registrations, [&](const auto& entry) {
    return first_conflict({entry.second}, launch.accesses) != 0;
  });
  if (shape.count > 0) comm.launches.push_back(std::move(launch));
  return ncclSuccess;
}

ncclResult_t collective(const char* function, const Transfer& transfer, ncclComm_t handle,
                        cudaStream_t stream) {
  ++group.depth;
  const ncclResult_t result = call(function, [&](Machine::Lock& machine) {
    if (group.comm != nullptr && group.comm != handle) violation("a group has two communicators");
    const auto comm = checked(group.comm = handle);
    comm->in_group = true;
    return add(machine, *comm, {function, transfer, {}, nullptr}, stream);
  });
  if (result != ncclSuccess) group.error = result;
  Machine::Lock machine;
  const ncclResult_t ended = end_group(machine);
  return result != ncclSuccess ? result : ended;
}

// The work ends at once, but NCCL's proxy thread only when the other ranks have hung up on it.
void stop(Machine::Lock& machine, Communicator& comm) {
  comm.stopped = true;
  comm.queued.clear();
  comm.launches.clear();
  machine->wait_for_ranks = nullptr;  // It may hold the wire.
  Wire& wire = *comm.wire;
  wire.reach(Wire::left);
  machine.without([&] {
    if (comm.proxy.joinable()) comm.proxy.join();
    for (std::uint32_t seen = wire.futex(); wire.others_remain(); seen = wire.futex()) {
      wire.sleep(seen, 10);
    }
  });
}

ncclResult_t free_handle(Machine::Lock& machine, ncclComm_t handle) {
  const auto comm = checked(handle);
  // Aborting under a launch that waits is PyTorch's practice, and the only way without a revoke.
  const bool excused = comm->state == State::launching && version(machine) < 22807;
  if (comm->in_group || comm->in_revoke || (comm->in_blocking_call && !excused)) {
    violation("a communicator is freed during another call");
  }
  registry().handles.erase(handle);
  machine->held.registrations -= comm->registrations.size();
  stop(machine, *comm);
  machine->nccl_bytes -= comm->connected.size() * kConnectionBytes;
  --machine->held.communicators;
  return ncclSuccess;
}

}  // namespace
}  // namespace sw::sim

using namespace sw::sim;

ncclResult_t ncclGetVersion(int* code) { return *code = version(Machine::Lock()), ncclSuccess; }

const char* ncclGetErrorString(ncclResult_t result) {
  constexpr std::array kTexts{"no error",
                              "unhandled cuda error",
                              "unhandled system error",
                              "internal error",
                              "invalid argument",
                              "invalid usage",
                              "remote process exited or there was a network error"};
  return kTexts.at(result);
}

const char* ncclGetLastError(ncclComm_t /*comm*/) {
  thread_local std::string copy;
  const Machine::Lock machine;
  copy = registry().last_error;
  return copy.c_str();
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  return call(__func__, [&](auto&) { return *id = Wire::make_id(), ncclSuccess; });
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* handle, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  return call(__func__, [&](Machine::Lock& machine) {
    const auto comm = std::make_shared<Communicator>();
    comm->rank = rank;
    comm->size = size;
    comm->device = current_device();
    const char* forced = std::getenv("NCCL_COMM_BLOCKING");
    comm->blocking = forced != nullptr ? *forced == '1' : config->blocking != 0;
    comm->wire = Wire::join(id, rank, size, comm->device);
    if (!comm->wire) return refuse(ncclRemoteError, "connection refused");
    *handle = reinterpret_cast<ncclComm_t>(comm.get());
    registry().handles[*handle] = comm;
    ++machine->held.communicators;
    comm->proxy = std::thread(run_proxy, comm);
    return begin(machine, comm, State::starting);
  });
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  return call(__func__, [&](Machine::Lock& machine) {
    return *state = progress(machine, checked(comm)), ncclSuccess;
  });
}

ncclResult_t ncclCommCount(ncclComm_t comm, int* size) {
  return call(__func__, [&](auto&) { return *size = checked(comm)->size, ncclSuccess; });
}

ncclResult_t ncclCommUserRank(ncclComm_t comm, int* rank) {
  return call(__func__, [&](auto&) { return *rank = checked(comm)->rank, ncclSuccess; });
}

ncclResult_t ncclCommCuDevice(ncclComm_t comm, int* device) {
  return call(__func__, [&](auto&) { return *device = checked(comm)->device, ncclSuccess; });
}

ncclResult_t ncclCommDestroy(ncclComm_t handle) {
  return call(__func__, [&](Machine::Lock& machine) {
    const auto comm = checked(handle);
    while (machine->faults.nccl_stalled) machine.nap();
    if (!comm->queued.empty()) machine.finish(Mark(comm->queued.back()));
    return free_handle(machine, handle);
  });
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  return call(__func__, [&](Machine::Lock& machine) {
    const ncclResult_t result = free_handle(machine, comm);
    while (version(machine) / 100 == 225) machine.nap();  // In 2.25 it may never return.
    return result;
  });
}

extern "C" ncclResult_t ncclCommRevoke(ncclComm_t handle, int /*flags*/) {
  return call(__func__, [&](Machine::Lock& machine) {
    if (version(machine) < 22807) violation("this version of NCCL has no revoke");
    const auto comm = checked(handle);
    comm->revoked = comm->in_revoke = true;
    stop(machine, *comm);
    comm->in_revoke = false;
    return ncclSuccess;
  });
}

ncclResult_t ncclMemAlloc(void** data, size_t bytes) {
  return cudaMalloc(data, bytes) == cudaSuccess ? ncclSuccess : ncclUnhandledCudaError;
}

ncclResult_t ncclMemFree(void* data) {
  {
    const Machine::Lock machine;
    for (const auto& [handle, comm] : registry().handles) {
      if (comm->registrations.contains(data) && !comm->stopped) violation("freed while registered");
    }
  }
  return cudaFree(data) == cudaSuccess ? ncclSuccess : ncclUnhandledCudaError;
}

ncclResult_t ncclCommRegister(ncclComm_t comm, void* data, size_t bytes, void** registration) {
  return call(__func__, [&](Machine::Lock& machine) {
    checked(comm)->registrations[data] = writes(data, bytes);
    *registration = data;
    ++machine->held.registrations;
    return ncclSuccess;
  });
}

ncclResult_t ncclCommDeregister(ncclComm_t comm, void* registration) {
  return call(__func__, [&](Machine::Lock& machine) {
    if (checked(comm)->registrations.erase(registration) == 0) violation("no such registration");
    --machine->held.registrations;
    return ncclSuccess;
  });
}

ncclResult_t ncclGroupStart() {
  return call(__func__, [&](auto&) { return ++group.depth, ncclSuccess; });
}

ncclResult_t ncclGroupEnd() {
  Machine::Lock machine;
  if (group.depth == 0) return refuse(ncclInvalidUsage, "not in a group");
  if (const int code = machine->enter(__func__)) {
    group.error = refuse(static_cast<ncclResult_t>(code), "a simulated fault");
  }
  return end_group(machine);
}

ncclResult_t ncclAllGather(const void* send, void* recv, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  return collective(__func__, {{Kind::all_gather, count, type}, send, recv}, comm, stream);
}

ncclResult_t ncclReduceScatter(const void* send, void* recv, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return collective(__func__, {{Kind::reduce_scatter, count, type, op}, send, recv}, comm, stream);
}

ncclResult_t ncclAllReduce(const void* send, void* recv, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return collective(__func__, {{Kind::all_reduce, count, type, op}, send, recv}, comm, stream);
}

ncclResult_t ncclBroadcast(const void* send, void* recv, size_t count, ncclDataType_t type,
                           int root, ncclComm_t comm, cudaStream_t stream) {
  return collective(__func__, {{Kind::broadcast, count, type, ncclSum, root}, send, recv}, comm,
                    stream);
}

ncclResult_t ncclReduce(const void* send, void* recv, size_t count, ncclDataType_t type,
                        ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream) {
  return collective(__func__, {{Kind::reduce, count, type, op, root}, send, recv}, comm, stream);
}
