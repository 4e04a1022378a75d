// manifest.json, as docs/reference/checkpoint-format.md specifies it.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/rule_record.hpp"
#include "optimizer/loss_scale.hpp"

namespace sw::checkpoint {

inline constexpr std::string_view kManifestName = "manifest.json";
// A slice's, while other slices may not have committed the next one.
inline constexpr std::string_view kPreviousManifestName = "manifest.previous.json";
inline constexpr std::string_view kFormatName = "shardwire-checkpoint";
inline constexpr std::size_t kFormatVersion = 2;

// The keys of a rank file's entries.
std::string buffer_key(const std::string& buffer);
std::string data_key(const std::string& tensor);
inline constexpr const char* kExtraKey = "extra";
inline constexpr const char* kTableKey = "checksums";

struct FileRecord {
  std::string name;
  std::size_t bytes = 0;
  std::string header_checksum;
  // Absent in version 1, whose headers hold the checksums of the data.
  std::optional<std::string> table_checksum{};
};

// The elements [begin, begin + count) of a flattened tensor are in the file of `rank`.
struct RangeRecord {
  std::size_t rank = 0;
  std::size_t begin = 0;
  std::size_t count = 0;

  bool operator==(const RangeRecord&) const = default;
};

// One value for each element of a tensor. Each range's file has an entry `key`.
struct StoredArray {
  std::string key;
  ElementType element;
  std::span<const RangeRecord> ranges;
};

struct TensorRecord {
  std::string name;
  std::vector<std::string> aliases;
  ArrayType type;
  std::optional<std::size_t> group;  // Set if the checkpoint has optimizer state for the tensor.
  std::size_t steps = 0;
  std::vector<RangeRecord> ranges;        // They tile the tensor, in order.
  std::vector<RangeRecord> state_ranges;  // So do these; there are none if they equal `ranges`.
  std::optional<std::size_t> data_rank;   // Whose file has the caller's bytes for the tensor.

  [[nodiscard]] bool has_master() const { return group && type.element.dtype != DType::float32; }
  [[nodiscard]] StoredArray weights() const;
  [[nodiscard]] StoredArray master() const;
  [[nodiscard]] StoredArray state(const StateRecord& record) const;
  // The weights or the master weights, whichever give the most exact values of the type `wanted`.
  [[nodiscard]] StoredArray best_weights(const ElementType& wanted) const {
    return has_master() && wanted != type.element ? master() : weights();
  }
};

struct BufferRecord {
  std::string name;
  ArrayType type;
};

struct GroupRecord {
  std::size_t rule = 0;
  GroupSettings settings;
};

struct OptimizerRecord {
  std::vector<RuleRecord> rules;
  std::vector<GroupRecord> groups;
  bool dynamic_scale = false;
  LossScale loss_scale;

  [[nodiscard]] const RuleRecord& rule_of(std::size_t group) const {
    return rules[groups[group].rule];
  }
};

// One of the models that tensor parallelism cuts a model into.
struct SliceRecord {
  std::size_t index = 0;
  std::size_t count = 0;
  std::string save{};  // The same in the slices that one call saved.

  [[nodiscard]] std::string describe() const;
  [[nodiscard]] std::string folder_name() const;
};

// Whether both are the same slice, of any saves, or both are a whole model.
bool same_slice(const std::optional<SliceRecord>& a, const std::optional<SliceRecord>& b);
std::string describe_slice(const std::optional<SliceRecord>& slice);

// The ranks of a communicator that was split from a job's.
struct WriterRecord {
  std::string job;
  std::size_t rank = 0;  // The first of them, as the job numbers it.
};

struct Manifest {
  std::size_t chunk_bytes = 0;
  std::optional<SliceRecord> slice;
  std::optional<WriterRecord> writer;
  std::vector<FileRecord> files;  // One for each rank that saved.
  std::optional<OptimizerRecord> optimizer;
  std::vector<TensorRecord> tensors;
  std::vector<BufferRecord> buffers;

  [[nodiscard]] std::string encode() const;
  // Reads every version, and refuses whatever breaks the specification. `path` names the text in
  // errors.
  static Manifest decode(std::string_view text, const std::string& path);
};

// What `folder` holds that does not go with `slice`: a whole model, or slices of another count.
// No slice stands for a whole model.
std::optional<std::string> describe_other_kind(const std::string& folder,
                                               const std::optional<SliceRecord>& slice);
// For what reads whole models, and is given `found`.
[[noreturn]] void refuse_slices(const std::string& folder, const std::string& found);

// Refuses a folder with no manifest, and one past the size limit.
std::string read_manifest_text(const std::string& folder, std::string_view name = kManifestName);

// A manifest of any version ends with its own checksum. `body` is the text before that member.
std::string seal(std::string body);
bool is_sealed(std::string_view text);

}  // namespace sw::checkpoint
