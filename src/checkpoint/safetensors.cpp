#include "checkpoint/safetensors.hpp"

#include <algorithm>
#include <bit>
#include <cstdint>
#include <cstring>
#include <numeric>

#include "checkpoint/file.hpp"
#include "checkpoint/json.hpp"

namespace sw::checkpoint {
namespace {

static_assert(std::endian::native == std::endian::little, "safetensors is little-endian");

constexpr std::size_t kLengthBytes = sizeof(std::uint64_t);
constexpr std::string_view kMetadataKey = "__metadata__";

Entry decode_entry(const std::string& key, const Json& object, std::size_t data_bytes) {
  Entry entry{key, ArrayType::from_json(object)};
  std::vector<std::size_t> offsets;
  object["data_offsets"].for_items(
      [&](const Json& at) { offsets.push_back(at.count(data_bytes)); });
  if (offsets.size() != 2 || offsets[0] + entry.type.bytes() != offsets[1]) {
    object.reject("has offsets that don't fit its shape");
  }
  entry.offset = offsets[0];
  return entry;
}

}  // namespace

std::vector<std::size_t> Header::place(const std::function<bool(std::size_t)>& leads) {
  std::vector<std::size_t> order(entries.size());
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), [&](std::size_t a, std::size_t b) {
    return entries[a].type.element.bytes > entries[b].type.element.bytes;
  });
  if (leads) std::stable_partition(order.begin(), order.end(), leads);
  std::size_t offset = 0;
  for (const std::size_t index : order) {
    entries[index].offset = offset;
    offset += entries[index].type.bytes();
  }
  return order;
}

std::size_t Header::data_bytes() const {
  std::size_t bytes = 0;
  for (const Entry& entry : entries) bytes += entry.type.bytes();
  return bytes;
}

std::string Header::encode() const {
  std::string text(kLengthBytes, '\0');
  text += cat(
      "{", to_json(kMetadataKey), ": {",
      joined(metadata, ", ",
             [](const auto& item) { return cat(to_json(item.first), ": ", to_json(item.second)); }),
      "}");
  for (const Entry& entry : entries) {
    require(entry.key != kMetadataKey, "safetensors reserves the name ", kMetadataKey);
    text +=
        cat(", ", to_json(entry.key), ": {", entry.type.json_members(), R"(, "data_offsets": [)",
            entry.offset, ", ", entry.offset + entry.type.bytes(), "]}");
  }
  text += '}';
  text.resize(round_up(text.size(), kLengthBytes), ' ');
  const std::uint64_t length = text.size() - kLengthBytes;
  require(length <= kMaxJsonBytes, "a file would have a header of ", format_bytes(length),
          ", above the limit of ", format_bytes(kMaxJsonBytes));
  std::memcpy(text.data(), &length, kLengthBytes);
  return text;
}

std::string Header::read(const File& file) {
  std::uint64_t length = 0;
  file.read(0, &length, kLengthBytes);
  if (length > std::min(kMaxJsonBytes, file.size() - kLengthBytes)) {
    refuse("\"", file.path(), "\" is damaged: it claims a header of ", length, " bytes");
  }
  return file.read(0, kLengthBytes + length);
}

Header Header::decode(std::string_view bytes, std::size_t file_bytes, const std::string& source) {
  if (bytes.size() < kLengthBytes || bytes.size() > file_bytes) refuse(source, " is truncated");
  const std::size_t data_bytes = file_bytes - bytes.size();
  Header header;
  const Json root = Json::parse(bytes.substr(kLengthBytes), source);
  root.for_members([&](const std::string& key, const Json& value) {
    if (key == kMetadataKey) {
      value.for_members(
          [&](const std::string& name, const Json& text) { header.metadata[name] = text.text(); });
    } else {
      header.entries.push_back(decode_entry(key, value, data_bytes));
    }
  });
  std::sort(header.entries.begin(), header.entries.end(), [](const Entry& a, const Entry& b) {
    return std::pair(a.offset, a.type.bytes()) < std::pair(b.offset, b.type.bytes());
  });
  std::size_t end = 0;
  for (const Entry& entry : header.entries) {
    if (entry.offset != end) refuse(source, " has a gap or an overlap at ", quote(entry.key));
    end += entry.type.bytes();
  }
  if (end != data_bytes) refuse(source, " has ", data_bytes - end, " bytes that no tensor claims");
  return header;
}

}  // namespace sw::checkpoint
