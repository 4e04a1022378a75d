// The bytes, launches, NCCL calls and host waits of the back end's own calls.
#include "simulator/traffic.hpp"

#include "api/boundary.hpp"
#include "simulator/leaks.hpp"
#include "staging/transfer.hpp"

namespace sw::test {
namespace {

// Reduce-scatters `parts` gradients of `each` elements a rank, in one call.
Counts reduce(Communicator& comm, DType type, std::size_t parts, std::size_t each,
              std::size_t scratch_bytes, bool add = false) {
  const Buffer send = comm.allocate(parts * each * comm.size() * size_of(type));
  const Buffer recv = comm.allocate(parts * each * sizeof(float));
  const Buffer scratch = comm.allocate(scratch_bytes);
  std::vector<Collective> group(parts);
  for (std::size_t part = 0; part < parts; ++part) {
    group[part] = {.kind = CollectiveKind::reduce_scatter,
                   .send = element(send.data(), type, part * each * comm.size()),
                   .recv = element(recv.data(), DType::float32, part * each),
                   .count = each,
                   .type = type,
                   .op = ReduceOp::avg,
                   .widen = true,
                   .add = add,
                   .scratch = {scratch.data(), scratch.size()}};
  }
  return count([&] { comm.submit(group, comm.device().default_stream()); });
}

TEST(CudaTraffic, AReductionTakesAGroupAndAKernelForEachScratchful) {
  for (const int size : {1, 3, 4}) {
    run_without_leaks(size, [](const Rank& self) {
      Communicator& comm = *self.comm->comm;
      ASSERT_EQ(cudaSetDevice(self.rank), cudaSuccess);
      comm.warm_up({CollectiveKind::all_to_all, DType::bfloat16, 640, 3200}, {"warm-up"});
      const std::size_t connections = sim::calls_of("connect");
      const std::size_t ranks = self.size;
      const std::size_t peers = ranks - 1;
      constexpr std::size_t kShard = 5UL * 640;
      for (const std::size_t stretch : {kShard, 1024UL}) {
        const std::size_t rounds = peers == 0 ? 0 : ceil_div(kShard, stretch);
        Work expected{{"kernel", {std::max(rounds, 1UL), 2 * ranks * kShard, 4 * kShard}}};
        if (peers > 0) expected["ncclSendRecv"] = {rounds, 2 * peers * kShard, 2 * peers * kShard};
        const Counts counts = reduce(comm, DType::bfloat16, 5, 640, 2 * peers * stretch);
        EXPECT_EQ(counts.work, expected);
        EXPECT_EQ(counts.nccl_groups, rounds);
        EXPECT_EQ(counts.host_waits, 0);
      }
      EXPECT_EQ(sim::calls_of("connect"), connections);

      // An fp32 average needs no kernel where 1/W is exact. An addition needs one for all parts.
      EXPECT_EQ(reduce(comm, DType::float32, 5, 640, 0).work["kernel"].launches,
                ranks == 4 ? 0 : 1);
      EXPECT_EQ(reduce(comm, DType::float32, 5, 640, 0, true).work["kernel"],
                (Traffic{1, 8 * kShard, 4 * kShard}));
    });
  }
}

TEST(CudaFaults, RanksWhoseScratchDiffersAreToldSo) {
  run_without_leaks(2, [](const Rank& self) {
    const auto body = [&] {
      cudaSetDevice(self.rank);
      reduce(*self.comm->comm, DType::bfloat16, 1, 640, self.rank == 0 ? 256 : 512);
      self.comm->comm->check();
    };
    EXPECT_FAILS(api::guard(body), SW_ERROR_MISMATCH, "differs between ranks");
  });
}

TEST(CudaTraffic, ANormIsOneLaunchAndAConvertingTransferOneWait) {
  run_without_leaks(1, [](const Rank& self) {
    sim::set_seed(0);  // A copy of pageable memory then never blocks.
    Communicator& comm = *self.comm->comm;
    Stream& stream = comm.device().default_stream();
    constexpr std::size_t kCount = 600000;
    const Buffer wide = comm.allocate(4 * kCount);
    const Buffer narrow = comm.allocate(2 * kCount);
    const auto round = [&](const void* from) {
      return count([&] {
        transfer(comm, from, DType::float32, narrow.data(), DType::bfloat16, kCount, stream);
      });
    };
    const Counts direct = round(wide.data());
    EXPECT_EQ(direct.work, (Work{{"kernel", {1, 4 * kCount, 2 * kCount}}}));
    EXPECT_EQ(direct.host_waits, 1);

    Counts staged = round(std::vector<float>(kCount).data());
    EXPECT_EQ(staged.work["copy to device"], (Traffic{2, 0, 4 * kCount}));
    EXPECT_EQ(staged.work["kernel"], (Traffic{2, 4 * kCount, 2 * kCount}));
    EXPECT_EQ(staged.host_waits, 1);

    double sum = 0;
    const FloatSpan values{reinterpret_cast<const float*>(wide.data()), kCount};
    Counts norm = count([&] { comm.device().sum_squares({&values, 1}, &sum, stream); });
    EXPECT_EQ(norm.work["kernel"].launches, 1);
    EXPECT_EQ(norm.work["copy to host"].launches, 1);
    EXPECT_EQ(norm.work.size(), 2);
  });
}

TEST(CudaTraffic, BytesBetweenMachinesAreThoseOfARing) {
  const ScopedVariable machines("SHARDWIRE_TEST_MACHINES", "abab");
  const auto body = [](const Rank& self) {
    constexpr std::int64_t kCount = 1000;
    constexpr std::int64_t kQuarter = kCount * sizeof(float);
    const DeviceArray<float> send(self.comm, std::vector<float>(4 * kCount, 1));
    const DeviceArray<float> recv(self.comm, std::vector<float>(4 * kCount));
    std::int64_t before = 0;
    const auto more_after = [&](sw_status status) {
      ok(status);
      const std::int64_t bytes = counter_of(self.comm, "bytes_between_machines");
      return bytes - std::exchange(before, bytes);
    };
    const auto with = [&](auto collective, auto... arguments) {
      return more_after(collective(send.data(), recv.data(), arguments..., self.comm, nullptr));
    };
    // Each of a machine's two ranks counts half of what leaves it.
    EXPECT_EQ(with(sw_all_gather, kCount, SW_FLOAT32), 3 * kQuarter / 2);
    EXPECT_EQ(with(sw_reduce_scatter, kCount, SW_FLOAT32, SW_SUM), 3 * kQuarter / 2);
    EXPECT_EQ(with(sw_broadcast, 4 * kCount, SW_FLOAT32, 0), kQuarter);
    EXPECT_EQ(with(sw_all_to_all, kCount, SW_FLOAT32), 2 * kQuarter);
    EXPECT_EQ(with(sw_gather, kCount, SW_FLOAT32, 0), self.rank % 2 * kQuarter);
    EXPECT_EQ(with(sw_all_reduce, 4 * kCount, SW_FLOAT32, SW_SUM), 3 * kQuarter);
    EXPECT_EQ(recv.read(), std::vector<float>(4 * kCount, 4));
  };
  run_without_leaks(4, body, [](sw_comm_config& config) { config.device_index = config.rank; });
}

}  // namespace
}  // namespace sw::test
