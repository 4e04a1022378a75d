#include "optimizer/loss_scale.hpp"

#include <algorithm>

namespace sw {

void LossScale::after_clean_step(const LossScaleRules& rules) {
  if (rules.window == 0) return;
  if (rules.consecutive_hysteresis) overflows = 0;
  if (++clean_steps < rules.window) return;
  *this = {std::min(scale * 2, kMaxLossScale), 0, 0};
}

bool LossScale::after_overflow(const LossScaleRules& rules) {
  if (rules.window == 0) return true;
  clean_steps = 0;
  if (overflows + 1 < rules.hysteresis) {
    ++overflows;
    return true;
  }
  if (scale <= rules.minimum) return false;
  scale = std::max(scale / 2, rules.minimum);
  return true;
}

}  // namespace sw
