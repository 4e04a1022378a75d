// The part of the CUDA runtime that Shardwire, its tests and its benchmarks call.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstring>

#include "simulator/machine.hpp"
#include "simulator/sites.hpp"

struct CUevent_st {
  int device;
  bool timed;
  sw::sim::Mark mark;
  std::shared_ptr<std::chrono::steady_clock::time_point> time;
};

struct CUctx_st {
  bool freeing = false;  // As in the driver, other threads' calls wait for a free.
  std::set<const void*> loaded_kernels;
};

namespace sw::sim {
namespace {

constexpr std::size_t kMaxParameterBytes = 32764;
constexpr int kPollsOfAWait = 3;

std::array<CUctx_st, kDevices>& contexts() {
  static auto* const all = new std::array<CUctx_st, kDevices>;
  return *all;
}

std::set<cudaEvent_t>& events() {
  static auto* const all = new std::set<cudaEvent_t>;
  return *all;
}

struct ThreadState {
  CUctx_st* context = nullptr;
  // It has set itself apart from the program's streams, so what it sees orders none of their work.
  bool bystander = false;
  const Stream* polled = nullptr;
  std::uint64_t polled_position = 0;
  int polls = 0;
  std::size_t waits = 0;
  int kernel_device = 0;
};
thread_local ThreadState thread;

AccessLog& kernel_accesses() {
  static auto* const log = new AccessLog;
  return *log;
}
const Machine* running_machine = nullptr;

enum class Needs { nothing, context, context_even_if_broken };

// What every call does first. Like the real runtime, it makes a context on GPU 0 if there is none.
template <class Body>
cudaError_t call(const char* function, Needs needs, const Body& body) {
  if (Machine::inherited()) return cudaErrorInitializationError;
  Machine::Lock machine;
  if (const int code = machine->enter(function)) return static_cast<cudaError_t>(code);
  if (machine->faults.driver_version / 1000 < machine->faults.runtime_major) {
    return cudaErrorInsufficientDriver;
  }
  if (needs == Needs::nothing) return body(machine);
  if (thread.context == nullptr) thread.context = contexts().data();
  while (thread.context->freeing) machine.nap();
  if (!machine->faults.context_broken) return body(machine);
  if (needs == Needs::context_even_if_broken) body(machine);
  return cudaErrorIllegalAddress;
}

CUevent_st& checked(cudaEvent_t event) {
  if (!events().contains(event)) violation("an event is used that does not exist");
  return *event;
}

void block_on(Machine::Lock& machine, const Mark& mark) {
  if (!mark.reached()) ++thread.waits;
  machine.finish(mark);
}

// A single question gets an honest answer and moves nothing. Asking again and again is a wait.
cudaError_t poll(Machine::Lock& machine, const Mark mark) {
  if (wait_is_dropped()) return cudaSuccess;
  if (!mark.reached()) {
    const bool same = thread.polled == mark.stream.get() && thread.polled_position == mark.position;
    thread.polled = mark.stream.get();
    thread.polled_position = mark.position;
    thread.polls = same ? thread.polls + 1 : 1;
    if (thread.polls < kPollsOfAWait) return cudaErrorNotReady;
    if (thread.polls == kPollsOfAWait) ++thread.waits;
    if (!machine->advance(mark)) {
      machine.nap();
      if (!machine->advance(mark)) return cudaErrorNotReady;
    }
  }
  if (machine->faults.context_broken) return cudaErrorIllegalAddress;
  if (!thread.bystander) machine->learn(mark);
  return cudaSuccess;
}

void synchronize_device(Machine::Lock& machine) {
  const std::vector<Mark> ends = machine->ends_on(current_device());
  if (!std::ranges::all_of(ends, &Mark::reached)) ++thread.waits;
  for (const Mark& end : ends) machine.finish(end);
}

// It waits for the GPU, but only "may" do so: the host learns nothing that it could rely on, except
// that nothing touches this memory any more.
cudaError_t release(Machine::Lock& machine, void* data, bool pinned) {
  thread.context->freeing = true;
  synchronize_device(machine);
  thread.context->freeing = false;
  if (const Region* region = machine->memory.find(data)) machine->forget(*region);
  machine->memory.release(data, pinned);
  return cudaSuccess;
}

cudaError_t copy(Machine::Lock& machine, void* to, const void* from, std::size_t bytes,
                 cudaStream_t handle) {
  Work work{.what = "copy on the device"};
  const auto on_host = [&](const void* data, const Access& access) {
    const Region* region = machine->memory.find(data);
    if (region != nullptr) work.accesses.push_back(access);
    return region == nullptr || region->device == Region::kPinned;
  };
  if (on_host(from, reads(from, bytes))) work.what = "copy to device";
  if (on_host(to, writes(to, bytes))) work.what = "copy to host";
  if (first_conflict({reads(from, bytes)}, {writes(to, bytes)}) != 0) violation("a copy overlaps");
  const bool pageable = work.accesses.size() < 2;
  work.run = [=](Accesses&) { return std::memcpy(to, from, bytes) != nullptr; };
  const Mark end = machine->submit(machine->resolve(handle, current_device()), std::move(work));
  // A copy of pageable memory may or may not block, and both must work.
  if (pageable && machine->seed() % 2 == 1) block_on(machine, end);
  return cudaSuccess;
}

int get_context(CUctx_st** context) {
  *context = thread.context;
  return 0;
}

int set_context(CUctx_st* context) {
  thread.context = context;
  return 0;
}

struct ErrorText {
  cudaError_t code;
  const char* name;
  const char* text;
};

ErrorText text_of(cudaError_t code) {
  constexpr std::array<ErrorText, 6> kTexts{{
      {cudaSuccess, "cudaSuccess", "no error"},
      {cudaErrorInvalidValue, "cudaErrorInvalidValue", "invalid argument"},
      {cudaErrorMemoryAllocation, "cudaErrorMemoryAllocation", "out of memory"},
      {cudaErrorInitializationError, "cudaErrorInitializationError", "initialization error"},
      {cudaErrorInvalidResourceHandle, "cudaErrorInvalidResourceHandle", "invalid resource handle"},
      {cudaErrorIllegalAddress, "cudaErrorIllegalAddress",
       "an illegal memory access was encountered"},
  }};
  const auto* found = std::ranges::find(kTexts, code, &ErrorText::code);
  return found != kTexts.end() ? *found : ErrorText{code, "cudaErrorUnknown", "unknown error"};
}

}  // namespace

int current_device() {
  return thread.context == nullptr ? 0 : static_cast<int>(thread.context - contexts().data());
}

std::size_t host_waits() { return thread.waits; }

void touch(const void* address, std::size_t bytes, bool write) {
  const Access access = write ? writes(address, bytes) : reads(address, bytes);
  if ((access.begin & (bytes - 1)) != 0) violation("a kernel makes a misaligned access");
  if (kernel_accesses().add(access)) {
    running_machine->require_reachable(access, thread.kernel_device, "kernel");
  }
}

cudaError_t launch(const cudaLaunchConfig_t& config, const void* kernel,
                   std::size_t parameter_bytes, std::function<void()> grid) {
  return call("cudaLaunchKernelEx", Needs::context, [&](Machine::Lock& machine) {
    const auto stream = machine->resolve(config.stream, current_device());
    if (stream->device != current_device()) return cudaErrorInvalidResourceHandle;
    if (config.gridDim.x == 0 || config.gridDim.x > 0x7FFFFFFF || config.blockDim.x > 1024 ||
        parameter_bytes > kMaxParameterBytes) {
      return cudaErrorInvalidValue;
    }
    if (parameter_bytes > 4096 && machine->faults.driver_version < 12010) {
      return cudaErrorNotSupported;
    }
    if (!thread.context->loaded_kernels.contains(kernel)) {
      violation("a kernel was not loaded before its first launch, which may then synchronize");
    }
    running_machine = machine.operator->();
    const auto run = [grid = std::move(grid), device = stream->device](Accesses& accesses) {
      thread.kernel_device = device;
      grid();
      accesses = kernel_accesses().take();
      for (const Access& access : accesses) {
        running_machine->require_reachable(access, device, "kernel");
      }
      return true;
    };
    machine->submit(stream, {.what = "kernel", .run = run});
    return cudaSuccess;
  });
}

}  // namespace sw::sim

