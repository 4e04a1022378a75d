#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <span>

#include "comm/calls/collective.hpp"
#include "comm/transports/nccl/library.hpp"
#include "device/cuda/gpu.hpp"
#include "device/memory.hpp"

namespace sw::nccl {

// Holds an ncclComm_t. One that it makes itself is blocking: NCCL's other mode starts a thread for
// each launch, and hangs in some versions. So starting and ending, which wait for peers, run on
// threads that can be left behind, and abort() interrupts a launch that waits.
class Session : public std::enable_shared_from_this<Session> {
 public:
  using Check = std::function<void()>;

  // `timeout` is how long peers wait for this rank.
  Session(const Library& nccl, std::shared_ptr<cuda::Gpu> gpu, double timeout,
          Registration registration)
      : nccl_(nccl), gpu_(std::move(gpu)), timeout_(timeout), registration_(registration) {}

  void join(const ncclUniqueId& id, int rank, int size, const Check& check);
  // Refuses a handle that is not this rank's. A borrowed handle is never aborted or destroyed.
  void borrow(ncclComm_t comm, int rank, int size);

  // Runs `calls` as one NCCL group. When it returns, their work is on their stream.
  void launch(const std::function<ncclResult_t(ncclComm_t)>& calls, const Check& check);

  // Throws an error that NCCL has met in the background. Does nothing while a call runs.
  void poll();

  // Memory that NCCL moves with no copy through buffers of its own. Empty if there is no room.
  Buffer allocate_registered(std::size_t bytes);

  // windows.cpp has these three. The first gives a hash of which windows are open.
  std::uint64_t open_windows();
  // Makes registered memory a window until it is freed. Every rank must call it, with the same
  // size and the same open_windows().
  void make_window(const Buffer& memory, std::uint64_t open, const Check& check);
  // Where the buffers lie in windows, in words that must be the same on all ranks, or nothing.
  std::string places_in_windows(std::span<const Collective> group, int rank);

  // Ends the work in flight, and returns false if it may go on. Later calls throw. Always returns.
  bool abort() noexcept;
  // Gives up the handle once all work has ended. Always returns.
  void close() noexcept;
  // Whether a thread that abort() has left behind still uses the borrowed handle.
  [[nodiscard]] bool revoking() const { return revoking_; }

 private:
  struct Window {
    std::size_t bytes = 0;
    std::size_t number = 0;
    ncclWindow_vidmem* handle = nullptr;
  };

  [[nodiscard]] std::uint64_t hash_windows() const;
  ncclResult_t start(const ncclUniqueId& id, int rank, int size);
  // Waits while `result` is ncclInProgress. A borrowed communicator may be nonblocking, and so is
  // ours under NCCL_COMM_BLOCKING=0.
  void await_result(ncclResult_t result, const char* what, const Check& check);
  [[noreturn]] void raise(ncclResult_t result, const char* what) const;
  [[nodiscard]] ncclComm_t handle() const;
  void free_registered(void* data, void* registration) noexcept;
  ncclResult_t stop(ncclComm_t comm, bool in_call);
  bool revoke_borrowed(ncclComm_t comm) noexcept;
  // Returns whether `end` has succeeded in time.
  bool end_on_thread(std::function<ncclResult_t()> end) const noexcept;

  const Library& nccl_;
  std::shared_ptr<cuda::Gpu> gpu_;
  double timeout_;
  Registration registration_;
  std::timed_mutex mutex_;  // Held during each call on the handle.
  std::atomic<ncclComm_t> comm_{nullptr};
  std::atomic<bool> aborted_{false};
  std::atomic<bool> revoking_{false};
  bool borrowed_ = false;
  std::set<void*> registrations_;
  std::map<const void*, Window> windows_;
  std::atomic<std::size_t> windows_made_{0};
};

}  // namespace sw::nccl
