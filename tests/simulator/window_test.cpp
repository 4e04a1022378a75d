// SHARDWIRE_NCCL_REGISTER's windows and copy engines, and what may go wrong in them.
#include <nccl.h>

#include <atomic>
#include <csignal>
#include <thread>

#include "cuda/callers_nccl.hpp"
#include "simulator/halving.hpp"
#include "simulator/leaks.hpp"
#include "simulator/sum.hpp"

#ifdef NCCL_CTA_POLICY_ZERO
namespace sw::test {
namespace {

constexpr const char* kVariable = "SHARDWIRE_NCCL_REGISTER";
constexpr int64_t kElements = 30011;

// Four units of one tensor each, of which the pool holds two at a time.
class Units {
 public:
  explicit Units(const Rank& self, const sw_gather_memory& memory = {}) {
    sw_model* model = nullptr;
    ok(sw_model_create(SW_AUTO, &model));
    for (int32_t i = 0, id = 0; i < 4; ++i) {
      const std::string name = "layer" + std::to_string(i);
      ok(sw_model_add_unit(model, name.c_str(), 0, &id));
      ok(sw_model_add_tensor(model, i, name.c_str(), SW_FLOAT32, &kElements, 1, 0, &id));
    }
    sw_partition_config config;
    ok(sw_partition_config_init(&config, sizeof config));
    config.keep_bytes = 0;
    config.memory = memory;
    const sw_status created = sw_partition_create(self.comm, model, &config, &partition);
    sw_model_destroy(model);
    ok(created);
    for (int i = 0; i < 4; ++i) {
      ok(sw_partition_write(partition, i, 0, kElements, values(i).data(), SW_FLOAT32, nullptr));
    }
  }
  Units(const Units&) = delete;
  Units& operator=(const Units&) = delete;
  ~Units() { sw_partition_destroy(partition); }

  static Floats values(int unit) { return Floats(kElements, static_cast<float>(unit + 1)); }
  sw_status gather(int32_t unit) { return sw_partition_gather(partition, &unit, 1, nullptr); }
  sw_status release(int32_t unit) { return sw_partition_release(partition, &unit, 1, nullptr); }
  void expect_values(int unit) {
    Floats got(kElements);
    ok(sw_partition_read(partition, unit, got.data(), nullptr));
    EXPECT_TRUE(got == values(unit)) << "unit " << unit;
  }

