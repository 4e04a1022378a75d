// A checkpoint that is open for reading, by any process and in any order.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "checkpoint/manifest.hpp"
#include "checkpoint/rank_file.hpp"

namespace sw::checkpoint {

// Consecutive elements of one entry of one file.
struct Excerpt {
  const RankFile* file = nullptr;
  const Entry* entry = nullptr;
  std::size_t begin = 0;
  std::size_t count = 0;
  std::size_t origin = 0;  // Where the entry starts in its tensor.

  // The sink's positions count from the start of the tensor. Any thread.
  void read(const Sink& sink) const;
};

// Opens a rank's file when an excerpt of it is first asked for. Excerpts last as long as the
// reader.
class Reader {
 public:
  // Refuses any but this slice of a tensor-parallel model, or with none, any but a whole model.
  explicit Reader(const std::string& folder, const std::optional<SliceRecord>& slice = {},
                  std::string_view manifest_name = kManifestName);

  [[nodiscard]] const std::string& folder() const { return folder_; }
  [[nodiscard]] const Manifest& manifest() const { return manifest_; }
  // Tells this checkpoint from any other.
  [[nodiscard]] const std::string& identity() const { return identity_; }

  std::vector<Excerpt> excerpts(const StoredArray& array, Range elements);
  // The copy that belongs to `rank`.
  Excerpt excerpt(const BufferRecord& buffer, std::size_t rank);
  std::string read_extra(std::size_t rank);
  // The caller's bytes for the tensor, if any. It calls `poll` after each chunk.
  std::string read_data(const TensorRecord& tensor, const std::function<void()>& poll);

 private:
  const RankFile& file(std::size_t rank);
  const RankFile& holder(const std::string& key, std::size_t rank);

  std::string folder_;
  Manifest manifest_;
  std::string identity_;
  std::vector<std::unique_ptr<RankFile>> files_;
  std::size_t files_opened_ = 0;
};

}  // namespace sw::checkpoint
