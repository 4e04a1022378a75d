#pragma once

#include <cstddef>
#include <functional>
#include <optional>
#include <string>

#include "base/dtype.hpp"

namespace sw::checkpoint {

using Progress = std::function<void(std::size_t done_bytes, std::size_t total_bytes)>;

// As sw_checkpoint_export.
void export_weights(const std::string& folder, const std::string& path, std::optional<DType> dtype,
                    const Progress& progress);

}  // namespace sw::checkpoint
