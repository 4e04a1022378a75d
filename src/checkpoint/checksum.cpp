#include "checkpoint/checksum.hpp"

#include <cstdint>
#include <random>

#include "base/hash.hpp"

namespace sw::checkpoint {
namespace {

std::string hexadecimal(std::uint64_t value) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  std::string text(kChecksumDigits, '0');
  for (auto digit = text.rbegin(); digit != text.rend(); ++digit, value >>= 4U) {
    *digit = kDigits[value & 15U];
  }
  return text;
}

}  // namespace

std::string checksum(const void* data, std::size_t bytes) {
  return hexadecimal(hash_bytes(data, bytes));
}

std::string random_id() {
  std::random_device source;
  return hexadecimal(std::uniform_int_distribution<std::uint64_t>()(source));
}

}  // namespace sw::checkpoint
