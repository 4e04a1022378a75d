// State that lives in files.
#include <fcntl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>

#include "conformance/rule_trainer.hpp"
#include "conformance/trainer.hpp"

namespace sw::test {
namespace {

struct Split {
  int stage;
  double offload_ratio;
  double disk_ratio;
  int32_t offload_params = 0;
};

// The first has no disk.
constexpr std::array kSplits{Split{2, 0, 0},
                             Split{2, 1, 1},
                             Split{3, 0.7, 0.5},
                             Split{3, 0.6, 0.4, 1},
                             Split{3, 0, 1, 1},
                             Split{3, 1, 1, 1},
                             Split{3, 1, 0.8, SW_PARAMS_IN_MEMORY}};

// Each tier's cut falls inside a tensor, and a part takes several windows.
Net awkward_net(sw_dtype dtype) {
  return {{{0, 900, dtype},
           {1, 29001, dtype},
           {1, 8500, dtype},
           {2, 3000, dtype, SW_FROZEN},
           {3, 47003, dtype},
           {3, 1, dtype},
           {4, 70, dtype}},
          true};
}

class Disk : public testing::Test {
 protected:
  [[nodiscard]] sw_optimizer_config config_of(Split split) const {
    sw_optimizer_config config = config_for(split.stage, split.offload_ratio);
    config.offload_params = split.offload_params;
    config.clip_norm = 3;
    if (split.disk_ratio != 0) config.disk_path = folder_.path().c_str();
    config.disk_ratio = split.disk_ratio;
    return config;
  }

  // The descriptors that a process has open in the folder.
  [[nodiscard]] std::vector<int> files_of(pid_t process) const {
    std::vector<int> files;
    for (const auto& entry :
         std::filesystem::directory_iterator("/proc/" + std::to_string(process) + "/fd")) {
      std::error_code closed;
      if (read_symlink(entry.path(), closed).string().starts_with(folder_.path())) {
        files.push_back(std::stoi(entry.path().filename()));
      }
    }
    return files;
  }

  // From now on, this process's files can only be read, or only be written.
  void break_files(int access) const {
    for (const int file : files_of(getpid())) {
      const int limited = open(("/proc/self/fd/" + std::to_string(file)).c_str(), access);
      ASSERT_EQ(dup2(limited, file), file);
      close(limited);
    }
  }

