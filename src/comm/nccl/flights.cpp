#include "comm/nccl/flights.hpp"

namespace sw::nccl {

void Flights::begin(const Signature& call) {
  const std::lock_guard lock(mutex_);
  if (flights_.empty()) oldest_since_ = Clock::now();
  flights_.emplace_back().call.assign(call);
}

void Flights::launched(Stream* stream) {
  std::unique_ptr<cuda::CudaEvent> end;
  if (stream != nullptr) {
    {
      const std::lock_guard lock(mutex_);
      if (!spare_events_.empty()) {
        end = std::move(spare_events_.back());
        spare_events_.pop_back();
      }
    }
    if (!end) end = std::make_unique<cuda::CudaEvent>(gpu_);
    latest_ = nullptr;  // It may be this very event, which a failure below destroys.
    stream->record(*end);
    latest_ = end.get();
  }
  const std::lock_guard lock(mutex_);
  flights_.back().end = std::move(end);
  flights_.back().launched = true;
}

bool Flights::retire_oldest() {
  Event* end = nullptr;
  {
    const std::lock_guard lock(mutex_);
    if (flights_.empty() || !flights_.front().launched) return false;
    end = flights_.front().end.get();
  }
  if (end != nullptr && !end->done()) return false;
  const std::lock_guard lock(mutex_);
  if (end != nullptr) spare_events_.push_back(std::move(flights_.front().end));
  flights_.pop_front();
  oldest_since_ = Clock::now();
  return true;
}

bool Flights::idle() noexcept {
  const std::lock_guard retiring(retiring_);
  try {
    while (retire_oldest()) {
    }
  } catch (const std::exception&) {
    return !gpu_->abandoned();  // Otherwise the context has failed, and runs nothing any more.
  }
  const std::lock_guard lock(mutex_);
  return flights_.empty();
}

std::optional<Flights::Oldest> Flights::oldest() const {
  const std::lock_guard lock(mutex_);
  if (flights_.empty()) return std::nullopt;
  return Oldest{flights_.front().call,
                std::chrono::duration<double>(Clock::now() - oldest_since_).count()};
}

}  // namespace sw::nccl
