#include "conformance/reference.hpp"

#include <algorithm>
#include <cmath>

namespace sw::test {

// It keeps its sign and outweighs the weights, because Adam magnifies a gradient near zero.
float gradient_noise(int rank, int pass, int64_t index) {
  const float size =
      1 + unit_noise(index * 1000 + int64_t{rank} * kNoiseCycle + pass % kNoiseCycle + 1);
  return index % 3 == 0 ? -size : size;
}

Reference::Reference(Net net, const sw_optimizer_config& config, int world_size)
    : net_(std::move(net)), config_(config), world_size_(world_size) {
  for (int tensor = 0; tensor < net_.size(); ++tensor) {
    const Floats start = initial_weights(tensor, net_.at(tensor).count);
    const std::vector<double> zeros(start.size());
    tensors_.push_back({{start.begin(), start.end()}, zeros, zeros, zeros});
  }
}

void Reference::set_group(int group, const sw_group_settings& settings) {
  groups_.resize(std::max<std::size_t>(groups_.size(), group + 1));
  groups_[group] = settings;
}

void Reference::accumulate(int pass, const std::function<bool(int rank, int tensor)>& gives) {
  const std::vector<int64_t> offsets = net_.offsets();
  for (int tensor = 0; tensor < net_.size(); ++tensor) {
    Tensor& ref = tensors_[tensor];
    for (int rank = 0; rank < world_size_; ++rank) {
      if (!gives(rank, tensor)) continue;
      ref.used = true;
      for (int64_t i = 0; i < net_.at(tensor).count; ++i) {
        const double weight = round_to(net_.at(tensor).dtype, static_cast<float>(ref.weight[i]));
        ref.gradient[i] +=
            (2 * weight + gradient_noise(rank, pass, offsets[tensor] + i)) / world_size_;
      }
    }
  }
}

double Reference::step(double loss_scale) {
  double squares = 0;
  for (const Tensor& ref : tensors_) {
    for (const double g : ref.gradient) squares += g * g;
  }
  const double norm = std::sqrt(squares) / loss_scale;
  const double clip = config_.clip_norm > 0 ? std::min(1.0, config_.clip_norm / (norm + 1e-6)) : 1;
  for (int tensor = 0; tensor < net_.size(); ++tensor) {
    Tensor& ref = tensors_[tensor];
    if (!std::exchange(ref.used, false)) continue;
    const sw_group_settings& s = groups_[net_.at(tensor).group];
    ++ref.steps;
    for (std::size_t i = 0; i < ref.weight.size(); ++i) {
      double& w = ref.weight[i];
      double& m = ref.moment1[i];
      double& v = ref.moment2[i];
      double g = std::exchange(ref.gradient[i], 0) * clip / loss_scale * (s.maximize != 0 ? -1 : 1);
      if (config_.algorithm == SW_ADAMW) {
        w *= 1 - s.lr * s.weight_decay;
      } else {
        g += s.weight_decay * w;
      }
      if (config_.algorithm == SW_ADAMW || config_.algorithm == SW_ADAM) {
        m = s.beta1 * m + (1 - s.beta1) * g;
        v = s.beta2 * v + (1 - s.beta2) * g * g;
        g = m / (1 - std::pow(s.beta1, ref.steps)) /
            (std::sqrt(v / (1 - std::pow(s.beta2, ref.steps))) + s.eps);
      } else if (s.momentum != 0) {
        m = ref.steps == 1 ? g : s.momentum * m + (1 - s.dampening) * g;
        g = s.nesterov != 0 ? g + s.momentum * m : m;
      }
      w -= s.lr * g;
    }
  }
  return norm;
}

}  // namespace sw::test
