#include <algorithm>
#include <cmath>
#include <memory>
#include <nlohmann/json.hpp>

#include "programs/launchers.hpp"
#include "support/status.hpp"

extern "C" {
#include "examples/byte_lm/network.h"
}

namespace sw::test {
namespace {

nlohmann::json train(const std::string& flags, const std::vector<std::string>& paths = {},
                     const std::string& launcher = "") {
  const Output output = run_built(launcher, "byte_lm", "--json " + flags, paths);
  EXPECT_EQ(output.code, 0) << flags << ": " << output.err;
  return nlohmann::json::parse(output.out);
}

TEST(Demo, LossFallsOnTheDocumentation) {
  const auto result = train("--steps 20");
  EXPECT_NEAR(result["first_loss"], std::log(256.0), 0.1);
  EXPECT_LT(result["last_loss"], 4.5);
  EXPECT_GT(result["parameters"], 2'000'000);
}

TEST(Demo, LossFallsWithLionWhichKeepsOneMoment) {
  const auto result = train("--lion --steps 20 --offload 0.4");
  EXPECT_LT(result["last_loss"], 4.7);
  // Half of 12 bytes, and a copy of the offloaded weights. AdamW would take 2 more.
  EXPECT_NEAR(result["state_bytes_per_rank"].get<double>() / result["parameters"].get<double>(),
              6.8, 0.1);
}

TEST(Demo, WeightsAreTheSameAtEveryStageAndRatio) {
  const auto first = train("--ranks 3 --steps 2 --stage 1");
  for (const std::string flags : {"--stage 2", "--stage 3", "--stage 1 --offload 1"}) {
    EXPECT_EQ(train("--ranks 3 --steps 2 " + flags)["checksum"], first["checksum"]) << flags;
  }
  const auto split = train("--ranks 3 --steps 2 --offload 0.4");
  EXPECT_EQ(split["checksum"], first["checksum"]);
  EXPECT_GT(split["host_bytes_per_rank"], first["host_bytes_per_rank"]);
  EXPECT_NE(train("--ranks 3 --steps 1")["checksum"], first["checksum"]);
}

TEST(Demo, Stage1SendsAQuarterOfStage2sGradientsOverFourPasses) {
  const auto sent = [](const std::string& stage) -> std::int64_t {
    return train("--accumulate 4 --steps 1 --stage " + stage)["gradient_bytes_per_step"];
  };
  const std::int64_t deferred = sent("1");
  EXPECT_GT(deferred, 0);
  EXPECT_EQ(sent("2"), 4 * deferred);
}

TEST(Demo, Stage3HoldsItsShareAndMissesOnlyWhileLearningTheOrder) {
  const auto one = train("--ranks 4 --steps 1");
  const auto three = train("--ranks 4 --steps 3");
  EXPECT_NEAR(three["state_bytes_per_rank"].get<double>() / three["parameters"].get<double>(), 4,
              0.05);
  EXPECT_EQ(three["prefetch_misses"], one["prefetch_misses"]);
  EXPECT_GT(three["prefetch_hits"], one["prefetch_hits"]);
}

TEST(Demo, ResumingGivesTheSameBits) {
  const TemporaryFolder folder;
  const std::string checkpoint = folder / "a checkpoint";
  train("--steps 2 --offload 0.5 --save", {checkpoint});
  const auto resumed = train("--steps 2 --stage 2 --resume", {checkpoint});
  EXPECT_EQ(resumed["steps"], 4);
  EXPECT_EQ(resumed["checksum"], train("--steps 4")["checksum"]);
  EXPECT_EQ(train("--steps 1 --ranks 3 --resume", {checkpoint})["steps"], 3);
}

TEST(Demo, MpirunGivesTheSameBits) {
  const auto forked = train("--steps 2");
  for (const char* launcher : {kOpenMpi, kMpich}) {
    if (!is_installed(launcher)) GTEST_SKIP() << "not installed: " << launcher;
    EXPECT_EQ(train("--steps 2", {}, launcher)["checksum"], forked["checksum"]) << launcher;
  }
}

TEST(Demo, ForksRanksUnderALauncherOfOneTaskOnlyIfAsked) {
  const std::string shell = "env SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1";
  EXPECT_EQ(train("--steps 1", {}, shell)["ranks"], 1);
  EXPECT_EQ(train("--steps 1 --ranks 3", {}, shell)["ranks"], 3);
}

TEST(Demo, RefusesAWorldOfOneThatItsLaunchersTasksInherited) {
  const Output output =
      run_built("env RANK=0 WORLD_SIZE=1 SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2", "byte_lm", "");
  EXPECT_NE(output.code, 0);
  EXPECT_NE(output.err.find("unset RANK and WORLD_SIZE"), std::string::npos) << output.err;
}

TEST(Demo, LearnsAnyBytesHoweverFew) {
  const TemporaryFolder folder;
  for (const std::string& bytes : {std::string("x"), std::string("\0\xFF\xC3\xA9\r\n", 6)}) {
    write_file(folder / "text", bytes);
    const auto result = train("--ranks 1 --steps 4 --text", {folder / "text"});
    EXPECT_LT(result["last_loss"], result["first_loss"]);
  }
}

TEST(Demo, NamesWhatIsWrongWithItsInput) {
  const TemporaryFolder folder;
  write_file(folder / "empty", "");
  const auto expect_refusal = [](const std::vector<std::string>& words, const std::string& text) {
    const Output output = run_built("", "byte_lm", "--json", words);
    EXPECT_TRUE(output.code == 1 || output.code == 2) << output.code;
    EXPECT_EQ(output.out, "");
    EXPECT_CONTAINS(output.err, text);
  };
  expect_refusal({"--text", folder / "empty"}, "it is empty");
  expect_refusal({"--text", folder / "absent"}, "absent: No such file");
  expect_refusal({"--text", folder.path()}, "Is a directory");
  expect_refusal({"--resume", folder / "absent"}, "absent");
  for (const char* flags : {"--stage 4", "--ranks 0", "--steps 1x", "--accumulate -1", "--steps",
                            "--offload nan", "--offload 1.5", "--unknown", "stray"}) {
    expect_refusal(words_of(flags), words_of(flags)[0]);
  }
}

TEST(DemoNetwork, GradientsMatchFiniteDifferences) {
  using Tensors = std::vector<std::vector<float>>;
  Tensors weights(LAYERS * LAYER_TENSORS, std::vector<float>(MAX_TENSOR_ELEMENTS));
  Tensors gradients = weights;
  const auto of_layer = [](Tensors& all, int layer) {
    return std::array{all[2 * layer].data(), all[2 * layer + 1].data()};
  };
  const auto a = std::make_unique<activations>();
  for (int i = 0; i < BATCH * (CONTEXT + 1); ++i)
    a->input.samples[i % BATCH][i / BATCH] = i * i % 61;
  const auto loss = [&] {
    for (int i = 0; i < LAYERS; ++i) layer_forward(i, of_layer(weights, i).data(), a.get());
    return loss_forward(a.get(), 1);
  };
  for (int i = 0; i < 2 * LAYERS; ++i) initial_values(i / 2, i % 2, weights[i].data());
  const double before = loss();
  for (int i = LAYERS - 1; i >= 0; --i) {
    layer_backward(i, of_layer(weights, i).data(), a.get(), of_layer(gradients, i).data());
  }

  // A step against a tensor's gradient, of a length that should lower the loss by kDrop.
  constexpr double kDrop = 1e-4;
  for (const int tensor : {0, 1, 2, 3, 2 * LAYERS - 2, 2 * LAYERS - 1}) {
    const std::vector<float> kept = weights[tensor];
    const std::vector<float>& gradient = gradients[tensor];
    double squares = 0;
    for (const float value : gradient) squares += value * value;
    for (std::size_t i = 0; i < kept.size(); ++i) {
      weights[tensor][i] -= static_cast<float>(kDrop / squares * gradient[i]);
    }
    EXPECT_NEAR(before - loss(), kDrop, kDrop / 20) << "tensor " << tensor;
    weights[tensor] = kept;
  }
}

}  // namespace
}  // namespace sw::test
