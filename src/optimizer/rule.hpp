// The update rules, as the coefficients that the kernels take.
#pragma once

#include <array>
#include <optional>

#include "kernels/work.hpp"

namespace sw {

// The values are those of the C API.
enum class Algorithm : std::int32_t { adamw, adam, sgd, sgd_momentum, none };

const char* name_of(Algorithm algorithm);

// The names of the slots that a rule keeps: the first moments_of() of these.
inline constexpr std::array kMoments{"moment1", "moment2"};

constexpr std::size_t moments_of(Algorithm algorithm) {
  if (algorithm == Algorithm::adamw || algorithm == Algorithm::adam) return 2;
  return algorithm == Algorithm::sgd_momentum ? 1 : 0;
}

struct GroupSettings {
  double lr = 1e-3;
  double weight_decay = 0;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double momentum = 0;
  double dampening = 0;
  bool nesterov = false;
  bool maximize = false;

  // Refuses what PyTorch refuses, and what `algorithm` has no state for. A caller's rule has none.
  void check(std::optional<Algorithm> algorithm) const;
  // Folds the settings into a running hash.
  [[nodiscard]] std::uint64_t digest(std::uint64_t seed) const;
};

// For a tensor's update number `step`, counted from 1.
UpdateCoefficients coefficients_for(Algorithm algorithm, const GroupSettings& group,
                                    std::int64_t step, double gradient_scale);

}  // namespace sw
