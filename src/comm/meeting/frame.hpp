// What travels on a link between ranks: frames of numbers and text. This file does no I/O, so it
// can be fuzzed.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "base/error.hpp"

namespace sw::net {

// The header and the frames up to `later` never change, so any two versions can refuse each other.
enum class FrameType : std::uint8_t {
  challenge = 1,
  join,
  welcome,
  refusal,
  later,
  gather,
  failure,
  complaint,
  departure,
  refused_call,
  overdue,
  roll_call,
  present,
  inquiry,
  awaited,
};
inline constexpr FrameType kLastFrameType = FrameType::awaited;

// The limits on a frame's payload, before and after its sender has proved that it holds the token.
inline constexpr std::size_t kMaxStrangerBytes = 8192;
inline constexpr std::size_t kMaxMemberBytes = std::size_t{64} << 20;

struct Frame {
  FrameType type;
  std::string payload;
};

std::string encode(FrameType type, std::string_view payload);

// Cuts a byte stream into frames.
class FrameParser {
 public:
  void set_limit(std::size_t payload_bytes) { limit_ = payload_bytes; }
  void feed(std::string_view bytes) { pending_ += bytes; }
  // Throws as soon as a header shows that the bytes are no frame, or one past the limit.
  std::optional<Frame> next();

 private:
  std::string pending_;
  std::size_t limit_ = kMaxStrangerBytes;
};

class FieldWriter {
 public:
  FieldWriter& number(std::uint64_t value);
  FieldWriter& text(std::string_view value);
  [[nodiscard]] const std::string& bytes() const { return bytes_; }

 private:
  std::string bytes_;
};

// Throws when the payload ends early.
class FieldReader {
 public:
  explicit FieldReader(std::string_view bytes) : rest_(bytes) {}
  std::uint64_t number();
  // A number below `limit`, such as a rank.
  int index(int limit);
  std::string_view text();
  [[nodiscard]] bool at_end() const { return rest_.empty(); }

 private:
  std::string_view take(std::uint64_t bytes);

  std::string_view rest_;
};

std::string write_error(const Error& error);
Error read_error(std::string_view payload);

// The payload of a `failure` frame: how many calls its sender has ended, and then the error.
std::string write_failure(const Error& error, std::uint64_t calls_ended = 0);
Error read_failure(std::string_view payload);

// Another machine's text, safe to quote in a message.
std::string printable(std::string_view text);

}  // namespace sw::net
