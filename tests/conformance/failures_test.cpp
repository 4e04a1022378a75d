// No silent hang: ranks that disagree on a call, refuse it, die, leave or never make it.
#include <algorithm>
#include <atomic>
#include <csignal>
#include <thread>

#include "collective_trial.hpp"

namespace sw::test::collectives {
namespace {

// The last rank makes the `odd` call. Every rank's message must hold both versions.
void expect_mismatch(const Shape& usual, const Shape& odd, const char* usual_text,
                     const char* odd_text) {
  run_ranks(3, [&](const Rank& self) {
    Trial trial(self, self.rank == 2 ? odd : usual);
    // The failure may reach a slow rank while it is still in the barrier.
    sw_status status = sw_barrier(self.comm, nullptr);
    if (status == SW_OK) status = trial.run();
    const std::string message = sw_last_error();
    EXPECT_FAILS(status, SW_ERROR_MISMATCH, "call 2 differs between ranks");
    EXPECT_CONTAINS(message, usual_text);
    EXPECT_CONTAINS(message, std::string("rank 2 ") + odd_text);
    EXPECT_FAILS(sw_barrier(self.comm, nullptr), SW_ERROR_MISMATCH, message);
  });
}

TEST(Mismatch, OfCountsNamesTheCallAndBothVersionsOnEveryRank) {
  expect_mismatch({Kind::all_gather, 1024}, {Kind::all_gather, 1000}, "all_gather(1024 x float32)",
                  "all_gather(1000 x float32)");
  expect_mismatch({Kind::all_gather, 0, SW_FLOAT32, SW_SUM, 0, false, {1, 2, 3}},
                  {Kind::all_gather, 0, SW_FLOAT32, SW_SUM, 0, false, {2, 1, 3}},
                  "with counts 1, 2, 3", "all_gather_v(6 x float32) with counts 2, 1, 3");
}

TEST(Mismatch, OfOperationTypeReductionOrRootIsFound) {
  expect_mismatch({Kind::all_gather, 200000}, {Kind::all_reduce, 200000},
                  "all_gather(200000 x float32)", "all_reduce(200000 x float32, sum)");
  expect_mismatch({Kind::all_reduce, 8}, {Kind::all_reduce, 8, SW_INT32}, "8 x float32",
                  "all_reduce(8 x int32, sum)");
  expect_mismatch({Kind::reduce_scatter, 8}, {Kind::reduce_scatter, 8, SW_FLOAT32, SW_MAX},
                  "float32, sum)", "reduce_scatter(8 x float32, max)");
  expect_mismatch({Kind::broadcast, 8}, {Kind::broadcast, 8, SW_FLOAT32, SW_SUM, 2}, "root 0)",
                  "broadcast(8 x float32, root 2)");
  expect_mismatch({Kind::gather, 8}, {Kind::scatter, 8}, "gather(8 x float32, root 0)",
                  "scatter(8 x float32, root 0)");
  expect_mismatch({Kind::reduce, 8}, {Kind::reduce, 8, SW_FLOAT32, SW_PROD, 1},
                  "reduce(8 x float32, sum, root 0)", "reduce(8 x float32, prod, root 1)");
  expect_mismatch({Kind::all_to_all, 8}, {Kind::all_to_all, 9}, "all_to_all(8 x float32)",
                  "all_to_all(9 x float32)");
}

TEST(Refusal, ByAllRanksLeavesTheCommunicatorUsable) {
  run_ranks(2, [](const Rank& self) {
    EXPECT_FAILS(sw_all_gather(nullptr, nullptr, 4, SW_FLOAT32, self.comm, nullptr),
                 SW_ERROR_ARGUMENT, "send is null");
    check(self, {Kind::all_gather, 4});
  });
}

TEST(Refusal, ByOneRankFailsItsPeerAtOnceAndNeverPairsWithItsNextCall) {
  const Shared<std::atomic<bool>> peer_failed;
  run_ranks(2, [&](const Rank& self) {
    Trial trial(self, {Kind::all_reduce, 4});
    if (self.rank == 0) {
      EXPECT_FAILS(trial.run(), SW_ERROR_MISMATCH, "count is negative");
      *peer_failed = true;
      return;
    }
    EXPECT_EQ(sw_all_reduce(nullptr, nullptr, -4, SW_FLOAT32, SW_SUM, self.comm, nullptr),
              SW_ERROR_ARGUMENT);
    EXPECT_TRUE(eventually([&] { return peer_failed->load(); }));
    EXPECT_FAILS(trial.run(), SW_ERROR_MISMATCH, "call 1 differs");
  });
}

// Rank 0 has `sent` for rank 1, which expects `expected`. With `crossed`, rank 0 has the two
// numbers the other way round with rank 2, so that every total agrees.
void expect_pair_mismatch(int64_t sent, int64_t expected, bool crossed) {
  run_ranks(3, [&](const Rank& self) {
    std::vector<int64_t> counts(9, 5);
    counts[1] = self.rank == 0 ? sent : expected;
    if (crossed) counts[2] = self.rank == 0 ? expected : sent;
    Trial trial(self, {Kind::all_to_all, 0, SW_FLOAT32, SW_SUM, 0, false, counts});
    sw_status status = sw_barrier(self.comm, nullptr);
    if (status == SW_OK) status = trial.run();
    if (status == SW_OK && self.rank == 2) status = sw_barrier(self.comm, nullptr);
    EXPECT_FAILS(status, SW_ERROR_MISMATCH, "all_to_all_v");
    EXPECT_CONTAINS(sw_last_error(), " " + std::to_string(sent) + " ");
    EXPECT_CONTAINS(sw_last_error(), " " + std::to_string(expected) + " ");
  });
}

TEST(Mismatch, OfWhatOneRankSendsAndAnotherExpectsGivesBothCounts) {
  expect_pair_mismatch(1024, 1000, false);
  expect_pair_mismatch(1024, 1000, true);
  expect_pair_mismatch(0, 600011, false);
  expect_pair_mismatch(77, 0, false);
}

// After `agreed` good messages, rank 0 sends `send` and rank 1 receives `recv`.
void expect_message_mismatch(int agreed, const Shape& send, const Shape& recv, bool queued,
                             const std::string& versions) {
  run_ranks(2, [&](const Rank& self) {
    const Shape& mine = self.rank == 0 ? send : recv;
    const OwnedStream stream = make_stream(self.comm);
    Trial good(self, message(mine.kind, mine.root, 3));
    Trial bad(self, mine);
    // The failure may reach a slow rank while it is still in an earlier call.
    sw_status status = sw_barrier(self.comm, nullptr);
    for (int i = 0; i < agreed && status == SW_OK; ++i) status = good.run();
    if (status == SW_OK) status = bad.run(queued ? stream.get() : nullptr);
    if (status == SW_OK && queued) status = sw_stream_synchronize(stream.get());
    EXPECT_FAILS(status, SW_ERROR_MISMATCH,
                 "message " + std::to_string(agreed + 1) +
                     " from rank 0 to rank 1 differs between ranks: " + versions);
    EXPECT_FAILS(sw_barrier(self.comm, nullptr), SW_ERROR_MISMATCH, versions);
  });
}

TEST(Mismatch, OfASendAndItsReceiveGivesBothVersionsOnBothRanks) {
  expect_message_mismatch(0, message(Kind::send, 1, 1024), message(Kind::recv, 0, 1000), false,
                          "rank 0 send(1024 x float32), rank 1 recv(1000 x float32)");
  // The two have the same number of bytes, which is all that NCCL goes by.
  expect_message_mismatch(2, message(Kind::send, 1, 8), message(Kind::recv, 0, 8, 0, SW_INT32),
                          false, "rank 0 send(8 x float32), rank 1 recv(8 x int32)");
  expect_message_mismatch(1, message(Kind::send, 1, 0), message(Kind::recv, 0, 600011), true,
                          "rank 0 send(0 x float32), rank 1 recv(600011 x float32)");
}

// Refuses this rank's end of the next message from rank 0 to rank 1.
void refuse_message(const Rank& self, bool by_the_caller) {
  if (by_the_caller) {
    EXPECT_OK(sw_refuse_message("the tensor has gaps", 0, 1, self.comm));
    return;
  }
  EXPECT_FAILS(self.rank == 0 ? sw_send(nullptr, -4, SW_FLOAT32, 1, self.comm, nullptr)
                              : sw_recv(nullptr, -4, SW_FLOAT32, 0, self.comm, nullptr),
               SW_ERROR_ARGUMENT, "count is negative");
}

Shape from_0_to_1(const Rank& self, int64_t count) {
  return message(self.rank == 0 ? Kind::send : Kind::recv, 1 - self.rank, count);
}

TEST(Refusal, OfAMessageByOneRankFailsItsPeerAtOnce) {
  for (const int refuser : {0, 1}) {
    for (const bool by_the_caller : {false, true}) {
      const Shared<std::atomic<bool>> peer_failed;
      run_ranks(2, [&](const Rank& self) {
        Trial trial(self, from_0_to_1(self, 4));
        if (self.rank == refuser) {
          refuse_message(self, by_the_caller);
          EXPECT_TRUE(eventually([&] { return peer_failed->load(); }));
          return;
        }
        EXPECT_FAILS(trial.run(), SW_ERROR_MISMATCH, by_the_caller ? "has gaps" : "is negative");
        *peer_failed = true;
      });
    }
  }
}

TEST(Refusal, OfAMessageKeepsItsPeerFromPairingWithTheNextOne) {
  for (const int refuser : {0, 1}) {
    const Shared<std::atomic<bool>> going_on;
    run_ranks(2, [&](const Rank& self) {
      Trial trial(self, from_0_to_1(self, 4));
      ASSERT_OK(sw_barrier(self.comm, nullptr));
      if (self.rank == refuser) {
        refuse_message(self, false);
        *going_on = true;
      }
      ASSERT_TRUE(eventually([&] { return going_on->load(); }));
      EXPECT_FAILS(trial.run(), SW_ERROR_MISMATCH, "message 1 from rank 0 to rank 1 differs");
    });
  }
}

TEST(Refusal, OfAMessageThatIsAddedToAGroupTakesItsNumberToo) {
  run_ranks(2, [](const Rank& self) {
    Trial trial(self, from_0_to_1(self, 4));
    if (self.rank == 0) {
      sw_group* group = nullptr;
      ASSERT_OK(sw_group_create(self.comm, &group));
      EXPECT_NE(sw_group_send(nullptr, 4, SW_FLOAT32, 1, group), SW_OK);
      sw_group_destroy(group);
    }
    EXPECT_FAILS(trial.run(), SW_ERROR_MISMATCH, "message 1 from rank 0 to rank 1 differs");
  });
}

TEST(Refusal, OfAMessageByBothRanksOrOfOneWithNoPeerLeavesTheCommunicatorUsable) {
  run_ranks(2, [](const Rank& self) {
    for (const bool by_the_caller : {false, true, self.rank == 0}) {
      refuse_message(self, by_the_caller);
      check(self, from_0_to_1(self, 4));
    }
    const DeviceArray<float> x(self.comm, {1});
    for (const int peer : {-1, 2, self.rank}) {
      if (self.rank != 0) break;
      EXPECT_EQ(sw_send(x.data(), 1, SW_FLOAT32, peer, self.comm, nullptr), SW_ERROR_ARGUMENT);
      EXPECT_EQ(sw_recv(x.data(), 1, SW_FLOAT32, peer, self.comm, nullptr), SW_ERROR_ARGUMENT);
    }
    check(self, from_0_to_1(self, 4));
    check(self, {Kind::all_reduce, 4});
  });
}

enum class Fate { dies, leaves, never_calls, aborts };

// A job of three, whose rank 1 meets its fate instead of making a call. Rank 2 has no message.
class Desertion {
 public:
  // `starting` counts the ranks of all jobs that are not yet ready.
  Desertion(Fate fate, const Shape& call, std::atomic<size_t>& starting)
      : fate_(fate), call_(call), starting_(starting) {
    ranks_ = job_.start([this](const Rank& self) { live(self); },
                        [fate](sw_comm_config& config) {
                          if (fate == Fate::never_calls) config.timeout = deadline() / 40;
                        });
  }

