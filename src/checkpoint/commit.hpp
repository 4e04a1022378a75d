// How a new checkpoint replaces an old one in the same folder. Rank files have new names, so the
// old checkpoint stays whole until one rename puts the new manifest in place.
#pragma once

#include <string>

#include "checkpoint/file.hpp"
#include "checkpoint/manifest.hpp"

namespace sw::checkpoint {

std::string rank_file_name(const std::string& save_id, int rank);

// Rank 0's hold on the folder during one save. If it ends without a commit, the new files go.
class Transaction {
 public:
  // Refuses a folder that another job is saving to, or whose manifest is not ours to replace.
  // Removes what unfinished saves have left. A slice is saved in a folder of its own inside `path`.
  explicit Transaction(const std::string& path, std::optional<SliceRecord> slice = {});
  Transaction(const Transaction&) = delete;
  Transaction& operator=(const Transaction&) = delete;
  ~Transaction();

  [[nodiscard]] const std::string& save_id() const { return save_id_; }
  [[nodiscard]] const std::string& folder() const { return folder_.file.path(); }
  // Of the checkpoint that the folder held at the start, if any.
  [[nodiscard]] const std::string& old_identity() const { return old_identity_; }
  [[nodiscard]] const std::optional<WriterRecord>& old_writer() const { return old_writer_; }

  // Call it once every rank has synced its file. A slice keeps the checkpoint before as its
  // previous one.
  void commit(const Manifest& manifest);
  // Undoes a slice's last commit, which other slices have missed.
  void restore_previous();
  // For when every slice has the current checkpoint.
  void drop_previous();

 private:
  // An open folder, locked with flock where the file system has that.
  struct Lock {
    Lock() = default;
    Lock(const Lock&) = delete;
    Lock& operator=(const Lock&) = delete;
    ~Lock();
    void take(const std::string& path, int kind);
    void take_across_machines();
    File file;
    File marker;  // A file in the folder, for as long as it is locked for one save alone.
  };

  void check_and_tidy();
  void sync_and_tidy();

  std::optional<SliceRecord> slice_;
  Lock parent_;  // Slices share it, which keeps a whole model's save out.
  Lock folder_;
  std::optional<std::vector<FileRecord>> files_;  // The manifest's; unknown if that is damaged.
  std::string old_identity_;
  std::optional<WriterRecord> old_writer_;
  std::string save_id_;
  bool committed_ = false;
};

}  // namespace sw::checkpoint
