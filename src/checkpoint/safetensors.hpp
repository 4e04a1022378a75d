// The safetensors container: a length, a JSON header, and the tensors' bytes with no gaps.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/element.hpp"

namespace sw::checkpoint {

class File;

struct Entry {
  std::string key;
  ArrayType type;
  std::size_t offset = 0;  // From the end of the header.
};

struct Header {
  std::vector<Entry> entries;
  std::map<std::string, std::string> metadata;

  // Gives the entries their offsets: wider types first, which aligns every one, and otherwise in
  // the order given. Returns their indices in file order. Those that `leads` picks come before
  // the others, which stay aligned only if their bytes are a multiple of 8.
  std::vector<std::size_t> place(const std::function<bool(std::size_t)>& leads = {});
  [[nodiscard]] std::size_t data_bytes() const;

  // The bytes before the data, a multiple of 8.
  [[nodiscard]] std::string encode() const;
  // Those bytes of a file, unchecked but for their size.
  static std::string read(const File& file);
  // Refuses entries that don't tile the rest of a file of `file_bytes`. They come in file order.
  static Header decode(std::string_view bytes, std::size_t file_bytes, const std::string& source);
};

}  // namespace sw::checkpoint
