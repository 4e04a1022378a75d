// What the caller's collectives and messages must satisfy before they are submitted.
#pragma once

#include <span>

#include "comm/calls/collective.hpp"
#include "device/device.hpp"

namespace sw {

// No buffer is larger.
inline constexpr std::size_t kMaxBufferBytes = std::size_t{1} << 56U;

// Refuses a bad root or reduction, sizes that overflow, null or unreachable buffers, and any
// overlap but the collective's own way of being in place.
void check_collective(const Collective& collective, int rank, int size, Device& device);
void check_message(const Message& message, int size, Device& device);

// Refuses a group of checked calls if one writes what another reads or writes.
void check_independent(std::span<const Collective> group, std::span<const Message> messages,
                       int rank, int size);

}  // namespace sw