  const TemporaryFolder folder_;
};

void expect_alike(const std::vector<std::string>& bits) {
  for (std::size_t i = 0; i < bits.size(); ++i) EXPECT_EQ(bits[i], bits[0]) << "split " << i;
}

TEST_F(Disk, EverySplitGivesTheSameWeightsAlsoAfterAnEditAndWithIdleTensors) {
  run_ranks(2, [&](const Rank& rank) {
    for (const sw_dtype dtype : {SW_FLOAT32, SW_BFLOAT16}) {
      std::vector<std::string> bits;
      for (const Split split : kSplits) {
        Trainer trainer(rank, awkward_net(dtype), config_of(split));
        EXPECT_EQ(trainer.counter("disk_bytes") > 0, split.disk_ratio > 0);
        trainer.train(1, 2);
        trainer.train(1, 1, {.gives = [](int, int tensor) { return tensor != 2 && tensor != 6; }});
        if (split.disk_ratio == 0.5) trainer.expect_reference();

        const int32_t unit = 3;
        void* whole = nullptr;
        ok(sw_partition_gather(trainer.partition(), &unit, 1, trainer.stream()));
        ok(sw_partition_data(trainer.partition(), 4, &whole));
        const std::vector<char> zeros(40001 * width_of(dtype));
        ok(sw_copy(rank.comm, zeros.data(), whole, std::ssize(zeros), trainer.stream()));
        ok(sw_partition_commit(trainer.partition(), &unit, 1, 0, trainer.stream()));
        ok(sw_partition_release(trainer.partition(), &unit, 1, trainer.stream()));
        trainer.give({{4, Floats(47003, 0.01F)}});
        trainer.step();
        bits.push_back(trainer.bits());
      }
      expect_alike(bits);
    }
  });
}

TEST_F(Disk, RulesOfElementsAndOfWholeTensorsGiveTheSameWeights) {
  run_ranks(2, [&](const Rank& rank) {
    Net net = mixed_net();
    net.tensors.push_back({net.units(), 30001, SW_BFLOAT16, kLion});
    net.tensors.push_back({net.units(), 20001, SW_FLOAT32, kMirror});
    net.tensors.push_back({net.units(), 40001, SW_FLOAT32, kSlowLion});
    std::vector<std::string> bits;
    for (const Split split : kSplits) {
      RuleTrainer job(rank, net, config_of(split));
      for (const int step : {0, 1, 2}) {
        job.backward([&](int, int tensor) { return step != 1 || tensor % 3 != 0; });
        job.step();
      }
      std::string& all = bits.emplace_back();
      for (int tensor = 0; tensor < net.size(); ++tensor) {
        const Floats weights = job.weights(tensor);
        all.append(reinterpret_cast<const char*>(weights.data()), weights.size() * sizeof(float));
      }
      all = std::to_string(std::hash<std::string>{}(all));
    }
    expect_alike(bits);
  });
}

TEST_F(Disk, ACheckpointMovesBetweenSplitsAndHybridSharding) {
  const std::string path = folder_ / "checkpoint";
  run_ranks(2, [&](const Rank& rank) {
    const Net net = awkward_net(SW_BFLOAT16);
    Trainer straight(rank, net, config_of(kSplits[0]));
    ok(sw_checkpoint_save(straight.get(), path.c_str(), 0, nullptr, nullptr));
    for (const Split split : kSplits) {
      sw_optimizer_config config = config_of(split);
      config.shard_size = split.disk_ratio == 1 ? 1 : 0;
      config.clip_norm = 0;
      Trainer moved(rank, net, config);
      ok(sw_checkpoint_load(moved.get(), path.c_str(), 0, nullptr, moved.stream()));
      for (Trainer* trainer : {&straight, &moved}) {
        trainer->give({{1, Floats(29001, 0.001F)}, {4, Floats(47003, -0.002F)}});
        trainer->step();
      }
      for (const int tensor : {1, 3, 4}) EXPECT_EQ(moved.weights(tensor), straight.weights(tensor));
      ok(sw_checkpoint_save(moved.get(), path.c_str(), 0, nullptr, moved.stream()));
    }
  });
}

TEST_F(Disk, StateThereIsCopiedAndHasNoAddress) {
  run_ranks(1, [&](const Rank& rank) {
    const Trainer trainer(rank, chain({5, 20001}), config_of({3, 0.8, 0.5, 1}));
    sw_shard shard{};
    EXPECT_FAILS(
        sw_optimizer_state_shard(trainer.get(), 1, "moment1", SW_TIER_HOST, &shard, nullptr),
        SW_ERROR_STATE, "lives on disk");
    EXPECT_FAILS(sw_partition_shard(trainer.partition(), 1, &shard), SW_ERROR_STATE,
                 "lives on disk");
    const Floats values = initial_weights(7, 20001);
    ok(sw_optimizer_write_array(trainer.get(), 1, "moment2", values.data(), 80004, nullptr));
    EXPECT_EQ(trainer.state(1, SW_STATE_MOMENT2), values);
    Floats read(20001, 1);
    ok(sw_optimizer_read_array(trainer.get(), 1, "moment1", read.data(), 80004, nullptr));
    EXPECT_EQ(read, Floats(20001));
    EXPECT_FAILS(sw_optimizer_read_array(trainer.get(), 1, "master", read.data(), 8, nullptr),
                 SW_ERROR_ARGUMENT, "this rank has 80004");
  });
}

TEST_F(Disk, ATensorsInfoSizesTheCopyOfItsRulesState) {
  run_ranks(3, [&](const Rank& rank) {
    const Net net = mixed_net();
    const RuleTrainer trainer(rank, net, config_of({3, 1, 1}));
    for (int tensor = 0; tensor < net.size(); ++tensor) {
      const TensorDef& def = net.at(tensor);
      sw_tensor_info info{};
      ok(sw_partition_tensor_info(trainer.partition(), tensor, &info, sizeof info));
      const DeviceArray<int64_t> total(rank.comm, {info.state_count});
      ok(sw_all_reduce(total.data(), total.data(), 1, SW_INT64, SW_SUM, rank.comm, nullptr));
      EXPECT_EQ(total.read()[0], def.group == SW_FROZEN ? 0 : def.count);
      if (def.group == SW_FROZEN) continue;
      Floats read(info.state_count, 1);
      EXPECT_OK(sw_optimizer_read_array(trainer.get(), tensor,
                                        def.group == kAdamW ? "moment1" : "momentum", read.data(),
                                        4 * info.state_count, nullptr));
      EXPECT_EQ(read, Floats(info.state_count));
    }
  });
}

TEST_F(Disk, AStepReadsAndWritesItsStateOnceAndReadsShardsAheadOfTheirGathers) {
  run_ranks(1, [&](const Rank& rank) {
    constexpr int64_t kCount = 8192;
    sw_optimizer_config config = config_of({3, 1, 1, 1});
    config.prefetch_bytes = 0;
    Trainer trainer(rank, chain(std::vector(6, kCount), SW_BFLOAT16), config);
    trainer.train(2);
    // What was started is counted once it has ended.
    const auto has_read = [&](int64_t bytes) {
      return eventually([&] { return trainer.counter("disk_bytes_read") == bytes; }, 10);
    };
    const int64_t read = trainer.counter("disk_bytes_read");
    const int64_t written = trainer.counter("disk_bytes_written");
    ok(sw_optimizer_begin_pass(trainer.get(), SW_PASS_FORWARD, SW_SYNC_DEFAULT, nullptr));
    EXPECT_TRUE(has_read(read + 2 * 2 * kCount));
    ok(sw_optimizer_enter(trainer.get(), 0, nullptr));
    EXPECT_TRUE(has_read(read + 3 * 2 * kCount));
    ok(sw_optimizer_end_pass(trainer.get(), nullptr));
    trainer.train(1);
    EXPECT_EQ(trainer.counter("disk_bytes_written") - written, 6 * kCount * (12 + 2));
  });
}

TEST_F(Disk, AutomaticRatiosAreTheSmallestThatFitBothLimitsOfTheTightestRank) {
  run_ranks(2, [&](const Rank& rank) {
    const Net net = transformer(6, 50000);
    const auto plan_for = [&](double offload_ratio, double disk_ratio) {
      const sw_optimizer_config config = config_of({3, offload_ratio, disk_ratio});
      sw_memory_plan plan{};
      ok(sw_plan_memory(describe(net).get(), &config, 2, &plan, sizeof plan));
      return plan;
    };
    const sw_memory_plan wanted = plan_for(0.8, 0.7);
    sw_optimizer_config config = config_of({3, SW_AUTO, SW_AUTO});
    config.device_limit_bytes = wanted.device_bytes * (1 + rank.rank);
    config.host_limit_bytes = wanted.host_bytes * (2 - rank.rank);
    Trainer trainer(rank, net, config);
    sw_memory_plan plan{};
    ok(sw_optimizer_get_plan(trainer.get(), &plan, sizeof plan));
    EXPECT_NEAR(plan.offload_ratio, 0.8, 0.05);
    EXPECT_NEAR(plan.disk_ratio, 0.7, 0.05);
    EXPECT_GT(plan_for(plan.offload_ratio, plan.disk_ratio - 1e-5).host_bytes, wanted.host_bytes);
    trainer.train(1);
    trainer.expect_reference();
    EXPECT_LE(trainer.counter("host_bytes"), wanted.host_bytes);
  });
}

TEST_F(Disk, AFolderThatOneRankCannotUseIsRefusedOnAllAtCreation) {
  if (ranks_are_threads()) GTEST_SKIP() << "limits a process";
  write_file(folder_ / "a file", "");
  run_ranks(2, [&](const Rank& rank) {
    const auto refused = [&](const sw_optimizer_config& config, sw_status status,
                             const char* text) {
      sw_optimizer* optimizer = nullptr;
      EXPECT_FAILS(
          sw_optimizer_create(rank.comm, describe(chain({1 << 20})).get(), &config, &optimizer),
          status, text);
    };
    refused(config_of({3, 0, 1}), SW_ERROR_ARGUMENT, "set offload_ratio too");
    refused(config_of({3, 1, 1.5}), SW_ERROR_ARGUMENT, "disk_ratio is 1.5");
    sw_optimizer_config config = config_of({3, 1, 1});
    const std::string bad = folder_ / "a file/below";
    if (rank.rank == 1) config.disk_path = bad.c_str();
    refused(config, SW_ERROR_SYSTEM, "a file/below\": Not a directory");

    rlimit limit{};
    getrlimit(RLIMIT_FSIZE, &limit);
    const rlimit small{1 << 20, limit.rlim_max};
    signal(SIGXFSZ, SIG_IGN);
    if (rank.rank == 1) setrlimit(RLIMIT_FSIZE, &small);
    refused(config_of({3, 1, 1}), SW_ERROR_SYSTEM, "can't reserve 2.0 MiB");
    setrlimit(RLIMIT_FSIZE, &limit);
    Trainer(rank, chain({100}), config_of({3, 1, 1})).train(1);
  });
}

TEST_F(Disk, AnIoErrorFailsTheStepOnEveryRankAndLeavesTheCheckpoint) {
  if (ranks_are_threads()) GTEST_SKIP() << "breaks a process's files";
  const TemporaryFolder saved;
  for (const int access : {O_RDONLY, O_WRONLY}) {
    run_ranks(2, [&](const Rank& rank) {
      Trainer trainer(rank, awkward_net(SW_BFLOAT16), config_of({3, 1, 1}));
      if (access == O_RDONLY) {
        ok(sw_checkpoint_save(trainer.get(), saved.path().c_str(), 0, nullptr, nullptr));
      }
      ok(sw_checkpoint_load(trainer.get(), saved.path().c_str(), 0, nullptr, nullptr));
      trainer.accumulate();
      if (rank.rank == 1) break_files(access);
      EXPECT_FAILS(sw_optimizer_step(trainer.get(), nullptr, 0, trainer.stream()),
                   rank.rank == 1 ? SW_ERROR_SYSTEM : SW_ERROR_PEER,
                   access == O_RDONLY ? "can't write the state in" : "can't read the state in");
      EXPECT_CONTAINS(sw_last_error(), "restart from the last one");
      EXPECT_NE(sw_checkpoint_save(trainer.get(), saved.path().c_str(), 0, nullptr, nullptr),
                SW_OK);
    });
  }
}

TEST_F(Disk, FilesHaveNoNamesAndAForkedChildKeepsNone) {
  if (ranks_are_threads()) GTEST_SKIP() << "forks a rank";
  run_ranks(1, [&](const Rank& rank) {
    Trainer trainer(rank, awkward_net(SW_BFLOAT16), config_of({3, 1, 1, 1}));
    EXPECT_EQ(files_of(getpid()).size(), 4);
    EXPECT_TRUE(std::filesystem::is_empty(folder_.path()));
    // A data loader forks while reads are under way.
    const auto fork_one = [&] {
      const pid_t child = fork();
      if (child == 0) _exit(files_of(getpid()).empty() ? 0 : 1);
      int status = 1;
      waitpid(child, &status, 0);
      EXPECT_EQ(status, 0);
    };
    trainer.train(2, 1, {.between_calls = fork_one});
    trainer.expect_reference();
  });
}

using LargeDisk = Disk;

TEST_F(LargeDisk, AModelTrainsWhoseStateIsTwiceTheMemoryThatItMayHave) {
  if (test_device() != SW_DEVICE_HOST) GTEST_SKIP() << "limits host memory";
  constexpr int64_t kCount = 1 << 21;
  constexpr int kUnits = 96;
  run_ranks(1, [&](const Rank& rank) {
    const rlimit cap{kCount * kUnits * 12 / 2, RLIM_INFINITY};
    ASSERT_EQ(setrlimit(RLIMIT_DATA, &cap), 0);
    const auto model = describe(chain(std::vector(kUnits, kCount), SW_BFLOAT16));
    sw_optimizer* raw = nullptr;
    sw_optimizer_config config = config_of({3, 1, 0, 1});
    ASSERT_EQ(sw_optimizer_create(rank.comm, model.get(), &config, &raw), SW_ERROR_MEMORY);
    config = config_of({3, 1, 1, 1});
    ASSERT_OK(sw_optimizer_create(rank.comm, model.get(), &config, &raw));
    const Owned<sw_optimizer> optimizer(raw, sw_optimizer_destroy);
    const Floats gradient(kCount, 1);
    for (int step = 0; step < 2; ++step) {
      ok(sw_optimizer_begin_pass(raw, SW_PASS_BACKWARD, SW_SYNC_DEFAULT, nullptr));
      for (int unit = kUnits; unit-- > 0;) {
        ok(sw_optimizer_enter(raw, unit, nullptr));
        ok(sw_optimizer_add_gradient(raw, unit, gradient.data(), SW_FLOAT32, nullptr));
        ok(sw_optimizer_leave(raw, unit, nullptr));
      }
      ok(sw_optimizer_end_pass(raw, nullptr));
      ok(sw_optimizer_step(raw, nullptr, 0, nullptr));
    }
    Floats master(kCount);
    ok(sw_optimizer_read_state(raw, 40, SW_STATE_MASTER, master.data(), nullptr, nullptr));
    EXPECT_NEAR(master.back(), -2e-3, 1e-6);  // Adam moves by its rate.
  });
}

}  // namespace
}  // namespace sw::test