using namespace sw::sim;

const char* cudaGetErrorName(cudaError_t error) { return text_of(error).name; }
const char* cudaGetErrorString(cudaError_t error) { return text_of(error).text; }

cudaError_t cudaDriverGetVersion(int* version) {
  *version = Machine::Lock()->faults.driver_version;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
  return call(__func__, Needs::nothing, [&](auto&) { return *count = kDevices, cudaSuccess; });
}

cudaError_t cudaGetDevice(int* device) {
  return call(__func__, Needs::nothing,
              [&](auto&) { return *device = current_device(), cudaSuccess; });
}

cudaError_t cudaSetDevice(int device) {
  return call(__func__, Needs::nothing, [&](auto&) {
    if (device < 0 || device >= kDevices) return cudaErrorInvalidDevice;
    thread.context = &contexts().at(device);
    return cudaSuccess;
  });
}

cudaError_t cudaDeviceGetPCIBusId(char* text, int size, int device) {
  return call(__func__, Needs::nothing, [&](auto&) {
    std::snprintf(text, size, "0000:%02X:00.0", 0xA0 + device);
    return cudaSuccess;
  });
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* symbol, void** function,
                                             unsigned /*version*/, unsigned long long /*flags*/,
                                             cudaDriverEntryPointQueryResult* found) {
  return call(__func__, Needs::nothing, [&](auto&) {
    const std::string_view name = symbol;
    *function = nullptr;
    if (name == "cuCtxGetCurrent") *function = reinterpret_cast<void*>(get_context);
    if (name == "cuCtxSetCurrent") *function = reinterpret_cast<void*>(set_context);
    *found =
        *function != nullptr ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
    return cudaSuccess;
  });
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  thread.bystander = *mode == cudaStreamCaptureModeRelaxed;
  return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* kernel) {
  return call(__func__, Needs::context, [&](auto&) {
    *attributes = {};
    thread.context->loaded_kernels.insert(kernel);
    return cudaSuccess;
  });
}

