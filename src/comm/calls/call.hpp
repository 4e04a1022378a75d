// A numbered call or message, and the summary of it that ranks compare.
#pragma once

#include <array>
#include <atomic>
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
  static constexpr std::uint8_t kSend = 253;
  static constexpr std::uint8_t kRecv = 254;
  static constexpr std::uint8_t kRefused = 255;

  std::uint64_t number = 0;  // From 1. The messages of each sender and receiver count apart.
  std::uint64_t digest = 0;  // A hash of the label and of every collective's shape.
  std::uint64_t count = 0;   // This field and the next four are of the first collective.
  std::int32_t root = 0;
  std::uint8_t kind = 0;  // A CollectiveKind, or one of the constants above.
  std::uint8_t type = 0;
  std::uint8_t op = 0;
  bool uneven = false;
  std::uint32_t members = 0;
  std::uint32_t detail_size = 0;
  std::int16_t sender = -1;  // These two are set for a message.
  std::int16_t receiver = -1;
  Precedence precedence;
  std::array<char, 200> detail;  // The subject, counts, later members or the reason for refusing.

  [[nodiscard]] bool matches(const Signature& other) const {
    return number == other.number && digest == other.digest;
  }
  // Of two that don't match: whether one overrules the other.
  [[nodiscard]] bool contests(const Signature& other) const {
    return number == other.number &&
           (precedence.yields_to(other.precedence) || other.precedence.yields_to(precedence));
  }
  [[nodiscard]] bool is_message() const { return sender >= 0; }
  // Copies only the bytes in use.
  void assign(const Signature& other);
};

Signature sign(std::span<const Collective> group, const Label& label);
Signature sign(const Message& message);
Signature sign_refusal(std::string_view reason);

// "call 412", or "message 3 from rank 0 to rank 1".
std::string name_of(const Signature& signature);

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
  bool last_run = true;  // False while the ranks compare counts, after which the call runs again.
};

// A message as a transport gets it. Its count is zero if the device moves the data.
struct SignedMessage : Message {
  explicit SignedMessage(const Message& message) : Message(message), signature(sign(message)) {}

  Signature signature;
  std::uint64_t ticket = 0;  // Its place in its lane, where refused messages have none.
  std::atomic<std::uint64_t>* turn = nullptr;  // The ticket that its lane is at.
};

}  // namespace sw
