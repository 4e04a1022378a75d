#pragma once

#include <cstdint>

namespace sw {

struct LossScaleRules {
  std::int64_t window = 0;  // Clean steps before the scale doubles; 0 fixes the scale.
  std::int64_t hysteresis = 1;
  bool consecutive_hysteresis = false;
  double minimum = 1;
};

struct LossScale {
  double scale = 1;
  std::int64_t clean_steps = 0;  // Since the scale last overflowed or doubled.
  std::int64_t overflows = 0;    // Forgiven so far.

  void after_clean_step(const LossScaleRules& rules);
  // False if the scale had to fall but is at its minimum.
  [[nodiscard]] bool after_overflow(const LossScaleRules& rules);
};

// Its reciprocal is still a normal fp32 number, with room for a clipping factor.
inline constexpr double kMaxLossScale = 0x1p64;

}  // namespace sw
