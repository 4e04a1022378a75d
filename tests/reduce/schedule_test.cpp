#include "reduce/schedule.hpp"

#include <numeric>
#include <random>

#include "support/property.hpp"

namespace sw::test {
namespace {

constexpr Id kUnits = 7;

std::vector<Id> any_order() {
  std::vector<Id> order(kUnits);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::shuffle(order, std::mt19937(pick(0U, 1U << 30)));
  return order;
}

// Units may be missing, or come several times.
std::vector<Id> any_uses() {
  std::vector<Id> uses(pick<std::size_t>(0, 12));
  for (Id& unit : uses) unit = pick<Id>(0, kUnits - 1);
  return uses;
}

Model make_model() {
  Model model(1);
  for (Id unit = 0; unit < kUnits; ++unit) model.add_unit(std::to_string(unit), false);
  return model;
}

// A schedule, with its model.
struct Driven {
  // Calls after(i) once use i is over.
  void run(Pass pass, const std::vector<Id>& uses,
           const std::function<void(std::size_t)>& after = {}, bool held = false) {
    schedule.began(pass, held);
    for (std::size_t i = 0; i < uses.size(); ++i) {
      schedule.entered(uses[i]);
      schedule.left(uses[i]);
      if (after) after(i);
    }
    schedule.ended();
  }

  [[nodiscard]] std::vector<bool> closed() const {
    std::vector<bool> flags;
    for (Id unit = 0; unit < kUnits; ++unit) flags.push_back(schedule.closed(unit));
    return flags;
  }

  Model model = make_model();
  Schedule schedule{model};
};

RC_GTEST_PROP(Buckets, KeepTheOrderAndAreAsFullAsTheLimitAllows, ()) {
  const std::vector<Id> order = any_order();
  std::vector<std::size_t> bytes(kUnits);
  for (std::size_t& size : bytes) size = pick<std::size_t>(0, 3) * pick<std::size_t>(0, 40);
  const auto limit = pick<std::size_t>(0, 200);

  std::vector<Id> all;
  std::optional<std::size_t> previous;
  for (const Bucket& bucket : make_buckets(order, bytes, limit)) {
    std::size_t filled = 0;
    for (const Id unit : bucket) filled += bytes[unit];
    RC_ASSERT((bucket.size() == 1U || (filled > 0U && filled <= limit)));
    RC_ASSERT((!previous || *previous + bytes[bucket.front()] > limit));
    previous = filled;
    all.insert(all.end(), bucket.begin(), bucket.end());
  }
  std::vector<Id> expected = order;
  std::erase_if(expected, [&](Id unit) { return bytes[unit] == 0; });
  RC_ASSERT(all == expected);
}

RC_GTEST_PROP(Schedule, ProposesEveryUnitOnceWithTheFirstUsedLast, ()) {
  Driven driven;
  driven.run(Pass::evaluate, any_uses());
  const std::vector<Id> uses = any_uses();
  driven.run(Pass::forward, uses);
  std::vector<Id> order = driven.schedule.proposed_order();
  RC_ASSERT(std::ranges::is_permutation(order, any_order()));
  const auto skipped = [&](Id unit) { return std::ranges::count(uses, unit) == 0; };
  for (Id unit = 1; unit < kUnits; ++unit) {
    if (skipped(unit))
      RC_ASSERT(std::ranges::find(order, unit) + 1 == std::ranges::find(order, unit - 1));
  }
  std::erase_if(order, skipped);
  RC_ASSERT(std::ranges::is_sorted(order, std::greater<>(),
                                   [&](Id unit) { return std::ranges::find(uses, unit); }));
}

TEST(Schedule, PutsASkippedFirstBlockBetweenTheEmbeddingsAndTheNextBlock) {
  Model model(1);
  for (const std::string name : {"root", "first", "second", "last", "embeddings", "heads"}) {
    model.add_unit(name, name == "root");
  }
  Schedule schedule(model);
  schedule.began(Pass::forward, false);
  for (const Id unit : {0, 4, 2, 5}) schedule.entered(unit);
  EXPECT_EQ(schedule.proposed_order(), (std::vector<Id>{5, 3, 2, 1, 4, 0}));
}

RC_GTEST_PROP(Schedule, InARegularPassAUnitClosesWithItsLastExitAndNoSooner, ()) {
  Driven driven;
  std::vector<Id> forward = any_order();
  // Some units run several times in a row.
  for (const Id unit : any_uses()) forward.insert(std::ranges::find(forward, unit), unit);
  const std::vector<Id> backward(forward.rbegin(), forward.rend());
  for (int step = 0; step < 2; ++step) {
    driven.run(Pass::forward, forward);
    driven.schedule.set_order(driven.schedule.proposed_order());
    driven.run(Pass::backward, backward, [&](std::size_t done) {
      for (Id unit = 0; unit < kUnits; ++unit) {
        const bool to_come = std::ranges::count(std::span(backward).subspan(done + 1), unit) > 0;
        RC_ASSERT(driven.schedule.closed(unit) == !to_come);
      }
    });
  }
}

RC_GTEST_PROP(Schedule, InAnyPassAClosedUnitStaysSoAndClosesTheSkippedOnesAhead, ()) {
  Driven driven;
  const std::vector<Id> order = any_order();
  driven.schedule.set_order(order);
  driven.run(Pass::forward, any_uses());
  const std::vector<Id> backward = any_uses();
  std::vector<bool> before(kUnits);
  driven.run(Pass::backward, backward, [&](std::size_t done) {
    const std::vector<bool> now = driven.closed();
    bool closed_behind = false;
    for (std::size_t position = kUnits; position-- > 0;) {
      const Id unit = order[position];
      const bool skipped = std::ranges::count(std::span(backward).first(done + 1), unit) == 0;
      RC_ASSERT((now[unit] || !(before[unit] || (skipped && closed_behind))));
      closed_behind = closed_behind || now[unit];
    }
    before = now;
  });
  RC_ASSERT(driven.closed() == std::vector<bool>(kUnits));
}

// Ranks that gather must launch buckets at the same points, whatever each did alone before.
RC_GTEST_PROP(Schedule, PassesThatARankMayMakeAloneChangeNothingInBackward, ()) {
  const std::vector<Id> order = any_order();
  const std::vector<Id> forward = any_uses();
  const std::vector<Id> backward = any_uses();
  const auto history = [&](const std::vector<Id>& alone) {
    Driven driven;
    driven.schedule.set_order(order);
    driven.run(Pass::forward, alone, {}, true);
    driven.run(Pass::forward, forward);
    driven.run(Pass::evaluate, alone);
    std::vector<std::vector<bool>> seen;
    driven.run(Pass::backward, backward, [&](std::size_t) { seen.push_back(driven.closed()); });
    return seen;
  };
  RC_ASSERT(history(any_uses()) == history({}));
}

}  // namespace
}  // namespace sw::test
