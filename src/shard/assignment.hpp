#pragma once

#include "shard/model.hpp"

namespace sw {

// Which rank updates each tensor of a rule that needs them whole, and when.
struct Assignment {
  Assignment() = default;
  Assignment(const Model& model, Id rule, int ranks);

  // Renames the owners, so that the fullest is the rank with the least in `loads`, and so on. Adds
  // their elements there. `loads` has an entry for each owner at least.
  void even_out(const Model& model, std::vector<std::size_t>& loads);

  // Tensors lie this many elements apart at least, so that arrays of any type stay aligned.
  static constexpr std::size_t kAlignment = 256;

  struct Task {
    Id tensor = 0;
    int owner = 0;
    std::size_t offset = 0;  // In elements, among the owner's tensors of the round.
  };
  // The owners of a round work at the same time. Empty tensors have no task.
  std::vector<std::vector<Task>> rounds;
  // The most elements that an owner has in a round.
  std::size_t longest = 0;
};

}  // namespace sw
