#include "shard/map.hpp"

#include <cmath>

#include "shard/slot.hpp"
#include "support/property.hpp"

namespace sw::test {
namespace {

// A few units of empty, tiny and large tensors, of two types, some frozen.
Model any_model() {
  Model model(1 << pick(0, 8));
  const int units = pick(1, 4);
  for (int i = 0; i < units; ++i) model.add_unit(std::to_string(i), false);
  for (int i = pick(1, 12); i > 0; --i) {
    const std::int64_t count = pick(0, 1 << pick(0, 17));
    model.add_tensor(static_cast<Id>(pick(0, units - 1)), std::to_string(i),
                     pick(0, 1) == 0 ? DType::float32 : DType::bfloat16, {&count, 1},
                     pick(0, 3) == 0 ? kFrozen : 0);
  }
  return model;
}

ShardGroup any_group() {
  const int size = pick(1, 9);
  return {size, pick(0, size - 1)};
}

double any_ratio() { return pick(0, 20) / 20.0; }

RC_GTEST_PROP(ShardMap, ShardsAreAlignedAndPaddedNoMoreThanThatNeeds, ()) {
  const Model model = any_model();
  const auto ranks = static_cast<std::size_t>(pick(1, 70));
  const ShardMap map(model, {static_cast<int>(ranks), 0});
  for (Id part = 0; part < model.parts().size(); ++part) {
    RC_ASSERT(map.shard_size(part) % model.alignment() == 0U);
    RC_ASSERT(map.padded_size(part) - model.parts()[part].count < model.alignment() * ranks);
  }
  for (const TensorSpec& tensor : model.tensors()) {
    RC_ASSERT(tensor.place.begin % model.alignment() == 0U);
  }
}

RC_GTEST_PROP(ShardMap, TheRanksElementsTileEveryTensorAsItsOwnersSay, ()) {
  const Model model = any_model();
  const int ranks = pick(1, 70);
  for (Id id = 0; id < model.tensors().size(); ++id) {
    const TensorSpec& tensor = model.tensors()[id];
    const std::vector<ShardMap::Owner> owners = ShardMap(model, {ranks, 0}).owners(id);
    std::size_t covered = 0;
    std::size_t seen = 0;
    for (int rank = 0; rank < ranks; ++rank) {
      const ShardMap map(model, {ranks, rank});
      const Slice slice = map.slice(id, {0, map.shard_size(tensor.part)});
      if (slice.elements.empty()) continue;
      RC_ASSERT(slice.elements.begin == covered);
      RC_ASSERT(map.shard_begin(tensor.part) + slice.index == tensor.place.begin + covered);
      RC_ASSERT(owners.at(seen).rank == rank);
      RC_ASSERT(owners.at(seen).elements == map.owned(id));
      ++seen;
      covered = slice.elements.end;
    }
    RC_ASSERT(covered == tensor.count());
    RC_ASSERT(seen == owners.size());
  }
}

RC_GTEST_PROP(ShardMap, ARunFindsTheTensorsThatHaveElementsInIt, ()) {
  const Model model = any_model();
  const ShardMap map(model, any_group());
  const Id part = pick<Id>(0, model.parts().size() - 1);
  const std::size_t begin = pick<std::size_t>(0, map.shard_size(part));
  const Range range{begin, pick(begin, map.shard_size(part))};
  const std::span<const Id> found = map.tensors_in({part, range});
  for (const Id id : model.parts()[part].tensors) {
    if (range.empty() || model.tensors()[id].count() == 0) continue;
    RC_ASSERT((std::ranges::count(found, id) == 0) == map.slice(id, range).elements.empty());
  }
}

RC_GTEST_PROP(ShardMap, TheHostHasTheLastTrainedElementsFromANormBlockOn, ()) {
  const Model model = any_model();
  const double ratio = any_ratio();
  const ShardMap map(model, any_group(), ratio);
  std::size_t trained = 0;
  std::size_t on_host = 0;
  for (Id part = 0; part < model.parts().size(); ++part) {
    const auto [device, host] = map.split(part);
    const std::size_t size = model.parts()[part].trained ? map.shard_size(part) : 0;
    RC_ASSERT((device.begin == 0U && device.end == host.begin && host.end == size));
    RC_ASSERT((host.empty() || host.begin % kNormBlock == 0U));
    RC_ASSERT((on_host == 0U || device.empty()));
    trained += size;
    on_host += host.size();
  }
  const auto asked = static_cast<std::size_t>(std::ceil(ratio * static_cast<double>(trained)));
  RC_ASSERT((on_host >= asked && on_host < asked + kNormBlock));
  RC_ASSERT(map.offloads() == (on_host > 0));
}

RC_GTEST_PROP(SlotPlan, PlacesFollowTheSplitAndNeverOverlap, ()) {
  const Model model = any_model();
  const ShardMap map(model, any_group(), any_ratio());
  const SlotPlan plan = SlotPlan::state(map, kBuiltIn, {"state"});
  for (const Tier tier : kTiers) {
    std::size_t end = 0;
    for (Id part = 0; part < model.parts().size(); ++part) {
      const SlotPlan::Place& place = plan.parts[part][tier];
      RC_ASSERT(place.range == map.split(part)[tier]);
      if (place.range.empty()) continue;
      const std::size_t offset = place.offset.value_or(1);
      RC_ASSERT((offset >= end && offset % kBufferAlignment == 0U));
      end = offset + place.range.size() * sizeof(float);
    }
    RC_ASSERT(end <= plan.storage[tier].bytes());
  }
}

TEST(ShardMap, CountsBeyondThirtyTwoBitsStayExact) {
  for (const std::size_t half : {std::size_t{1} << 30, std::size_t{1} << 31}) {
    for (const auto& [alignment, cut] : {std::pair{1, half + 4}, std::pair{64, half + 64}}) {
      const auto count = static_cast<std::int64_t>(2 * half + 8);
      Model model(alignment);
      model.add_tensor(model.add_unit("unit", false), "w", DType::float32, {&count, 1}, 0);
      EXPECT_EQ(ShardMap(model, {2, 1}).owned(0), (Range{cut, 2 * half + 8}));
    }
  }
}

}  // namespace
}  // namespace sw::test
