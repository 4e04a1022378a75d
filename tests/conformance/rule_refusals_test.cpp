// What the library refuses of a caller's rule. After each refusal, training goes on unharmed.
#include "conformance/rule_trainer.hpp"

namespace sw::test {
namespace {

Net small_net() {
  return {{{0, 70, SW_FLOAT32, kAdamW},
           {0, 200, SW_BFLOAT16, kMirror},
           {1, 90, SW_FLOAT32, kLion},
           {1, 5, SW_FLOAT32, SW_FROZEN}}};
}

sw_status begin(RuleTrainer& job, int32_t rule, sw_update_scope scope = SW_UPDATE_USED,
                int64_t settings = 0, const double* scale = nullptr) {
  const sw_update_config config{sizeof config, scope, scale, settings};
  return sw_optimizer_begin_update(job.get(), rule, &config, nullptr, 0, job.stream());
}

TEST(RuleRefusals, BadDescriptions) {
  const Owned<sw_model> owned = describe_with_rules(small_net());
  sw_model* model = owned.get();
  int32_t id = 0;
  const auto add = [&](const char* name, int32_t flags, int32_t group) {
    return sw_model_add_rule(model, name, flags, &group, 1, &id);
  };
  EXPECT_FAILS(add(nullptr, 0, 9), SW_ERROR_ARGUMENT, "null");
  EXPECT_FAILS(add("", 0, 9), SW_ERROR_ARGUMENT, "empty");
  EXPECT_FAILS(add("\xFF", 0, 9), SW_ERROR_ARGUMENT, "UTF-8");
  EXPECT_FAILS(add("rule", 2, 9), SW_ERROR_ARGUMENT, "flag");
  EXPECT_FAILS(add("rule", 0, SW_FROZEN), SW_ERROR_ARGUMENT, "a group is from 0");
  EXPECT_FAILS(add("rule", 0, kAdamW), SW_ERROR_ARGUMENT, "already has a rule or a tensor");
  EXPECT_FAILS(add("rule", 0, kSlowLion), SW_ERROR_ARGUMENT, "already has a rule or a tensor");
  EXPECT_FAILS(sw_model_add_rule(model, "rule", 0, nullptr, 1, &id), SW_ERROR_ARGUMENT, "null");
  EXPECT_FAILS(sw_model_add_rule(model, "rule", 0, &id, -1, &id), SW_ERROR_ARGUMENT, "count");
  EXPECT_FAILS(sw_model_add_rule(model, "rule", 0, &id, 1, nullptr), SW_ERROR_ARGUMENT, "null");
  for (int32_t rule = 3; rule <= 64; ++rule) {
    ASSERT_OK(add("rule", 0, rule + 6));
    EXPECT_EQ(id, rule);
  }
  EXPECT_FAILS(add("rule", 0, 99), SW_ERROR_ARGUMENT, "at most 64 rules");

  for (const char* name : {"", "weights", "gradient", "master"}) {
    EXPECT_FAILS(sw_model_add_state(model, kLion, name, SW_FLOAT32), SW_ERROR_ARGUMENT, "named");
  }
  EXPECT_FAILS(sw_model_add_state(model, kLion, "visits", SW_INT8), SW_ERROR_ARGUMENT, "already");
  EXPECT_FAILS(sw_model_add_state(model, kLion, "x", 99), SW_ERROR_ARGUMENT, "99");
  for (const int32_t rule : {0, 65}) {
    EXPECT_FAILS(sw_model_add_state(model, rule, "x", SW_INT8), SW_ERROR_ARGUMENT, "no rule");
  }
  for (int i = 0; i < 64; ++i) ok(sw_model_add_state(model, 3, std::to_string(i).c_str(), SW_INT8));
  EXPECT_FAILS(sw_model_add_state(model, 3, "x", SW_INT8), SW_ERROR_ARGUMENT, "at most 64");

  sw_optimizer_config config = config_for(3);
  sw_memory_plan plan{};
  EXPECT_OK(sw_plan_memory(model, &config, 2, &plan, sizeof plan));
  config.algorithm = SW_NO_UPDATE;
  EXPECT_FAILS(sw_plan_memory(model, &config, 2, &plan, sizeof plan), SW_ERROR_ARGUMENT, "master");
}

TEST(RuleRefusals, BadArgumentsAndCallsOutOfTurn) {
  run_ranks(2, [](const Rank& rank) {
    RuleTrainer job(rank, small_net(), config_for(3));
    sw_optimizer* optimizer = job.get();
    int32_t pieces = 0;
    sw_piece piece{};
    EXPECT_FAILS(sw_optimizer_next_batch(optimizer, &pieces, nullptr), SW_ERROR_STATE, "no update");
    EXPECT_FAILS(sw_optimizer_get_piece(optimizer, 0, &piece, sizeof piece), SW_ERROR_STATE,
                 "no update");
    EXPECT_FAILS(sw_optimizer_end_update(optimizer, nullptr), SW_ERROR_STATE, "no update");
    ASSERT_OK(sw_optimizer_begin_pass(optimizer, SW_PASS_EVALUATE, SW_SYNC_DEFAULT, nullptr));
    EXPECT_FAILS(begin(job, kLion, SW_UPDATE_EDIT), SW_ERROR_STATE, "pass to be ended");
    ASSERT_OK(sw_optimizer_end_pass(optimizer, nullptr));

    job.backward();
    for (const int32_t rule : {-1, 0, 3}) EXPECT_FAILS(begin(job, rule), SW_ERROR_ARGUMENT, "rule");
    EXPECT_FAILS(begin(job, kLion, 3), SW_ERROR_ARGUMENT, "sw_update_scope");
    const double scale = 1;
    EXPECT_FAILS(begin(job, kLion, SW_UPDATE_USED, 0, &scale), SW_ERROR_STATE, "finished first");

    const auto state = [&](int32_t tensor, const char* name, sw_tier tier = SW_TIER_DEVICE) {
      sw_shard shard{};
      return sw_optimizer_state_shard(optimizer, tensor, name, tier, &shard, nullptr);
    };
    EXPECT_FAILS(state(0, "momentum"), SW_ERROR_ARGUMENT, "no such state: it is trained with");
    for (const char* name : {"moment1", "weights", "gradient", ""}) {
      EXPECT_FAILS(state(2, name), SW_ERROR_ARGUMENT, "it is trained with lion");
    }
    EXPECT_FAILS(state(3, "master"), SW_ERROR_ARGUMENT, "frozen");
    EXPECT_FAILS(state(4, "master"), SW_ERROR_ARGUMENT, "no tensor 4");
    EXPECT_FAILS(state(2, nullptr), SW_ERROR_ARGUMENT, "null");
    EXPECT_FAILS(state(2, "master", 2), SW_ERROR_ARGUMENT, "tier");
    Floats values(200);
    EXPECT_FAILS(
        sw_optimizer_read_state(optimizer, 1, SW_STATE_MOMENT1, values.data(), nullptr, nullptr),
        SW_ERROR_ARGUMENT, "it is trained with mirror");

    job.update(kAdamW);
    EXPECT_FAILS(sw_optimizer_begin_pass(optimizer, SW_PASS_BACKWARD, SW_SYNC_DEFAULT, nullptr),
                 SW_ERROR_STATE, "the gradient of \"t1\" still waits");
    double sum = 0;
    EXPECT_FAILS(sw_optimizer_local_norm(optimizer, &sum, nullptr), SW_ERROR_STATE, "still waits");
    EXPECT_FAILS(sw_optimizer_set_loss_scale(optimizer, 2), SW_ERROR_STATE, "gradients");
    job.step();  // AdamW's second update finds no gradients.
    job.expect_reference();

    // Clearing what is left over also lets the next step begin.
    job.backward();
    job.update(kLion);
    ASSERT_OK(sw_reducer_clear(job.reducer(), job.stream()));
    job.backward();
  });
}

TEST(RuleRefusals, CallsThatWouldSeeOrUndoHalfAnUpdate) {
  run_ranks(2, [](const Rank& rank) {
    RuleTrainer job(rank, small_net(), config_for(3));
    sw_optimizer* optimizer = job.get();
    sw_partition* partition = job.partition();
    const int32_t unit = 1;
    Floats values(200);
    std::array<double, 4> norms{};
    sw_shard shard{};
    job.backward();
    ASSERT_OK(sw_partition_gather(partition, &unit, 1, job.stream()));
    ASSERT_OK(sw_reducer_finish(job.reducer(), job.stream()));
    ASSERT_OK(begin(job, kLion, SW_UPDATE_EDIT));
    const auto refused = [](sw_status status) {
      return failed_with(status, SW_ERROR_STATE, "needs the update to be ended first");
    };
    EXPECT_TRUE(refused(begin(job, kMirror)));
    EXPECT_TRUE(refused(sw_optimizer_step(optimizer, nullptr, 0, nullptr)));
    EXPECT_TRUE(refused(sw_optimizer_apply(optimizer, 1, nullptr, 0, nullptr)));
    EXPECT_TRUE(refused(sw_optimizer_local_norm(optimizer, norms.data(), nullptr)));
    EXPECT_TRUE(refused(sw_optimizer_begin_pass(optimizer, SW_PASS_FORWARD, 0, nullptr)));
    EXPECT_TRUE(refused(sw_prefetch_begin_pass(partition, SW_PASS_EVALUATE, nullptr)));
    EXPECT_TRUE(refused(sw_reducer_finish(job.reducer(), nullptr)));
    EXPECT_TRUE(refused(sw_reducer_clear(job.reducer(), nullptr)));
    EXPECT_TRUE(refused(sw_reducer_norms(job.reducer(), norms.data(), nullptr)));
    const TemporaryFolder folder;
    const std::string path = folder / "checkpoint";
    EXPECT_TRUE(refused(sw_checkpoint_save(optimizer, path.c_str(), 0, nullptr, nullptr)));
    EXPECT_TRUE(refused(sw_checkpoint_load(optimizer, path.c_str(), 0, nullptr, nullptr)));

    EXPECT_TRUE(refused(sw_partition_gather(partition, &unit, 1, nullptr)));
    EXPECT_TRUE(refused(sw_partition_read(partition, 2, values.data(), nullptr)));
    EXPECT_TRUE(
        refused(sw_partition_write(partition, 2, 0, 9, values.data(), SW_FLOAT32, nullptr)));
    EXPECT_TRUE(refused(sw_partition_shard(partition, 1, &shard)));
    EXPECT_TRUE(refused(sw_partition_publish(partition, nullptr)));
    EXPECT_TRUE(refused(sw_partition_commit(partition, &unit, 1, 0, nullptr)));
    EXPECT_TRUE(refused(sw_partition_write_back(partition, &unit, 1, nullptr)));
    EXPECT_TRUE(refused(sw_optimizer_compare_weights(optimizer, nullptr)));
    EXPECT_TRUE(refused(
        sw_optimizer_read_state(optimizer, 1, SW_STATE_MASTER, values.data(), nullptr, nullptr)));
    EXPECT_TRUE(refused(
        sw_optimizer_write_state(optimizer, 1, SW_STATE_MASTER, values.data(), nullptr, nullptr)));

    int32_t pieces = 0;
    sw_piece piece{};
    EXPECT_FAILS(sw_optimizer_next_batch(optimizer, nullptr, nullptr), SW_ERROR_ARGUMENT, "pieces");
    ASSERT_OK(sw_optimizer_next_batch(optimizer, &pieces, job.stream()));
    EXPECT_FAILS(sw_optimizer_get_piece(optimizer, pieces, &piece, sizeof piece), SW_ERROR_ARGUMENT,
                 "the batch has 1");
    EXPECT_FAILS(sw_optimizer_get_piece(optimizer, 0, &piece, 8), SW_ERROR_ARGUMENT, "piece");
    EXPECT_OK(sw_optimizer_state_shard(optimizer, 2, "master", SW_TIER_DEVICE, &shard, nullptr));
    ASSERT_OK(sw_optimizer_end_update(optimizer, job.stream()));
    job.step();
    job.expect_reference();
  });
}

TEST(RuleRefusals, RanksThatDiffer) {
  run_ranks(2, [](const Rank& rank) {
    const Owned<sw_model> model = describe_with_rules(small_net());
    ok(sw_model_add_state(model.get(), kLion, "more", rank.rank == 0 ? SW_INT8 : SW_INT32));
    sw_optimizer* optimizer = nullptr;
    EXPECT_FAILS(sw_optimizer_create(rank.comm, model.get(), nullptr, &optimizer),
                 SW_ERROR_MISMATCH, "rule \"lion\"");

    RuleTrainer job(rank, small_net(), config_for(2));
    job.backward();
    for (const int rule : {kMirror, kLion}) {  // As the first update of a step, and as a later one.
      EXPECT_FAILS(begin(job, rule, SW_UPDATE_USED, rank.rank), SW_ERROR_MISMATCH, "settings");
      EXPECT_FAILS(begin(job, rule, rank.rank), SW_ERROR_MISMATCH, "scope");
      job.update(rule);
    }
    job.update(kAdamW);
    job.expect_reference();
    job.backward();
    EXPECT_FAILS(begin(job, kMirror + rank.rank), SW_ERROR_MISMATCH, "rule 2, lion");
  });
}

}  // namespace
}  // namespace sw::test
