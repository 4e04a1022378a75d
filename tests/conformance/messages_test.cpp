// Sends and receives that succeed: alone, on streams, in groups and among collectives.
#include <algorithm>
#include <atomic>
#include <map>

#include "collective_trial.hpp"

namespace sw::test::collectives {
namespace {

constexpr int64_t kLarge = 600'011;  // Of float32, more than 2 MiB.

// Adds the calls in a random order, but for those whose order matters: the collectives, and the
// messages of one direction and peer.
void add_in_any_order(GroupTrial& group, const std::vector<Shape>& shapes, std::mt19937& random) {
  using Lane = std::pair<Kind, int>;
  std::map<Lane, std::deque<Shape>> lanes;
  std::vector<Lane> turns;
  for (const Shape& shape : shapes) {
    turns.push_back(shape.kind >= Kind::send ? Lane(shape.kind, shape.root) : Lane());
    lanes[turns.back()].push_back(shape);
  }
  std::ranges::shuffle(turns, random);
  for (const Lane& lane : turns) {
    group.add(lanes[lane].front());
    lanes[lane].pop_front();
  }
}

// Makes this rank's end of a message, if it has one. A message to itself needs a group.
void pass(const Rank& self, int from, int to, int64_t count, unsigned seed = 0,
          sw_dtype dtype = SW_FLOAT32, unsigned own_memory = 0) {
  const Shape send = message(Kind::send, to, count, seed, dtype, own_memory);
  const Shape recv = message(Kind::recv, from, count, seed, dtype, own_memory);
  if (self.rank != from && self.rank != to) return;
  if (from != to) return check(self, self.rank == from ? send : recv);
  GroupTrial both(self, {send, recv});
  ok(both.run());
  both.verify();
}

class Messages : public testing::TestWithParam<int> {};
INSTANTIATE_TEST_SUITE_P(Ranks, Messages, testing::Values(1, 2, 3, 4, 7),
                         testing::PrintToStringParamName());

TEST_P(Messages, CarryEveryTypeAndSizeFromAnyMemoryToAny) {
  run_ranks(GetParam(), [](const Rank& self) {
    for (sw_dtype dtype = 0; dtype < kDtypes; ++dtype) {
      pass(self, dtype % self.size, (dtype + 1) % self.size, 67, dtype, dtype);
    }
    unsigned seed = 0;
    const int last = self.size - 1;
    for (const int64_t count : {int64_t{0}, int64_t{1}, int64_t{4099}, int64_t{70001}, kLarge}) {
      for (const unsigned own_memory : {0U, 1U, ~1U, ~0U}) {
        if (own_memory != 0 && test_device() != SW_DEVICE_HOST) continue;
        pass(self, 0, last, count, ++seed, SW_FLOAT32, own_memory);
        pass(self, last, 0, count, ++seed, SW_UINT8, own_memory);
      }
    }
  });
}

TEST_P(Messages, GoRoundARingInAGroupThatIsLaunchedAgain) {
  run_ranks(GetParam(), [](const Rank& self) {
    const int next = (self.rank + 1) % self.size;
    const int previous = (self.rank + self.size - 1) % self.size;
    const OwnedStream stream = make_stream(self.comm);
    // Every rank sends first, or receives first. Outside a group either would hang.
    for (const int64_t count : {int64_t{5}, kLarge}) {
      std::vector shapes{message(Kind::send, next, count, 0, SW_FLOAT32, 0b0101010),
                         message(Kind::recv, previous, count, 0, SW_FLOAT32, 0b0011001)};
      if (count == 5) std::ranges::reverse(shapes);
      GroupTrial ring(self, shapes);
      ASSERT_OK(ring.run());
      ring.verify();
      ring.reset();
      ASSERT_OK(ring.run(stream.get()));
      ASSERT_OK(sw_stream_synchronize(stream.get()));
      ring.verify();
    }
  });
}

TEST_P(Messages, PassBetweenAllPairsInAGroupInAnyOrderOfAdding) {
  run_ranks(GetParam(), [](const Rank& self) {
    // Each pair has three messages each way, and so has each rank with itself.
    constexpr std::array<int64_t, 5> kCounts{0, 1, 1, 333, 70001};
    std::vector<Shape> shapes;
    for (int peer = 0; peer < self.size; ++peer) {
      for (int turn = 0; turn < 3; ++turn) {
        const auto add = [&](Kind kind, int from, int to) {
          shapes.push_back(message(kind, peer, kCounts.at((from + 2 * to + turn) % 5),
                                   3 * to + turn, (from + to) % kDtypes,
                                   turn == 1 ? 0b0110110 : 0));
        };
        add(Kind::send, self.rank, peer);
        add(Kind::recv, peer, self.rank);
      }
    }
    std::mt19937 own_random(self.rank);
    for (int round = 0; round < 2; ++round) {
      GroupTrial group(self);
      add_in_any_order(group, shapes, own_random);
      ASSERT_OK(group.run());
      group.verify();
    }
  });
}

// This rank's part of one step of a program that all ranks draw alike: a collective, a message, or
// a group of either or both.
std::vector<Shape> random_step(const Rank& self, std::mt19937& random, bool grouped) {
  const unsigned collectives = grouped ? random() % 3 : random() % 2;
  const unsigned messages = grouped ? random() % (2 * self.size + 1) : 1 - collectives;
  std::vector<Shape> shapes;
  for (unsigned i = 0; i < collectives; ++i) shapes.push_back(random_shape(random, self.size, 3e4));
  for (unsigned i = 0; i < messages; ++i) {
    const Shape any = random_shape(random, self.size, 2e5);
    const int from = any.root;
    const int to = static_cast<int>(random() % self.size);
    if (from == to && !grouped) continue;
    const auto add = [&](Kind kind, int peer) {
      shapes.push_back(message(kind, peer, any.count, any.seed, any.dtype, any.own_memory));
    };
    if (self.rank == from) add(Kind::send, to);
    if (self.rank == to) add(Kind::recv, from);
  }
  return shapes;
}

TEST_P(Messages, MixWithCollectivesInRandomProgramsOnAnyStreams) {
  run_ranks(GetParam(), [](const Rank& self) {
    const std::array<OwnedStream, 3> streams{OwnedStream(nullptr, sw_stream_destroy),
                                             make_stream(self.comm), make_stream(self.comm)};
    std::mt19937 random(100 + self.size);
    std::mt19937 own_random(self.rank);
    std::deque<Trial> calls;
    std::deque<GroupTrial> groups;
    std::vector<std::function<sw_status(sw_stream*)>> program;
    for (int step = 0; step < 80; ++step) {
      const bool grouped = random() % 3 == 0;
      const std::vector<Shape> shapes = random_step(self, random, grouped);
      if (shapes.empty()) continue;
      if (grouped) {
        add_in_any_order(groups.emplace_back(self), shapes, own_random);
        program.emplace_back(std::bind_front(&GroupTrial::run, &groups.back()));
      } else {
        program.emplace_back(std::bind_front(&Trial::run, &calls.emplace_back(self, shapes[0])));
      }
    }
    for (const auto& step : program) EXPECT_OK(step(streams.at(own_random() % 3).get()));
    for (const int i : {1, 2}) EXPECT_OK(sw_stream_synchronize(streams.at(i).get()));
    std::ranges::for_each(calls, &Trial::verify);
    std::ranges::for_each(groups, &GroupTrial::verify);
  });
}

TEST(Message, WaitsForItsStreamAndHoldsItBack) {
  run_ranks(3, [](const Rank& self) {
    const OwnedStream stream = make_stream(self.comm);
    const DeviceArray<int32_t> x(self.comm, std::vector<int32_t>(70001, self.rank + 1));
    const auto sum = [&] {
      return sw_all_reduce(x.data(), x.data(), 70001, SW_INT32, SW_SUM, self.comm, stream.get());
    };
    // The ranks hold 1, 2 and 3, and then 6 each. Rank 0's sum of 18 then goes down the line.
    EXPECT_OK(sum());
    EXPECT_OK(sw_reduce(x.data(), x.data(), 70001, SW_INT32, SW_SUM, 0, self.comm, stream.get()));
    if (self.rank > 0) {
      EXPECT_OK(sw_recv(x.data(), 70001, SW_INT32, self.rank - 1, self.comm, stream.get()));
    }
    if (self.rank < 2) {
      EXPECT_OK(sw_send(x.data(), 70001, SW_INT32, self.rank + 1, self.comm, stream.get()));
    }
    EXPECT_OK(sum());
    EXPECT_OK(sw_stream_synchronize(stream.get()));
    EXPECT_TRUE(x.read() == std::vector<int32_t>(70001, 54));
  });
}

TEST(Message, PairsInTheOrderOfTheCallsWhateverTheirStreams) {
  run_ranks(2, [](const Rank& self) {
    const std::array streams{make_stream(self.comm), make_stream(self.comm),
                             make_stream(self.comm)};
    std::deque<Trial> trials;
    for (unsigned i = 0; i < 200; ++i) {
      trials.emplace_back(self, message(self.rank == 0 ? Kind::send : Kind::recv, 1 - self.rank,
                                        i % 50 == 0 ? 70001 : 9, i));
    }
    std::mt19937 own_random(self.rank);
    for (Trial& trial : trials) EXPECT_OK(trial.run(streams.at(own_random() % 3).get()));
    for (const OwnedStream& stream : streams) EXPECT_OK(sw_stream_synchronize(stream.get()));
    std::ranges::for_each(trials, &Trial::verify);
  });
}

TEST(Message, OnTheHostWaitsForNoOtherPeerOrDirectionAndForNoCollective) {
  if (test_device() != SW_DEVICE_HOST) GTEST_SKIP() << "on CUDA all calls have one order";
  // Rank 0 queues its calls, each on a stream of its own. Its peers make theirs in the opposite
  // order, each only once rank 0 has seen the one before it end.
  const std::vector<Shape> calls{message(Kind::send, 1, kLarge),
                                 message(Kind::recv, 2, 7),
                                 {Kind::all_to_all, 70001},
                                 message(Kind::recv, 1, kLarge),
                                 message(Kind::send, 2, 7)};
  const Shared<std::atomic<size_t>> ended;
  run_ranks(3, [&](const Rank& self) {
    std::deque<Trial> trials;
    std::vector<OwnedStream> streams;
    for (size_t i = 0; self.rank == 0 && i < calls.size(); ++i) {
      streams.push_back(make_stream(self.comm));
      ASSERT_OK(trials.emplace_back(self, calls[i]).run(streams[i].get()));
    }
    for (size_t i = calls.size(); i-- > 0;) {
      ASSERT_TRUE(eventually([&] { return *ended >= calls.size() - 1 - i; }));
      const Shape& call = calls[i];
      if (self.rank == 0) {
        ASSERT_OK(sw_stream_synchronize(streams[i].get()));
        trials[i].verify();
        ++*ended;
      } else if (call.kind == Kind::all_to_all) {
        check(self, call);
      } else if (call.root == self.rank) {
        check(self, message(call.kind == Kind::send ? Kind::recv : Kind::send, 0, call.count));
      }
    }
  });
}

TEST(Message, InAGroupProceedsWhileAnotherWaitsForItsLane) {
  if (test_device() != SW_DEVICE_HOST) GTEST_SKIP() << "NCCL runs all calls in one order";
  run_ranks(2, [](const Rank& self) {
    if (self.rank == 1) {
      for (const Kind kind : {Kind::send, Kind::recv, Kind::recv}) check(self, message(kind, 0, 9));
      return;
    }
    const OwnedStream stream = make_stream(self.comm);
    Trial first(self, message(Kind::send, 1, 9));
    ASSERT_OK(first.run(stream.get()));
    GroupTrial group(self, {message(Kind::send, 1, 9), message(Kind::recv, 1, 9)});
    EXPECT_OK(group.run());
    group.verify();
    EXPECT_OK(sw_stream_synchronize(stream.get()));
  });
}

TEST(Message, ThatIsPostedEarlyDoesNotHoldUpAWaitForEarlierWork) {
  const Shared<std::atomic<bool>> went_on;
  run_ranks(2, [&](const Rank& self) {
    pass(self, 1, 0, 9);  // NCCL's first use of a pair waits for the peer.
    Trial late(self, message(self.rank == 0 ? Kind::recv : Kind::send, 1 - self.rank, 9));
    if (self.rank == 1) {
      ASSERT_TRUE(eventually([&] { return went_on->load(); }));
    }
    const OwnedStream stream = make_stream(self.comm);
    const OwnedStream idle = make_stream(self.comm);
    ASSERT_OK(late.run(stream.get()));
    EXPECT_OK(sw_stream_synchronize(idle.get()));
    *went_on = true;
    EXPECT_OK(sw_stream_synchronize(stream.get()));
    late.verify();
  });
}

TEST(Message, NeedsNoThirdRankWhetherThatIsBusyOrHasLeft) {
  const Shared<std::atomic<int>> stage;
  run_ranks(3, [&](const Rank& parent) {
    Rank self = parent;
    ASSERT_OK(sw_comm_split(parent.comm, 0, 0, &self.comm));
    const auto talk = [&] {
      pass(self, 1, 2, 70001);
      GroupTrial swap(
          self, {message(Kind::send, 3 - self.rank, 9), message(Kind::recv, 3 - self.rank, 9)});
      EXPECT_OK(swap.run());
      swap.verify();
    };
    // Rank 0 first makes no call, then waits in a collective, and then leaves.
    if (self.rank == 0) {
      EXPECT_TRUE(eventually([&] { return *stage == 2; }));
    } else {
      talk();
      ++*stage;
      talk();
    }
    check(self, {Kind::all_reduce, 5});
    if (self.rank != 0) {
      // NCCL's destroy returns only once the other ranks have called it.
      const bool on_host = test_device() == SW_DEVICE_HOST;
      EXPECT_TRUE(eventually([&] { return *stage >= 3; }, on_host ? deadline() : 0.2) || !on_host);
      talk();
    }
    EXPECT_OK(sw_comm_destroy(self.comm));
    ++*stage;
  });
}

TEST(Message, ArrivesThoughItsSenderDestroysItsCommunicatorAtOnce) {
  run_ranks(2, [](const Rank& self) {
    for (const int64_t count : {int64_t{3}, kLarge}) {
      for (const bool queued : {false, true}) {
        // The memory is the parent's, so that it outlives the child.
        const std::vector<float> sent(count, 7);
        const DeviceArray<float> x(self.comm, self.rank == 0 ? sent : std::vector<float>(count));
        sw_comm* child = nullptr;
        ASSERT_OK(sw_comm_split(self.comm, 0, 0, &child));
        const OwnedStream stream = make_stream(child);
        EXPECT_OK(self.rank == 0 ? sw_send(x.data(), count, SW_FLOAT32, 1, child,
                                           queued ? stream.get() : nullptr)
                                 : sw_recv(x.data(), count, SW_FLOAT32, 0, child, nullptr));
        EXPECT_OK(sw_comm_destroy(child));
        EXPECT_OK(sw_stream_synchronize(stream.get()));
        EXPECT_TRUE(x.read() == sent);
      }
    }
  });
}

TEST(Counters, CountWhatMessagesSend) {
  run_ranks(2, [](const Rank& self) {
    pass(self, 0, 1, 100);
    pass(self, 1, 0, 7, 0, SW_INT64);
    GroupTrial swap(
        self, {message(Kind::send, 1 - self.rank, 10), message(Kind::recv, 1 - self.rank, 10)});
    ASSERT_OK(swap.run());
    EXPECT_EQ(counter_of(self.comm, "send_bytes_sent"), self.rank == 0 ? 440 : 96);
    EXPECT_EQ(counter_of(self.comm, "bytes_sent"), self.rank == 0 ? 440 : 96);
  });
}

}  // namespace
}  // namespace sw::test::collectives
