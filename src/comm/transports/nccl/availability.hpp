#pragma once

#include <string>

namespace sw::nccl {

// Why NCCL can't be used, or nothing. Defined with SHARDWIRE_WITH_CUDA.
std::string unavailable_reason();

}  // namespace sw::nccl
