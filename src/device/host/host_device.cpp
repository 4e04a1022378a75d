#include "device/host/host_device.hpp"

#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <numeric>
#include <system_error>

#include "device/host/host_stream.hpp"
#include "device/host_memory.hpp"
#include "device/share.hpp"
#include "device/workers.hpp"

namespace sw {
namespace {

std::string lock_pages(void* data, std::size_t bytes) {
  // Sanitizers replace the C library's mlock with one that reports success and does nothing.
  if (syscall(SYS_mlock, data, bytes) == 0) return {};
  return cat("mlock: ", std::generic_category().message(errno), "; see ulimit -l");
}

class HostDevice final : public Device {
 public:
  explicit HostDevice(const DeviceOptions& options)
      : options_(options),
        share_(options.share ? *options.share : MachineShare()),
        workers_(std::make_shared<Workers>(options.threads, share_)),
        inline_stream_(make_inline_stream({options.timeline, "caller"})) {}

  [[nodiscard]] DeviceKind kind() const override { return DeviceKind::host; }
  [[nodiscard]] int index() const override { return 0; }

  Buffer allocate(std::size_t bytes, Tier tier) override {
    if (tier == Tier::device) return allocate_pageable(bytes, ledger_);
    return allocate_pinned(bytes, ledger_, "", {lock_pages, nullptr});  // Unmapping unlocks.
  }
  std::size_t available_bytes(Tier /*tier*/) override { return share_.free_bytes(); }
  const std::shared_ptr<Ledger>& ledger() override { return ledger_; }

  Stream& default_stream() override { return *inline_stream_; }
  std::unique_ptr<Stream> create_stream(const char* purpose) override {
    return make_queue_stream(purpose, {options_.timeline, purpose});
  }
  std::unique_ptr<Stream> wrap_stream(void* /*native*/) override {
    fail(SW_ERROR_ARGUMENT, "only a communicator on CUDA can wrap a cudaStream_t");
  }
  std::unique_ptr<Event> create_event() override { return make_host_event(); }

  void copy(const void* source, void* destination, std::size_t bytes, Stream& stream) override {
    launch(stream, [=](Workers& workers) { workers.copy(source, destination, bytes); });
  }
  void zero(void* destination, std::size_t bytes, Stream& stream) override {
    launch(stream, [=](Workers& workers) { workers.zero(destination, bytes); });
  }
  void convert(const Conversion& work, Stream& stream) override {
    launch(stream, [work](Workers& workers) { workers.convert(work); });
  }
  void sum_squares(std::span<const FloatSpan> values, double* result, Stream& stream) override {
    launch(stream, [spans = std::vector(values.begin(), values.end()), result](Workers& workers) {
      const std::vector<double> sums = workers.sum_squares(spans);
      auto blocks = sums.begin();
      *result = 0;
      for (const FloatSpan& span : spans) {
        const auto end = blocks + static_cast<std::ptrdiff_t>(ceil_div(span.count, kNormBlock));
        *result += std::accumulate(std::exchange(blocks, end), end, 0.0);
      }
    });
  }
  void fingerprint(std::span<const ByteSpan> spans, std::uint64_t* result,
                   Stream& stream) override {
    launch(stream, [list = std::vector(spans.begin(), spans.end()), result](Workers& workers) {
      *result = workers.fingerprint(list);
    });
  }
  void update(std::span<const UpdateSegment> segments, Stream& stream) override {
    if (stream.runs_inline()) return workers_->update(segments);
    launch(stream, [list = std::vector(segments.begin(), segments.end())](Workers& workers) {
      workers.update(list);
    });
  }

  Workers& workers() override { return *workers_; }

 private:
  // The stream may be another communicator's, and outlive this device.
  template <class Kernel>
  void launch(Stream& stream, Kernel kernel) {
    if (stream.runs_inline()) return kernel(*workers_);
    HostStream::of(stream).enqueue(
        [workers = workers_, queued = std::move(kernel)] { queued(*workers); }, {});
  }

  DeviceOptions options_;
  MachineShare share_;
  std::shared_ptr<Ledger> ledger_ = std::make_shared<Ledger>();
  std::shared_ptr<Workers> workers_;
  std::unique_ptr<Stream> inline_stream_;
};

}  // namespace

std::shared_ptr<Device> open_host_device(const DeviceOptions& options) {
  return std::make_shared<HostDevice>(options);
}

}  // namespace sw
