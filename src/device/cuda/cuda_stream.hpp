#pragma once

#include <memory>

#include "device/cuda/gpu.hpp"
#include "device/device.hpp"

namespace sw::cuda {

class StreamTimer;

class CudaEvent final : public Event {
 public:
  explicit CudaEvent(std::shared_ptr<Gpu> gpu, unsigned flags = cudaEventDisableTiming);
  CudaEvent(const CudaEvent&) = delete;
  CudaEvent& operator=(const CudaEvent&) = delete;
  ~CudaEvent() override;

  bool done() override;
  bool wait_for(double seconds) override;

  [[nodiscard]] cudaEvent_t native() const { return event_; }

 private:
  std::shared_ptr<Gpu> gpu_;
  cudaEvent_t event_ = nullptr;
};

class CudaStream final : public Stream {
 public:
  // Makes a stream. `timer` is null unless the rank is traced.
  CudaStream(std::shared_ptr<Gpu> gpu, std::shared_ptr<StreamTimer> timer, const char* purpose);
  // Wraps one that stays the caller's.
  CudaStream(std::shared_ptr<Gpu> gpu, std::shared_ptr<StreamTimer> timer, const char* purpose,
             cudaStream_t native);
  CudaStream(const CudaStream&) = delete;
  CudaStream& operator=(const CudaStream&) = delete;
  ~CudaStream() override;

  void record(Event& event) override;
  void wait(Event& event) override;
  void begin_range(const char* category, std::string_view name) override;
  void end_range() noexcept override;

  // The handle behind a stream of a CUDA device.
  static cudaStream_t native(Stream& stream) { return static_cast<CudaStream&>(stream).stream_; }

 private:
  std::shared_ptr<Gpu> gpu_;
  std::shared_ptr<StreamTimer> timer_;
  trace::Track track_;
  cudaStream_t stream_ = nullptr;
  bool owned_ = false;
};

}  // namespace sw::cuda
