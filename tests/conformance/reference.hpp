// What one unsharded process computes, in fp64, from the gradients that a Trainer gives.
#pragma once

#include "conformance/models.hpp"

namespace sw::test {

// The part of a gradient that depends on rank and pass. It repeats after this many passes.
inline constexpr int kNoiseCycle = 4;
float gradient_noise(int rank, int pass, int64_t index);

class Reference {
 public:
  Reference(Net net, const sw_optimizer_config& config, int world_size);

  void set_group(int group, const sw_group_settings& settings);
  void accumulate(int pass, const std::function<bool(int rank, int tensor)>& gives);
  // Returns the gradients' norm.
  double step(double loss_scale);

  [[nodiscard]] const std::vector<double>& weights(int tensor) const {
    return tensors_.at(tensor).weight;
  }
  [[nodiscard]] int steps(int tensor) const { return tensors_.at(tensor).steps; }

 private:
  struct Tensor {
    std::vector<double> weight, gradient, moment1, moment2;
    int steps = 0;
    bool used = false;
  };

  Net net_;
  sw_optimizer_config config_;
  int world_size_;
  std::vector<Tensor> tensors_;
  std::vector<sw_group_settings> groups_;
};

}  // namespace sw::test
