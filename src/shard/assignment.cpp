#include "shard/assignment.hpp"

#include <numeric>
#include <queue>

#include "shard/footprint.hpp"

namespace sw {

// The largest tensor goes first, to the rank with the least so far. That evens out the ranks' state
// and work, and gives a round tensors of like sizes.
Assignment::Assignment(const Model& model, Id rule, int ranks) {
  const auto length = [&](Id id) { return round_up(model.tensors()[id].count(), kAlignment); };
  std::vector<Id> order;
  std::size_t total = 0;
  for (Id id = 0; id < model.tensors().size(); ++id) {
    if (model.tensors()[id].rule != rule || length(id) == 0) continue;
    order.push_back(id);
    total += length(id);
  }
  if (order.empty()) return;
  std::ranges::stable_sort(order, std::greater<>(), length);
  const std::size_t owners = std::min(order.size(), static_cast<std::size_t>(ranks));
  const std::size_t room =
      std::max(length(order[0]), default_budget(total * sizeof(float) / owners) / sizeof(float));

  using Load = std::pair<std::size_t, std::size_t>;  // Elements so far, and their owner.
  std::priority_queue<Load, std::vector<Load>, std::greater<>> lightest;
  for (std::size_t owner = 0; owner < owners; ++owner) lightest.emplace(0, owner);
  struct Position {
    std::size_t round = 0;
    std::size_t offset = 0;
  };
  std::vector<Position> positions(owners);
  for (const Id tensor : order) {
    const auto [load, owner] = lightest.top();
    lightest.pop();
    lightest.emplace(load + length(tensor), owner);
    Position& next = positions[owner];
    if (next.offset + length(tensor) > room) next = {next.round + 1, 0};
    if (next.round == rounds.size()) rounds.emplace_back();
    rounds[next.round].push_back({tensor, static_cast<int>(owner), next.offset});
    next.offset += length(tensor);
    longest = std::max(longest, next.offset);
  }
}

void Assignment::even_out(const Model& model, std::vector<std::size_t>& loads) {
  std::vector<std::size_t> own(loads.size());
  for (const std::vector<Task>& round : rounds) {
    for (const Task& task : round) own.at(task.owner) += model.tensors()[task.tensor].count();
  }
  const auto sorted = [](const std::vector<std::size_t>& by, auto before) {
    std::vector<int> ranks(by.size());
    std::iota(ranks.begin(), ranks.end(), 0);
    std::ranges::stable_sort(ranks, before, [&](int rank) { return by[rank]; });
    return ranks;
  };
  const std::vector<int> fullest = sorted(own, std::greater<>());
  const std::vector<int> lightest = sorted(loads, std::less<>());
  std::vector<int> renamed(loads.size());
  for (std::size_t i = 0; i < loads.size(); ++i) {
    renamed[fullest[i]] = lightest[i];
    loads[lightest[i]] += own[fullest[i]];
  }
  for (std::vector<Task>& round : rounds) {
    for (Task& task : round) task.owner = renamed[task.owner];
  }
}

}  // namespace sw
