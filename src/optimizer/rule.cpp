#include "optimizer/rule.hpp"

#include <array>
#include <cmath>

#include "base/error.hpp"
#include "base/hash.hpp"

namespace sw {

const char* name_of(Algorithm algorithm) {
  static constexpr std::array kNames{"AdamW", "Adam", "SGD", "SGD with momentum", "no update"};
  return kNames.at(static_cast<std::size_t>(algorithm));
}

void GroupSettings::check(std::optional<Algorithm> algorithm) const {
  const auto at_least_zero = [](double value, const char* name) {
    require(std::isfinite(value) && value >= 0, name, " is ", value,
            ", but must be finite and 0 or more");
  };
  const auto below_one = [](double value, const char* name) {
    require(value >= 0 && value < 1, name, " is ", value, ", but must be 0 or more and below 1");
  };
  at_least_zero(lr, "lr");
  at_least_zero(weight_decay, "weight_decay");
  at_least_zero(eps, "eps");
  at_least_zero(momentum, "momentum");
  below_one(beta1, "beta1");
  below_one(beta2, "beta2");
  require(std::isfinite(dampening), "dampening is ", dampening, ", but must be finite");
  if (!algorithm) return;
  require(momentum == 0 || algorithm == Algorithm::sgd_momentum, "momentum is ", momentum,
          ", but the optimizer was created as ", name_of(*algorithm), ", with no momentum buffer");
  require(!nesterov || (momentum > 0 && dampening == 0),
          "nesterov needs a momentum and no dampening");
}

std::uint64_t GroupSettings::digest(std::uint64_t seed) const {
  return hash_value(std::array{lr, weight_decay, beta1, beta2, eps, momentum, dampening,
                               nesterov ? 1.0 : 0.0, maximize ? 1.0 : 0.0},
                    seed);
}

UpdateCoefficients coefficients_for(Algorithm algorithm, const GroupSettings& group,
                                    std::int64_t step, double gradient_scale) {
  const auto narrow = [](double value) { return static_cast<float>(value); };
  UpdateCoefficients c;
  c.gradient_scale = narrow(group.maximize ? -gradient_scale : gradient_scale);
  if (algorithm == Algorithm::adamw) {
    c.decay_factor = narrow(1 - group.lr * group.weight_decay);
  } else {
    c.coupled_decay = narrow(group.weight_decay);
  }
  if (moments_of(algorithm) == 2) {
    const auto steps = static_cast<double>(step);
    c.rule = UpdateRule::adam;
    c.step_size = narrow(group.lr / (1 - std::pow(group.beta1, steps)));
    c.one_minus_beta1 = narrow(1 - group.beta1);
    c.beta2 = narrow(group.beta2);
    c.one_minus_beta2 = narrow(1 - group.beta2);
    c.inverse_sqrt_bias2 = narrow(1 / std::sqrt(1 - std::pow(group.beta2, steps)));
    c.eps = narrow(group.eps);
  } else {
    c.rule = UpdateRule::sgd;
    c.step_size = narrow(group.lr);
    c.momentum = narrow(group.momentum);
    c.one_minus_dampening = step == 1 ? 1 : narrow(1 - group.dampening);
    c.nesterov = group.nesterov;
  }
  return c;
}

}  // namespace sw
