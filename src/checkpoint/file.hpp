// Files and folders, with errors that name them.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/error.hpp"
#include "base/fork.hpp"

namespace sw::checkpoint {

// The error for a checkpoint that is absent, damaged or made for another model.
template <class... Parts>
[[noreturn]] void refuse(const Parts&... parts) {
  fail(SW_ERROR_CHECKPOINT, parts...);
}

class File {
 public:
  // Refuses what is absent or no regular file; a pipe would block for ever.
  static File open(const std::string& path);
  // Fails if `path` exists.
  static File create(const std::string& path);
  static File open_folder(const std::string& path);

  File() = default;
  File(int descriptor, std::string path) : descriptor_(descriptor), path_(std::move(path)) {}

  [[nodiscard]] int descriptor() const { return descriptor_.get(); }
  [[nodiscard]] const std::string& path() const { return path_; }
  [[nodiscard]] std::size_t size() const;

  void read(std::size_t offset, void* data, std::size_t bytes) const;
  [[nodiscard]] std::string read(std::size_t offset, std::size_t bytes) const;
  // Whether the byte is known to be in the page cache. Does not wait for the disk.
  [[nodiscard]] bool is_cached(std::size_t offset) const;
  void write(std::size_t offset, const void* data, std::size_t bytes);
  void sync();
  // Call it on a file that was written. Some mounts upload it only now, and report here.
  void close();

 private:
  UnforkedDescriptor descriptor_;
  std::string path_;
  std::size_t unsent_bytes_ = 0;
};

// A file that replaces `path` when it is whole, and otherwise leaves nothing behind. Where the file
// system has no unnamed files, a killed process leaves `scratch_path`.
class StagedFile {
 public:
  StagedFile(std::string path, std::string scratch_path);
  StagedFile(const StagedFile&) = delete;
  StagedFile& operator=(const StagedFile&) = delete;
  ~StagedFile();

  File& file() { return file_; }
  // Syncs and closes the file, and puts it in place. The new name is durable once the folder is
  // synced.
  void publish();

 private:
  std::string path_;
  std::string scratch_path_;
  File file_;
  bool named_ = false;
};

enum class PathKind { absent, file, folder, other };

PathKind kind_of(const std::string& path);
bool is_same_file(const std::string& first, const std::string& second);
std::string join(const std::string& folder, std::string_view name);
// It stays the same place when the process changes its working folder.
std::string absolute(const std::string& path);
std::string parent_of(const std::string& path);
std::vector<std::string> list_folder(const std::string& path);
// Makes the folder and its missing parents, durably.
void make_folder(const std::string& path);
// Replaces `to`. The new name is durable once the folder is synced.
void rename_file(const std::string& from, const std::string& to);
// For clean-up, which must not turn a success into an error or hide another one.
void try_remove(const std::string& path) noexcept;

}  // namespace sw::checkpoint
