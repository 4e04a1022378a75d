#include "optimizer/plan.hpp"

#include <shardwire/optimizer.h>

#include "support/status.hpp"

namespace sw::test {
namespace {

constexpr int64_t kBlock = int64_t{1} << 27;
constexpr int64_t kParameters = 48 * kBlock;

// 6.4 billion bf16 parameters on 8 ranks.
sw_memory_plan plan_for(int stage, double ratio, int64_t device_limit = SW_AUTO,
                        sw_dtype wire = SW_FLOAT32) {
  sw_model* model = nullptr;
  ok(sw_model_create(SW_AUTO, &model));
  for (int32_t block = 0, id = 0; block < 48; ++block) {
    const std::string name = std::to_string(block);
    ok(sw_model_add_unit(model, name.c_str(), 0, &id));
    ok(sw_model_add_tensor(model, block, name.c_str(), SW_BFLOAT16, &kBlock, 1, 0, &id));
  }
  sw_optimizer_config config;
  ok(sw_optimizer_config_init(&config, sizeof config));
  config.stage = stage;
  config.reduce_dtype = wire;
  config.offload_ratio = ratio;
  config.device_limit_bytes = device_limit;
  sw_memory_plan plan{};
  ok(sw_plan_memory(model, &config, 8, &plan, sizeof plan));
  ok(sw_model_destroy(model));
  return plan;
}

TEST(Plan, EachStageShardsWhatItShould) {
  EXPECT_EQ(plan_for(1, 0).state_bytes, kParameters * (2 + 4 + 16 / 8));
  EXPECT_EQ(plan_for(2, 0).state_bytes, kParameters * (2 + 16 / 8));
  const sw_memory_plan plan = plan_for(3, 0);
  EXPECT_EQ(plan.state_bytes, kParameters * 16 / 8);
  EXPECT_EQ(plan.device_bytes - plan.state_bytes, kBlock * (2 * 2 + 2 * 4));
  EXPECT_EQ(plan.gradient_bytes_sent, kParameters * 4 * 7 / 8);
  EXPECT_EQ(plan.gather_bytes_sent, kParameters * 2 * 7 / 8);
  EXPECT_EQ(plan.publish_bytes_sent, 0);
}

TEST(Plan, GradientsThatTravelAsTheyArriveTakeHalfTheBuffersAndTraffic) {
  const sw_memory_plan plan = plan_for(3, 0, SW_AUTO, SW_AUTO);
  constexpr int64_t kScratch = 7 * (8 << 20);
  EXPECT_EQ(plan.device_bytes - plan.state_bytes, kBlock * (2 * 2 + 2 * 2) + kScratch);
  EXPECT_EQ(plan.gradient_bytes_sent, kParameters * 2 * 7 / 8);
}

TEST(Plan, TheAutomaticRatioIsZeroWhenAllFitsAndSaysWhenNothingDoes) {
  EXPECT_EQ(plan_for(3, SW_AUTO).offload_ratio, 0);
  EXPECT_NEAR(plan_for(3, SW_AUTO, plan_for(3, 0.3).device_bytes).offload_ratio, 0.3, 1e-4);
  const sw_memory_plan hopeless = plan_for(3, SW_AUTO, 1 << 30);
  EXPECT_EQ(hopeless.fits, 0);
  EXPECT_EQ(hopeless.offload_ratio, 1);
}

TEST(Plan, TiersThatShareOneMemoryMustFitItTogether) {
  Model model(SW_AUTO);
  model.add_tensor(model.add_unit("unit", false), "w", DType::float32, {&kBlock, 1}, 0);
  OptimizerOptions options;
  options.offload_ratio = 1;
  MemoryPlan plan(model, options, {2});
  const std::size_t both = plan.footprint.bytes.device + plan.footprint.bytes.host;
  plan.both_tiers = both;
  EXPECT_NO_THROW(plan.require_fits());
  plan.both_tiers = both - 1;
  EXPECT_THROW(plan.require_fits(), Error);
}

// Each letter is a step: x overflows. Gives the scale after each.
std::vector<double> scales(const LossScaleRules& rules, const std::string& steps) {
  LossScale state{8};
  std::vector<double> after;
  for (const char step : steps) {
    if (step != 'x') state.after_clean_step(rules);
    after.push_back(step != 'x' || state.after_overflow(rules) ? state.scale : -1);
  }
  return after;
}

TEST(LossScale, OverflowsUseUpHysteresisAndAWindowRefillsIt) {
  using Scales = std::vector<double>;
  EXPECT_EQ(scales({2, 2, false, 1}, "xxx..xx"), (Scales{8, 4, 2, 2, 4, 4, 2}));
  EXPECT_EQ(scales({2, 2, false, 1}, "x.x."), (Scales{8, 8, 4, 4}));
  EXPECT_EQ(scales({2, 2, true, 1}, "x.x."), (Scales{8, 8, 8, 8}));
  EXPECT_EQ(scales({2, 1, false, 3}, "xxx"), (Scales{4, 3, -1}));
  EXPECT_EQ(scales({0, 1, false, 1}, "x..."), (Scales{8, 8, 8, 8}));
}

}  // namespace
}  // namespace sw::test
