#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <functional>
#include <utility>

#include "base/dtype.hpp"

namespace sw {

inline constexpr std::size_t kBufferAlignment = 256;

template <class T>
struct PerTier {
  T device{};
  T host{};

  T& operator[](Tier tier) { return tier == Tier::device ? device : host; }
  const T& operator[](Tier tier) const { return tier == Tier::device ? device : host; }
};

inline constexpr std::array kTiers{Tier::device, Tier::host};

// Owns one allocation. Its deleter keeps alive whatever freeing needs, so a buffer may outlive the
// device or communicator that made it.
class Buffer {
 public:
  Buffer() = default;
  Buffer(void* data, std::size_t bytes, std::function<void()> deleter)
      : data_(static_cast<std::byte*>(data)), bytes_(bytes), deleter_(std::move(deleter)) {}
  Buffer(Buffer&& other) noexcept { swap(other); }
  Buffer& operator=(Buffer&& other) noexcept {
    Buffer(std::move(other)).swap(*this);
    return *this;
  }
  ~Buffer() {
    if (deleter_) deleter_();
  }

  [[nodiscard]] std::byte* data() const { return data_; }
  [[nodiscard]] std::size_t size() const { return bytes_; }

 private:
  void swap(Buffer& other) noexcept {
    std::swap(data_, other.data_);
    std::swap(bytes_, other.bytes_);
    deleter_.swap(other.deleter_);
  }

  std::byte* data_ = nullptr;
  std::size_t bytes_ = 0;
  std::function<void()> deleter_;
};

// Bytes in use and their peak.
class Gauge {
 public:
  void add(std::size_t bytes) {
    const std::size_t now = in_use_ += bytes;
    std::size_t seen = peak_;
    while (seen < now && !peak_.compare_exchange_weak(seen, now)) {
    }
  }
  void subtract(std::size_t bytes) { in_use_ -= bytes; }
  [[nodiscard]] std::size_t in_use() const { return in_use_; }
  [[nodiscard]] std::size_t peak() const { return peak_; }

 private:
  std::atomic<std::size_t> in_use_{0};
  std::atomic<std::size_t> peak_{0};
};

// The bytes that were asked for, per tier.
class Ledger {
 public:
  Gauge& operator[](Tier tier) { return tiers_.at(static_cast<std::size_t>(tier)); }
  // The host tier's whole pages: those that are pinned, and those for which pinning was denied.
  Gauge& pinned() { return pinned_; }
  Gauge& pageable() { return pageable_; }

 private:
  std::array<Gauge, 2> tiers_;
  Gauge pinned_;
  Gauge pageable_;
};

}  // namespace sw
