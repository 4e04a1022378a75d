#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

namespace sw::checkpoint {

inline constexpr std::size_t kChecksumDigits = 16;

// XXH3, 64 bits, seed 0, in lowercase hexadecimal.
std::string checksum(const void* data, std::size_t bytes);
inline std::string checksum(std::string_view text) { return checksum(text.data(), text.size()); }

// As many random digits, for a name that no other process picks.
std::string random_id();

}  // namespace sw::checkpoint
