#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "kernels/cpu/kernels.hpp"

namespace sw {

class MachineShare;
class ThreadPool;

// Refuses a number of threads that Workers can't have.
void check_threads(int threads);

// The CPU kernels, spread over the cores that a rank owns. Every call blocks, and the calling
// thread does its share. Several threads may call at once. Results don't depend on the number of
// threads.
class Workers {
 public:
  // `threads` counts the caller; SW_AUTO means this rank's share of the cores.
  Workers(int threads, const MachineShare& share);
  // For a rank that is alone on its machine.
  explicit Workers(int threads);
  ~Workers();

  [[nodiscard]] int threads() const;

  // Runs body(begin, end) over pieces of [0, count) that start at multiples of `grain`.
  void for_ranges(std::size_t count, std::size_t grain,
                  const std::function<void(std::size_t, std::size_t)>& body);

  // `chosen` is for a caller that knows of more work than this call's.
  void copy(const void* source, void* destination, std::size_t bytes,
            std::optional<cpu::Stores> chosen = {});
  void zero(void* destination, std::size_t bytes);
  void reduce(const cpu::Reduction& work, std::optional<cpu::Stores> chosen = {});
  void convert(const Conversion& work);
  // One sum for each block of each span, in order.
  std::vector<double> sum_squares(std::span<const FloatSpan> values);
  std::uint64_t fingerprint(std::span<const ByteSpan> spans);
  void update(std::span<const UpdateSegment> segments);

 private:
  // For a job that reads and writes this many bytes in all.
  [[nodiscard]] cpu::Stores stores_for(std::size_t bytes) const;
  [[nodiscard]] bool alone(std::size_t bytes) const;

  std::unique_ptr<ThreadPool> pool_;
  std::size_t cache_bytes_;
};

}  // namespace sw
