#pragma once

#include "checkpoint/checkpoint.hpp"
#include "checkpoint/failure_poller.hpp"
#include "checkpoint/rank_file.hpp"

namespace sw::checkpoint {

// What a save stores: the manifest, and the sources of this rank's file. The request must last
// until the sources have been read.
class Contents {
 public:
  Contents(Optimizer& optimizer, const Request& request, FailurePoller& poller);

  // Collective over the slices. It fails on every rank if this state can't be saved.
  void collect(const Label& label);
  // Of the buffers and the caller's data.
  [[nodiscard]] const std::string& fingerprints() const { return fingerprints_; }
  // Makes sources of those that are rank 0's, or differ from them.
  void add_distinct_extras(const std::string& rank_zeros);

  Manifest& manifest() { return manifest_; }
  std::span<Source> sources() { return sources_; }

  // What rank 0 needs of this rank for the manifest, as words.
  [[nodiscard]] std::string report_of(const FileRecord& file) const;
  void add_files(const std::string& save_id, const std::vector<std::string>& reports);

 private:
  [[nodiscard]] bool writes(Id tensor) const;
  [[nodiscard]] bool writes_data(Id tensor) const;
  [[nodiscard]] std::vector<RangeRecord> range_records(
      Id tensor, const std::vector<ShardMap::Owner>& owners) const;
  void add_settings();
  void add_tensors();
  void add_state(Id id, TensorRecord& record, const RuleRecord& rule);
  // `index` is the tensor's in the manifest.
  void add_tensor_data(Id id, std::size_t index);
  // Collective. Data that only other ranks than the storing one have would be lost.
  void require_data_stored(const Label& label);
  void add_shard(Id id, const Slot& slot, const StoredArray& array);
  void add_extras();

  Optimizer& optimizer_;
  const ShardStore& store_ = optimizer_.store();
  Communicator& comm_ = optimizer_.comm();
  const Request& request_;
  const Extras none_{};
  const Extras& given_ = request_.extras != nullptr ? *request_.extras : none_;
  FailurePoller& poller_;
  const std::vector<int> writers_;
  Manifest manifest_;
  std::vector<Source> sources_;
  std::vector<Source> extras_;
  std::string fingerprints_;
  std::string tensors_with_data_;
};

}  // namespace sw::checkpoint
