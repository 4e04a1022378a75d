// One rank's safetensors file, written from start to end. Its last entry is a table with a checksum
// for each chunk of the others, so that a reader verifies no more than it reads. The manifest holds
// the checksums of the header and the table.
#pragma once

#include <functional>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "checkpoint/file.hpp"
#include "checkpoint/manifest.hpp"
#include "checkpoint/safetensors.hpp"

namespace sw::checkpoint {

// Small enough to stay in a core's cache between its copy and its checksum.
inline constexpr std::size_t kChunkBytes = std::size_t{256} << 10;

// An entry to write. read(begin, count, values) copies some of its elements to host memory.
struct Source {
  std::string key;
  ArrayType type;
  std::function<void(std::size_t, std::size_t, void*)> read;
};

// One checksum for all of a source's values.
std::string fingerprint(const Source& source);

// Writes and syncs a new file, or leaves none.
FileRecord write_rank_file(const std::string& folder, const std::string& name,
                           std::span<const Source> sources);

// Gets `count` verified elements, from `begin` on. `values` lasts for the call.
using Sink = std::function<void(std::size_t begin, std::size_t count, const void* values)>;

class RankFile {
 public:
  // Verifies the file's size, header and table.
  RankFile(const std::string& folder, const FileRecord& record, std::size_t chunk_bytes);

  [[nodiscard]] const Entry* find(const std::string& key) const;
  // Refuses a file that lacks the entry, or has it with another type.
  [[nodiscard]] const Entry& expect(const std::string& key, const ArrayType& type) const;

  // Passes the elements [begin, begin + count) of `entry` to `sink`, a chunk at a time. Any thread.
  // It asks the disk for as many chunks at once as fit in `block`, or else for one.
  void read(const Entry& entry, std::size_t begin, std::size_t count, const Sink& sink,
            std::span<std::byte> block = {}) const;
  [[nodiscard]] bool is_cached(const Entry& entry, std::size_t element) const;

  // Gives up the descriptor, and with it the kernel's readahead. Each later read opens the file.
  void close() { file_ = File(); }

 private:
  void read_table(const std::string& saved_checksum);

  std::string path_;
  File file_;
  std::size_t chunk_bytes_;
  std::size_t data_offset_ = 0;
  Header header_;  // Its metadata has the checksums of each entry.
  std::unordered_map<std::string, std::size_t> indices_;
};

}  // namespace sw::checkpoint