  void finish() {
    SCOPED_TRACE("kind " + std::to_string(static_cast<int>(call_.kind)));
    for (const int rank : {0, 2}) ranks_[rank].finish();
    if (fate_ != Fate::dies) ranks_[1].finish();
  }

 private:
  struct Progress {
    std::atomic<int> failed;
    std::atomic<double> deserted_at;
  };

  void live(const Rank& self) {
    Trial trial(self, call_);
    const int callers = call_.kind >= Kind::send ? 1 : 2;
    --starting_;
    ASSERT_TRUE(eventually([&] { return starting_ == 0; }));
    if (self.rank == 1) {
      std::this_thread::sleep_for(std::chrono::milliseconds(20));
      progress_->deserted_at = now();
      if (fate_ == Fate::dies) raise(SIGKILL);
      if (fate_ == Fate::leaves) return;
      if (fate_ == Fate::aborts) sw_comm_abort(self.comm, "bad batch");
    } else if (self.rank == 0 || callers == 2) {
      expect_named(trial.run());
      ++progress_->failed;
    }
    EXPECT_TRUE(eventually([&] { return progress_->failed == callers; }));
  }

  void expect_named(sw_status status) const {
    constexpr std::array kStatuses{SW_ERROR_PEER, SW_ERROR_PEER, SW_ERROR_TIMEOUT,
                                   SW_ERROR_ABORTED};
    EXPECT_FAILS(status, kStatuses.at(static_cast<size_t>(fate_)), "rank 1 (pid ");
    if (fate_ == Fate::never_calls) return;
    EXPECT_LT(now() - progress_->deserted_at, 2);
  }

