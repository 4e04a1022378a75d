// ZeRO beside tensor parallelism.
#include <atomic>
#include <cmath>

#include "conformance/sliced_trainer.hpp"

namespace sw::test {
namespace {

// Unlike Adam's, these weights show a wrong clipping factor.
sw_optimizer_config clipped_sgd(int stage, double offload_ratio = 0) {
  sw_optimizer_config config = config_for(stage, offload_ratio);
  config.algorithm = SW_SGD;
  config.clip_norm = 50;
  return config;
}

void run_slices(int slices, int ranks_each, const std::function<void(const SliceOfJob&)>& body) {
  run_ranks(slices * ranks_each, [&](const Rank& rank) { body(SliceOfJob(rank, slices)); });
}

SlicedTrainer::Tamper overflow_in(int tensor, bool here, float value = INFINITY) {
  return [=](int given, Floats& gradient) {
    if (here && given == tensor) gradient.back() = value;
  };
}

TEST(Slices, TrainAsTheUncutModelAtEveryStageAndRatio) {
  for (const auto& [slices, ranks] : {std::pair{2, 2}, {3, 1}, {1, 2}}) {
    run_slices(slices, ranks, [](const SliceOfJob& slice) {
      std::vector<Floats> first;
      for (const auto& [stage, ratio] : {std::pair{1, 0.0}, {2, 1.0}, {3, 0.6}}) {
        SlicedTrainer job(slice, clipped_sgd(stage, ratio));
        job.train(2);
        job.expect_reference();
        if (first.empty()) first = job.all_weights();
        EXPECT_TRUE(test_device() != SW_DEVICE_HOST || job.all_weights() == first);
      }
      SlicedTrainer half(slice, config_for(3), SlicedTrainer::uncut_net(SW_BFLOAT16));
      half.train(1);
      half.expect_reference();
    });
  }
}

TEST(Slices, EachMayShardInsideGroups) {
  for (const auto& [ranks, shard_size] : {std::pair{2, 1}, {4, 2}}) {
    run_slices(2, ranks, [shard_size = shard_size](const SliceOfJob& slice) {
      sw_optimizer_config config = clipped_sgd(3, 0.5);
      config.shard_size = shard_size;
      SlicedTrainer job(slice, config);
      job.train(1);
      job.backward(overflow_in(1, slice.all.rank == slice.all.size - 1));
      sw_step_result result{};
      ASSERT_OK(job.try_step(&result));
      EXPECT_EQ(result.skipped, 1);
      const double expected = job.next_norm_of(1);
      job.backward();
      std::vector<double> norms(7);
      ASSERT_OK(sw_reducer_finish(job.reducer(), nullptr));
      ASSERT_OK(sw_reducer_norms(job.reducer(), norms.data(), nullptr));
      EXPECT_NEAR(norms[1], expected, expected * 1e-6);
      job.expected_step();
      ASSERT_OK(job.try_step());
      job.expect_reference();
    });
  }
}

TEST(Slices, NormsAreThoseOfTheUncutTensors) {
  run_slices(2, 2, [](const SliceOfJob& slice) {
    sw_optimizer_config config = clipped_sgd(2, 0.5);
    config.loss_scale = 4;
    config.clip_norm = 10;
    SlicedTrainer job(slice, config);
    std::vector<double> expected(7);
    for (int tensor = 0; tensor < 7; ++tensor) expected[tensor] = job.next_norm_of(tensor);
    job.backward();
    ASSERT_OK(sw_reducer_finish(job.reducer(), nullptr));
    std::vector<double> norms(7);
    ASSERT_OK(sw_reducer_norms(job.reducer(), norms.data(), nullptr));
    for (int tensor = 0; tensor < 7; ++tensor) {
      EXPECT_NEAR(norms[tensor], expected[tensor], expected[tensor] * 1e-6) << tensor;
    }

    double share = 0;
    ASSERT_OK(sw_optimizer_local_norm(job.get(), &share, nullptr));
    const DeviceArray<double> sum(slice.all.comm, {share});
    ASSERT_OK(
        sw_all_reduce(sum.data(), sum.data(), 1, SW_FLOAT64, SW_SUM, slice.all.comm, nullptr));
    const double norm = std::sqrt(sum.read()[0]);
    EXPECT_NEAR(norm, job.expected_step(), norm * 1e-6);
    sw_step_result result{};
    ASSERT_OK(sw_optimizer_apply(job.get(), 10 / norm, &result, sizeof result, nullptr));
    EXPECT_NEAR(result.grad_norm, norm, norm * 1e-12);
    job.expect_reference();
  });
}

TEST(Slices, AnOverflowInOneSkipsTheStepAndHalvesTheScaleInAll) {
  run_slices(2, 2, [](const SliceOfJob& slice) {
    for (const double ratio : {0.0, 1.0}) {
      sw_optimizer_config config = clipped_sgd(2, ratio);
      config.loss_scale = 16;
      config.loss_scale_window = 2;
      SlicedTrainer job(slice, config);
      double scale = 16;
      // A cut tensor, and a replicated one in the slice that counts it and in the other.
      for (const auto& [tensor, rank, value] :
           {std::tuple{0, 3, INFINITY}, {1, 0, NAN}, {1, 1, INFINITY}, {3, 3, NAN}}) {
        job.backward(overflow_in(tensor, slice.all.rank == rank, value));
        std::vector<double> norms(7);
        ASSERT_OK(sw_reducer_finish(job.reducer(), nullptr));
        ASSERT_OK(sw_reducer_norms(job.reducer(), norms.data(), nullptr));
        for (int other = 0; other < 7; ++other) {
          EXPECT_EQ(std::isfinite(norms[other]), other != tensor);
        }
        sw_step_result result{};
        ASSERT_OK(job.try_step(&result));
        EXPECT_EQ(result.skipped, 1);
        EXPECT_EQ(job.loss_scale(), scale /= 2);
      }
      job.backward(overflow_in(1, slice.index == 1));
      EXPECT_FAILS(job.try_step(), SW_ERROR_NUMERIC, "smallest loss scale");
      job.train(2);
      EXPECT_EQ(job.loss_scale(), 2);
      job.expect_reference();
    }
  });
}

TEST(Slices, ACallersRuleSharesTheNormAndTheSkip) {
  run_slices(2, 2, [](const SliceOfJob& slice) {
    for (const int32_t flags : {0, int32_t{SW_RULE_WHOLE}}) {
      SlicedTrainer job(slice, clipped_sgd(3, 0.5), SlicedTrainer::uncut_net(), flags);
      job.train(2);
      job.expect_reference();
    }
    // With no clipping, only the rule that has the overflow skips.
    sw_optimizer_config config = clipped_sgd(2);
    config.clip_norm = 0;
    SlicedTrainer job(slice, config, SlicedTrainer::uncut_net(), 0);
    for (const int tensor : {3, 1}) {
      job.backward(overflow_in(tensor, slice.index == 1));
      EXPECT_EQ(job.step_of_rule().skipped, tensor == 3);
      sw_step_result result{};
      ASSERT_OK(job.try_step(&result));
      EXPECT_EQ(result.skipped, tensor == 1);
    }
  });
}

TEST(Slices, ATensorThatOneGaveAGradientForIsUpdatedInAll) {
  run_slices(2, 1, [](const SliceOfJob& slice) {
    SlicedTrainer job(slice, clipped_sgd(3));
    const std::vector<Floats> before = job.all_weights();
    job.backward([&](int tensor, Floats& gradient) {
      if (tensor != 0 || slice.index == 1) gradient.clear();
    });
    ASSERT_OK(job.try_step());
    EXPECT_EQ(job.weights(6), before[6]);
    if (slice.index == 0) return;
    EXPECT_FLOAT_EQ(job.weights(0)[0], before[0][0] * 0.999F);  // Weight decay alone.
  });
}

TEST(Slices, ThatWouldPartTakeNoStepAndMayGoOn) {
  run_slices(2, 2, [](const SliceOfJob& slice) {
    SlicedTrainer job(slice, clipped_sgd(2));
    const auto refused = [&](const std::string& text, const SlicedTrainer::Tamper& tamper) {
      job.backward(tamper);
      EXPECT_FAILS(job.try_step(), SW_ERROR_MISMATCH, text);
      ASSERT_OK(sw_reducer_clear(job.reducer(), nullptr));
    };
    const auto untouched = [](int, Floats&) {};
    const sw_group_settings odd = settings_for(0.01 + slice.index, 0.1);
    const sw_group_settings usual = settings_for(0.01, 0.1);
    ASSERT_OK(sw_optimizer_set_group(job.get(), 1, &odd));
    refused("such as lr, differ between slice 0 and slice 1", untouched);
    ASSERT_OK(sw_optimizer_set_group(job.get(), 1, &usual));

    ASSERT_OK(sw_optimizer_set_loss_scale(job.get(), 1 + slice.index));
    refused("the loss scale is 1 in slice 0 but 2 in slice 1", untouched);
    ASSERT_OK(sw_optimizer_set_loss_scale(job.get(), 1));

    refused("the gradients of the replicated tensors have the norm", [&](int tensor, Floats& g) {
      if (tensor == 1 && slice.index == 1) g.clear();
    });

    job.backward(untouched);
    ASSERT_OK(sw_reducer_finish(job.reducer(), nullptr));
    EXPECT_FAILS(sw_optimizer_apply(job.get(), 1 + slice.index, nullptr, 0, nullptr),
                 SW_ERROR_MISMATCH, "scale is 1 in slice 0 but 2 in slice 1");
    sw_step_result result{};
    ASSERT_OK(
        sw_optimizer_apply(job.get(), slice.index == 1 ? NAN : 1, &result, sizeof result, nullptr));
    EXPECT_EQ(result.skipped, 1);

    job.backward(untouched);
    if (slice.index == 1) ok(sw_reducer_clear(job.reducer(), nullptr));
    EXPECT_FAILS(job.try_step(), SW_ERROR_MISMATCH, "some ranks cleared their gradients");

    job.train(1);
    job.expect_reference();
  });
}

// Two elements change places, which no norm would show.
TEST(Slices, WithUnlikeReplicatedWeightsTakeNoFirstStep) {
  run_slices(2, 2, [](const SliceOfJob& slice) {
    for (const auto& [stage, tensor] : {std::pair{2, 1}, {3, 1}, {3, 5}}) {
      sw_optimizer_config config = clipped_sgd(stage);
      config.shard_size = tensor == 5 ? 1 : 0;
      SlicedTrainer job(slice, config, SlicedTrainer::uncut_net(SW_BFLOAT16));
      Floats weights = job.weights(tensor);
      const auto swap_ends = [&, id = tensor] {
        if (slice.index == 1) std::swap(weights.front(), weights.back());
        ok(sw_partition_write(job.partition(), id, 0, std::ssize(weights), weights.data(),
                              SW_FLOAT32, nullptr));
      };
      swap_ends();
      job.backward([](int, Floats&) {});
      EXPECT_FAILS(job.try_step(), SW_ERROR_MISMATCH,
                   "\"t" + std::to_string(tensor) + "\" differ between slice 0 and slice 1");
      swap_ends();
      ASSERT_OK(job.try_step());
    }
  });
}

// The failing slice stays, and leaves its communicators alone, until the other has its error.
TEST(Slices, AFailureInOneEndsTheStepOfTheOther) {
  struct Failure {
    std::function<sw_status(const SliceOfJob&, SlicedTrainer&)> cause;
    sw_status status;
    const char* text;
  };
  const std::vector<Failure> failures{
      {[](const SliceOfJob&, SlicedTrainer& job) {
         ok(sw_optimizer_begin_pass(job.get(), SW_PASS_EVALUATE, SW_SYNC_DEFAULT, nullptr));
         return job.try_step();
       },
       SW_ERROR_MISMATCH, "in slice 1, a step"},
      {[](const SliceOfJob& slice, SlicedTrainer& job) {
         const sw_group_settings settings = settings_for(slice.own.rank);
         ok(sw_optimizer_set_group(job.get(), 0, &settings));
         return job.try_step();
       },
       SW_ERROR_MISMATCH, "in slice 1, the parameter groups' settings"},
      {[](const SliceOfJob& slice, SlicedTrainer&) {
         ok(sw_comm_abort(slice.own.comm, "no more data"));
         return sw_comm_check(slice.own.comm);
       },
       SW_ERROR_ABORTED, "no more data"}};
  for (const Failure& failure : failures) {
    const Shared<std::atomic<int>> ready;
    const Shared<std::atomic<int>> told;
    run_slices(2, 2, [&](const SliceOfJob& slice) {
      SlicedTrainer job(slice, clipped_sgd(2));
      job.backward();
      ++*ready;
      ASSERT_TRUE(eventually([&] { return *ready == 4; }));
      if (slice.index == 1) {
        EXPECT_NE(failure.cause(slice, job), SW_OK);
      } else {
        EXPECT_FAILS(job.try_step(), failure.status, failure.text);
        ++*told;
      }
      EXPECT_TRUE(eventually([&] { return *told == 2; }));
    });
  }
}

TEST(Slices, ThatDontFitTogetherAreRefusedOnEveryRank) {
  run_slices(2, 2, [](const SliceOfJob& slice) {
    const auto create = [&](const sw_optimizer_config& config, int64_t count = 8, bool mark = true,
                            sw_comm* comm = nullptr) {
      const Owned<sw_model> model = describe(chain({count}));
      if (mark) ok(sw_model_mark_replicated(model.get(), 0));
      sw_optimizer* optimizer = nullptr;
      const sw_status status =
          sw_optimizer_create(comm ? comm : slice.own.comm, model.get(), &config, &optimizer);
      EXPECT_EQ(optimizer == nullptr, status != SW_OK);
      if (status == SW_OK) sw_optimizer_destroy(optimizer);
      return status;
    };
    const sw_optimizer_config usual = slice.join(config_for(3));
    const auto with = [&](auto field, auto value) {
      sw_optimizer_config config = usual;
      config.*field = value;
      return config;
    };
    using Config = sw_optimizer_config;
    EXPECT_FAILS(create(with(&Config::slice, 0)), SW_ERROR_ARGUMENT, "1 both have slice 0");
    EXPECT_FAILS(create(with(&Config::slice, slice.index + 1)), SW_ERROR_ARGUMENT,
                 "has slice 1, but there are 2 slices");
    EXPECT_FAILS(create(with(&Config::slice, slice.all.rank)), SW_ERROR_ARGUMENT,
                 "some ranks of its communicator have another");
    EXPECT_FAILS(create(with(&Config::clip_norm, slice.index)), SW_ERROR_MISMATCH,
                 "rank 0 has clip_norm 0, rank 1 has clip_norm 1");
    EXPECT_FAILS(create(with(&Config::stage, 3 + slice.index)), SW_ERROR_ARGUMENT, "stage is 4");
    EXPECT_FAILS(create(with(&Config::device_limit_bytes, slice.index == 1 ? 1 : SW_AUTO)),
                 SW_ERROR_MEMORY, "the job needs");
    EXPECT_FAILS(create(usual, 8 + slice.index), SW_ERROR_MISMATCH, "(9 x float32");
    EXPECT_FAILS(create(usual, 8, slice.index == 0), SW_ERROR_MISMATCH, "has replicated tensor");
    sw_optimizer_config alone = with(&Config::all_slices, nullptr);
    alone.slice = 1;
    EXPECT_FAILS(create(alone), SW_ERROR_ARGUMENT, "all_slices is null");

    sw_comm* child = nullptr;
    ASSERT_OK(sw_comm_split(slice.all.comm, slice.all.rank / 3, 0, &child));
    const Owned<sw_comm> uneven(child, sw_comm_destroy);
    EXPECT_FAILS(create(with(&Config::slice, slice.all.rank / 3), 8, true, child),
                 SW_ERROR_ARGUMENT, "slices must have one size");
    EXPECT_OK(create(usual, 8 + slice.index, false));
  });
}

TEST(Slices, ResumeFromOneFolderAtAnotherLayout) {
  const TemporaryFolder folder;
  const auto digest = [](const SlicedTrainer& job) {
    std::string bytes;
    for (const Floats& values : job.all_weights()) {
      for (const float value : values) bytes.append(reinterpret_cast<const char*>(&value), 4);
    }
    return std::to_string(std::hash<std::string>()(bytes));
  };
  const std::vector<std::string> saved = collect_ranks(4, [&](const Rank& rank) {
    const SliceOfJob slice(rank, 2);
    sw_optimizer_config config = config_for(3, 0.5);
    config.shard_size = 1;
    SlicedTrainer job(slice, config);
    for (int round = 0; round < 2; ++round) {
      job.train(1);
      ok(sw_checkpoint_save(job.get(), folder.path().c_str(), 0, nullptr, nullptr));
    }
    return digest(job);
  });
  EXPECT_NE(saved[0], saved[1]);
  run_slices(2, 3, [&](const SliceOfJob& slice) {
    const SlicedTrainer job(slice, config_for(1));
    ASSERT_OK(sw_checkpoint_load(job.get(), folder.path().c_str(), 0, nullptr, nullptr));
    EXPECT_EQ(digest(job), saved[slice.index]);
  });
}

}  // namespace
}  // namespace sw::test
