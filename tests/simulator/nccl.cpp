// The entry points of NCCL that Shardwire, its tests and its benchmarks call.
#include <nccl.h>

#include <cstdlib>
#include <utility>

#include "simulator/communicator.hpp"

namespace sw::sim {
namespace {

struct Group {
  int depth = 0;
  ncclResult_t error = ncclSuccess;
  ncclComm_t comm = nullptr;
};
thread_local Group group;

template <class Body>
ncclResult_t call(const char* function, const Body& body) {
  Machine::Lock machine;
  const auto planned = static_cast<ncclResult_t>(machine->enter(function));
  return planned != ncclSuccess ? refuse(planned, "a simulated fault") : body(machine);
}

ncclResult_t end_group(Machine::Lock& machine) {
  if (--group.depth > 0) return ncclSuccess;
  const Group ended = std::exchange(group, {});
  if (ended.comm == nullptr) return ended.error;
  const auto comm = checked(ended.comm);
  comm->in_group = false;
  if (ended.error == ncclSuccess) return launch_group(machine, comm);
  drop_group(*comm);
  return ended.error;
}

// A call outside a group is a group of its own.
template <class Operation>
ncclResult_t in_group(const char* function, const Operation& operation, ncclComm_t handle,
                      cudaStream_t stream) {
  ++group.depth;
  const ncclResult_t result = call(function, [&](Machine::Lock& machine) {
    if (group.comm != nullptr && group.comm != handle) violation("a group has two communicators");
    const auto comm = checked(group.comm = handle);
    comm->in_group = true;
    return add(machine, *comm, Launch<Operation>{function, operation}, stream);
  });
  if (result != ncclSuccess) group.error = result;
  Machine::Lock machine;
  const ncclResult_t ended = end_group(machine);
  return result != ncclSuccess ? result : ended;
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
#ifdef NCCL_CTA_POLICY_ZERO
    comm->copy_engines = config->CTAPolicy == NCCL_CTA_POLICY_ZERO;
#endif
    comm->wire = Wire::join(id, rank, size, comm->device);
    if (!comm->wire) return refuse(ncclRemoteError, "connection refused");
    *handle = reinterpret_cast<ncclComm_t>(comm.get());
    registry().handles[*handle] = comm;
    ++machine->held.communicators;
    return start(machine, comm);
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
  if (cudaMalloc(data, bytes) != cudaSuccess) return ncclUnhandledCudaError;
  const Machine::Lock machine;
  registry().allocations.insert(*data);
  return ncclSuccess;
}

ncclResult_t ncclMemFree(void* data) {
  {
    const Machine::Lock machine;
    for (const auto& [handle, comm] : registry().handles) {
      const bool registered = comm->registrations.contains(data) || comm->windows.contains(data);
      if (registered && !comm->stopped) violation("freed while registered");
    }
    registry().allocations.erase(data);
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

extern "C" ncclResult_t ncclCommWindowRegister(ncclComm_t comm, void* data, size_t bytes,
                                               ncclWindow_vidmem** window, int flags) {
  return call(__func__, [&](Machine::Lock& machine) {
    if (flags != 1) violation("only NCCL_WIN_COLL_SYMMETRIC is modelled");
    *window = static_cast<ncclWindow_vidmem*>(data);
    return register_window(machine, checked(comm), data, bytes);
  });
}

extern "C" ncclResult_t ncclCommWindowDeregister(ncclComm_t comm, ncclWindow_vidmem* window) {
  return call(__func__, [&](Machine::Lock& machine) {
    if (window == nullptr) return ncclSuccess;
    if (checked(comm)->windows.erase(window) == 0) violation("no such window");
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
  return in_group(__func__, Transfer{{Kind::all_gather, count, type}, send, recv}, comm, stream);
}

ncclResult_t ncclReduceScatter(const void* send, void* recv, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return in_group(__func__, Transfer{{Kind::reduce_scatter, count, type, op}, send, recv}, comm,
                  stream);
}

ncclResult_t ncclAllReduce(const void* send, void* recv, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return in_group(__func__, Transfer{{Kind::all_reduce, count, type, op}, send, recv}, comm,
                  stream);
}

ncclResult_t ncclBroadcast(const void* send, void* recv, size_t count, ncclDataType_t type,
                           int root, ncclComm_t comm, cudaStream_t stream) {
  return in_group(__func__, Transfer{{Kind::broadcast, count, type, ncclSum, root}, send, recv},
                  comm, stream);
}

ncclResult_t ncclReduce(const void* send, void* recv, size_t count, ncclDataType_t type,
                        ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream) {
  return in_group(__func__, Transfer{{Kind::reduce, count, type, op, root}, send, recv}, comm,
                  stream);
}

ncclResult_t ncclSend(const void* send, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  const Message message{true, peer, const_cast<void*>(send), count * size_of(type)};
  return in_group(__func__, message, comm, stream);
}

ncclResult_t ncclRecv(void* recv, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return in_group(__func__, Message{false, peer, recv, count * size_of(type)}, comm, stream);
}
