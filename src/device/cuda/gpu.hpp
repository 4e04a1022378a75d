// One GPU's primary context, and what becomes of CUDA's errors.
#pragma once

#include <cuda_runtime_api.h>

#include <atomic>
#include <chrono>
#include <mutex>
#include <optional>
#include <string>

#include "base/error.hpp"

struct CUctx_st;

namespace sw::cuda {

// Why no GPU can be used, or nothing.
std::string why_no_gpu();

// Every function may be called from any thread.
class Gpu {
 public:
  // A negative index means `local_rank`, modulo the number of devices.
  Gpu(int index, int local_rank);

  // Makes the GPU current on this thread, and then puts back the context that was there. Putting
  // back a device number instead would make a context on GPU 0 for each thread that had none.
  class Scope {
   public:
    explicit Scope(const Gpu& gpu) noexcept;
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope();

   private:
    const Gpu& gpu_;
    CUctx_st* previous_ = nullptr;
  };

  [[nodiscard]] int index() const { return index_; }
  [[nodiscard]] const std::string& pci_bus_id() const { return pci_bus_id_; }

  // Throws unless `status` is success. `what` names the call. An error that neither an argument nor
  // a lack of memory explains is kept as the GPU's failure.
  void check(cudaError_t status, const char* what) {
    if (status != cudaSuccess) raise(status, what);
  }
  [[nodiscard]] std::optional<Error> failure() const;

  // It may get work that waits for other ranks, and that no abort can stop.
  void expect_unstoppable_work() { unstoppable_ = true; }
  [[nodiscard]] bool has_unstoppable_work() const { return unstoppable_; }
  // Some of its work will never end and can't be stopped, so nobody may wait for it any more.
  void abandon(const Error& cause);
  [[nodiscard]] bool abandoned() const { return abandoned_; }
  // Throws the cause, if it has been abandoned.
  void check_abandoned() const;

 private:
  [[noreturn]] void raise(cudaError_t status, const char* what);

  int index_ = 0;
  std::string pci_bus_id_;
  CUctx_st* context_ = nullptr;
  // cuCtxGetCurrent and cuCtxSetCurrent, from the runtime, since the driver is not linked.
  int (*get_context_)(CUctx_st**) = nullptr;
  int (*set_context_)(CUctx_st*) = nullptr;

  std::atomic<bool> unstoppable_{false};
  std::atomic<bool> abandoned_{false};
  mutable std::mutex mutex_;
  std::optional<Error> failure_;
  std::optional<Error> abandoned_for_;
};

// Paces a polling loop. CUDA's and NCCL's own waits have no deadline, so nothing here uses them.
class Backoff {
 public:
  [[nodiscard]] double elapsed() const {
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count();
  }
  void pause() const;

 private:
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

}  // namespace sw::cuda
