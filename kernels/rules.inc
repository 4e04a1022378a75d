// The update rules of work.hpp over a Math: one float, or a vector of them. A compiler inlines
// vector operations only into code of the same target, so each target includes this file anew,
// inside its own namespace.

template <class Math, class Value = typename Math::Value>
SW_ELEMENT Value effective_gradient(const UpdateCoefficients& c, Value gradient, Value weight) {
  const Value scaled = Math::mul(gradient, Math::splat(c.gradient_scale));
  // An infinite weight, such as a mask, must not turn into NaN through a decay of zero.
  if (c.coupled_decay == 0) return scaled;
  return Math::fma(Math::splat(c.coupled_decay), weight, scaled);
}

template <class Math, class Value = typename Math::Value>
SW_ELEMENT void adam(const UpdateCoefficients& c, Value gradient, Value& weight, Value& moment1,
                     Value& moment2) {
  const Value g = effective_gradient<Math>(c, gradient, weight);
  moment1 = Math::fma(Math::sub(g, moment1), Math::splat(c.one_minus_beta1), moment1);
  moment2 = Math::fma(Math::mul(g, Math::splat(c.one_minus_beta2)), g,
                      Math::mul(moment2, Math::splat(c.beta2)));
  const Value denominator =
      Math::fma(Math::sqrt(moment2), Math::splat(c.inverse_sqrt_bias2), Math::splat(c.eps));
  weight = Math::fma(Math::splat(-c.step_size), Math::div(moment1, denominator),
                     Math::mul(weight, Math::splat(c.decay_factor)));
}

template <class Math, class Value = typename Math::Value>
SW_ELEMENT void sgd(const UpdateCoefficients& c, Value gradient, Value& weight) {
  const Value g = effective_gradient<Math>(c, gradient, weight);
  weight = Math::fma(Math::splat(-c.step_size), g, weight);
}

template <class Math, class Value = typename Math::Value>
SW_ELEMENT void sgd_momentum(const UpdateCoefficients& c, Value gradient, Value& weight,
                             Value& moment1) {
  const Value g = effective_gradient<Math>(c, gradient, weight);
  const Value momentum = Math::splat(c.momentum);
  moment1 = Math::fma(g, Math::splat(c.one_minus_dampening), Math::mul(moment1, momentum));
  const Value direction = c.nesterov ? Math::fma(momentum, moment1, g) : moment1;
  weight = Math::fma(Math::splat(-c.step_size), direction, weight);
}
