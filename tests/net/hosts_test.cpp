// Jobs of four ranks on two hosts: ranks 0 and 1 on node-0, ranks 2 and 3 on node-1.
#include <unistd.h>

#include <array>
#include <atomic>
#include <csignal>
#include <thread>

#include "base/config.hpp"
#include "base/error.hpp"
#include "net/fixtures.hpp"
#include "support/ranks.hpp"

namespace sw::test {
namespace {

constexpr int kRanks = 4;
constexpr std::size_t kLarge = 1'000'003;
#ifdef SHARDWIRE_WITH_UCX
constexpr const char* kUnaskedWire = "ucx";
#else
constexpr const char* kUnaskedWire = "tcp";
#endif

sw_status sum(const Rank& self, std::vector<float>& values) {
  return sw_all_reduce(values.data(), values.data(), std::ssize(values), SW_FLOAT32, SW_SUM,
                       self.comm, nullptr);
}

class Hosts : public OnTwoHosts {
 protected:
  struct Progress {
    std::atomic<int> running;
    std::array<std::atomic<double>, kRanks> failed_at;
  };

  void start(const std::function<void(const Rank&)>& body, double timeout = deadline() / 2) {
    const Configure configure = [timeout](sw_comm_config& config) {
      config.address = "10.77.0.1:29400";
      config.token = "token";
      config.timeout = timeout;
    };
    for (int rank = 0; rank < kRanks; ++rank) {
      ranks_.emplace_back(
          [&] {
            hosts_->connect_to_leader(rank / 2);
            job_.run(rank, body, configure);
          },
          cat("rank ", rank));
    }
  }

  // Each rank sums until a call fails, replies with the error, and destroys its communicator.
  void start_summing(std::size_t count, double timeout = deadline() / 2,
                     const std::function<void(const Rank&)>& first = {}) {
    start(
        [&](const Rank& self) {
          std::vector<float> values(count);
          ASSERT_OK(sum(self, values));
          if (first) first(self);
          ++progress_->running;
          sw_status status = SW_OK;
          while (status == SW_OK) status = sum(self, values);
          progress_->failed_at.at(self.rank) = now();
          Process::reply(cat("status ", status, ": ", sw_last_error()));
        },
        timeout);
    require(eventually([&] { return progress_->running == kRanks; }), "the job did not start");
  }

  std::string name(int rank) const {
    return cat("rank ", rank, " (pid ", ranks_[rank].pid(), " on node-", rank / 2, ")");
  }

  void expect_survivors(int victim, sw_status status, const std::string& text, double by) {
    for (int rank = 0; rank < kRanks; ++rank) {
      if (rank == victim) continue;
      const std::string error = ranks_[rank].finish();
      EXPECT_CONTAINS(error, cat("status ", status, ": ", name(victim), " ", text));
      EXPECT_CONTAINS(error, cat("last calls of rank ", rank));
      EXPECT_LT(progress_->failed_at.at(rank), by) << error;
    }
  }

  void kill_one(int victim) {
    const double killed = now();
    ranks_[victim].signal(SIGKILL);
    expect_survivors(victim, SW_ERROR_PEER, "exited", killed + 2);
  }

  void stop_one(int victim) {
    constexpr double kTimeout = 3;
    start_summing(kLarge, kTimeout);
    ranks_[victim].stop();
    expect_survivors(victim, SW_ERROR_TIMEOUT, "has not arrived", now() + kTimeout + 4);
  }

  const Job job_{kRanks};
  const Shared<Progress> progress_;
  std::vector<Process> ranks_;
};

TEST_F(Hosts, UseUcxOnTheRoutedInterfaceAndSplitAcrossAndWithinThem) {
  start([](const Rank& self) {
    const auto check = [](sw_comm* comm, const std::string& transport, int local_size) {
      sw_comm_info info{};
      ASSERT_OK(sw_comm_get_info(comm, &info, sizeof info));
      EXPECT_EQ(info.transport, transport);
      EXPECT_EQ(info.local_size, local_size);
      std::vector<float> values(kLarge, 1.5F);
      ASSERT_OK(sum({comm, info.rank, info.world_size}, values));
      EXPECT_TRUE(values == std::vector(kLarge, 1.5F * static_cast<float>(info.world_size)));
    };
    check(self.comm, kUnaskedWire, 2);
    for (const bool across : {true, false}) {
      sw_comm* child = nullptr;
      ASSERT_OK(
          sw_comm_split(self.comm, across ? self.rank % 2 : self.rank / 2, -self.rank, &child));
      check(child, across ? kUnaskedWire : "shm", across ? 1 : 2);
      sw_comm_destroy(child);
    }
  });
  for (Process& rank : ranks_) rank.finish();
}

TEST_F(Hosts, AKilledRankIsNamedThoughItsForkedChildLives) {
  const Shared<std::atomic<bool>> over;
  start_summing(kLarge, deadline() / 2, [&](const Rank& self) {
    if (self.rank != 2 || fork() != 0) return;
    _exit(eventually([&] { return over->load(); }, 20) ? 0 : 1);
  });
  kill_one(2);
  *over = true;
}

// A child made without the fork handlers holds them open, as the freeing of many GiB would.
TEST_F(Hosts, AKilledRankIsNamedBeforeItsSocketsClose) {
  const Shared<std::atomic<bool>> over;
  start_summing(kLarge, deadline() / 2, [&](const Rank& self) {
    if (self.rank != 3 || _Fork() != 0) return;
    for (int naps = 0; naps < 2000 && !*over; ++naps) usleep(10'000);
    _exit(0);
  });
  kill_one(3);
  *over = true;
}

TEST_F(Hosts, AKilledRankZeroIsNamed) {
  start_summing(1);
  kill_one(0);
}

TEST_F(Hosts, AStoppedRankIsNamedAtTheTimeout) { stop_one(3); }

TEST_F(Hosts, AStoppedRankZeroIsNamedAtTheTimeout) { stop_one(0); }

TEST_F(Hosts, ARankZeroKilledWhileTheOthersAwaitItsVerdictIsNotCalledAlive) {
  constexpr double kTimeout = 3;
  start_summing(1, kTimeout);
  ranks_[0].stop();
  std::this_thread::sleep_for(std::chrono::duration<double>(kTimeout + 0.2));
  kill_one(0);
}

TEST_F(Hosts, ACutCableIsNamedOnBothSides) {
  start_summing(kLarge);
  hosts_->cut_cable();
  const double cut = now();
  for (int rank = 0; rank < kRanks; ++rank) {
    const std::string error = ranks_[rank].finish();
    EXPECT_CONTAINS(error, cat("on node-", 1 - rank / 2, ") stopped answering"));
    EXPECT_LT(progress_->failed_at.at(rank), cut + 10);
  }
}

}  // namespace
}  // namespace sw::test
