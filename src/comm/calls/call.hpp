// A numbered call, and the summary of it that ranks compare.
#pragma once

#include <array>
#include <cstddef>
#include <span>
#include <string>
#include <string_view>

#include "base/error.hpp"
#include "comm/calls/collective.hpp"

namespace sw {

// Plain bytes that may cross processes and machines. Two ranks made the same call if matches();
// the other fields only serve to describe it.
struct Signature {
  static constexpr std::uint8_t kRefused = 255;

  std::uint64_t number = 0;  // From 1.
  std::uint64_t digest = 0;  // A hash of the label's subject and of every collective's shape.
  std::uint64_t count = 0;   // This field and the next four are of the first collective.
  std::int32_t root = 0;
  std::uint8_t kind = 0;  // A CollectiveKind, or kRefused.
  std::uint8_t type = 0;
  std::uint8_t op = 0;
  bool uneven = false;
  std::uint32_t members = 0;
  std::uint32_t detail_size = 0;
  std::array<char, 216> detail;  // The subject, counts, later members or the reason for refusing.

  [[nodiscard]] bool matches(const Signature& other) const {
    return number == other.number && digest == other.digest;
  }
  // Copies only the bytes in use.
  void assign(const Signature& other);
};

Signature sign(std::span<const Collective> group, const Label& label);
Signature sign_refusal(std::string_view reason);

// `all_gather(1024 x float32) of "blocks.7"`. A damaged signature is safe to describe.
std::string describe(const Signature& signature);

// "call 412 differs between ranks: rank 0 all_gather(1024 x float32), rank 2 ..."
Error mismatch_error(int rank_a, const Signature& a, int rank_b, const Signature& b,
                     const char* advice);

// One call as a transport gets it. What it refers to is valid only until the transport returns.
struct Call {
  const Signature& signature;
  // The group has been checked. It holds no collective, or only barriers, when there is nothing to
  // move.
  std::span<const Collective> group;
  const char* advice = nullptr;
  bool background = false;  // It runs on a stream's thread, which may share a busy core.
};

const char* name_of(CollectiveKind kind);

// Elements of rank `rank` in an all-gather or a reduce-scatter, and those of all ranks before it.
std::size_t count_of(const Collective& collective, int rank);
std::size_t offset_of(const Collective& collective, int rank);

}  // namespace sw
