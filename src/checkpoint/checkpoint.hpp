// Saving and loading an optimizer. include/shardwire/checkpoint.h gives the contract.
#pragma once

#include <string>
#include <unordered_map>
#include <vector>

#include "checkpoint/manifest.hpp"
#include "optimizer/optimizer.hpp"

namespace sw::checkpoint {

struct CallerBuffer {
  std::string name;
  ArrayType type;
  std::byte* data = nullptr;
};

struct Extras {
  std::vector<CallerBuffer> buffers;
  std::string data;
  std::unordered_map<Id, std::string> tensor_data;  // None of it is empty.
};

struct Request {
  std::string folder;
  bool weights_only = false;
  bool partial = false;
  Extras* extras = nullptr;
  Stream* stream = nullptr;
  bool background = false;
};

// Collective, between passes. Ranks give the same flags and the same list of buffers.
void load(Optimizer& optimizer, const Request& request);

inline ArrayType array_type(const TensorSpec& tensor) {
  return {element_type(tensor.type), {tensor.shape.begin(), tensor.shape.end()}};
}

// This rank's place among those that hold the tensor's optimizer state, if it is one of them.
inline std::optional<std::size_t> place_among_state_owners(const ShardMap& map, Id tensor) {
  const std::vector<ShardMap::Owner> owners = map.state_owners(tensor);
  for (std::size_t i = 0; i < owners.size(); ++i) {
    if (owners[i].rank == map.group().rank) return i;
  }
  return std::nullopt;
}

}  // namespace sw::checkpoint
