#include "comm/transports/nccl/in_flight_calls.hpp"

namespace sw::nccl {

void InFlightCalls::begin(const Signature& call) {
  const std::lock_guard lock(mutex_);
  if (entries_.empty()) oldest_since_ = Clock::now();
  entries_.emplace_back().call.assign(call);
}

void InFlightCalls::launched(Stream* stream) {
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
    latest_ = nullptr;  // It may point to `end`, which is destroyed if record() throws.
    stream->record(*end);
    latest_ = end.get();
  }
  const std::lock_guard lock(mutex_);
  entries_.back().end = std::move(end);
  entries_.back().launched = true;
}

bool InFlightCalls::retire_oldest() {
  Event* end = nullptr;
  {
    const std::lock_guard lock(mutex_);
    if (entries_.empty() || !entries_.front().launched) return false;
    end = entries_.front().end.get();
  }
  if (end != nullptr && !end->done()) return false;
  const std::lock_guard lock(mutex_);
  if (end != nullptr) spare_events_.push_back(std::move(entries_.front().end));
  entries_.pop_front();
  oldest_since_ = Clock::now();
  return true;
}

bool InFlightCalls::idle() noexcept {
  const std::lock_guard retiring(retiring_);
  try {
    while (retire_oldest()) {
    }
  } catch (const std::exception&) {
    return !gpu_->abandoned();  // Otherwise the context has failed, and runs nothing any more.
  }
  const std::lock_guard lock(mutex_);
  return entries_.empty();
}

std::uint64_t InFlightCalls::messages() {
  if (idle()) return 0;
  const std::lock_guard lock(mutex_);
  std::uint64_t count = 0;
  for (const Entry& entry : entries_) count += entry.call.is_message() ? entry.call.members : 0;
  return count;
}

std::optional<InFlightCalls::Oldest> InFlightCalls::oldest() const {
  const std::lock_guard lock(mutex_);
  if (entries_.empty()) return std::nullopt;
  return Oldest{entries_.front().call,
                std::chrono::duration<double>(Clock::now() - oldest_since_).count()};
}

}  // namespace sw::nccl
