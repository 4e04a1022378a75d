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
  // Removes what unfinished saves have left.
  explicit Transaction(const std::string& folder);
  Transaction(const Transaction&) = delete;
  Transaction& operator=(const Transaction&) = delete;
  ~Transaction();

  [[nodiscard]] const std::string& save_id() const { return save_id_; }

  // Call it once every rank has synced its file.
  void commit(const Manifest& manifest);

 private:
  void check_and_tidy();

  File folder_;
  std::string save_id_;
  bool committed_ = false;
};

}  // namespace sw::checkpoint
