#pragma once

#include <chrono>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "comm/calls/call.hpp"
#include "device/cuda/cuda_stream.hpp"
#include "device/cuda/reclaimer.hpp"

namespace sw::nccl {

// The calls of a communicator that have not been seen to end, oldest first.
class InFlightCalls final : public cuda::Traffic {
 public:
  explicit InFlightCalls(std::shared_ptr<cuda::Gpu> gpu) : gpu_(std::move(gpu)) {}

  // These three are for one thread at a time. A call counts from before its launch, since NCCL
  // connects on first use and then waits for peers already.
  void begin(const Signature& call);
  // The call's work is on `stream`, or has ended if that is null.
  void launched(Stream* stream);
  // The event at the end of the last call that had a stream; null before the first.
  [[nodiscard]] Event* latest() const { return latest_; }

  // Asks CUDA which calls have ended.
  bool idle() noexcept override;
  [[nodiscard]] bool abandoned() const override { return gpu_->abandoned(); }

  // Asks too, and counts the members of the groups of messages that remain.
  std::uint64_t messages();

  struct Oldest {
    Signature call;
    double seconds;  // For how long it has been the oldest.
  };
  // Makes no CUDA call, so it answers even while another thread is stuck in the driver.
  [[nodiscard]] std::optional<Oldest> oldest() const;

 private:
  using Clock = std::chrono::steady_clock;
  struct Entry {
    Signature call;
    bool launched = false;
    std::unique_ptr<cuda::CudaEvent> end;
  };

  bool retire_oldest();

  std::shared_ptr<cuda::Gpu> gpu_;
  Event* latest_ = nullptr;
  std::mutex retiring_;       // Held across CUDA calls.
  mutable std::mutex mutex_;  // Never held across a CUDA call.
  std::deque<Entry> entries_;
  Clock::time_point oldest_since_;
  std::vector<std::unique_ptr<cuda::CudaEvent>> spare_events_;
};

}  // namespace sw::nccl
