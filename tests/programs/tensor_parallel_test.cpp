#include <array>
#include <cmath>

#include "programs/launchers.hpp"
#include "support/status.hpp"

namespace sw::test {
namespace {

// The example's model, uncut and in fp64: 8 x 3 weights up, 8 down, and the bias.
using Uncut = std::array<double, 33>;

double example_noise(int key) { return key * key % 101 / 50.0 - 1; }

double uncut_loss(const Uncut& w, int step) {
  double loss = 0;
  for (int sample = 16 * step; sample < 16 * (step + 1); ++sample) {
    const auto x = [&](int i) { return example_noise(3 * sample + i); };
    double error = w[32] - (2 * x(0) - x(1) + 1);
    for (int h = 0; h < 8; ++h) {
      error += w[24 + h] * std::tanh(w[3 * h] * x(0) + w[3 * h + 1] * x(1) + w[3 * h + 2] * x(2));
    }
    loss += error * error / 16;
  }
  return loss;
}

// Takes a clipped step along central differences, and returns their norm.
double uncut_step(Uncut& w, int step) {
  Uncut gradient{};
  double squares = 0;
  for (std::size_t i = 0; i < w.size(); ++i) {
    Uncut above = w;
    Uncut below = w;
    above[i] += 1e-6;
    below[i] -= 1e-6;
    gradient[i] = (uncut_loss(above, step) - uncut_loss(below, step)) / 2e-6;
    squares += gradient[i] * gradient[i];
  }
  const double norm = std::sqrt(squares);
  for (std::size_t i = 0; i < w.size(); ++i) w[i] -= 0.2 * gradient[i] / std::max(norm, 1.0);
  return norm;
}

TEST(TensorParallelExample, HasTheLossAndNormOfOneProcessAlsoAfterResuming) {
  const TemporaryFolder folder;
  std::string lines;
  for (int run = 0; run < 2; ++run) {
    const Output output = run_built("", "tensor_parallel", "", {folder / "checkpoint"});
    ASSERT_EQ(output.code, 0) << output.err;
    lines += output.out;
  }
  Uncut w{};
  for (int i = 0; i < 32; ++i) w[i] = example_noise(i < 24 ? 20 + i : 70 + i - 24) / 2;
  const std::vector<std::string> words = words_of(lines);
  ASSERT_EQ(words.size(), 40U * 6);
  int clipped = 0;
  for (int step = 0; step < 40; ++step) {
    EXPECT_NEAR(std::stod(words[6 * step + 3]), uncut_loss(w, step), 2e-5) << step;
    const double norm = uncut_step(w, step);
    EXPECT_NEAR(std::stod(words[6 * step + 5]), norm, 2e-5) << step;
    clipped += norm > 1 ? 1 : 0;
  }
  EXPECT_GT(clipped, 2);
  EXPECT_LT(uncut_loss(w, 0), std::stod(words[3]) / 10);
}

}  // namespace
}  // namespace sw::test
