#include "device/cuda/stream_timer.hpp"

#include <algorithm>
#include <cmath>

#include "base/log.hpp"

namespace sw::cuda {

StreamTimer::StreamTimer(std::shared_ptr<Gpu> gpu, std::shared_ptr<trace::Timeline> timeline)
    : gpu_(std::move(gpu)), timeline_(std::move(timeline)) {
  {
    CudaStream idle(gpu_, nullptr, "clock");
    anchor_ = mark(idle);
  }  // Its destructor has waited for the mark.
  anchor_time_ = trace::now();
}

StreamTimer::Mark StreamTimer::mark(Stream& stream) {
  auto event = std::make_unique<CudaEvent>(gpu_, cudaEventDefault);
  stream.record(*event);
  return event;
}

std::int64_t StreamTimer::nanoseconds_between(const Mark& first, const Mark& second) {
  const Gpu::Scope scope(*gpu_);
  float milliseconds = 0;
  gpu_->check(cudaEventElapsedTime(&milliseconds, first->native(), second->native()),
              "cudaEventElapsedTime");
  return std::llround(milliseconds * 1e6);
}

void StreamTimer::begin(Stream& stream, const trace::Track& track, const char* category,
                        std::string_view name) {
  const std::lock_guard lock(mutex_);
  open_.push_front({&stream, track, category, std::string(name), mark(stream), nullptr});
}

void StreamTimer::end(Stream& stream) noexcept {
  try {
    const std::lock_guard lock(mutex_);
    const auto innermost = std::ranges::find(open_, &stream, &Range::stream);
    if (innermost == open_.end()) return;
    Range range = std::move(*innermost);
    open_.erase(innermost);
    range.stop = mark(stream);
    closed_.push_back(std::move(range));
  } catch (const std::exception& error) {
    log_debug("a range is missing from the trace: ", error.what());
  }
  flush();
}

void StreamTimer::flush() noexcept {
  // CUDA gives intervals as floats, which lose their microseconds after a few seconds.
  constexpr std::int64_t kAnchorLifetime = 1'000'000'000;
  const std::lock_guard lock(mutex_);
  try {
    for (; !closed_.empty() && closed_.front().stop->done(); closed_.pop_front()) {
      Range& range = closed_.front();
      const std::int64_t start = anchor_time_ + nanoseconds_between(anchor_, range.start);
      const std::int64_t stop = anchor_time_ + nanoseconds_between(anchor_, range.stop);
      range.track.span(range.category, range.name, start, stop);
      if (stop - anchor_time_ > kAnchorLifetime) {
        anchor_ = std::move(range.stop);
        anchor_time_ = stop;
      }
    }
  } catch (const std::exception& error) {
    log_debug("ranges are missing from the trace: ", error.what());
    closed_.clear();
  }
}

}  // namespace sw::cuda