  Fate fate_;
  Shape call_;
  std::atomic<size_t>& starting_;
  Job job_{3};
  Shared<Progress> progress_;
  std::vector<Process> ranks_;
};

void expect_deserter_is_named(Fate fate) {
  if (ranks_are_threads()) GTEST_SKIP() << "it needs processes";
  // In the all-to-all, rank 1 has nothing to send or receive.
  const std::vector<Shape> calls{
      message(Kind::send, 1, 5),
      message(Kind::recv, 1, 70001),
      {Kind::reduce, 5, SW_FLOAT32, SW_SUM, 1},
      {Kind::gather, 70001},
      {Kind::scatter, 5},
      {Kind::all_to_all, 0, SW_FLOAT32, SW_SUM, 0, false, {1, 0, 2, 0, 0, 0, 3, 0, 4}}};
  // The jobs mostly sleep, so they run side by side.
  const Shared<std::atomic<size_t>> starting;
  *starting = 3 * calls.size();
  std::deque<Desertion> jobs;
  for (const Shape& call : calls) jobs.emplace_back(fate, call, *starting);
  std::ranges::for_each(jobs, &Desertion::finish);
}

TEST(Peer, ThatDiesIsNamedInMessagesAndCollectives) { expect_deserter_is_named(Fate::dies); }
TEST(Peer, ThatLeavesIsNamedInMessagesAndCollectives) { expect_deserter_is_named(Fate::leaves); }
TEST(Peer, ThatAbortsIsNamedInMessagesAndCollectives) { expect_deserter_is_named(Fate::aborts); }
TEST(Peer, ThatNeverCallsIsNamedAtTheTimeout) { expect_deserter_is_named(Fate::never_calls); }

TEST(Abort, FromAnotherThreadEndsABlockedSendAndABlockedReceive) {
  for (const Kind kind : {Kind::send, Kind::recv}) {
    const Shared<std::atomic<int>> ready;
    run_ranks(2, [&](const Rank& self) {
      Trial trial(self, message(kind, 1 - self.rank, 70001));
      ++*ready;
      ASSERT_TRUE(eventually([&] { return *ready == 2; }));
      const std::jthread aborter([&] {
        std::this_thread::sleep_for(std::chrono::milliseconds(20));
        if (self.rank == 0) sw_comm_abort(self.comm, "bad batch");
      });
      EXPECT_FAILS(trial.run(), SW_ERROR_ABORTED, "bad batch");
    });
  }
}

}  // namespace
}  // namespace sw::test::collectives
