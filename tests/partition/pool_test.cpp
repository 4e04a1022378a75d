#include "partition/pool.hpp"

#include <random>

#include "support/status.hpp"

namespace sw::test {
namespace {

TEST(Pool, NeverLendsOneByteTwiceAndSpillsOnlyWhenTheRingIsFull) {
  sw_comm_config config;
  ASSERT_OK(sw_comm_config_init(&config, sizeof config));
  config.rank = 0;
  config.world_size = 1;
  const auto comm = Communicator::create(config);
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
