#include "comm/meeting/frame.hpp"

#include <algorithm>

namespace sw::net {
namespace {

// A header is the magic, the type and the payload's length. Numbers are little-endian.
constexpr std::string_view kMagic = "SWR";
constexpr std::size_t kLengthBytes = 4;
constexpr std::size_t kHeaderBytes = kMagic.size() + 1 + kLengthBytes;

void put(std::string& bytes, std::uint64_t value, std::size_t width) {
  for (std::size_t i = 0; i < width; ++i) bytes += static_cast<char>(value >> (8 * i));
}

std::uint64_t get(std::string_view bytes) {
  std::uint64_t value = 0;
  for (std::size_t i = 0; i < bytes.size(); ++i) {
    value |= std::uint64_t{static_cast<unsigned char>(bytes[i])} << (8 * i);
  }
  return value;
}

void check_length(std::size_t length, std::size_t limit) {
  if (length > limit) {
    fail(SW_ERROR_PEER, "a frame of ", length, " bytes passes the limit of ", limit);
  }
}

}  // namespace

std::string encode(FrameType type, std::string_view payload) {
  check_length(payload.size(), kMaxMemberBytes);
  std::string bytes(kMagic);
  put(bytes, static_cast<std::uint8_t>(type), 1);
  put(bytes, payload.size(), kLengthBytes);
  return bytes += payload;
}

std::optional<Frame> FrameParser::next() {
  const std::string_view bytes = pending_;
  if (!kMagic.starts_with(bytes.substr(0, kMagic.size()))) {
    fail(SW_ERROR_PEER, "the bytes are not Shardwire's protocol");
  }
  if (bytes.size() < kHeaderBytes) return std::nullopt;

  const std::uint64_t type = get(bytes.substr(kMagic.size(), 1));
  if (type == 0 || type > static_cast<std::uint8_t>(kLastFrameType)) {
    fail(SW_ERROR_PEER, "a frame has the unknown type ", type);
  }
  const std::size_t length = get(bytes.substr(kMagic.size() + 1, kLengthBytes));
  check_length(length, limit_);
  if (bytes.size() < kHeaderBytes + length) return std::nullopt;

  Frame frame{static_cast<FrameType>(type), std::string(bytes.substr(kHeaderBytes, length))};
  pending_.erase(0, kHeaderBytes + length);
  if (length > kMaxStrangerBytes) pending_.shrink_to_fit();
  return frame;
}

FieldWriter& FieldWriter::number(std::uint64_t value) {
  put(bytes_, value, sizeof value);
  return *this;
}

FieldWriter& FieldWriter::text(std::string_view value) {
  number(value.size());
  bytes_ += value;
  return *this;
}

std::uint64_t FieldReader::number() { return get(take(sizeof(std::uint64_t))); }

int FieldReader::index(int limit) {
  const std::uint64_t value = number();
  if (value >= static_cast<std::uint64_t>(limit)) {
    fail(SW_ERROR_PEER, "a frame holds ", value, " where a number below ", limit, " belongs");
  }
  return static_cast<int>(value);
}

std::string_view FieldReader::text() { return take(number()); }

std::string_view FieldReader::take(std::uint64_t bytes) {
  if (bytes > rest_.size()) fail(SW_ERROR_PEER, "a frame ends in the middle of a field");
  const std::string_view field = rest_.substr(0, bytes);
  rest_.remove_prefix(bytes);
  return field;
}

std::string write_error(const Error& error) {
  return FieldWriter().number(error.status()).text(error.what()).bytes();
}

Error read_error(std::string_view payload) {
  FieldReader fields(payload);
  const sw_status status = fields.index(SW_ERROR_INTERNAL + 1);
  return {status == SW_OK ? SW_ERROR_PEER : status, std::string(fields.text())};
}

std::string write_failure(const Error& error, std::uint64_t calls_ended) {
  return FieldWriter().number(calls_ended).text(write_error(error)).bytes();
}

Error read_failure(std::string_view payload) {
  FieldReader fields(payload);
  fields.number();
  return read_error(fields.text());
}

std::string printable(std::string_view text) {
  std::string result(text);
  std::ranges::replace_if(
      result, [](unsigned char byte) { return byte < ' ' || byte > '~'; }, '?');
  return result;
}

}  // namespace sw::net
