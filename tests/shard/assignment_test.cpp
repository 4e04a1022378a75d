#include "shard/assignment.hpp"

#include <algorithm>
#include <numeric>

#include "shard/map.hpp"
#include "support/property.hpp"

namespace sw::test {
namespace {

constexpr Id kRule = 1;

// Group 1 needs whole tensors, and group 0 doesn't.
Model model_with_rule() {
  Model model(1);
  model.add_rule("whole", true, std::array{1});
  model.add_unit("unit", false);
  return model;
}

void add(Model& model, const std::vector<std::int64_t>& shape, int group = 1) {
  model.add_tensor(0, std::to_string(model.tensors().size()), DType::float32, shape, group);
}

RC_GTEST_PROP(Assignment, GivesEachTensorOnePlaceOfItsOwnAndEvensOutTheOwners, ()) {
  Model model = model_with_rule();
  for (int i = pick(0, 60); i > 0; --i)
    add(model, {pick(0, 1 << pick(0, 26))}, std::min(pick(0, 4), 1));
  const int ranks = pick(1, 9);
  const Assignment assignment(model, kRule, ranks);

  std::vector<int> tasks(model.tensors().size());
  std::vector<std::size_t> loads(ranks);
  std::size_t largest = 0;
  std::size_t longest = 0;
  for (const std::vector<Assignment::Task>& round : assignment.rounds) {
    RC_ASSERT(!round.empty());
    std::vector<std::size_t> ends(ranks);
    for (const auto& [tensor, owner, offset] : round) {
      const std::size_t length = round_up(model.tensor(tensor).count(), Assignment::kAlignment);
      RC_ASSERT(offset == ends.at(owner));
      ++tasks[tensor];
      ends[owner] += length;
      loads[owner] += length;
      largest = std::max(largest, length);
    }
    longest = std::max(longest, std::ranges::max(ends));
  }
  for (Id id = 0; id < tasks.size(); ++id) {
    const TensorSpec& spec = model.tensor(id);
    RC_ASSERT(tasks[id] == (spec.rule == kRule && spec.count() > 0 ? 1 : 0));
  }
  RC_ASSERT(std::ranges::max(loads) - std::ranges::min(loads) <= largest);
  RC_ASSERT(assignment.longest == longest);
  RC_ASSERT(longest <= std::max(largest, (std::size_t{32} << 20) / sizeof(float)));
}

TEST(Assignment, SeveralRulesShareTheRanks) {
  Model model(1);
  model.add_unit("unit", false);
  for (int group = 0; group < 8; ++group) {
    model.add_rule("whole", true, std::array{group});
    add(model, {30, 30}, group);
  }
  const ShardMap map(model, {4, 0});
  std::vector<int> owned(4);
  for (Id tensor = 0; tensor < 8; ++tensor) ++owned.at(map.state_owners(tensor).at(0).rank);
  EXPECT_EQ(owned, std::vector(4, 2));
}

TEST(Assignment, SpreadsMuonsWorkOnGpt2OverFourRanks) {
  for (const bool embeddings : {false, true}) {
    Model model = model_with_rule();
    if (embeddings) {
      add(model, {50257, 768});
      add(model, {1024, 768});
    }
    for (int block = 0; block < 12; ++block) {
      for (const std::int64_t columns : {2304, 768, 3072}) add(model, {768, columns});
      add(model, {3072, 768});
    }

    std::array<double, 4> of_ranks{};
    double of_slowest = 0;  // A round lasts as long as its slowest owner.
    const Assignment assignment(model, kRule, 4);
    for (const std::vector<Assignment::Task>& round : assignment.rounds) {
      std::array<double, 4> in_round{};
      for (const Assignment::Task& task : round) {
        const auto [p, q] = std::ranges::minmax(model.tensor(task.tensor).shape);
        const auto work = static_cast<double>(4 * p * p * q + 2 * p * p * p);
        in_round.at(task.owner) += work;
        of_ranks.at(task.owner) += work;
      }
      of_slowest += std::ranges::max(in_round);
    }
    const double even = std::accumulate(of_ranks.begin(), of_ranks.end(), 0.0) / 4;
    EXPECT_LE(std::ranges::max(of_ranks), 1.2 * even) << embeddings;
    EXPECT_GE(std::ranges::min(of_ranks), even / 1.2) << embeddings;
    EXPECT_LE(of_slowest, 1.2 * even) << embeddings;
  }
}

}  // namespace
}  // namespace sw::test
