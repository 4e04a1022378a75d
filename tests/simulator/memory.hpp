// The simulator's memory: where it is, who may touch it, and what a piece of work did touch.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace sw::sim {

[[noreturn]] void violation(const std::string& text);

struct Region {
  static constexpr int kPinned = -1;
  std::uintptr_t begin = 0;
  std::uintptr_t end = 0;
  int device = kPinned;
};

// Device memory is mapped only while the simulator itself runs work, so host code faults on it.
class Memory {
 public:
  Memory();

  // Null if there is no room. It is full of NaN.
  void* allocate(std::size_t bytes, int device);
  bool pin(void* data, std::size_t bytes);
  // `data` must start a region of that kind.
  void release(void* data, bool pinned);

  // The region that holds `address`, or null for pageable memory.
  [[nodiscard]] const Region* find(const void* address) const;
  [[nodiscard]] std::size_t bytes_on(int device) const;
  [[nodiscard]] std::size_t count(bool pinned) const;

  void open();
  void close();

 private:
  std::uintptr_t arena_;
  std::uintptr_t high_water_;
  bool open_ = false;
  std::map<std::uintptr_t, Region> regions_;
};

struct Access {
  std::uintptr_t begin;
  std::uintptr_t end;
  bool write;
};
using Accesses = std::vector<Access>;

Access reads(const void* data, std::size_t bytes);
Access writes(const void* data, std::size_t bytes);

// The first place where one writes what the other touches, or 0.
std::uintptr_t first_conflict(const Accesses& first, const Accesses& second);

// Joins a kernel's many small accesses into ranges.
class AccessLog {
 public:
  // Returns whether it starts a new range.
  bool add(const Access& access);
  Accesses take();

 private:
  void merge();

  Accesses ranges_;
  std::array<std::uint32_t, 4096> by_end_{};  // A guess at the range that ends at an address.
  std::size_t merge_at_ = 1 << 16;
};

}  // namespace sw::sim
