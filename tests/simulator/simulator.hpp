// A CUDA runtime and an NCCL that run on the CPU, behind the real headers.
// docs/contributing/cuda-testing.md says what they model. This header is how a test steers and
// observes them; call it inside a rank, since a process that has started CUDA can't fork ranks.
//
// Whatever is undefined on hardware (a race between streams, a stray or misaligned access, a stale
// handle) ends the process with a message that starts with "simulator:".
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#pragma GCC visibility push(default)
namespace sw::sim {

inline constexpr int kDevices = 8;
// The device memory that NCCL takes at the first use of each algorithm, and at the first
// message to or from each peer.
inline constexpr std::size_t kConnectionBytes = std::size_t{1} << 20;

// Replaces SHARDWIRE_SIM_SEED. With 0 nothing runs until something waits for it. Other seeds also
// run work early, in a random legal order.
void set_seed(std::uint64_t seed);

// After `skip` more calls of a CUDA or NCCL function, the next returns `code` and does nothing.
void fail_call(const std::string& function, int code, int skip = 0);
void set_device_bytes(std::size_t bytes);
void deny_pinning();
// As after an illegal access: queued work is dropped, and every later call fails.
void break_context();
// The process's communicators report an asynchronous error, and their collectives never end.
void break_nccl();
// Their collectives never end, and nothing is reported.
void stall_nccl();
void set_nccl_version(int code);
// 0 stands for no driver.
void set_driver_version(int code);
// As if the library had been built with that toolkit.
void set_runtime_major(int major);

struct Holdings {
  std::size_t allocations = 0;
  std::size_t pinned = 0;
  std::size_t streams = 0;
  std::size_t events = 0;
  std::size_t communicators = 0;
  std::size_t registrations = 0;
  bool operator==(const Holdings&) const = default;
};
Holdings holdings();

// How often a function has been called. NCCL's own work counts as "launch thread" and "connect",
// and collectives in windows as "symmetric kernel" or "copy engine".
std::size_t calls_of(const std::string& function);
// How often this thread has blocked on work that had not ended.
std::size_t host_waits();

// Work in the order of its submission. The times count steps of the simulator.
struct Activity {
  std::string what;  // "kernel", "memset", "copy to host", "copy to device", "ncclAllGather", ...
  std::size_t stream = 0;
  std::uint64_t submitted = 0;
  std::uint64_t ended = 0;  // 0 until then.
  // Once it has ended: how many different bytes of device and pinned memory it touched.
  std::size_t bytes_read = 0;
  std::size_t bytes_written = 0;
};
void start_journal();
std::vector<Activity> journal();

// For the kernels' shim. `grid` runs every thread, and reports each access through touch().
cudaError_t launch(const cudaLaunchConfig_t& config, const void* kernel,
                   std::size_t parameter_bytes, std::function<void()> grid);
void touch(const void* address, std::size_t bytes, bool write);

}  // namespace sw::sim
#pragma GCC visibility pop