  sw_partition* partition = nullptr;
};

void brief_timeout(sw_comm_config& config) { config.timeout = 2; }

TEST(CudaWindows, EveryGatherOfTrainingRunsInAWindow) {
  for (const bool copies : {false, true}) {
    const ScopedVariable setting(kVariable, copies ? "copy-engine" : "window");
    // A nonblocking communicator finishes a registration later.
    const ScopedVariable mode("NCCL_COMM_BLOCKING", copies ? "0" : "1");
    run_without_leaks(copies ? 2 : 3, [&](const Rank& self) {
      for (const Plan& plan : kPlans) {
        Halving job(self, plan);
        const auto outside = [&] {
          return sim::calls_of("ncclAllGather") -
                 sim::calls_of(copies ? "copy engine" : "symmetric kernel");
        };
        const std::size_t at_creation = outside();
        job.train(1);
        sw_shard shard;  // Asking for a derived shard makes this rank alone store it.
        if (self.rank == 0) ok(sw_partition_shard(job.partition(), 1, &shard));
        job.train(1);
        job.expect_halved();
        EXPECT_EQ(outside(), at_creation) << "stage " << plan.stage;
      }
      EXPECT_EQ(sim::calls_of(copies ? "symmetric kernel" : "copy engine"), 0);
    });
  }
}

TEST(CudaWindows, HoldsBeyondThePlanSpillOutsideTheWindows) {
  const ScopedVariable setting(kVariable, "window");
  run_without_leaks(2, [](const Rank& self) {
    Units units(self);
    const std::size_t before = sim::calls_of("symmetric kernel");
    for (int unit = 0; unit < 4; ++unit) ASSERT_OK(units.gather(unit));
    EXPECT_EQ(sim::calls_of("symmetric kernel"), before + 2);
    EXPECT_EQ(counter_of(self.comm, "windows"), 2);
    for (int unit = 0; unit < 4; ++unit) units.expect_values(unit);
  });
}

TEST(CudaWindows, ACallersGathersLandInThePoolAndMayMoveOutOfIt) {
  const ScopedVariable setting(kVariable, "window");
  run_without_leaks(2, [](const Rank& self) {
    const DeviceArray<float> elsewhere(self.comm, Floats(2 * kElements, 7));
    void* place = nullptr;
    const auto acquire = [](void* user, int32_t, int64_t) { return *static_cast<void**>(user); };
    const auto release = [](void* user, int32_t, void* data) { *static_cast<void**>(user) = data; };
    Units units(self, {acquire, release, static_cast<void*>(&place)});
    int64_t bytes = 0;
    for (int i = 0; i < 2; ++i)
      ASSERT_OK(sw_partition_gather_pool(units.partition, &place, &bytes));
    EXPECT_GE(bytes, 2 * kElements * 4);
    EXPECT_EQ(counter_of(self.comm, "windows"), 2);
    EXPECT_FAILS(sw_partition_move_gathered(units.partition, 1, elsewhere.data()), SW_ERROR_STATE,
                 "is not gathered");

    const std::size_t before = sim::calls_of("symmetric kernel");
    ASSERT_OK(units.gather(1));
    EXPECT_EQ(sim::calls_of("symmetric kernel"), before + 1);
    units.expect_values(1);
    EXPECT_FAILS(sw_partition_move_gathered(units.partition, 1, elsewhere.data() + 1),
                 SW_ERROR_ARGUMENT, "not aligned");
    ASSERT_OK(sw_partition_move_gathered(units.partition, 1, elsewhere.data()));
    Floats got(kElements);
    ASSERT_OK(sw_partition_read(units.partition, 1, got.data(), nullptr));
    EXPECT_TRUE(got == Floats(kElements, 7));
    void* acquired = std::exchange(place, nullptr);
    ASSERT_OK(units.release(1));
    EXPECT_EQ(place, acquired);
  });
}

TEST(CudaWindows, NoneIsMadeWhileOnlySomeRanksHaveFreedAnEarlierOne) {
  const ScopedVariable setting(kVariable, "window");
  run_without_leaks(2, [](const Rank& self) {
    std::optional<Units> first(self);
    if (self.rank == 0) first.reset();
    Units(self).expect_values(3);
    EXPECT_EQ(counter_of(self.comm, "windows"), 2);
    first.reset();
    Units(self).expect_values(3);
    EXPECT_EQ(counter_of(self.comm, "windows"), 4);
  });
}

TEST(CudaWindows, ARankWithNoRoomFailsEveryRankBeforeAnyRegisters) {
  const ScopedVariable setting(kVariable, "window");
  run_without_leaks(2, [](const Rank& self) {
    Units(self).expect_values(0);  // NCCL has connected, and has its memory.
    const std::size_t before = sim::calls_of("ncclCommWindowRegister");
    // The warm-up's scratch and the weights come before the pool.
    if (self.rank == 1) sim::fail_call("cudaMalloc", cudaErrorMemoryAllocation, 2);
    EXPECT_CONTAINS(error_of([&] { Units{self}; }), "GPU 1 is out of memory");
    EXPECT_EQ(sim::calls_of("ncclCommWindowRegister"), before);
    Units(self).expect_values(0);
  });
}

TEST(CudaWindows, AFailedRegistrationEndsThoseThatWaitForIt) {
  const ScopedVariable setting(kVariable, "window");
  for (const int version : {22703, 22809}) {
    const Job job(2);
    const auto body = [](const Rank& self) {
      if (self.rank == 1) sim::fail_call("ncclCommWindowRegister", ncclSystemError, 1);
      EXPECT_CONTAINS(error_of([&] { Units{self}; }), "failed to register a window on GPU 1");
    };
    const auto run = [&](int rank) {
      sim::set_nccl_version(version);
      job.run(rank, body);
    };
    for (Process& rank : start_ranks(2, run)) rank.finish();
  }
}

TEST(CudaWindows, RanksWhoseOffsetsDifferGetBothOfThem) {
  const ScopedVariable setting(kVariable, "window");
  const Job job(2);
  const auto body = [](const Rank& self) {
    sim::set_nccl_version(22907);
    Units units(self);
    ASSERT_OK(units.gather(0));
    ASSERT_OK(units.gather(1));
    ASSERT_OK(units.release(self.rank));
    EXPECT_FAILS(units.gather(2), SW_ERROR_MISMATCH, "into window 2+0\", rank 1");
  };
  for (Process& rank : start_ranks(2, [&](int r) { job.run(r, body); })) rank.finish();
}

TEST(CudaWindows, RanksMaySkipUnitsButOneThatStaysInsideAUnitIsRefused) {
  const ScopedVariable setting(kVariable, "window");
  const Job job(2);
  const auto body = [](const Rank& self) {
    sim::set_nccl_version(22907);
    Units units(self);
    const auto pass = [&](const std::vector<int>& used, bool nested) {
      ok(sw_prefetch_begin_pass(units.partition, SW_PASS_FORWARD, nullptr));
      for (const int unit : used) {
        ok(sw_prefetch_enter(units.partition, unit, nullptr));
        if (!nested) ok(sw_prefetch_leave(units.partition, unit, nullptr));
      }
      ok(sw_prefetch_end_pass(units.partition, nullptr));
    };
    for (int time = 0; time < 3; ++time) pass({0, 1 + self.rank, 3}, false);
    units.expect_values(3);
    EXPECT_CONTAINS(error_of([&] {
                      pass({0, 1, 2, 3}, self.rank == 1);
                    }),
                    "SHARDWIRE_NCCL_REGISTER=1");
  };
  for (Process& rank : start_ranks(2, [&](int r) { job.run(r, body); })) rank.finish();
}

// The survivor's stream never drains, so it can't give back what it holds.
TEST(CudaWindows, CallsAndDestroyingReturnThoughADeadPeerHangsTheStream) {
  for (const char* value : {"window", "copy-engine"}) {
    const ScopedVariable setting(kVariable, value);
    const Job job(2);
    const Shared<std::atomic<bool>> queued;
    const auto body = [&](const Rank& self) {
      sim::set_seed(1);  // Copies of pageable memory block.
      Halving training(self, {});
      training.train(1);
      training.expect_halved();
      const std::size_t gathers = sim::calls_of("ncclAllGather");
      if (self.rank == 1) {
        EXPECT_TRUE(eventually([&] { return queued->load(); }));
        raise(SIGKILL);
      }
      const std::jthread signal([&] {
        EXPECT_TRUE(eventually([&] { return sim::calls_of("ncclAllGather") > gathers; }));
        *queued = true;
      });
      // Reading queues a gather, and behind it a copy to pageable memory.
      EXPECT_CONTAINS(error_of([&] { training.expect_halved(); }), "rank 1 (pid");
      EXPECT_CONTAINS(error_of([&] { training.train(1); }), "rank 1 (pid");
    };
    const auto run = [&](int rank) {
      sim::set_nccl_version(22809);
      job.run(rank, body, brief_timeout);
      EXPECT_GT(sim::holdings().allocations, 0);
    };
    const Process dying([&] { run(1); });
    Process([&] { run(0); }).finish();
  }
}

TEST(CudaWindows, WhatNcclOrAPeerLacksIsRefusedByName) {
  struct Case {
    const char* value;
    const char* peers_value;
    int version;
    const char* error;
  };
  for (const Case& with :
       {Case{"window", "window", 22605, "=window needs NCCL 2.27.3 or later, but this process"},
        Case{"copy-engine", "copy-engine", 22707, "=copy-engine needs NCCL 2.28.3"},
        Case{"1", "window", 22809, "rank 0 has 1, rank 1 has window"},
        Case{"2", "2", 22809, "one of 0, 1, window, copy-engine"}}) {
    const Job job(2);
    const auto run = [&](int rank) {
      const ScopedVariable setting(kVariable, rank == 0 ? with.value : with.peers_value);
      if (rank == 1) sim::set_nccl_version(with.version);
      const sw_comm_config config = job.config(rank);
      sw_comm* comm = nullptr;
      EXPECT_NE(sw_comm_create(&config, &comm), SW_OK);
      EXPECT_CONTAINS(sw_last_error(), with.error);
    };
    for (Process& rank : start_ranks(2, run)) rank.finish();
  }
}

TEST(CudaWindows, ABorrowedCommunicatorGetsWindowsButKeepsItsPolicy) {
  const Job inner(1);
  run_without_leaks(1, [&](const Rank& lender) {
    ncclComm_t borrowed = make_callers_nccl(lender);
    const auto lend = [&](sw_comm_config& config) { config.nccl_comm = borrowed; };
    const auto use = [](const Rank& self) { Units(self).expect_values(2); };
    const ScopedVariable copies(kVariable, "copy-engine");
    EXPECT_CONTAINS(error_of([&] { inner.run(0, use, lend); }), "policy of a borrowed nccl_comm");
    const ScopedVariable windows(kVariable, "window");
    inner.run(0, use, lend);
    EXPECT_EQ(sim::calls_of("ncclCommWindowDeregister"), 2);
    EXPECT_EQ(ncclCommDestroy(borrowed), ncclSuccess);
  });
}

}  // namespace
}  // namespace sw::test
#endif
