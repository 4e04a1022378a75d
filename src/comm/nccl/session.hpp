#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <set>

#include "comm/nccl/library.hpp"
#include "device/cuda/gpu.hpp"
#include "device/memory.hpp"

namespace sw::nccl {

// An ncclComm_t. One lock keeps its calls apart, because an abort frees the handle and is safe only
// while no other call runs. A communicator that we make is nonblocking, so whoever has the lock is
// polling, and lets go of it when its `Check` throws.
class Session : public std::enable_shared_from_this<Session> {
 public:
  using Check = std::function<void()>;

  // `timeout` is how long peers wait for this rank.
  Session(const Library& nccl, std::shared_ptr<cuda::Gpu> gpu, double timeout)
      : nccl_(nccl), gpu_(std::move(gpu)), timeout_(timeout) {}

  void join(const ncclUniqueId& id, int rank, int size, const Check& check);
  // Refuses a handle that is not this rank's. It is never aborted or destroyed.
  void borrow(ncclComm_t comm, int rank, int size);

  // Runs `calls` as one NCCL group. When it returns, their work is on their stream.
  void launch(const std::function<ncclResult_t(ncclComm_t)>& calls, const Check& check);

  // Throws an error that NCCL has met in the background. Does nothing while a call runs.
  void poll();

  // Memory that NCCL moves with no copy through buffers of its own. Empty if there is no room.
  Buffer allocate_registered(std::size_t bytes);

  // Ends the work in flight, and returns false where NCCL has no means to. Later calls throw.
  bool abort() noexcept;
  // For when all work has ended. Always returns.
  void close() noexcept;

 private:
  void settle(ncclResult_t result, const char* what, const Check& check);
  [[noreturn]] void raise(ncclResult_t result, const char* what) const;
  void require_open() const;
  void free_registered(void* data, void* registration) noexcept;
  void deregister_all();
  void release(decltype(Library::destroy) end, ncclComm_t comm) const noexcept;

  const Library& nccl_;
  std::shared_ptr<cuda::Gpu> gpu_;
  double timeout_;
  std::mutex mutex_;
  ncclComm_t comm_ = nullptr;
  bool borrowed_ = false;
  std::set<void*> registrations_;
};

}  // namespace sw::nccl
