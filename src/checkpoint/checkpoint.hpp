// Saving and loading an optimizer. include/shardwire/checkpoint.h gives the contract.
#pragma once

#include <string>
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
};

struct Request {
  std::string folder;
  bool weights_only = false;
  bool partial = false;
  Extras* extras = nullptr;
  Stream* stream = nullptr;
};

// Both are collective, between passes. Ranks give the same flags and the same list of buffers.
void save(Optimizer& optimizer, const Request& request);
void load(Optimizer& optimizer, const Request& request);

inline ArrayType array_type(const TensorSpec& tensor) {
  return {element_type(tensor.type), {tensor.shape.begin(), tensor.shape.end()}};
}

}  // namespace sw::checkpoint
