// Pairs a model's tensors and buffers with a checkpoint's, by name.
#pragma once

#include <span>
#include <vector>

#include "checkpoint/checkpoint.hpp"
#include "checkpoint/reader.hpp"

namespace sw::checkpoint {

// In the order of the model's tensors, and of the request's buffers. Null: it is passed over.
struct Match {
  std::vector<const TensorRecord*> tensors;
  std::vector<const BufferRecord*> buffers;
};

// Refuses a checkpoint that was made for another model, listing what differs. `rules` are the
// model's; like the checkpoint's optimizer state, they are needed unless only weights are loaded.
Match match(const Reader& reader, const Model& model, std::span<const RuleRecord> rules,
            const Request& request);

}  // namespace sw::checkpoint
