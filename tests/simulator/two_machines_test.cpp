// GPU jobs of four ranks on two machines. The simulated NCCL needs no network; the rest does.
#include <csignal>

#include "base/error.hpp"
#include "net/hosts.hpp"
#include "simulator/halving.hpp"
#include "simulator/leaks.hpp"
#include "simulator/sum.hpp"

namespace sw::test {
namespace {

class CudaMachines : public testing::Test {
 protected:
  void SetUp() override {
    if (const std::string why = TwoHosts::obstacle(); !why.empty()) GTEST_SKIP() << why;
    hosts_.emplace();
  }

  std::vector<Process> start(const std::function<void(const Rank&)>& body) const {
    return start_ranks(4, [&](int rank) {
      hosts_->connect_to_leader(rank / 2);
      job_.run(rank, body, [rank](sw_comm_config& config) {
        config.device_index = rank;  // The simulator has one set of GPUs for both machines.
        config.address = "10.77.0.1:29400";
        config.token = "token";
      });
    });
  }

  std::optional<TwoHosts> hosts_;
  const Job job_{4};
};

TEST_F(CudaMachines, TrainWithFewConnectionsAndWithoutLoadingUcx) {
  const auto body = [](const Rank& self) {
    Halving job(self, {});
    job.train(2);
    job.expect_halved();
    const std::int64_t connections = counter_of(self.comm, "connections");
    EXPECT_GE(connections, 1);
    EXPECT_LE(connections, 2);
    EXPECT_EQ(read_file("/proc/self/maps").find("libuc"), std::string::npos);
  };
  for (Process& rank : start(body)) rank.finish();
}

TEST_F(CudaMachines, AKilledRankIsNamedOnBoth) {
  std::vector<Process> ranks = start([](const Rank& self) {
    const DeviceArray<float> values(self.comm, Floats(8, 1));
    ASSERT_OK(sum(self, values, 8));
    ASSERT_OK(sw_barrier(self.comm, nullptr));
    if (self.rank == 3) raise(SIGKILL);
    sw_status status = SW_OK;
    while (status == SW_OK) status = sum(self, values, 8);
    EXPECT_FAILS(status, SW_ERROR_PEER, "rank 3 (pid");
    EXPECT_CONTAINS(sw_last_error(), "on node-1) exited");
  });
  EXPECT_EQ(ranks[3].wait().signal, SIGKILL);
  for (const int rank : {0, 1, 2}) ranks[rank].finish();
}

}  // namespace
}  // namespace sw::test
