// One rank's safetensors file, written from start to end. Its last entry is a table with a checksum
// for each chunk of the others, so that a reader verifies no more than it reads. The manifest holds
// the checksums of the header and the table.
#pragma once

#include <atomic>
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
  // Where the values are, for a background save. It writes those on disk before training goes on,
  // and copies the others.
  enum class Home { caller, shards, disk };

  std::string key;
  ArrayType type;
  std::function<void(std::size_t, std::size_t, void*)> read;
  Home home = Home::caller;
  const std::byte* copy = nullptr;  // All values, in place of `read`.
  bool computed = false;  // `read` passes over the values twice, and takes memory beside them.
};

// One checksum for all of a source's values.
std::string fingerprint(const Source& source);

// Writes a new file, and removes it again unless it is finished. The sources must last.
class RankFileWriter {
 public:
  RankFileWriter(std::string folder, std::string name, std::span<const Source> sources);
  RankFileWriter(const RankFileWriter&) = delete;
  RankFileWriter& operator=(const RankFileWriter&) = delete;
  ~RankFileWriter();

  // They come first in the file.
  void write_sources_on_disk();
  // Writes the rest, syncs the file and closes it. It fails soon after `abandoned` is set.
  FileRecord finish(const std::atomic<bool>& abandoned);

 private:
  void begin();
  void write_next(const std::atomic<bool>& abandoned);
  void append(const void* data, std::size_t bytes);

  std::string folder_;
  std::span<const Source> sources_;
  Source padding_;                    // Keeps the entries after those from the disk aligned.
  std::vector<const Source*> order_;  // As in the file.
  std::size_t written_ = 0;           // Of those.
  File file_;
  std::string table_;
  FileRecord record_;
};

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
