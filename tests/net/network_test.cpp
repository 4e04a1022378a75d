// What the conformance suite, which also runs over TCP and UCX, does not show.
#include <unistd.h>

#include <array>
#include <atomic>
#include <csignal>
#include <cstring>
#include <random>

#include "base/config.hpp"
#include "base/dtype.hpp"
#include "base/error.hpp"
#include "base/hash.hpp"
#include "net/fixtures.hpp"
#include "support/ranks.hpp"

namespace sw::test {
namespace {

class Network : public OverTransport {};

#ifdef SHARDWIRE_WITH_UCX
constexpr std::array kWires{"tcp", "ucx"};
#else
constexpr std::array kWires{"tcp"};
#endif
INSTANTIATE_TEST_SUITE_P(Wires, Network, testing::ValuesIn(kWires),
                         [](const auto& wire) { return wire.param; });

// Finite values of all magnitudes in every floating-point type, so that sums depend on their order.
std::string noise(std::size_t bytes, unsigned seed) {
  std::mt19937_64 random(seed);
  std::string data(round_up(bytes, 8), '\0');
  for (std::size_t at = 0; at < data.size(); at += 8) {
    const std::uint64_t word = (random() & 0x83FF83FF83FF83FF) | 0x3C003C003C003C00;
    std::memcpy(&data[at], &word, 8);
  }
  return data;
}

// A line with the digest of each collective's result.
std::string run_everything(const Rank& self) {
  std::string digests;
  const std::string input = noise(600'011 * 2 * self.size, self.rank);
  const char* send = input.data();
  for (const sw_dtype type : {SW_FLOAT32, SW_BFLOAT16, SW_FLOAT16, SW_FLOAT64}) {
    const auto element = static_cast<std::int64_t>(size_of(static_cast<DType>(type)));
    for (const std::int64_t count : {37L, 4099L, 600'011 * 2 / element}) {
      std::vector<std::int64_t> counts(self.size, count);
      counts.front() = count / 3;
      counts[self.size / 2] = self.size > 1 ? 0 : count;
      std::string output(count * element * self.size, '\0');
      char* recv = output.data();
      const auto note = [&](sw_status status) {
        ok(status);
        digests += cat("type ", type, " count ", count, ": ", hash_text(output), "\n");
      };
      note(sw_all_reduce(send, recv, count * self.size, type, SW_SUM, self.comm, nullptr));
      note(sw_all_reduce(recv, recv, count, type, SW_AVG, self.comm, nullptr));
      note(sw_reduce_scatter(send, recv, count, type, SW_AVG, self.comm, nullptr));
      note(sw_reduce_scatter_v(send, recv, counts.data(), type, SW_SUM, self.comm, nullptr));
      note(sw_all_gather_v(send, recv, counts.data(), type, self.comm, nullptr));
      note(sw_broadcast(send, recv, count * self.size, type, self.size / 2, self.comm, nullptr));
    }
  }
  return digests;
}

TEST_P(Network, GivesTheSameBitsAsSharedMemory) {
  for (const int size : {1, 2, 3, 5}) {
    const std::vector<std::string> over_network = collect_ranks(size, run_everything);
    const ScopedVariable transport("SHARDWIRE_TRANSPORT", "shm");
    EXPECT_EQ(over_network, collect_ranks(size, run_everything)) << size << " ranks";
  }
}

TEST_P(Network, SmallCallsReachALogarithmicNumberOfPeersAndLargeOnesNeedNoMoreScratch) {
  run_ranks(8, [](const Rank& self) {
    std::vector<std::int64_t> values(1000, self.rank);
    const auto sum = [&] {
      ok(sw_all_reduce(values.data(), values.data(), std::ssize(values), SW_INT64, SW_SUM,
                       self.comm, nullptr));
    };
    ASSERT_OK(sw_barrier(self.comm, nullptr));
    sum();
    EXPECT_EQ(values.back(), 28);
    EXPECT_EQ(counter_of(self.comm, "connections"), 3);
    const std::int64_t scratch = counter_of(self.comm, "scratch_bytes");
    values.resize(1 << 19);
    sum();
    EXPECT_EQ(counter_of(self.comm, "connections"), 7);
    EXPECT_EQ(counter_of(self.comm, "scratch_bytes"), scratch);
  });
}

TEST_P(Network, LeavesSignalHandlersAndTheEnvironmentAlone) {
  const auto state = [] {
    std::string text;
    for (int number = 1; number < SIGRTMIN - 2; ++number) {
      struct sigaction action {};
      sigaction(number, nullptr, &action);
      text += cat(reinterpret_cast<std::uintptr_t>(action.sa_handler), " ");
    }
    for (char** entry = environ; *entry != nullptr; ++entry) text += *entry;
    return text;
  };
  const std::string before = state();
  run_ranks(2, [&](const Rank& self) {
    ASSERT_OK(sw_barrier(self.comm, nullptr));
    EXPECT_TRUE(state() == before);
  });
}

TEST_P(Network, SleepsWhileIdleAndWhileWaiting) {
  const auto cpu_seconds = [] {
    timespec time{};
    clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &time);
    return static_cast<double>(time.tv_sec) + 1e-9 * static_cast<double>(time.tv_nsec);
  };
  run_ranks(2, [&](const Rank& self) {
    ASSERT_OK(sw_barrier(self.comm, nullptr));
    const double before = cpu_seconds();
    if (self.rank == 0) usleep(500'000);
    ASSERT_OK(sw_barrier(self.comm, nullptr));
    EXPECT_LT(cpu_seconds() - before, 0.1);
  });
}

TEST_P(Network, AMismatchOfAnySizesWritesNothingAndNamesBothCalls) {
  // Data that rides with the signature against data that is pipelined, and each against its like.
  for (const auto& counts : {std::array{1000L, 1024L}, std::array{4000L, 7L},
                             std::array{3L, 500'000L}, std::array{500'000L, 400'000L}}) {
    run_ranks(4, [&](const Rank& self) {
      const std::int64_t count = counts[self.rank == 2 ? 1 : 0];
      const std::vector<float> send(count, 1);
      std::vector<float> recv(4 * count, 7);
      const sw_status status =
          sw_all_gather(send.data(), recv.data(), count, SW_FLOAT32, self.comm, nullptr);
      for (const std::int64_t made : counts) {
        EXPECT_FAILS(status, SW_ERROR_MISMATCH, cat("all_gather(", made, " x float32)"));
      }
      EXPECT_TRUE(recv == std::vector<float>(4 * count, 7));
    });
  }
}

TEST_P(Network, ARankMayExitOrAbortAsSoonAsItsLastCallReturns) {
  const Job job(4);
  for (const std::size_t count : {1, 2'000'000}) {
    std::vector<Process> ranks = job.start([&](const Rank& self) {
      std::vector<float> values(count, static_cast<float>(self.rank));
      ASSERT_OK(sw_broadcast(values.data(), values.data(), std::ssize(values), SW_FLOAT32, 1,
                             self.comm, nullptr));
      EXPECT_EQ(values.back(), 1);
      if (self.rank == 1) _exit(0);
      if (self.rank == 2) sw_comm_abort(self.comm, "done");
    });
    for (const int rank : {0, 2, 3}) ranks[rank].finish();
    EXPECT_EQ(ranks[1].wait().code, 0);
  }
}

TEST_P(Network, ARankThatLeftAndThenExitedIsNotReportedDeadByItsNeighbour) {
  const Job job(3);
  const Shared<std::atomic<bool>> gone;
  std::vector<Process> ranks = job.start([&](const Rank& self) {
    ASSERT_OK(sw_barrier(self.comm, nullptr));
    if (self.rank == 2) {
      *gone = true;
      return;
    }
    ASSERT_TRUE(eventually([&] { return gone->load(); }));
    usleep(700'000);
    EXPECT_FAILS(sw_barrier(self.comm, nullptr), SW_ERROR_PEER, "left the job");
  });
  for (Process& rank : ranks) rank.finish();
}

TEST_P(Network, OneRanksBadInterfaceFailsEveryRank) {
  const Job job(2);
  const auto join = [&](int rank) {
    return Process([&] {
      const ScopedVariable interface("SHARDWIRE_INTERFACE", rank == 1 ? "absent0" : "lo");
      const sw_comm_config config = job.config(rank);
      sw_comm* comm = nullptr;
      EXPECT_FAILS(sw_comm_create(&config, &comm), SW_ERROR_ARGUMENT, "lo (127.0.0.1)");
      EXPECT_CONTAINS(sw_last_error(), "rank 1");
    });
  };
  for (Process& rank : std::array{join(0), join(1)}) rank.finish();
}

}  // namespace
}  // namespace sw::test
