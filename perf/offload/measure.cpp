#include "perf/offload/measure.hpp"

#include <algorithm>
#include <chrono>
#include <random>

namespace sw::perf {

std::vector<std::size_t> Bench::sizes() const {
  return {elements / 10, elements / 10 * 3, elements};
}

void ok(sw_status status) {
  if (status != SW_OK) fail(status, sw_last_error());
}

std::vector<double> median_seconds(const Bench& bench, const std::vector<Timed>& contenders) {
  using Clock = std::chrono::steady_clock;
  std::vector<std::vector<double>> samples(contenders.size());
  for (int round = 0; round <= bench.rounds; ++round) {
    for (std::size_t i = 0; i < contenders.size(); ++i) {
      if (contenders[i].before) contenders[i].before();
      bench.synchronize();
      const Clock::time_point start = Clock::now();
      contenders[i].work();
      bench.synchronize();
      const std::chrono::duration<double> taken = Clock::now() - start;
      if (round > 0) samples[i].push_back(taken.count());
    }
  }
  std::vector<double> medians;
  for (std::vector<double>& seconds : samples) {
    std::sort(seconds.begin(), seconds.end());
    medians.push_back(seconds[seconds.size() / 2]);
  }
  return medians;
}

Buffer filled(const Bench& bench, std::size_t count, Tier tier) {
  std::vector<float> pattern(std::min<std::size_t>(count, 1 << 18));
  std::minstd_rand engine;
  std::uniform_real_distribution<float> uniform(0.01F, 1);
  for (float& value : pattern) value = uniform(engine);
  Device& device = bench.device();
  Buffer buffer = device.allocate(count * sizeof(float), tier);
  for (std::size_t at = 0; at < count; at += pattern.size()) {
    device.copy(pattern.data(), buffer.data() + at * sizeof(float),
                std::min(pattern.size(), count - at) * sizeof(float), device.default_stream());
  }
  bench.synchronize();
  return buffer;
}

AdamArrays::AdamArrays(const Bench& bench, std::size_t count, Tier tier)
    : count_(count),
      weight_(filled(bench, count, tier)),
      gradient_(filled(bench, count, tier)),
      moment1_(filled(bench, count, tier)),
      moment2_(filled(bench, count, tier)),
      rounded_(filled(bench, ceil_div(count, 2), tier)) {}

UpdateSegment AdamArrays::segment(bool with_bf16) const {
  const auto floats = [](const Buffer& buffer) { return reinterpret_cast<float*>(buffer.data()); };
  return {.weight = floats(weight_),
          .gradient = floats(gradient_),
          .moment1 = floats(moment1_),
          .moment2 = floats(moment2_),
          .rounded = with_bf16 ? rounded_.data() : nullptr,
          .count = count_,
          .coefficients = {.gradient_scale = 0.5F,
                           .step_size = 1e-3F,
                           .decay_factor = 0.99999F,
                           .one_minus_beta1 = 0.1F,
                           .beta2 = 0.999F,
                           .one_minus_beta2 = 0.001F,
                           .eps = 1e-8F}};
}

}  // namespace sw::perf
