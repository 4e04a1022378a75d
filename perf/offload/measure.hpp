// What the tables of offload_perf share.
#pragma once

#include <functional>
#include <vector>

#include "api/boundary.hpp"

namespace sw::perf {

struct Bench {
  sw_comm* handle = nullptr;
  std::size_t elements = 100'000'000;
  int stage = 3;
  int rounds = 7;
  std::vector<double> ratios{0, 0.25, 0.5, 0.75, 1};
  std::string disk_path = ".";

  [[nodiscard]] Communicator& comm() const { return *handle->comm; }
  [[nodiscard]] Device& device() const { return comm().device(); }
  void synchronize() const { comm().synchronize(device().default_stream()); }
  // A tenth, three tenths and all of the elements.
  [[nodiscard]] std::vector<std::size_t> sizes() const;
};

void ok(sw_status status);

struct Timed {
  std::function<void()> work;
  std::function<void()> before = nullptr;  // Not timed.
};

// Each one's median seconds, after a round to warm up. They take turns, so that a slow spell of the
// machine hits all alike.
std::vector<double> median_seconds(const Bench& bench, const std::vector<Timed>& contenders);

// `count` floats of ordinary size.
Buffer filled(const Bench& bench, std::size_t count, Tier tier);

// AdamW's arrays for bf16 weights.
class AdamArrays {
 public:
  AdamArrays(const Bench& bench, std::size_t count, Tier tier);

  [[nodiscard]] UpdateSegment segment(bool with_bf16) const;
  [[nodiscard]] FloatSpan gradients() const { return {segment(false).gradient, count_}; }

 private:
  std::size_t count_;
  Buffer weight_, gradient_, moment1_, moment2_, rounded_;
};

// Reads a file of `bytes` in `disk_path` and writes it back, with direct I/O on `threads` threads.
Timed plain_disk_work(const Bench& bench, std::size_t bytes, int threads);

// Each prints one table.
void print_update(const Bench& bench);
void print_staging(const Bench& bench);
void print_ratios(const Bench& bench);
void print_scaling(const Bench& bench);
void print_disk(const Bench& bench);

}  // namespace sw::perf
