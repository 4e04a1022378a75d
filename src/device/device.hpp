// The seam between the engine and the hardware. Everything above it is written once.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "base/trace.hpp"
#include "device/memory.hpp"
#include "kernels/work.hpp"

namespace sw {

class MachineShare;
class Workers;

// A mark in a stream's work. One that was never recorded counts as done. It may be recorded again,
// or destroyed, while streams still wait for an earlier record.
class Event {
 public:
  virtual ~Event() = default;
  // Throws the error of marked work that failed.
  virtual bool done() = 0;
  // Waits for about `seconds` at most, and returns done().
  virtual bool wait_for(double seconds) = 0;
};

// Work in order. A failure is sticky: later work is dropped, and events carry the error to whoever
// waits. Destroying a stream that the device made waits for its work, and never throws.
class Stream {
 public:
  virtual ~Stream() = default;
  // Whether work has ended, or thrown, by the time it is enqueued: there is nothing to wait for.
  [[nodiscard]] virtual bool runs_inline() const { return false; }
  virtual void record(Event& event) = 0;
  virtual void wait(Event& event) = 0;
  // Brackets work for the trace and for NVTX. `category` is a literal. Ranges nest.
  virtual void begin_range(const char* category, std::string_view name) = 0;
  virtual void end_range() noexcept = 0;
};

class StreamRange {
 public:
  StreamRange(Stream& stream, const char* category, std::string_view name) : stream_(stream) {
    stream.begin_range(category, name);
  }
  StreamRange(const StreamRange&) = delete;
  StreamRange& operator=(const StreamRange&) = delete;
  ~StreamRange() { stream_.end_range(); }

 private:
  Stream& stream_;
};

enum class DeviceKind : std::int32_t { host, cuda };

struct DeviceOptions {
  DeviceKind kind = DeviceKind::host;
  int index = -1;    // Negative: the local rank, modulo the number of devices.
  int threads = -1;  // Negative: this rank's share of the cores.
  int local_rank = 0;
  std::shared_ptr<const MachineShare> share{};  // Null: the rank is alone on its machine.
  std::shared_ptr<trace::Timeline> timeline{};  // Null unless the rank is traced.
};

// Calls may come from any thread. Spans are copied before a call returns; the memory that they
// point to is used in stream order.
class Device {
 public:
  virtual ~Device() = default;

  [[nodiscard]] virtual DeviceKind kind() const = 0;
  [[nodiscard]] virtual int index() const = 0;

  // Memory that no peer reads, with undefined content, counted in the ledger. The host tier is
  // pinned where that is allowed. Zero bytes give an empty buffer. Work on it must end before it is
  // freed.
  virtual Buffer allocate(std::size_t bytes, Tier tier) = 0;
  // What this rank could still allocate in `tier`.
  virtual std::size_t available_bytes(Tier tier) = 0;
  virtual const std::shared_ptr<Ledger>& ledger() = 0;
  // Refuses a caller's pointer that kernels and collectives would fault on, such as host memory.
  virtual void require_reachable(const void* /*data*/, const char* /*name*/) {}

  // Stands for the C API's null stream. On the host it runs work at once, on the calling thread,
  // and its failures are thrown instead of sticking. On CUDA it is the legacy default stream.
  virtual Stream& default_stream() = 0;
  virtual std::unique_ptr<Stream> create_stream(const char* purpose) = 0;
  virtual std::unique_ptr<Stream> wrap_stream(void* native) = 0;
  virtual std::unique_ptr<Event> create_event() = 0;

  // Either side may be device, pinned or pageable memory.
  virtual void copy(const void* source, void* destination, std::size_t bytes, Stream& stream) = 0;
  // As copy, from one type to another. It neither adds nor refines, and allocates nothing.
  virtual void copy_converting(const Conversion& work, Stream& stream) { convert(work, stream); }

  // These work on the device tier.
  virtual void zero(void* destination, std::size_t bytes, Stream& stream) = 0;
  virtual void convert(const Conversion& work, Stream& stream) = 0;
  // The conversions touch different memory, so they may run in any order.
  virtual void convert_all(std::span<const Conversion> works, Stream& stream) {
    for (const Conversion& work : works) convert(work, stream);
  }
  // `result` is in the host tier. On the host a span's sum is its blocks' sums, added in order from
  // zero, and the spans' sums are added in the same way.
  virtual void sum_squares(std::span<const FloatSpan> values, double* result, Stream& stream) = 0;
  // A hash of the spans' bytes, with `result` in host memory. It compares spans of the same sizes
  // and the same alignment modulo 16 bytes, on devices of one kind.
  virtual void fingerprint(std::span<const ByteSpan> spans, std::uint64_t* result,
                           Stream& stream) = 0;
  virtual void update(std::span<const UpdateSegment> segments, Stream& stream) = 0;

  // This rank's CPU threads, for the host tier.
  virtual Workers& workers() = 0;
};

// Says what is missing if the device can't be had.
std::shared_ptr<Device> open_device(const DeviceOptions& options);

}  // namespace sw
