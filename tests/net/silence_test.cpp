// What a job on two machines makes of one that falls silent.
#include <atomic>
#include <csignal>
#include <thread>

#include "base/error.hpp"
#include "net/fixtures.hpp"
#include "support/ranks.hpp"

namespace sw::test {
namespace {

// Rank 0 is on node-0, and so is every other rank but the last.
class Cable : public OnTwoHosts {
 protected:
  void start(int size, const char* transport, const std::function<void(const Rank&)>& body) {
    const Job job(size);
    ranks_.clear();
    for (int rank = 0; rank < size; ++rank) {
      ranks_.emplace_back([&] {
        hosts_->connect_to_leader(rank == size - 1 ? 1 : 0);
        const ScopedVariable wire("SHARDWIRE_TRANSPORT", transport);
        job.run(rank, body, [](sw_comm_config& config) {
          config.address = "10.77.0.1:29400";
          config.token = "token";
        });
      });
    }
  }

  // Each rank makes barriers until one fails or stop_ is set, and replies with its error.
  void start_barriers(const char* transport) {
    start(2, transport, [&](const Rank& self) {
      ASSERT_OK(sw_barrier(self.comm, nullptr));
      ++*running_;
      for (int stop = 0; stop == 0; std::this_thread::sleep_for(std::chrono::milliseconds(20))) {
        stop = *stop_;
        if (sw_all_reduce(&stop, &stop, 1, SW_INT32, SW_MAX, self.comm, nullptr) != SW_OK) {
          return Process::reply(sw_last_error());
        }
      }
    });
    ASSERT_TRUE(eventually([&] { return *running_ == 2; }));
  }

  const Shared<std::atomic<int>> running_;
  const Shared<std::atomic<int>> stop_;
  std::vector<Process> ranks_;
};
using LargeCable = Cable;

TEST_F(Cable, ACutIsNamedSoonerWithAShorterSilenceTimeout) {
  const ScopedVariable silence("SHARDWIRE_SILENCE_TIMEOUT", "2");
  start_barriers("tcp");
  hosts_->cut_cable();
  const double cut = now();
  for (const int rank : {0, 1}) {
    EXPECT_CONTAINS(ranks_[rank].finish(), cat("on node-", 1 - rank, ") stopped answering"));
  }
  EXPECT_LT(now() - cut, 6);
}

TEST_F(LargeCable, AnOutageIsOutlastedWithALongerSilenceTimeout) {
  const ScopedVariable silence("SHARDWIRE_SILENCE_TIMEOUT", "100");
  for (const char* transport : {"tcp", "auto"}) {
    *running_ = *stop_ = 0;
    start_barriers(transport);
    hosts_->cut_cable();
    std::this_thread::sleep_for(std::chrono::seconds(35));  // Longer than UCX's own probes take.
    Process([&] {
      hosts_->connect_to_leader(1);
      EXPECT_EQ(run_program({"ip", "link", "set", "eth0", "up"}).code, 0);
    }).finish();
    *stop_ = 1;
    for (Process& rank : ranks_) EXPECT_EQ(rank.finish(), "") << transport;
  }
}

TEST_F(LargeCable, OverTcpASilentPeerIsNamedWithoutRankZero) {
  start(3, "tcp", [&](const Rank& self) {
    ASSERT_OK(sw_barrier(self.comm, nullptr));
    if (self.rank == 0) return;
    ++*running_;
    ASSERT_TRUE(eventually([&] { return *stop_ != 0; }));
    int value = 0;
    EXPECT_FAILS(sw_recv(&value, 1, SW_INT32, 3 - self.rank, self.comm, nullptr), SW_ERROR_PEER,
                 cat("on node-", 2 - self.rank, ") could not be reached"));
  });
  ranks_[0].finish();
  ASSERT_TRUE(eventually([&] { return *running_ == 2; }));
  hosts_->cut_cable();
  const double cut = now();
  *stop_ = 1;
  for (const int rank : {1, 2}) ranks_[rank].finish();
  EXPECT_LT(now() - cut, 10);
}

TEST_F(LargeCable, OverTcpAStoppedRankWithFullBuffersIsNotTakenForSilent) {
  const ScopedVariable silence("SHARDWIRE_SILENCE_TIMEOUT", "2");
  start(2, "tcp", [&](const Rank& self) {
    std::vector<float> values(std::size_t{16} << 20, static_cast<float>(self.rank));
    ASSERT_OK(sw_barrier(self.comm, nullptr));
    if (self.rank == 0) {
      ++*running_;
      ASSERT_OK(sw_recv(values.data(), std::ssize(values), SW_FLOAT32, 1, self.comm, nullptr));
    } else {
      ASSERT_TRUE(eventually([&] { return *stop_ != 0; }));
      ASSERT_OK(sw_send(values.data(), std::ssize(values), SW_FLOAT32, 0, self.comm, nullptr));
    }
    EXPECT_EQ(values.back(), 1);
  });
  ASSERT_TRUE(eventually([&] { return *running_ == 1; }));
  std::this_thread::sleep_for(std::chrono::milliseconds(500));  // Its receive has begun by then.
  ranks_[0].stop();
  *stop_ = 1;
  std::this_thread::sleep_for(std::chrono::seconds(10));
  ranks_[0].signal(SIGCONT);
  for (Process& rank : ranks_) rank.finish();
}

}  // namespace
}  // namespace sw::test