cudaError_t cudaDeviceSynchronize() {
  return call(__func__, Needs::context, [&](Machine::Lock& machine) {
    const std::vector<Mark> ends = machine->ends_on(current_device());
    synchronize_device(machine);
    for (const Mark& end : ends) machine->learn(end);
    return cudaSuccess;
  });
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  return call(__func__, Needs::context, [&](Machine::Lock& machine) {
    *total = machine->faults.device_bytes;
    *free = *total - std::min(*total, machine->bytes_in_use());
    return cudaSuccess;
  });
}

cudaError_t cudaMalloc(void** data, size_t bytes) {
  return call(__func__, Needs::context, [&](Machine::Lock& machine) {
    const std::size_t used = machine->bytes_in_use();
    const bool fits = used + bytes <= machine->faults.device_bytes;
    *data = fits ? machine->memory.allocate(bytes, current_device()) : nullptr;
    return *data != nullptr ? cudaSuccess : cudaErrorMemoryAllocation;
  });
}

cudaError_t cudaFree(void* data) {
  return call(__func__, Needs::context_even_if_broken, [&](Machine::Lock& machine) {
    return data == nullptr ? cudaSuccess : release(machine, data, false);
  });
}

cudaError_t cudaHostRegister(void* data, size_t bytes, unsigned /*flags*/) {
  return call(__func__, Needs::context, [&](Machine::Lock& machine) {
    if (machine->faults.pinning_denied) return cudaErrorMemoryAllocation;
    return machine->memory.pin(data, bytes) ? cudaSuccess : cudaErrorHostMemoryAlreadyRegistered;
  });
}

