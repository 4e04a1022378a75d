// Has the transport set up a model's collectives before training, while there is still memory for
// that. Both functions are collective.
#pragma once

#include <optional>

#include "comm/communicator.hpp"
#include "shard/map.hpp"

namespace sw {

void warm_up_gathers(Communicator& comm, const Model& model, const Label& label);
void warm_up_reductions(Communicator& comm, const Model& model, std::optional<DType> wire,
                        const Label& label);

}  // namespace sw
