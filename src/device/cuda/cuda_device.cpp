#include "device/cuda/cuda_device.hpp"

#include <limits>

#include "device/cuda/cuda_stream.hpp"
#include "device/cuda/memory_pool.hpp"
#include "device/cuda/reclaimer.hpp"
#include "device/cuda/stream_timer.hpp"
#include "device/host_memory.hpp"
#include "device/share.hpp"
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
        share_(options.share ? *options.share : MachineShare()),
        workers_(options.threads, share_),
        workspace_(pool_->allocate(sizeof(Workspace))),
        workspace_free_(gpu_) {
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
    return tier == Tier::device ? pool_->available_bytes() : share_.free_bytes();
  }

  void require_reachable(const void* data, const char* name) override {
    const cudaPointerAttributes memory = attributes_of(data);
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
    if (gpu_->has_unstoppable_work()) await_if_pageable(source, destination, stream);
    const Gpu::Scope scope(*gpu_);
    gpu_->check(
        cudaMemcpyAsync(destination, source, bytes, cudaMemcpyDefault, CudaStream::native(stream)),
        "cudaMemcpyAsync");
  }

  // A side that a kernel can't use at full speed passes through the workspace, a piece at a time.
  void copy_converting(const Conversion& work, Stream& stream) override {
    const std::size_t from = size_of(work.source_type);
    const std::size_t to = size_of(work.destination_type);
    const std::size_t staged_from = is_local(work.source, from) ? 0 : from;
    const std::size_t staged_to = is_local(work.destination, to) ? 0 : to;
    if (staged_from + staged_to == 0) return convert(work, stream);
    const std::size_t most = sizeof(Workspace::partial_sums) / (staged_from + staged_to);
    with_workspace(stream, [&](Workspace* workspace) {
      auto* staging = reinterpret_cast<std::byte*>(workspace->partial_sums);
      for (std::size_t done = 0; done < work.count; done += most) {
        const auto* source = static_cast<const std::byte*>(work.source) + done * from;
        auto* destination = static_cast<std::byte*>(work.destination) + done * to;
        Conversion piece = work;
        piece.count = std::min(most, work.count - done);
        piece.source = staged_from != 0 ? staging : source;
        piece.destination = staged_to != 0 ? staging + most * staged_from : destination;
        copy(source, staging, piece.count * staged_from, stream);
        convert(piece, stream);
        copy(piece.destination, destination, piece.count * staged_to, stream);
      }
    });
  }

  void zero(void* destination, std::size_t bytes, Stream& stream) override {
    if (bytes == 0) return;
    const Gpu::Scope scope(*gpu_);
    gpu_->check(cudaMemsetAsync(destination, 0, bytes, CudaStream::native(stream)),
                "cudaMemsetAsync");
  }

  void convert(const Conversion& work, Stream& stream) override { convert_all({&work, 1}, stream); }

  void convert_all(std::span<const Conversion> works, Stream& stream) override {
    const Gpu::Scope scope(*gpu_);
    gpu_->check(cuda::convert(works, CudaStream::native(stream)), "launching a conversion");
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
  cudaPointerAttributes attributes_of(const void* data) {
    const Gpu::Scope scope(*gpu_);
    cudaPointerAttributes memory{};
    gpu_->check(cudaPointerGetAttributes(&memory, data), "cudaPointerGetAttributes");
    return memory;
  }

  // Whether `data` is an aligned element in this GPU's own memory.
  bool is_local(const void* data, std::size_t element_bytes) {
    const cudaPointerAttributes memory = attributes_of(data);
    return memory.type == cudaMemoryTypeDevice && memory.device == index() &&
           reinterpret_cast<std::uintptr_t>(data) % element_bytes == 0;
  }

  // Streams take turns with the workspace, in the order of the calls. No host thread waits for it.
  template <class Use>
  void with_workspace(Stream& stream, const Use& use) {
    const Gpu::Scope scope(*gpu_);
    const std::lock_guard lock(workspace_mutex_);
    auto* workspace = reinterpret_cast<Workspace*>(workspace_.data());
    stream.wait(workspace_free_);
    try {
      if (!workspace_zeroed_) zero(workspace->arrivals, sizeof workspace->arrivals, stream);
      workspace_zeroed_ = true;
      use(workspace);
    } catch (...) {
      stream.record(workspace_free_);  // Some of the work may be on the stream.
      throw;
    }
    stream.record(workspace_free_);
  }

  template <class Launch, class Spans, class Sum>
  void sum(Launch launch, Spans spans, Sum* result, Stream& stream, const char* action) {
    with_workspace(stream, [&](Workspace* workspace) {
      gpu_->check(launch(spans, workspace, CudaStream::native(stream)), action);
      // A copy, because no kernel can write `result` where pinning was denied.
      copy(workspace->partial_sums, result, sizeof *result, stream);
    });
  }

  // Such a copy would wait for the stream inside the driver, where no failure can reach it.
  void await_if_pageable(const void* source, const void* destination, Stream& stream) {
    const auto pageable = [&](const void* data) {
      return attributes_of(data).type == cudaMemoryTypeUnregistered;
    };
    if (!pageable(source) && !pageable(destination)) return;
    CudaEvent end(gpu_);
    stream.record(end);
    end.wait_for(std::numeric_limits<double>::infinity());
  }

  std::shared_ptr<Gpu> gpu_;
  std::shared_ptr<Ledger> ledger_ = std::make_shared<Ledger>();
  std::shared_ptr<MemoryPool> pool_;
  std::shared_ptr<StreamTimer> timer_;
  CudaStream default_stream_;
  MachineShare share_;
  Workers workers_;

  // Like the context, this is the device's own, and outside the ledger.
  std::mutex workspace_mutex_;
  Buffer workspace_;
  CudaEvent workspace_free_;
  bool workspace_zeroed_ = false;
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