cudaError_t cudaHostUnregister(void* data) {
  return call(__func__, Needs::context_even_if_broken,
              [&](Machine::Lock& machine) { return release(machine, data, true); });
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* data) {
  return call(__func__, Needs::context, [&](Machine::Lock& machine) {
    const Region* region = machine->memory.find(data);
    *attributes = {};
    attributes->device = region != nullptr ? std::max(region->device, 0) : cudaInvalidDeviceId;
    if (region == nullptr) return cudaSuccess;
    attributes->type =
        region->device == Region::kPinned ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
    return cudaSuccess;
  });
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind /*kind*/,
                            cudaStream_t stream) {
  return call(__func__, Needs::context,
              [&](Machine::Lock& machine) { return copy(machine, to, from, bytes, stream); });
}

cudaError_t cudaMemsetAsync(void* data, int value, size_t bytes, cudaStream_t stream) {
  return call(__func__, Needs::context, [&](Machine::Lock& machine) {
    if (machine->memory.find(data) == nullptr) return cudaErrorInvalidValue;
    const auto run = [=](Accesses&) { return std::memset(data, value, bytes) != nullptr; };
    machine->submit(machine->resolve(stream, current_device()),
                    {.what = "memset", .run = run, .accesses = {writes(data, bytes)}});
    return cudaSuccess;
  });
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* lowest, int* highest) {
  return call(__func__, Needs::context,
              [&](auto&) { return *lowest = 0, *highest = -5, cudaSuccess; });
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* handle, unsigned flags, int /*priority*/) {
  return call(__func__, Needs::context, [&](Machine::Lock& machine) {
    if (flags != cudaStreamNonBlocking) violation("a stream would wait for the default stream");
    const auto stream = machine->add_stream(current_device());
    *handle = reinterpret_cast<cudaStream_t>(stream.get());
    machine->handles[*handle] = stream;
    return cudaSuccess;
  });
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* handle, unsigned flags) {
  return cudaStreamCreateWithPriority(handle, flags, 0);
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  return call(__func__, Needs::context_even_if_broken, [&](Machine::Lock& machine) {
    if (machine->handles.erase(stream) == 0) violation("a stream is destroyed that does not exist");
    return cudaSuccess;
  });
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  return call(__func__, Needs::context, [&](Machine::Lock& machine) {
    return poll(machine, Machine::end_of(machine->resolve(stream, current_device())));
  });
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return call(__func__, Needs::context, [&](Machine::Lock& machine) {
    const Mark end = Machine::end_of(machine->resolve(stream, current_device()));
    block_on(machine, end);
    machine->learn(end);
    return cudaSuccess;
  });
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  return call(__func__, Needs::context, [&](Machine::Lock& machine) {
    if (wait_is_dropped()) return cudaSuccess;
    machine->submit(machine->resolve(stream, current_device()), {.after = checked(event).mark});
    return cudaSuccess;
  });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  return call(__func__, Needs::context, [&](Machine::Lock& machine) {
    *event = new CUevent_st{current_device(), (flags & cudaEventDisableTiming) == 0, {}, nullptr};
    events().insert(*event);
    ++machine->held.events;
    return cudaSuccess;
  });
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  return call(__func__, Needs::context_even_if_broken, [&](Machine::Lock& machine) {
    const std::unique_ptr<CUevent_st> owner(&checked(event));
    events().erase(event);
    --machine->held.events;
    return cudaSuccess;
  });
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t handle) {
  return call(__func__, Needs::context, [&](Machine::Lock& machine) {
    const auto stream = machine->resolve(handle, current_device());
    if (checked(event).device != stream->device) return cudaErrorInvalidResourceHandle;
    event->time = std::make_shared<std::chrono::steady_clock::time_point>();
    const auto stamp = [time = event->time](Accesses&) {
      return *time = std::chrono::steady_clock::now(), true;
    };
    event->mark = machine->submit(stream, {.run = stamp});
    return cudaSuccess;
  });
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  return call(__func__, Needs::context,
              [&](Machine::Lock& machine) { return poll(machine, checked(event).mark); });
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t stop) {
  return call(__func__, Needs::context, [&](auto&) {
    for (cudaEvent_t event : {start, stop}) {
      if (!checked(event).timed || !event->time) return cudaErrorInvalidResourceHandle;
      if (!event->mark.reached()) return cudaErrorNotReady;
    }
    *milliseconds = std::chrono::duration<float, std::milli>(*stop->time - *start->time).count();
    return cudaSuccess;
  });
}
