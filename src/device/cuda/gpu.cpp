#include "device/cuda/gpu.hpp"

#include <algorithm>
#include <array>
#include <thread>

namespace sw::cuda {
namespace {

// The first that launches a kernel with more than 4 KiB of parameters.
constexpr int kOldestDriver = 12010;

std::string describe(cudaError_t status) {
  return cat(cudaGetErrorString(status), " (", cudaGetErrorName(status), ")");
}

std::string version_text(int version) { return cat(version / 1000, ".", version % 1000 / 10); }

template <class Function>
void find_in_driver(const char* name, Function*& function) {
  constexpr unsigned kInterfaceVersion = 12000;
  void* address = nullptr;
  cudaDriverEntryPointQueryResult found{};
  const cudaError_t status = cudaGetDriverEntryPointByVersion(name, &address, kInterfaceVersion,
                                                              cudaEnableDefault, &found);
  if (status != cudaSuccess || found != cudaDriverEntryPointSuccess) {
    fail(SW_ERROR_UNAVAILABLE, "the NVIDIA driver does not offer ", name, ": ", describe(status));
  }
  function = reinterpret_cast<Function*>(address);
}

}  // namespace

std::string why_no_gpu() {
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status == cudaErrorNoDevice || (status == cudaSuccess && count == 0)) {
    return "the NVIDIA driver sees no GPU; check nvidia-smi and CUDA_VISIBLE_DEVICES";
  }
  if (status == cudaErrorInitializationError) {
    return cat(describe(status), "; a process that was forked after CUDA had started can't use it");
  }
  if (status != cudaSuccess && status != cudaErrorInsufficientDriver &&
      status != cudaErrorStubLibrary) {
    return cat("the NVIDIA driver does not start: ", describe(status));
  }
  int driver = 0;
  if (status == cudaErrorStubLibrary || cudaDriverGetVersion(&driver) != cudaSuccess ||
      driver == 0) {
    return "no NVIDIA driver (libcuda.so.1) is installed";
  }
  if (status == cudaErrorInsufficientDriver) {
    return cat("the NVIDIA driver supports CUDA ", version_text(driver),
               " but this build uses CUDA ", version_text(CUDART_VERSION),
               "; update the driver, or build with an older toolkit");
  }
  if (driver >= kOldestDriver) return {};
  return cat("the NVIDIA driver supports CUDA ", version_text(driver), " but the kernels need ",
             version_text(kOldestDriver), "; update the driver to R530 or later");
}

Gpu::Gpu(int index, int local_rank) {
  if (const std::string reason = why_no_gpu(); !reason.empty()) {
    fail(SW_ERROR_UNAVAILABLE, "CUDA is not available: ", reason);
  }
  int count = 0;
  check(cudaGetDeviceCount(&count), "cudaGetDeviceCount");
  require(index < count, "there is no CUDA device ", index, ": this process sees ", count);
  index_ = index < 0 ? local_rank % count : index;

  std::array<char, 32> bus_id{};
  check(cudaDeviceGetPCIBusId(bus_id.data(), bus_id.size(), index_), "cudaDeviceGetPCIBusId");
  pci_bus_id_ = bus_id.data();

  find_in_driver("cuCtxGetCurrent", get_context_);
  find_in_driver("cuCtxSetCurrent", set_context_);
  CUctx_st* previous = nullptr;
  get_context_(&previous);
  const cudaError_t status = cudaSetDevice(index_);
  get_context_(&context_);
  set_context_(previous);
  check(status, "cudaSetDevice");
}

Gpu::Scope::Scope(const Gpu& gpu) noexcept : gpu_(gpu) {
  gpu_.get_context_(&previous_);
  if (previous_ != gpu_.context_) gpu_.set_context_(gpu_.context_);
}

Gpu::Scope::~Scope() {
  if (previous_ != gpu_.context_) gpu_.set_context_(previous_);
}

std::optional<Error> Gpu::failure() const {
  const std::lock_guard lock(mutex_);
  return failure_;
}

void Gpu::abandon(const Error& cause) {
  const std::lock_guard lock(mutex_);
  abandoned_for_ = cause;
  abandoned_ = true;
}

void Gpu::check_abandoned() const {
  const std::lock_guard lock(mutex_);
  if (!abandoned_for_) return;
  fail(abandoned_for_->status(), "a collective on GPU ", index_,
       " can't be stopped; end the process, or abort the ncclComm_t if it is borrowed. The cause: ",
       abandoned_for_->what());
}

void Gpu::raise(cudaError_t status, const char* what) {
  const std::string message = cat(what, " failed on GPU ", index_, ": ", describe(status));
  switch (status) {
    case cudaErrorMemoryAllocation:
      fail(SW_ERROR_MEMORY, message);
    case cudaErrorInvalidValue:
    case cudaErrorInvalidResourceHandle:
      fail(SW_ERROR_ARGUMENT, message);
    case cudaErrorNoKernelImageForDevice:
    case cudaErrorUnsupportedPtxVersion:
      fail(SW_ERROR_UNAVAILABLE, message, "; build with this GPU in CMAKE_CUDA_ARCHITECTURES");
    case cudaErrorCudartUnloading:  // The process is exiting, which is no failure of the job.
      fail(SW_ERROR_ABORTED, message);
    default:
      break;
  }
  const std::lock_guard lock(mutex_);
  if (!failure_) {
    failure_.emplace(SW_ERROR_DEVICE, cat(message, "; the cause may be any earlier work of this ",
                                          "process, which compute-sanitizer can find"));
  }
  throw Error(*failure_);
}

void Backoff::pause() const {
  // A sleep overshoots by some 50 microseconds, which a short wait can't afford.
  constexpr double kYieldSeconds = 200e-6;
  constexpr double kLongestSleep = 200e-6;
  const double waited = elapsed();
  if (waited < kYieldSeconds) return std::this_thread::yield();
  std::this_thread::sleep_for(std::chrono::duration<double>(std::min(waited / 32, kLongestSleep)));
}

}  // namespace sw::cuda
