#include "device/cuda/cuda_device.hpp"

#include "device/cuda/cuda_stream.hpp"
#include "device/cuda/memory_pool.hpp"
#include "device/cuda/reclaimer.hpp"
#include "device/cuda/stream_timer.hpp"
#include "device/host_memory.hpp"
#include "device/workers.hpp"
#include "kernels/cuda/kernels.hpp"

namespace sw {
namespace cuda {
namespace {

Pinner make_pinner(const std::shared_ptr<Gpu>& gpu) {
  return {[gpu](void* data, std::size_t bytes) -> std::string {
            const Gpu::Scope scope(*gpu);
            const cudaError_t status = cudaHostRegister(data, bytes, cudaHostRegisterPortable);
            return status == cudaSuccess ? ""
                                         : cat("cudaHostRegister: ", cudaGetErrorString(status));
          },
          [gpu](void* data, std::size_t /*bytes*/) {
            const Gpu::Scope scope(*gpu);
            cudaHostUnregister(data);
          }};
}

class CudaDevice final : public Device {
 public:
  explicit CudaDevice(const DeviceOptions& options)
      : gpu_(std::make_shared<Gpu>(options.index, options.local_rank)),
        pool_(std::make_shared<MemoryPool>(gpu_)),
        timer_(options.timeline ? std::make_shared<StreamTimer>(gpu_, options.timeline) : nullptr),
        default_stream_(gpu_, timer_, "default stream", nullptr),
        local_size_(options.local_size),
        workers_(options.threads, options.local_rank, options.local_size),
        partial_sums_(pool_->allocate(kMaxPartialSums * sizeof(double))),
        partial_sums_read_(gpu_) {
    const Gpu::Scope scope(*gpu_);
    gpu_->check(load_kernels(), "loading the kernels");
  }

  [[nodiscard]] DeviceKind kind() const override { return DeviceKind::cuda; }
  [[nodiscard]] int index() const override { return gpu_->index(); }
  const std::shared_ptr<Ledger>& ledger() override { return ledger_; }
  Workers& workers() override { return workers_; }
  [[nodiscard]] const std::shared_ptr<Gpu>& gpu() const { return gpu_; }
  MemoryPool& pool() { return *pool_; }

  Buffer allocate(std::size_t bytes, Tier tier) override {
    if (bytes == 0) return {};
    if (tier == Tier::device) return counted(pool_->allocate(bytes), ledger_);
    reclaimer::collect();
    return reclaimer::guard(allocate_pinned(bytes, ledger_, gpu_->pci_bus_id(), make_pinner(gpu_)));
  }

  std::size_t available_bytes(Tier tier) override {
    return tier == Tier::device ? pool_->available_bytes() : available_host_bytes(local_size_);
  }

  void require_reachable(const void* data, const char* name) override {
    const Gpu::Scope scope(*gpu_);
    cudaPointerAttributes memory{};
    gpu_->check(cudaPointerGetAttributes(&memory, data), "cudaPointerGetAttributes");
    require(memory.type != cudaMemoryTypeUnregistered, name,
            " is host memory, but this communicator works on GPU ", index());
    require(memory.type != cudaMemoryTypeDevice || memory.device == index(), name, " is on GPU ",
            memory.device, ", but this communicator works on GPU ", index());
  }

  Stream& default_stream() override { return default_stream_; }

  std::unique_ptr<Stream> create_stream(const char* purpose) override {
    return std::make_unique<CudaStream>(gpu_, timer_, purpose);
  }

  std::unique_ptr<Stream> wrap_stream(void* native) override {
    auto* stream = static_cast<cudaStream_t>(native);
    // Nonblocking NCCL launches from its own threads, where this handle would name another stream.
    require(stream != cudaStreamPerThread,
            "cudaStreamPerThread can't be wrapped; give a stream from cudaStreamCreate");
    auto wrapped = std::make_unique<CudaStream>(gpu_, timer_, "caller's stream", stream);
    try {
      CudaEvent probe(gpu_);
      wrapped->record(probe);  // CUDA refuses an event and a stream of different devices.
    } catch (const Error& error) {
      if (error.status() != SW_ERROR_ARGUMENT) throw;
      fail(SW_ERROR_ARGUMENT, "the stream is not one of GPU ", index(), ": ", error.what());
    }
    return wrapped;
  }

  std::unique_ptr<Event> create_event() override { return std::make_unique<CudaEvent>(gpu_); }

  void copy(const void* source, void* destination, std::size_t bytes, Stream& stream) override {
    if (bytes == 0) return;
    const Gpu::Scope scope(*gpu_);
    gpu_->check(
        cudaMemcpyAsync(destination, source, bytes, cudaMemcpyDefault, CudaStream::native(stream)),
        "cudaMemcpyAsync");
  }

  void zero(void* destination, std::size_t bytes, Stream& stream) override {
    if (bytes == 0) return;
    const Gpu::Scope scope(*gpu_);
    gpu_->check(cudaMemsetAsync(destination, 0, bytes, CudaStream::native(stream)),
                "cudaMemsetAsync");
  }

  void convert(const Conversion& work, Stream& stream) override {
    const Gpu::Scope scope(*gpu_);
    gpu_->check(cuda::convert(work, CudaStream::native(stream)), "launching a conversion");
  }

  void sum_squares(std::span<const FloatSpan> values, double* result, Stream& stream) override {
    sum(cuda::sum_squares, values, result, stream, "launching the norm");
  }

  void fingerprint(std::span<const ByteSpan> spans, std::uint64_t* result,
                   Stream& stream) override {
    sum(cuda::fingerprint, spans, result, stream, "launching a fingerprint");
  }

  void update(std::span<const UpdateSegment> segments, Stream& stream) override {
    const Gpu::Scope scope(*gpu_);
    gpu_->check(cuda::update(segments, CudaStream::native(stream)), "launching the update");
  }

 private:
  template <class Launch, class Spans, class Sum>
  void sum(Launch launch, Spans spans, Sum* result, Stream& stream, const char* action) {
    const Gpu::Scope scope(*gpu_);
    const std::lock_guard lock(partial_sums_mutex_);
    auto* sums = reinterpret_cast<Sum*>(partial_sums_.data());
    stream.wait(partial_sums_read_);
    gpu_->check(launch(spans, sums, CudaStream::native(stream)), action);
    // A copy, because no kernel can write `result` where pinning was denied.
    copy(sums, result, sizeof *result, stream);
    stream.record(partial_sums_read_);
  }

  std::shared_ptr<Gpu> gpu_;
  std::shared_ptr<Ledger> ledger_ = std::make_shared<Ledger>();
  std::shared_ptr<MemoryPool> pool_;
  std::shared_ptr<StreamTimer> timer_;
  CudaStream default_stream_;
  int local_size_;
  Workers workers_;

  // Like the context, this is the device's own, and outside the ledger.
  std::mutex partial_sums_mutex_;
  Buffer partial_sums_;
  CudaEvent partial_sums_read_;
};

}  // namespace

const std::shared_ptr<Gpu>& gpu_of(Device& device) {
  return static_cast<CudaDevice&>(device).gpu();
}

MemoryPool& pool_of(Device& device) { return static_cast<CudaDevice&>(device).pool(); }

}  // namespace cuda

std::shared_ptr<Device> open_cuda_device(const DeviceOptions& options) {
  return std::make_shared<cuda::CudaDevice>(options);
}

std::string cuda_unavailable_reason() { return cuda::why_no_gpu(); }

}  // namespace sw
