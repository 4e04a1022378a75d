// Has the transport set up a model's collectives before training, while there is still memory for
// that. Both functions are collective.
#pragma once

#include <optional>

#include "shard/sharding.hpp"

namespace sw {

void warm_up_gathers(Communicator& comm, const Model& model, const Sharding& sharding,
                     const Label& label);
void warm_up_reductions(Communicator& comm, const Model& model, const Sharding& sharding,
                        std::optional<DType> wire, const Label& label);

}  // namespace sw
