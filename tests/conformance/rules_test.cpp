// Update rules of the caller's own: what they train to.
#include <algorithm>
#include <cmath>
#include <map>
#include <set>

#include "conformance/rule_trainer.hpp"

namespace sw::test {
namespace {

// Some tensors of mixed_net.
constexpr int kOfAdamW = 0;
constexpr int kOfLion = 4;
constexpr int kOfMirror = 10;

// Gradient shards' memory that is the caller's, and gone once it is released.
struct GradientMemory {
  sw_comm* comm;
  sw_stream* stream = nullptr;
  std::map<int32_t, DeviceArray<char>> lent{};

  sw_gather_memory callbacks() {
    const auto acquire = [](void* user, int32_t buffer, int64_t bytes) -> void* {
      auto& self = *static_cast<GradientMemory*>(user);
      return self.lent.try_emplace(buffer, self.comm, std::vector<char>(bytes))
          .first->second.data();
    };
    const auto release = [](void* user, int32_t buffer, void* /*data*/) {
      auto& self = *static_cast<GradientMemory*>(user);
      EXPECT_OK(sw_stream_synchronize(self.stream));
      self.lent.erase(buffer);
    };
    return {acquire, release, this};
  }
};

sw_optimizer_config clipping(int stage, double ratio) {
  sw_optimizer_config config = config_for(stage, ratio);
  config.clip_norm = 5;
  return config;
}

class Rules : public testing::TestWithParam<int> {};
INSTANTIATE_TEST_SUITE_P(Ranks, Rules, testing::Values(1, 2, 3, 4));

TEST_P(Rules, TrainAsOneProcessDoesInAnyOrderAndToTheSameBitsWhereverTheStateIs) {
  run_ranks(GetParam(), [](const Rank& rank) {
    const sw_dtype narrow = rank.size <= 2 ? SW_BFLOAT16 : SW_FLOAT16;
    Net net = rank.size % 2 == 0 ? mixed_net(SW_FLOAT32, narrow) : mixed_net(narrow, SW_FLOAT32);
    if (rank.size == 3) net.alignment = 1;
    std::array<int, 3> order{kAdamW, kMirror, kLion};
    std::set<std::size_t> bits;
    struct Place {
      int stage;
      double ratio;
      int32_t offload_params = 0;
    };
    for (const Place place :
         {Place{1, 0}, {2, 0.7}, {3, 0}, {3, 0.05}, {3, 0.2, 1}, {1, 1}, {3, 1, 1}}) {
      GradientMemory memory{rank.comm};
      sw_optimizer_config config = clipping(place.stage, place.ratio);
      config.offload_params = place.offload_params;
      if (place.stage == 3) config.gradient_memory = memory.callbacks();
      RuleTrainer job(rank, net, config);
      memory.stream = job.stream();
      for (const int step : {0, 1}) {
        // Some tensors are idle, and some have a gradient on one rank alone.
        job.backward([&](int giver, int tensor) {
          return tensor % 5 != 2 + step && (tensor % 4 != 1 || giver == 0);
        });
        job.step(order);
        std::ranges::next_permutation(order);
        EXPECT_TRUE(memory.lent.empty());
      }
      job.expect_reference();
      bits.insert(job.bits());
      EXPECT_EQ(job.counter("steps"), 2);
    }
    if (test_device() == SW_DEVICE_HOST) {
      EXPECT_EQ(bits.size(), 1);
    }
  });
}

TEST(Rule, AloneNeedsNoOtherUpdateAndWholeTensorsComeInRounds) {
  run_ranks(2, [](const Rank& rank) {
    for (const int rule : {kMirror, kLion}) {
      Net net = mixed_net();
      std::erase_if(net.tensors, [&](const TensorDef& def) { return def.group != rule; });
      RuleTrainer job(rank, net, config_for(3));
      for (int step = 0; step < 2; ++step) {
        job.backward();
        job.backward();
        job.update(rule);
      }
      job.expect_reference();
      job.backward();
      ASSERT_OK(sw_optimizer_begin_update(job.get(), rule, nullptr, nullptr, 0, job.stream()));
      EXPECT_EQ(job.visit([](Stretch&) {}) > 2, rule == kMirror);
      ASSERT_OK(sw_optimizer_end_update(job.get(), job.stream()));
      EXPECT_EQ(job.counter("steps"), 3);
    }
  });
}

TEST(Rule, AGivenScaleReplacesClippingAndNormsShowEachGradient) {
  run_ranks(3, [](const Rank& rank) {
    sw_optimizer_config config = clipping(2, 0.4);
    config.loss_scale = 8;
    Net net = mixed_net();
    net.alignment = 1;
    RuleTrainer job(rank, net, config);
    std::vector<double> norms(net.tensors.size());
    const auto expect_norms = [&] {
      ASSERT_OK(sw_reducer_norms(job.reducer(), norms.data(), job.stream()));
      for (int tensor = 0; tensor < net.size(); ++tensor) {
        const double wanted = 8 * job.gradient_norm(tensor);
        EXPECT_TRUE(norms[tensor] == wanted || std::abs(norms[tensor] / wanted - 1) < 1e-6)
            << "tensor " << tensor << " has " << norms[tensor] << " for " << wanted;
      }
    };
    job.backward([](int, int tensor) { return tensor != 7; });
    EXPECT_FAILS(sw_reducer_norms(job.reducer(), norms.data(), nullptr), SW_ERROR_STATE, "finish");
    ASSERT_OK(sw_reducer_finish(job.reducer(), job.stream()));
    EXPECT_FAILS(sw_reducer_norms(job.reducer(), nullptr, nullptr), SW_ERROR_ARGUMENT, "norms");
    for (const auto& [rule, scale] : {std::pair{kLion, -0.3}, {kAdamW, 2}, {kMirror, 0.7}}) {
      expect_norms();  // Those that are used up are zero.
      EXPECT_EQ(job.update(rule, {.scale = scale}).skipped, 0);
    }
    job.backward();
    ASSERT_OK(sw_reducer_finish(job.reducer(), job.stream()));
    job.update(kLion, {.scale = 0});
    job.update(kAdamW);
    EXPECT_EQ(job.update(kMirror, {.scale = rank.rank == 1 ? NAN : 1}).skipped, 1);
    job.expect_reference();
    EXPECT_EQ(job.counter("skipped_steps"), 1);

    job.backward({}, kOfMirror);
    ASSERT_OK(sw_reducer_finish(job.reducer(), job.stream()));
    expect_norms();

    // With clipping, one rule's overflow skips the rest of the step.
    ASSERT_OK(sw_reducer_clear(job.reducer(), job.stream()));
    job.backward();
    ASSERT_OK(sw_reducer_finish(job.reducer(), job.stream()));
    sw_step_result result{};
    ASSERT_OK(sw_optimizer_apply(job.get(), NAN, nullptr, 0, job.stream()));
    ASSERT_OK(
        sw_optimizer_begin_update(job.get(), kLion, nullptr, &result, sizeof result, job.stream()));
    ASSERT_OK(sw_optimizer_end_update(job.get(), job.stream()));
    EXPECT_EQ(result.skipped, 1);
    EXPECT_EQ(job.counter("skipped_steps"), 2);
  });
}

TEST(Rule, NormsHaveTheSameBitsAtAnyRatioAndAStepWithNothingOfItsOwnIsRefused) {
  run_ranks(1, [](const Rank& rank) {
    const Net net{{{0, 100, SW_FLOAT32, kLion}, {0, 30011, SW_FLOAT32, kLion}}};
    std::set<std::vector<double>> found;
    for (const double ratio : {0.0, 0.3, 0.6, 1.0}) {
      RuleTrainer job(rank, net, config_for(2, ratio));
      job.backward();
      ASSERT_OK(sw_reducer_finish(job.reducer(), job.stream()));
      std::vector<double> norms(2);
      ASSERT_OK(sw_reducer_norms(job.reducer(), norms.data(), job.stream()));
      found.insert(norms);
    }
    sw_comm_info info{};
    ok(sw_comm_get_info(rank.comm, &info, sizeof info));
    EXPECT_TRUE(found.size() == 1 || info.device == SW_DEVICE_CUDA);

    sw_model* made = nullptr;
    ok(sw_model_create(SW_AUTO, &made));
    const Owned<sw_model> model(made, sw_model_destroy);
    int32_t id = 0;
    ok(sw_model_add_rule(made, "only", 0, std::array{0}.data(), 1, &id));
    ok(sw_model_add_unit(made, "unit", 0, &id));
    ok(sw_model_add_tensor(made, id, "tensor", SW_FLOAT32, nullptr, 0, 0, &id));
    sw_optimizer* optimizer = nullptr;
    ok(sw_optimizer_create(rank.comm, made, nullptr, &optimizer));
    const Owned<sw_optimizer> owned(optimizer, sw_optimizer_destroy);
    EXPECT_FAILS(sw_optimizer_step(optimizer, nullptr, 0, nullptr), SW_ERROR_STATE,
                 "train nothing");
  });
}

TEST(Rule, AnOverflowSkipsEveryRuleOnlyIfClippingOrTheLossScaleTiesThem) {
  run_ranks(2, [](const Rank& rank) {
    for (const auto& [clip, window] : {std::pair{0, 0}, {5, 0}, {0, 1}}) {
      sw_optimizer_config config = config_for(2 + window, 0.4);
      config.clip_norm = clip;
      config.loss_scale = 64;
      config.loss_scale_window = window;
      RuleTrainer job(rank, mixed_net(), config);
      for (const auto& [culprit, tensor] :
           {std::pair{kAdamW, kOfAdamW}, {kMirror, kOfMirror}, {kLion, kOfLion}}) {
        job.backward({}, tensor);
        for (const int rule : {kAdamW, kMirror, kLion}) {
          EXPECT_EQ(job.update(rule).skipped != 0, clip + window > 0 || rule == culprit);
        }
      }
      EXPECT_EQ(job.loss_scale(), window > 0 ? 8 : 64);
      EXPECT_EQ(job.counter("skipped_steps"), 3);
      // The scale doubles with the first update, and the others still divide by the old one.
      job.backward();
      job.step();
      EXPECT_EQ(job.loss_scale(), window > 0 ? 16 : 64);
      EXPECT_EQ(job.counter("steps"), 1);
      job.expect_reference();
    }
  });
}

TEST(Rule, WithNoGradientsStillBelongsToTheStepOfTheOthers) {
  run_ranks(2, [](const Rank& rank) {
    const Net net = mixed_net();
    GradientMemory memory{rank.comm};
    sw_optimizer_config config = clipping(2, 0);
    config.gradient_memory = memory.callbacks();
    RuleTrainer job(rank, net, config);
    memory.stream = job.stream();
    const auto only_adamw = [&](int, int tensor) { return net.at(tensor).group == kAdamW; };

    job.backward(only_adamw);
    ASSERT_OK(sw_reducer_finish(job.reducer(), job.stream()));
    const int64_t buckets = job.counter("buckets");
    job.update(kAdamW, {.scale = 0.5});
    job.update(kLion, {.scale = 0.5});
    job.update(kMirror, {.scope = SW_UPDATE_ALL});
    EXPECT_EQ(job.counter("buckets"), buckets);

    job.backward(only_adamw, kOfAdamW);
    EXPECT_EQ(job.update(kAdamW).skipped, 1);
    EXPECT_EQ(job.update(kLion, {.scope = SW_UPDATE_ALL}).skipped, 1);
    // The mirror has missed that step, and begins the next.
    job.backward();
    job.step({kMirror, kLion, kAdamW});
    job.expect_reference();
    EXPECT_EQ(job.counter("steps"), 2);
    EXPECT_EQ(job.counter("skipped_steps"), 1);
  });
}

TEST(Rule, ThatMissedAStepBeginsTheNextEvenIfOnlyOneRankHasMadeAPass) {
  run_ranks(2, [](const Rank& rank) {
    const Net net{{{0, 9, SW_FLOAT32, kAdamW}, {0, 9, SW_FLOAT32, kLion}}};
    RuleTrainer job(rank, net, config_for(1));
    job.backward([](int, int tensor) { return tensor == 0; });
    job.update(kAdamW);
    if (rank.rank == 0) job.backward([](int, int tensor) { return tensor == 1; });
    sw_step_result result{};
    ASSERT_OK(
        sw_optimizer_begin_update(job.get(), kLion, nullptr, &result, sizeof result, nullptr));
    job.visit([](Stretch&) {}, 1000);
    ASSERT_OK(sw_optimizer_end_update(job.get(), job.stream()));
    EXPECT_GT(result.grad_norm, 0);
    EXPECT_EQ(job.counter("steps"), 2);
  });
}

TEST(Rule, ScopesAddIdleTensorsAndAnEditIsNoStep) {
  run_ranks(2, [](const Rank& rank) {
    for (const auto& [stage, ratio] : {std::pair{1, 0.0}, {3, 0.4}}) {
      sw_optimizer_config config = config_for(stage, ratio);
      config.loss_scale_window = 1;
      RuleTrainer job(rank, mixed_net(), config);
      job.update(kMirror, {.scope = SW_UPDATE_EDIT});
      job.backward([](int, int tensor) { return tensor != kOfLion && tensor != kOfMirror; });
      job.update(kLion, {.scope = SW_UPDATE_EDIT});
      EXPECT_EQ(job.loss_scale(), 1);
      job.update(kLion, {.scope = SW_UPDATE_ALL});
      job.update(kMirror, {.scope = SW_UPDATE_EDIT});
      job.update(kMirror, {.scope = SW_UPDATE_ALL});
      job.update(kAdamW);
      job.expect_reference();
      EXPECT_EQ(job.counter("steps"), 1);
      EXPECT_EQ(job.loss_scale(), 2);
    }
  });
}

TEST(Rule, UpdatesStartFromTheEditsMadeBeforeAndBetweenThem) {
  run_ranks(2, [](const Rank& rank) {
    for (const auto& [stage, ratio] : {std::pair{2, 0.0}, {1, 0.7}, {3, 0}, {3, 1}}) {
      sw_optimizer_config config = config_for(stage, ratio);
      config.follow_edits = 1;
      const Net net = mixed_net(ratio == 1 ? SW_FLOAT32 : SW_BFLOAT16, SW_BFLOAT16);
      RuleTrainer job(rank, net, config);
      const auto edit = [&](int tensor, float value, bool keeps_holding = false) {
        const int32_t unit = net.at(tensor).unit;
        ok(sw_partition_gather(job.partition(), &unit, 1, job.stream()));
        job.overwrite(tensor, value);
        if (keeps_holding) return;
        if (config.stage == 3) ok(sw_partition_write_back(job.partition(), &unit, 1, job.stream()));
        ok(sw_partition_release(job.partition(), &unit, 1, job.stream()));
      };
      job.backward();
      edit(kOfAdamW, 0.25F);
      edit(kOfMirror, 0.5F);
      job.update(kMirror);
      edit(kOfLion, -0.5F, true);
      edit(12, 0.75F);  // Its rule has had its update.
      job.update(kLion);
      job.update(kAdamW);
      edit(9, 1);  // Master weights show this one before any update has seen it.
      job.expect_reference();
    }
  });
}

TEST(Rule, ARankThatEndsEarlyLeavesItsPiecesUnchangedAndKeepsNoOtherWaiting) {
  run_ranks(3, [](const Rank& rank) {
    const Net net = mixed_net(SW_FLOAT32, SW_FLOAT32);
    RuleTrainer job(rank, net, config_for(2, 0.4));
    std::set<std::pair<int, int64_t>> changed;
    job.backward();
    for (const int rule : {kMirror, kLion}) {
      ASSERT_OK(sw_optimizer_begin_update(job.get(), rule, nullptr, nullptr, 0, job.stream()));
      const auto fill = [&](Stretch& s) {
        for (int64_t i = 0; i < std::ssize(s.weights); ++i) changed.emplace(s.tensor, s.begin + i);
        std::ranges::fill(s.weights, 7);
      };
      job.visit(fill, rank.rank == 2 ? 1000 : rank.rank);
      const sw_status status = sw_optimizer_end_update(job.get(), job.stream());
      if (rank.rank == 0) {
        EXPECT_FAILS(status, SW_ERROR_STATE, "pieces stayed unchanged");
      }
      EXPECT_TRUE(status == SW_OK || rank.rank < 2);
    }
    EXPECT_EQ(changed.empty(), rank.rank == 0);
    for (int tensor = 0; tensor < net.size(); ++tensor) {
      if (net.at(tensor).group <= kAdamW) continue;
      const Floats before = initial_weights(tensor, net.at(tensor).count);
      const Floats after = job.weights(tensor);
      for (const auto& [i, value] : job.state(tensor, "momentum")) {
        ASSERT_EQ(after[i], changed.contains({tensor, i}) ? 7 : before[i]) << "tensor " << tensor;
      }
    }
  });
}

TEST(Rule, ARankHoldsNoMoreThanThePlanAndAboutItsShareOfTheState) {
  run_ranks(4, [](const Rank& rank) {
    Net net;
    for (int unit = 0; unit < 6; ++unit) {
      for (const int group : {kMirror, kMirror, kLion}) {
        net.tensors.push_back({unit, 2000 + 37 * net.size(), SW_FLOAT32, group});
      }
    }
    // Weights, gradients and momentum, and the visits.
    int64_t unsharded = 0;
    for (const TensorDef& def : net.tensors)
      unsharded += def.count * (def.group == kLion ? 13 : 20);

    for (const double ratio : {0.0, 0.5, 1.0}) {
      const sw_optimizer_config config = config_for(3, ratio);
      const auto in_use = [&](sw_tier tier) {
        int64_t bytes = 0;
        ok(sw_memory_usage(rank.comm, tier, &bytes, nullptr));
        return bytes;
      };
      const std::array before{in_use(SW_TIER_DEVICE), in_use(SW_TIER_HOST)};
      const Owned<sw_model> model = describe_with_rules(net);
      sw_memory_plan plan{};
      ASSERT_OK(sw_plan_memory(model.get(), &config, rank.size, &plan, sizeof plan));
      sw_optimizer* optimizer = nullptr;
      ASSERT_OK(sw_optimizer_create(rank.comm, model.get(), &config, &optimizer));
      const Owned<sw_optimizer> owned(optimizer, sw_optimizer_destroy);
      std::vector<int64_t> held{counter_of(optimizer, "device_bytes"),
                                counter_of(optimizer, "host_bytes"),
                                counter_of(optimizer, "state_bytes")};
      held[1] += sizeof(double);  // The norm has no counter.
      EXPECT_EQ(in_use(SW_TIER_DEVICE) - before[0], held[0]);
      EXPECT_EQ(in_use(SW_TIER_HOST) - before[1], held[1]);
      if (ratio == 0) {
        EXPECT_NEAR(double(held[2]) * rank.size / double(unsharded), 1, 0.1);
      }
      const DeviceArray<int64_t> most(rank.comm, held);
      ASSERT_OK(sw_all_reduce(most.data(), most.data(), 3, SW_INT64, SW_MAX, rank.comm, nullptr));
      EXPECT_EQ(most.read(), (std::vector{plan.device_bytes, plan.host_bytes, plan.state_bytes}));
    }
  });
}

TEST(Rule, SpillThatEveryStepNeedsOutlastsAllOfItsUpdates) {
  run_ranks(1, [](const Rank& rank) {
    Net net = chain(std::vector<int64_t>(6, 1000));
    for (TensorDef& def : net.tensors) def.group = def.unit % 3;
    RuleTrainer job(rank, net, config_for(3));
    const std::array<int32_t, 6> units{0, 1, 2, 3, 4, 5};
    ASSERT_OK(sw_partition_gather(job.partition(), units.data(), 6, job.stream()));
    ASSERT_OK(sw_partition_release(job.partition(), units.data(), 6, job.stream()));
    job.backward({}, -1, SW_SYNC_DEFER);
    const int64_t spill = job.counter("spill_bytes");
    EXPECT_GT(spill, 0);
    for (const int rule : {kAdamW, kMirror, kLion}) {
      ASSERT_OK(sw_reducer_finish(job.reducer(), job.stream()));
      job.update(rule);
    }
    job.update(kLion, {.scope = SW_UPDATE_EDIT});
    EXPECT_EQ(job.counter("spill_bytes"), spill);
    job.backward();
    job.step();
    EXPECT_LT(job.counter("spill_bytes"), spill);
  });
}

}  // namespace
}  // namespace sw::test
