#pragma once

#include <list>
#include <memory>
#include <mutex>
#include <string>

#include "device/cuda/cuda_stream.hpp"

namespace sw::cuda {

// Puts ranges on a rank's timeline at the times when the GPU ran them. Two timing events bracket
// each, and are read once they have passed: tracing never waits for the GPU. Any thread.
class StreamTimer {
 public:
  StreamTimer(std::shared_ptr<Gpu> gpu, std::shared_ptr<trace::Timeline> timeline);
  StreamTimer(const StreamTimer&) = delete;
  StreamTimer& operator=(const StreamTimer&) = delete;
  ~StreamTimer() { flush(); }

  trace::Track add_track(const char* purpose) { return {timeline_, purpose}; }

  void begin(Stream& stream, const trace::Track& track, const char* category,
             std::string_view name);
  void end(Stream& stream) noexcept;
  // Writes the ranges that the GPU has finished.
  void flush() noexcept;

 private:
  using Mark = std::unique_ptr<CudaEvent>;
  struct Range {
    const Stream* stream;
    trace::Track track;
    const char* category;
    std::string name;
    Mark start;
    Mark stop;
  };

  Mark mark(Stream& stream);
  std::int64_t nanoseconds_between(const Mark& first, const Mark& second);

  std::shared_ptr<Gpu> gpu_;
  std::shared_ptr<trace::Timeline> timeline_;
  std::mutex mutex_;
  Mark anchor_;  // An event whose time on the host's clock is known.
  std::int64_t anchor_time_ = 0;
  std::list<Range> open_;
  std::list<Range> closed_;
};

}  // namespace sw::cuda
