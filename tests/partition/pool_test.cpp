#include "partition/pool.hpp"

#include <random>

#include "support/status.hpp"

namespace sw::test {
namespace {

std::shared_ptr<Communicator> one_rank() {
  sw_comm_config config;
  ok(sw_comm_config_init(&config, sizeof config));
  config.rank = 0;
  config.world_size = 1;
  return Communicator::create(config);
}

TEST(Pool, BatchesAtAlternateEndsNeedNoMoreRoomThanTwoOfThem) {
  const auto comm = one_rank();
  Stream& stream = comm->device().default_stream();
  constexpr std::size_t kRing = 40 * kBufferAlignment;
  std::mt19937 random(1);
  Pool pool(*comm, PoolPlan(kRing));
  std::map<std::byte*, std::size_t> last;
  std::size_t held = 0;
  Pool::End end = Pool::End::low;
  for (int batch = 0; batch < 2000; ++batch, end = other(end)) {
    std::map<std::byte*, std::size_t> lent = last;
    std::size_t taken = 0;
    while (held + taken < kRing && random() % 4 != 0) {
      const std::size_t bytes = 1 + random() % (kRing - held - taken);
      lent.emplace(pool.take_at(end, bytes, stream), bytes);
      taken += round_up(bytes, kBufferAlignment);
    }
    const std::byte* reached = nullptr;
    for (const auto& [data, bytes] : lent) {
      ASSERT_GE(data, std::exchange(reached, data + bytes)) << batch;
    }
    for (const auto& [data, bytes] : last) {
      pool.give(data, record_event(comm->device(), stream));
      lent.erase(data);
    }
    last = lent;
    held = taken;
  }
  EXPECT_EQ(pool.spill_bytes(), 0);
}

TEST(Pool, NeverLendsOneByteTwiceAndSpillsOnlyWhenTheRingIsFull) {
  const auto comm = one_rank();
  Stream& stream = comm->device().default_stream();
  for (unsigned seed = 0; seed < 200; ++seed) {
    std::mt19937 random(seed);
    const bool uniform = seed % 2 == 0;
    std::vector<PoolPlan::Need> needs(12);
    for (PoolPlan::Need& need : needs)
      need = {uniform ? 1024 : 1 + random() % 3000, !uniform && random() % 5 == 0};
    Pool pool(*comm, PoolPlan(needs, 4096));
    std::map<Id, std::byte*> lent;
    std::size_t most = 0;
    for (int turn = 0; turn < 100; ++turn) {
      const Id part = random() % (1 + seed % needs.size());
      if (auto entry = lent.extract(part)) {
        pool.give(entry.mapped(), record_event(comm->device(), stream));
        continue;
      }
      std::byte* data = pool.take(part, stream);
      for (const auto& [other, at] : lent) {
        ASSERT_TRUE(data + needs[part].bytes <= at || at + needs[other].bytes <= data) << seed;
      }
      lent[part] = data;
      most = std::max(most, lent.size());
    }
    EXPECT_TRUE(!uniform || pool.spill_bytes() == 1024 * (std::max<std::size_t>(most, 4) - 4))
        << seed;
  }
}

}  // namespace
}  // namespace sw::test
