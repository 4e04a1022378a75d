// What sends and receives, and the collectives that are made of them, do only on NCCL.
#include <csignal>
#include <thread>

#include "simulator/leaks.hpp"
#include "simulator/sum.hpp"

namespace sw::test {
namespace {

// Rank 0 sends eight floats to rank 1.
sw_status pass(const Rank& self, const DeviceArray<float>& x, sw_stream* stream = nullptr) {
  return self.rank == 0 ? sw_send(x.data(), 8, SW_FLOAT32, 1, self.comm, stream)
                        : sw_recv(x.data(), 8, SW_FLOAT32, 0, self.comm, stream);
}

void two_second_timeout(sw_comm_config& config) { config.timeout = 2; }

TEST(CudaMessages, RunInOrderWithCollectivesOnOtherStreams) {
  run_without_leaks(2, [](const Rank& self) {
    const DeviceArray<float> x(self.comm, Floats(8, self.rank == 0 ? 1 : 5));
    std::array<sw_stream*, 3> streams{};
    for (sw_stream*& stream : streams) ok(sw_stream_create(self.comm, &stream));
    ASSERT_OK(sw_reduce(x.data(), x.data(), 8, SW_FLOAT32, SW_AVG, 0, self.comm, streams[0]));
    ASSERT_OK(pass(self, x, streams[1]));
    ASSERT_OK(sum(self, x, 8, streams[2]));
    ASSERT_OK(sw_stream_synchronize(streams[2]));
    EXPECT_EQ(x.read(), Floats(8, 6));
    for (sw_stream* stream : streams) sw_stream_destroy(stream);
  });
}

TEST(CudaMessages, ConnectOnlyThePairsThatHaveData) {
  run_without_leaks(3, [](const Rank& self) {
    const DeviceArray<float> x(self.comm, Floats(16));
    const std::size_t before = sim::calls_of("connect");
    std::array<int64_t, 3> sent{};
    std::array<int64_t, 3> received{};
    sent.at(self.rank) = received.at(self.rank) = 2;
    if (self.rank == 0) sent[1] = 5;
    if (self.rank == 1) received[0] = 5;
    ASSERT_OK(sw_all_to_all_v(x.data(), sent.data(), x.data() + 8, received.data(), SW_FLOAT32,
                              self.comm, nullptr));
    EXPECT_EQ(sim::calls_of("connect") - before, self.rank == 2 ? 0 : 1);
  });
}

// NCCL can't tell the message from the scatter's piece: it swaps the two, and both end.
TEST(CudaFaults, AMessageThatCrossesACollectiveIsNeverReportedAsDone) {
  const auto body = [](const Rank& self) {
    const DeviceArray<float> x(self.comm, Floats(8));
    const DeviceArray<float> parts(self.comm, Floats(16));
    sw_stream* stream = nullptr;
    ASSERT_OK(sw_stream_create(self.comm, &stream));
    if (self.rank == 0) pass(self, x, stream);
    sw_scatter(parts.data(), parts.data(), 8, SW_FLOAT32, 0, self.comm, stream);
    if (self.rank == 1) pass(self, x, stream);
    EXPECT_FAILS(sw_stream_synchronize(stream), SW_ERROR_TIMEOUT, " (pid ");
    sw_stream_destroy(stream);
  };
  run_without_leaks(2, body, two_second_timeout);
}

TEST(CudaFaults, AMessageThatBothRanksCalledButThatNeverEndsTimesOut) {
  const auto body = [](const Rank& self) {
    const DeviceArray<float> x(self.comm, Floats(8));
    if (self.rank == 0) sim::stall_nccl();
    EXPECT_FAILS(pass(self, x), SW_ERROR_TIMEOUT, "message 1 from rank 0 to rank 1, ");
    EXPECT_CONTAINS(sw_last_error(), "(8 x float32), has not ended on GPU");
  };
  run_without_leaks(2, body, two_second_timeout);
}

// The host channel has seen the message, so only the watchdog can notice the death.
TEST(CudaFaults, ASenderThatDiesBeforeItsGpuHasSentIsNamed) {
  const Job job(2);
  const auto body = [](const Rank& self) {
    const DeviceArray<float> x(self.comm, Floats(8));
    if (self.rank == 1) {
      EXPECT_FAILS(pass(self, x), SW_ERROR_PEER, "rank 0 (pid ");
      return;
    }
    sw_stream* stream = nullptr;
    ok(sw_stream_create(self.comm, &stream));
    sim::stall_nccl();
    ok(pass(self, x, stream));
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
    raise(SIGKILL);
  };
  start_ranks(2, [&](int rank) { job.run(rank, body); }).back().finish();
}

TEST(CudaFaults, NoRoomToConnectAMessageFailsBothRanks) {
  run_without_leaks(2, [](const Rank& self) {
    const DeviceArray<float> x(self.comm, Floats(8));
    if (self.rank == 0) sim::set_device_bytes(0);
    EXPECT_NE(pass(self, x), SW_OK);
    EXPECT_CONTAINS(sw_last_error(), "on GPU 0: unhandled cuda error: Cuda failure 2");
  });
}

}  // namespace
}  // namespace sw::test
