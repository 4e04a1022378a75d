#include <sys/stat.h>
#include <unistd.h>

#include "checkpoint/trainee.hpp"

namespace sw::test::checkpoints {
namespace {

void barrier(const Rank& rank) { ok(sw_barrier(rank.comm, nullptr)); }

TEST(Checkpoint, LoadsBitForBitInAnyLayout) {
  const TemporaryFolder folder;
  const std::string path = folder / "made/on/demand";
  const std::string saved = train_and_save(3, {.offload_ratio = 0.5, .tensors = kLarge}, path);
  for (const int world_size : {1, 2, 3, 4}) {
    run_ranks(world_size, [&](const Rank& rank) {
      for (Recipe recipe : {Recipe{.stage = 1, .offload_ratio = 1, .units = 1},
                            Recipe{.stage = 2, .offload_ratio = 0.3, .units = 7},
                            Recipe{.units = 2, .offload_params = world_size % 2 == 0}}) {
        recipe.tensors = kLarge;
        Trainee job(rank, recipe, 2);
        job.backward(9);  // The load drops these gradients, so the save below is allowed.
        ASSERT_OK(job.load(path));
        EXPECT_EQ(job.snapshot(), saved) << "W " << world_size << ", stage " << recipe.stage;
        EXPECT_EQ(job.steps(0), 3);
        EXPECT_EQ(job.steps(2), 1);
        if (recipe.stage == 1) {
          ASSERT_OK(job.save(path));  // So the later layouts also read what this one wrote.
        }
      }
    });
  }
}

TEST(Checkpoint, ARulesStateAndTensorDataMoveBetweenShardsAndOwners) {
  const TemporaryFolder folder;
  const std::string saved = collect_ranks(2, [&](const Rank& rank) {
    Trainee job(rank, {.offload_ratio = 0.5, .tensors = kLarge, .rule_flags = SW_RULE_WHOLE}, 1);
    Extras extras;
    if (job.rule_shards(0).empty()) extras.set_tensor_data(0, "only here");
    EXPECT_FAILS(job.save(folder.path(), 0, extras.get()), SW_ERROR_MISMATCH, "would store it");
    for (const int32_t id : {0, 1}) {
      extras.set_tensor_data(id, job.rule_shards(id).empty() ? "no owner's" : std::to_string(id));
    }
    ok(job.save(folder.path(), 0, extras.get()));
    return job.snapshot();
  })[0];
  run_ranks(3, [&](const Rank& rank) {
    for (Recipe recipe : {Recipe{.stage = 1, .offload_ratio = 0.4, .rule_flags = 0},
                          Recipe{.units = 1, .rule_flags = SW_RULE_WHOLE}}) {
      recipe.tensors = kLarge;
      Trainee job(rank, recipe, 2);
      Extras extras;
      EXPECT_FAILS(job.load(folder.path()), SW_ERROR_CHECKPOINT, "give extras");
      ASSERT_OK(job.load(folder.path(), 0, extras.get()));
      EXPECT_EQ(job.snapshot(), saved);
      for (const int32_t id : {0, 1}) {
        EXPECT_EQ(extras.tensor_data(id), job.rule_shards(id).empty() ? "" : std::to_string(id));
      }
      ASSERT_OK(job.save(folder.path(), 0, extras.get()));  // For the next layout to read.
      EXPECT_FAILS(sw_extras_set_tensor_data(extras.get(), 0, nullptr, 1), SW_ERROR_ARGUMENT,
                   "null");

      // Half-way through an update, master weights and state belong to no one step.
      sw_update_config edit;
      ok(sw_update_config_init(&edit, sizeof edit));
      edit.scope = SW_UPDATE_EDIT;
      ok(sw_optimizer_begin_update(job.optimizer(), 1, &edit, nullptr, 0, nullptr));
      EXPECT_FAILS(job.save(folder.path()), SW_ERROR_STATE, "update");
      EXPECT_FAILS(job.load(folder.path()), SW_ERROR_STATE, "update");
      for (int32_t pieces = 1; pieces > 0;)
        ok(sw_optimizer_next_batch(job.optimizer(), &pieces, nullptr));
      ok(sw_optimizer_end_update(job.optimizer(), nullptr));
    }
  });
}

TEST(Checkpoint, AResumedRunHasTheBitsOfAnUnbrokenOne) {
  const TemporaryFolder folder;
  run_ranks(2, [&](const Rank& rank) {
    for (const Recipe& recipe :
         {Recipe{.stage = 1, .tensors = tensors(SW_FLOAT16)},
          Recipe{.stage = 2, .algorithm = SW_SGD_MOMENTUM}, Recipe{.algorithm = SW_SGD},
          Recipe{.offload_ratio = 0.5, .algorithm = SW_ADAM}}) {
      // In fp16 the save falls between two overflows, and within a window of clean steps.
      const auto run = [](Trainee& job, int first, int end) {
        std::string history;
        for (int step = first; step < end; ++step) {
          job.backward(step, step == 4 || step == 6);
          job.step();
          history += job.snapshot();
        }
        return history;
      };
      for (const int stop : {2, 6}) {
        Trainee unbroken(rank, recipe, 1);
        run(unbroken, 0, stop);
        ASSERT_OK(unbroken.save(folder.path()));
        Trainee resumed(rank, recipe, 2);
        ASSERT_OK(resumed.load(folder.path()));
        EXPECT_EQ(run(resumed, stop, stop + 2), run(unbroken, stop, stop + 2));
      }
    }
  });
}

TEST(Checkpoint, WeightsAloneReachMasterWeightsAndModelsThatOnlyRun) {
  const TemporaryFolder folder;
  run_ranks(2, [&](const Rank& rank) {
    Trainee source(rank, {}, 1);
    source.train(0, 2);
    ASSERT_OK(source.save(folder / "all"));
    ASSERT_OK(source.save(folder / "weights", SW_CHECKPOINT_WEIGHTS_ONLY));
    for (const char* name : {"all", "weights"}) {
      Trainee live(rank, {.offload_ratio = 0.5}, 2);
      live.train(5, 6);
      const std::string moments = live.state(0, SW_STATE_MOMENT1);
      ASSERT_OK(live.load(folder / name, SW_CHECKPOINT_WEIGHTS_ONLY));
      EXPECT_TRUE(live.state(0, SW_STATE_MOMENT1) == moments);
      EXPECT_EQ(live.steps(0), 1);
      live.set_rate(0);
      live.train(6, 7);
      EXPECT_EQ(live.all_weights(), source.all_weights());

      Trainee runner(rank, {.algorithm = SW_NO_UPDATE}, 3);
      ASSERT_OK(runner.load(folder / name));
      EXPECT_EQ(runner.all_weights(), source.all_weights());
    }
    EXPECT_FAILS(source.load(folder / "weights"), SW_ERROR_CHECKPOINT, "no optimizer state");
  });
}

TEST(Checkpoint, ALoadReachesUnitsThatAreGatheredOrKeptForBackward) {
  const TemporaryFolder folder;
  const std::string saved = train_and_save(1, {}, folder.path());
  run_ranks(2, [&](const Rank& rank) {
    Trainee job(rank, {}, 2);
    ok(sw_optimizer_begin_pass(job.optimizer(), SW_PASS_FORWARD, SW_SYNC_DEFAULT, nullptr));
    ok(sw_optimizer_enter(job.optimizer(), 2, nullptr));
    ok(sw_optimizer_leave(job.optimizer(), 2, nullptr));
    ok(sw_optimizer_end_pass(job.optimizer(), nullptr));
    sw_partition* partition = partition_of(job.optimizer());
    const int32_t held = 0;
    ok(sw_partition_gather(partition, &held, 1, nullptr));
    ASSERT_OK(job.load(folder.path()));
    EXPECT_EQ(job.snapshot(), saved);
    ok(sw_partition_release(partition, &held, 1, nullptr));
  });
}

TEST(Checkpoint, MasterWeightsCarryOverBetweenTypes) {
  const TemporaryFolder folder;
  run_ranks(2, [&](const Rank& rank) {
    Trainee half(rank, {}, 1);
    half.train(0, 2);
    ASSERT_OK(half.save(folder.path()));
    Trainee full(rank, {.tensors = tensors(SW_FLOAT32)}, 2);
    ASSERT_OK(full.load(folder.path()));
    EXPECT_TRUE(full.weights(0) == half.state(0, SW_STATE_MASTER));
    ASSERT_OK(full.save(folder.path()));
    Trainee again(rank, {.stage = 1}, 3);
    ASSERT_OK(again.load(folder.path()));
    EXPECT_EQ(again.snapshot(), half.snapshot());

    // A job in fp16 keeps the loss scale that it needs.
    Trainee scaled(rank, {.tensors = tensors(SW_FLOAT16)}, 4);
    ASSERT_OK(scaled.load(folder.path()));
    EXPECT_CONTAINS(scaled.snapshot(), "loss scale 65536");
  });
}

TEST(Checkpoint, ASaveThatWouldLoseGradientsIsRefused) {
  const TemporaryFolder folder;
  run_ranks(2, [&](const Rank& rank) {
    for (const int32_t stage : {1, 2, 3}) {
      Trainee job(rank, {.stage = stage}, 1);
      Trainee twin(rank, {.stage = stage}, 1);
      job.backward(1);
      EXPECT_FAILS(job.save(folder / "never"), SW_ERROR_STATE, "accumulation");
      EXPECT_OK(job.save(folder / "weights", SW_CHECKPOINT_WEIGHTS_ONLY));
      job.step();
      twin.train(1, 2);
      EXPECT_EQ(job.snapshot(), twin.snapshot());

      ok(sw_optimizer_begin_pass(job.optimizer(), SW_PASS_FORWARD, SW_SYNC_DEFAULT, nullptr));
      EXPECT_FAILS(job.save(folder / "never"), SW_ERROR_STATE, "pass");
      EXPECT_FAILS(job.load(folder / "weights"), SW_ERROR_STATE, "pass");
      ok(sw_optimizer_end_pass(job.optimizer(), nullptr));
    }
  });
  EXPECT_EQ(listing(folder.path()), std::vector<std::string>{"weights"});
}

TEST(Checkpoint, AnotherModelIsRefusedByNameAndNothingChanges) {
  const TemporaryFolder folder;
  train_and_save(1, {}, folder.path());
  using Edit = std::function<void(Recipe&)>;
  const std::vector<std::pair<Edit, std::string>> cases = {
      {[](Recipe& r) { r.tensors[5].name = "other"; }, "\"other\" is not in the checkpoint"},
      {[](Recipe& r) { r.tensors.pop_back(); }, "\"indices\" is not in the model"},
      {[](Recipe& r) {
         r.tensors[5].shape = {11, 7};
       },
       "\"frozen\" is BF16 [7, 11] in the"},
      {[](Recipe& r) { r.tensors[6].dtype = SW_INT32; }, "\"indices\" is I64 [9] in the"},
      {[](Recipe& r) { r.tensors[5].group = 0; }, "\"frozen\" is frozen in the checkpoint"},
      {[](Recipe& r) { r.tensors[2].group = 2; }, "\"rare\" is in group 1 in the checkpoint"},
      {[](Recipe& r) { r.algorithm = SW_SGD_MOMENTUM; }, "adamw"},
      {[](Recipe& r) {
         r.tensors[5].alias = "indices";
         r.tensors.pop_back();
       },
       "tied in the model"}};
  run_ranks(2, [&](const Rank& rank) {
    for (const auto& [edit, message] : cases) {
      Recipe recipe;
      edit(recipe);
      Trainee job(rank, recipe, 2);
      const std::string before = job.snapshot();
      EXPECT_FAILS(job.load(folder.path()), SW_ERROR_CHECKPOINT, message);
      EXPECT_EQ(job.snapshot(), before);
    }
  });
}

TEST(Checkpoint, APartialOneLeavesFrozenTensorsAlone) {
  const TemporaryFolder folder;
  run_ranks(2, [&](const Rank& rank) {
    Trainee source(rank, {}, 1);
    source.train(0, 2);
    ASSERT_OK(source.save(folder.path(), SW_CHECKPOINT_PARTIAL));
    Recipe recipe;
    std::swap(recipe.tensors[0].name, recipe.tensors[0].alias);  // Either name finds it.
    Trainee job(rank, recipe, 2);
    const std::string frozen = job.weights(5);
    EXPECT_FAILS(job.load(folder.path()), SW_ERROR_CHECKPOINT, "\"frozen\"");
    ASSERT_OK(job.load(folder.path(), SW_CHECKPOINT_PARTIAL));
    EXPECT_TRUE(job.weights(5) == frozen);
    EXPECT_TRUE(job.state(0, SW_STATE_MOMENT2) == source.state(0, SW_STATE_MOMENT2));
  });
}

TEST(Checkpoint, DamageIsNamedOnEveryRankAndSavingAgainWorks) {
  const TemporaryFolder folder;
  using Harm = std::function<void(const std::string& path, std::string bytes)>;
  const auto flip = [](double where) -> Harm {
    return [where](const std::string& path, std::string bytes) {
      bytes[static_cast<size_t>(where * static_cast<double>(bytes.size() - 1))] ^= 1;
      write_file(path, bytes);
    };
  };
  const std::vector<Harm> harms = {
      flip(0),
      flip(0.1),
      flip(0.7),
      flip(1),
      [](const std::string& path, const std::string& b) { write_file(path, b.substr(0, 300)); },
      [](const std::string& path, const std::string&) { write_file(path, ""); },
      [](const std::string& path, const std::string&) { unlink(path.c_str()); }};
  run_ranks(2, [&](const Rank& rank) {
    Trainee source(rank, {}, 1);
    Trainee job(rank, {}, 2);
    const std::string before = job.snapshot();
    for (const size_t victim : {0U, 2U}) {  // The manifest, and a file that only rank 1 reads.
      for (const Harm& harm : harms) {
        ASSERT_OK(source.save(folder.path()));
        const std::vector<std::string> names = listing(folder.path());
        ASSERT_EQ(names.size(), 3U);
        barrier(rank);
        if (rank.rank == 0) harm(folder / names[victim], read_file(folder / names[victim]));
        barrier(rank);
        EXPECT_FAILS(job.load(folder.path()), SW_ERROR_CHECKPOINT, names[victim]);
        EXPECT_EQ(job.snapshot(), before);
      }
    }
  });
}

TEST(Checkpoint, EachRankGetsItsOwnExtrasOrElseRankZeros) {
  const TemporaryFolder folder;
  const std::vector<uint8_t> mask(100'000, 1);
  const auto data_of = [](int rank) { return std::string("\0rank", 5) + std::to_string(rank); };
  run_ranks(3, [&](const Rank& rank) {
    Trainee job(rank, {}, 1);
    const DeviceArray<float> mean(rank.comm, noise(5, rank.rank));
    std::vector<uint8_t> shared = mask;
    Extras extras(rank.rank == 2 ? "" : data_of(rank.rank));
    extras.add("mask", "BOOL", 100'000, shared.data());
    extras.add("mean", "F32", 5, mean.data());
    ASSERT_OK(job.save(folder.path(), 0, extras.get()));
  });
  EXPECT_LT(read_file(folder / listing(folder.path())[2]).size(), mask.size());
  run_ranks(4, [&](const Rank& rank) {
    Trainee job(rank, {}, 2);
    const DeviceArray<double> mean(rank.comm, std::vector<double>(5));
    std::vector<uint8_t> shared(mask.size());
    Extras extras("old");
    extras.add("mean", "F64", 5, mean.data());
    EXPECT_FAILS(job.load(folder.path(), 0, extras.get()), SW_ERROR_CHECKPOINT, "\"mask\"");
    EXPECT_EQ(extras.data(), "old");
    extras.add("mask", "BOOL", 100'000, shared.data());
    ASSERT_OK(job.load(folder.path(), 0, extras.get()));
    const std::vector<float> wanted = noise(5, rank.rank % 3);
    EXPECT_EQ(mean.read(), std::vector<double>(wanted.begin(), wanted.end()));
    EXPECT_TRUE(shared == mask);
    EXPECT_EQ(extras.data(), rank.rank == 2 ? "" : data_of(rank.rank % 3));
    ASSERT_OK(sw_checkpoint_read_data(folder.path().c_str(), 1, extras.get()));
    EXPECT_EQ(extras.data(), data_of(1));
  });
}

TEST(Checkpoint, ASaveHarmsNothingThatIsNotItsOwn) {
  const TemporaryFolder folder;
  write_file(folder / "file", "mine");
  mkdir((folder / "site").c_str(), 0777);
  write_file(folder / "site/manifest.json", "{\"icons\": []}");
  const std::vector<std::string> neighbours = {"model.safetensors",
                                               "shardwire-0123456789abcdef-rank1.safetensors.bak",
                                               "shardwire-export-rank00000.safetensors"};
  for (const std::string& name : neighbours) write_file(folder / name, "mine");
  run_ranks(2, [&](const Rank& rank) {
    Trainee job(rank, {}, 1);
    EXPECT_FAILS(job.save(folder / "file"), SW_ERROR_ARGUMENT, "is not a folder");
    EXPECT_FAILS(job.save(folder / "site"), SW_ERROR_ARGUMENT, "not part of a Shardwire");
    EXPECT_FAILS(job.load(folder / "site"), SW_ERROR_CHECKPOINT, "not the manifest");
    EXPECT_FAILS(job.load(folder / "absent"), SW_ERROR_CHECKPOINT, "does not exist");
    EXPECT_OK(job.save(folder.path()));
    EXPECT_OK(job.save(folder.path() + "/"));
  });
  for (const std::string& name : neighbours) EXPECT_EQ(read_file(folder / name), "mine");
  EXPECT_EQ(read_file(folder / "file"), "mine");
  EXPECT_EQ(listing(folder / "site").size(), 1U);
  EXPECT_EQ(listing(folder.path()).size(), neighbours.size() + 2 + 3);
}

TEST(Checkpoint, OneRanksMistakeIsAnErrorOnAll) {
  const TemporaryFolder folder;
  run_ranks(2, [&](const Rank& rank) {
    Trainee job(rank, {}, 1);
    const bool odd = rank.rank == 1;
    const std::string path = folder / "a";
    const std::string own = folder / (odd ? "b" : "a");
    EXPECT_FAILS(job.save(odd ? "" : path), SW_ERROR_ARGUMENT, "path");
    EXPECT_FAILS(job.save(path, odd ? 64 : 0), SW_ERROR_ARGUMENT, "flags");
    EXPECT_FAILS(job.save(path, odd ? SW_CHECKPOINT_PARTIAL : 0), SW_ERROR_MISMATCH, "flags");
    EXPECT_FAILS(job.save(own), SW_ERROR_ARGUMENT, "same folder");
    float value = 0;
    Extras extras;
    if (odd) extras.add("lonely", "F32", 1, &value);
    EXPECT_FAILS(job.save(path, 0, extras.get()), SW_ERROR_MISMATCH, "lonely");
    Extras clash;
    clash.add("head", "F32", 1, &value);
    EXPECT_FAILS(job.save(path, 0, clash.get()), SW_ERROR_ARGUMENT, "\"head\"");

    ASSERT_OK(job.save(folder / "a"));
    ASSERT_OK(job.save(folder / "b"));
    EXPECT_FAILS(job.load(own), SW_ERROR_MISMATCH, "checkpoint");
    EXPECT_OK(job.load(path));
  });
}

}  // namespace
}  // namespace sw::test::checkpoints
