#include <shardwire/model.h>

#include <random>

#include "partition/pool.hpp"
#include "shard/model.hpp"
#include "support/property.hpp"
#include "support/status.hpp"

namespace sw::test {
namespace {

RC_GTEST_PROP(Layout, TheRanksSlicesTileEveryTensor, ()) {
  const int world_size = pick(1, 70);
  const int alignment = 1 << pick(0, 8);
  Model model(alignment);
  model.add_unit("unit", false);
  for (int i = pick(1, 6); i > 0; --i) {
    const std::int64_t count = pick(0, 1 << pick(0, 14));
    model.add_tensor(0, std::to_string(i), DType::float32, {&count, 1}, 0);
  }
  const Layout layout = model.layout(0, world_size);
  const auto step = static_cast<std::size_t>(alignment);
  RC_ASSERT(layout.shard() % step == 0U);
  RC_ASSERT(layout.padded() - model.parts()[0].count < step * world_size);
  for (const TensorSpec& tensor : model.tensors()) {
    RC_ASSERT(tensor.place.begin % step == 0U);
    std::size_t covered = 0;
    for (int rank = 0; rank < world_size; ++rank) {
      const Slice slice = slice_of(tensor.place, layout.owned_by(rank));
      if (slice.elements.empty()) continue;
      RC_ASSERT(slice.elements.begin == covered);
      RC_ASSERT(layout.owned_by(rank).begin + slice.offset == tensor.place.begin + covered);
      covered = slice.elements.end;
    }
    RC_ASSERT(covered == tensor.count());
  }
}

RC_GTEST_PROP(Layout, ARangeFindsTheTensorsThatHaveElementsInIt, ()) {
  Model model(1 << pick(0, 3));
  model.add_unit("unit", false);
  for (int i = pick(1, 20); i > 0; --i) {
    const std::int64_t count = pick(0, 12);
    model.add_tensor(0, std::to_string(i), DType::float32, {&count, 1}, 0);
  }
  const auto begin = static_cast<std::size_t>(pick(0, 150));
  const Range range{begin, begin + static_cast<std::size_t>(pick(1, 50))};
  const std::span<const Id> found = model.tensors_in(0, range);
  for (Id id = 0; id < model.tensors().size(); ++id) {
    const Range place = model.tensors()[id].place;
    if (place.empty()) continue;
    RC_ASSERT((std::ranges::count(found, id) == 0) == place.within(range).empty());
  }
}

TEST(Layout, CountsBeyondThirtyTwoBitsStayExact) {
  for (const std::size_t half : {std::size_t{1} << 30, std::size_t{1} << 31}) {
    const Range tensor{0, 2 * half + 8};
    EXPECT_EQ(slice_of(tensor, Layout(tensor.end, 2, 1).owned_by(1)).elements,
              (Range{half + 4, tensor.end}));
    EXPECT_EQ(slice_of(tensor, Layout(tensor.end, 2, 64).owned_by(1)).elements,
              (Range{half + 64, tensor.end}));
  }
}

TEST(Model, RefusesWhatPassesALimitAndStaysAsItWas) {
  sw_model* model = nullptr;
  EXPECT_FAILS(sw_model_create(48, &model), SW_ERROR_ARGUMENT, "power of two");
  ASSERT_OK(sw_model_create(SW_AUTO, &model));
  int32_t id = -1;
  EXPECT_FAILS(sw_model_add_unit(model, "u", 2, &id), SW_ERROR_ARGUMENT, "flag");
  ASSERT_OK(sw_model_add_unit(model, "", 0, &id));
  const auto add = [&](const std::string& name, std::vector<int64_t> shape,
                       sw_dtype dtype = SW_FLOAT32) {
    return sw_model_add_tensor(model, 0, name.c_str(), dtype, shape.data(),
                               static_cast<int32_t>(shape.size()), 0, &id);
  };
  EXPECT_FAILS(add("w", {1LL << 40, 1LL << 40}), SW_ERROR_ARGUMENT, "2^48");
  EXPECT_FAILS(add("w", {3, -1}), SW_ERROR_ARGUMENT, "negative");
  EXPECT_FAILS(add("w", std::vector<int64_t>(17, 1)), SW_ERROR_ARGUMENT, "17 dimensions");
  EXPECT_FAILS(add("w", {3}, SW_INT64), SW_ERROR_ARGUMENT, "can be trained");
  EXPECT_FAILS(add("w", {3}, 99), SW_ERROR_ARGUMENT, "sw_dtype");
  EXPECT_FAILS(add(std::string(4097, 'w'), {3}), SW_ERROR_ARGUMENT, "4096");
  for (const char* broken : {"\xC3", "\x80", "\xC0\xAF", "\xED\xA0\x80", "\xF5\x80\x80\x80"}) {
    EXPECT_FAILS(add(broken, {3}), SW_ERROR_ARGUMENT, "UTF-8");
  }
  EXPECT_OK(add("вес/\"重み\"🙂", {}));
  EXPECT_EQ(id, 0);
  EXPECT_OK(sw_model_add_alias(model, 0, "w"));
  EXPECT_FAILS(add("w", {3}), SW_ERROR_ARGUMENT, "already has");
  EXPECT_OK(sw_model_destroy(model));
}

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
