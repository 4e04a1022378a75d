#include "device/cuda/cuda_stream.hpp"

#include <nvtx3/nvToolsExt.h>

#include <array>
#include <cstdio>

#include "device/cuda/stream_timer.hpp"

namespace sw::cuda {
namespace {

CudaEvent& as_cuda(Event& event) { return static_cast<CudaEvent&>(event); }

}  // namespace

CudaEvent::CudaEvent(std::shared_ptr<Gpu> gpu, unsigned flags) : gpu_(std::move(gpu)) {
  const Gpu::Scope scope(*gpu_);
  gpu_->check(cudaEventCreateWithFlags(&event_, flags), "cudaEventCreateWithFlags");
}

CudaEvent::~CudaEvent() {
  const Gpu::Scope scope(*gpu_);
  cudaEventDestroy(event_);
}

bool CudaEvent::done() {
  const Gpu::Scope scope(*gpu_);
  const cudaError_t status = cudaEventQuery(event_);
  if (status != cudaErrorNotReady) {
    gpu_->check(status, "queued work");
    return true;
  }
  gpu_->check_abandoned();
  return false;
}

bool CudaEvent::wait_for(double seconds) {
  for (const Backoff backoff; !done(); backoff.pause()) {
    if (backoff.elapsed() >= seconds) return false;
  }
  return true;
}

CudaStream::CudaStream(std::shared_ptr<Gpu> gpu, std::shared_ptr<StreamTimer> timer,
                       const char* purpose, cudaStream_t native)
    : gpu_(std::move(gpu)), timer_(std::move(timer)), stream_(native) {
  if (timer_) track_ = timer_->add_track(purpose);
}

CudaStream::CudaStream(std::shared_ptr<Gpu> gpu, std::shared_ptr<StreamTimer> timer,
                       const char* purpose)
    : CudaStream(std::move(gpu), std::move(timer), purpose, nullptr) {
  const Gpu::Scope scope(*gpu_);
  int lowest = 0;
  int highest = 0;
  gpu_->check(cudaDeviceGetStreamPriorityRange(&lowest, &highest),
              "cudaDeviceGetStreamPriorityRange");
  // Peers wait for this work, so it must not queue behind all the blocks of a large kernel.
  gpu_->check(cudaStreamCreateWithPriority(&stream_, cudaStreamNonBlocking, highest),
              "cudaStreamCreateWithPriority");
  owned_ = true;
}

CudaStream::~CudaStream() {
  if (!owned_) return;
  const Gpu::Scope scope(*gpu_);
  const Backoff backoff;
  while (cudaStreamQuery(stream_) == cudaErrorNotReady && !gpu_->abandoned()) backoff.pause();
  if (timer_) timer_->flush();
  cudaStreamDestroy(stream_);
}

void CudaStream::record(Event& event) {
  const Gpu::Scope scope(*gpu_);
  gpu_->check(cudaEventRecord(as_cuda(event).native(), stream_), "cudaEventRecord");
}

void CudaStream::wait(Event& event) {
  const Gpu::Scope scope(*gpu_);
  gpu_->check(cudaStreamWaitEvent(stream_, as_cuda(event).native(), 0), "cudaStreamWaitEvent");
}

void CudaStream::begin_range(const char* category, std::string_view name) {
  if (timer_) timer_->begin(*this, track_, category, name);
  std::array<char, 128> text;
  std::snprintf(text.data(), text.size(), "%s %.*s", category, static_cast<int>(name.size()),
                name.empty() ? "" : name.data());
  nvtxRangePushA(text.data());
}

void CudaStream::end_range() noexcept {
  nvtxRangePop();
  if (timer_) timer_->end(*this);
}

}  // namespace sw::cuda
