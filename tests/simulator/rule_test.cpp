// What only the simulator can see of a caller's update rule.
#include <nccl.h>

#include "conformance/rule_trainer.hpp"
#include "simulator/leaks.hpp"
#include "simulator/traffic.hpp"

namespace sw::test {
namespace {

// The mirror's tensors reach every rank, and take two rounds at two ranks.
Net net_of_rules() {
  Net net{{{0, 70, SW_FLOAT32, kAdamW}, {0, 300, SW_BFLOAT16, kLion}}};
  for (const int64_t count : {500, 400, 300})
    net.tensors.push_back({1, count, SW_FLOAT32, kMirror});
  return net;
}

sw_optimizer_config clipping(int stage, double ratio = 0) {
  sw_optimizer_config config = config_for(stage, ratio);
  config.clip_norm = 1;
  return config;
}

TEST(CudaRules, WithoutOffloadTheHostWaitsOnlyForTheNormAndNothingIsAllocated) {
  run_without_leaks(2, [](const Rank& self) {
    sim::set_seed(0);
    RuleTrainer job(self, net_of_rules(), clipping(3));
    const std::size_t connections = sim::calls_of("connect");
    for (const bool steady : {false, true}) {
      job.backward();
      const std::size_t allocations = sim::calls_of("cudaMalloc");
      Counts counts = count([&] {
        for (const int rule : {kMirror, kLion}) {
          ok(sw_optimizer_begin_update(job.get(), rule, nullptr, nullptr, 0, job.stream()));
          for (int32_t pieces = 1; pieces > 0;) {
            ok(sw_optimizer_next_batch(job.get(), &pieces, job.stream()));
          }
          ok(sw_optimizer_end_update(job.get(), job.stream()));
        }
        ok(sw_optimizer_step(job.get(), nullptr, 0, job.stream()));
      });
      if (!steady) continue;
      EXPECT_EQ(counts.host_waits, 1);
      EXPECT_EQ(counts.nccl_groups, 4);              // Each round's way there and back.
      EXPECT_EQ(counts.work["kernel"].launches, 4);  // The norm, two scalings, and AdamW.
      EXPECT_EQ(sim::calls_of("cudaMalloc"), allocations);
    }
    // NCCL took its memory for the owners' messages before the plan was checked.
    EXPECT_EQ(sim::calls_of("connect"), connections);
  });
}

TEST(CudaRules, AnOptimizerMayBeDestroyedDuringAnUpdate) {
  run_without_leaks(1, [](const Rank& self) {
    sim::set_seed(0);
    for (const int rule : {kLion, kMirror}) {
      RuleTrainer job(self, net_of_rules(), clipping(3));
      job.backward();
      ok(sw_optimizer_begin_update(job.get(), rule, nullptr, nullptr, 0, job.stream()));
      int32_t pieces = 0;
      ok(sw_optimizer_next_batch(job.get(), &pieces, job.stream()));
      job.destroy_optimizer();
      // This one gets the first one's blocks of the pool, and uses them on another stream.
      RuleTrainer next(self, net_of_rules(), clipping(3));
      next.backward();
      next.step();
      next.expect_reference();
    }
  });
}

#ifdef NCCL_CTA_POLICY_ZERO
TEST(CudaRules, WholeTensorsTravelFromRegisteredMemory) {
  for (const char* mode : {"window", "copy-engine"}) {
    const ScopedVariable setting("SHARDWIRE_NCCL_REGISTER", mode);
    run_without_leaks(3, [](const Rank& self) {
      for (const auto& [stage, ratio] : {std::pair{2, 0.0}, {3, 0.5}}) {
        RuleTrainer job(self, net_of_rules(), clipping(stage, ratio));
        job.backward();
        job.step();
        job.expect_reference();
      }
    });
  }
}
#endif

}  // namespace
}  // namespace sw::test
