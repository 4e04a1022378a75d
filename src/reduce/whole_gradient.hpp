#pragma once

#include "partition/pool.hpp"
#include "shard/store.hpp"

namespace sw {

// This rank's fp32 sum of the gradients of each part, on its way to a reduction. A part has memory
// only from its first gradient until it is sent, and that memory is never cleared ahead of use.
class WholeGradients {
 public:
  enum class Source { planned, spill };

  WholeGradients(const ShardStore& store, Pool& pool, Source source);

  void add(Id tensor, const void* gradient, DType type, Stream& stream);
  // Zeroes the padding and the tensors that got no gradient, and returns the padded part.
  std::byte* complete(Id part, Stream& stream);
  // Empties the part. Its memory is reused after `done`.
  void retire(Id part, const EventPtr& done);

  [[nodiscard]] bool holds(Id part) const { return parts_[part] != nullptr; }

 private:
  std::byte* memory_of(Id part, Stream& stream);

  Communicator& comm_;
  const Model& model_;
  const ShardMap& map_;
  Pool& pool_;
  Source source_;
  std::vector<std::byte*> parts_;
  std::vector<bool> written_;  // For each tensor.
};

}  // namespace sw
