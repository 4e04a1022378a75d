#pragma once

#include "shard/store.hpp"

namespace sw {

// The norms of single tensors' gradients, from the finished shards.
class TensorNorms {
 public:
  explicit TensorNorms(const ShardStore& store) : store_(store) {}

  // Over all ranks and slices. A norm is zero where `used` is. Collective; blocks.
  std::vector<double> of_all(std::span<const std::uint8_t> used, Stream& stream);
  // This rank's share of the squares of the tensors that other slices have too. Local; it blocks if
  // there are any.
  double replicated_squares(Stream& stream);

 private:
  // This rank's share of each wanted tensor's squares in its slice.
  std::vector<double> squares(std::span<const std::uint8_t> wanted, Stream& stream);

  const ShardStore& store_;
  Buffer sums_;  // The device writes a value for each tensor here. Made when first needed.
};

}  // namespace sw
