// Gradient reduce-scatters on NCCL, against sums taken here in fp32 and in rank order.
#include <bit>
#include <cmath>
#include <deque>
#include <random>

#include "api/boundary.hpp"
#include "kernels/element.hpp"
#include "support/ranks.hpp"

namespace sw::test {
namespace {

using Floats = std::vector<float>;

// Eight bits of precision fit every type. With a `spread` of exponents, sums round, so their order
// shows.
Floats gradient_of(int rank, std::size_t count, int spread) {
  std::mt19937 random(1000 * count + rank);
  Floats values(count);
  for (float& value : values) {
    const auto digits = static_cast<float>(static_cast<int>(random() % 511) - 255);
    value = std::ldexp(digits, 7 - static_cast<int>(random() % spread));
  }
  return values;
}

std::vector<std::uint16_t> encode(const Floats& values, DType type) {
  std::vector<std::uint16_t> words;
  for (const float value : values) {
    const auto bits = std::bit_cast<std::uint32_t>(value);
    if (type == DType::float32) words.push_back(bits & 0xFFFF);
    words.push_back(type == DType::float16 ? element::to_float16(value) : bits >> 16);
  }
  return words;
}

// One member of a call. NCCL picks the order of an fp32 sum, so those are made exact.
struct Part {
  Part(const Rank& self, DType type, std::size_t count, ReduceOp op, bool add,
       std::span<std::byte> scratch)
      : spread(type == DType::float32 ? 1 : 32),
        send(self.comm, encode(gradient_of(self.rank, self.size * count, spread), type)),
        recv(self.comm, Floats(count + 1, 0.3F)),
        expected(count + 1, 0.3F),
        call{.kind = CollectiveKind::reduce_scatter,
             .send = send.data(),
             .recv = recv.data(),
             .count = count,
             .type = type,
             .op = op,
             .widen = true,
             .add = add,
             .scratch = scratch} {
    Floats sums(count);
    for (int rank = 0; rank < self.size; ++rank) {
      const Floats given = gradient_of(rank, self.size * count, spread);
      for (std::size_t i = 0; i < count; ++i) sums[i] += given[self.rank * count + i];
    }
    const float divisor = op == ReduceOp::avg ? static_cast<float>(self.size) : 1;
    for (std::size_t i = 0; i < count; ++i) expected[i] = (add ? 0.3F : 0) + sums[i] / divisor;
  }

  int spread;
  DeviceArray<std::uint16_t> send;
  DeviceArray<float> recv;
  Floats expected;
  Collective call;
};

void reduce_parts(const Rank& self, std::size_t bytes_for_a_peer) {
  Communicator& comm = *self.comm->comm;
  const Buffer scratch = comm.allocate(bytes_for_a_peer * (self.size - 1));
  std::deque<Part> parts;
  std::vector<Collective> group;
  for (const DType type : {DType::bfloat16, DType::float32, DType::float16}) {
    for (const std::size_t count : {1, 1027, 128, 64, 260}) {
      const ReduceOp op = count == 128 || count == 1 ? ReduceOp::sum : ReduceOp::avg;
      const bool add = count == 1 || count == 260;
      parts.emplace_back(self, type, count, op, add, std::span(scratch.data(), scratch.size()));
      group.push_back(parts.back().call);
    }
  }
  comm.submit(group, comm.device().default_stream());
  comm.synchronize(comm.device().default_stream());
  for (const Part& part : parts) {
    EXPECT_TRUE(part.recv.read() == part.expected)
        << part.call.count << " x " << name_of(part.call.type) << ", " << bytes_for_a_peer;
  }
}

class CudaReduction : public testing::TestWithParam<int> {};

TEST_P(CudaReduction, HasTheHostsBitsWithAnyScratch) {
  run_ranks(GetParam(), [](const Rank& self) {
    self.comm->comm->warm_up({CollectiveKind::all_to_all, DType::bfloat16, 1, 3}, {"warm-up"});
    for (const std::size_t bytes : {256, 1000, 1 << 16}) reduce_parts(self, bytes);
  });
}

INSTANTIATE_TEST_SUITE_P(CudaRanks, CudaReduction, testing::Values(1, 2, 3, 4),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace sw::test
