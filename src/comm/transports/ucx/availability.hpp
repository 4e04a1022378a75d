#pragma once

#include <string>

namespace sw::ucx {

// Loads UCX, and says why if that fails.
std::string unavailable_reason();

}  // namespace sw::ucx
