// manifest.json, as docs/checkpoint-format.md specifies it.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/element.hpp"
#include "optimizer/loss_scale.hpp"
#include "optimizer/rule.hpp"
#include "shard/slot.hpp"

namespace sw::checkpoint {

inline constexpr std::string_view kManifestName = "manifest.json";
inline constexpr std::string_view kFormatName = "shardwire-checkpoint";
inline constexpr std::size_t kFormatVersion = 1;

// The keys of a rank file's entries.
std::string key_of(std::string_view slot, const std::string& tensor);
std::string buffer_key(const std::string& buffer);
inline constexpr const char* kExtraKey = "extra";

struct FileRecord {
  std::string name;
  std::size_t bytes = 0;
  std::string header_checksum;
};

// The elements [begin, begin + count) of a flattened tensor are in the file of `rank`.
struct RangeRecord {
  std::size_t rank = 0;
  std::size_t begin = 0;
  std::size_t count = 0;
};

struct TensorRecord {
  std::string name;
  std::vector<std::string> aliases;
  ArrayType type;
  std::optional<std::size_t> group;  // Set if the checkpoint has optimizer state for the tensor.
  std::size_t steps = 0;
  std::vector<RangeRecord> ranges;  // They tile the tensor, in order.

  [[nodiscard]] ElementType element_of(std::string_view slot) const;
  [[nodiscard]] bool has_master() const { return group && type.element.dtype != DType::float32; }
};

struct BufferRecord {
  std::string name;
  ArrayType type;
};

struct OptimizerRecord {
  Algorithm algorithm = Algorithm::adamw;
  std::vector<GroupSettings> groups;
  bool dynamic_scale = false;
  LossScale loss_scale;
};

std::string_view algorithm_name(Algorithm algorithm);

struct Manifest {
  std::size_t chunk_bytes = 0;
  std::vector<FileRecord> files;  // One for each rank that saved.
  std::optional<OptimizerRecord> optimizer;
  std::vector<TensorRecord> tensors;
  std::vector<BufferRecord> buffers;

  [[nodiscard]] std::string encode() const;
  // Refuses whatever breaks the specification. `path` names the text in errors.
  static Manifest decode(std::string_view text, const std::string& path);
};

// Refuses a folder with no manifest, and one past the size limit.
std::string read_manifest_text(const std::string& folder);

// A manifest of any version ends with its own checksum. `body` is the text before that member.
std::string seal(std::string body);
bool is_sealed(std::string_view text);

}  // namespace sw::checkpoint
