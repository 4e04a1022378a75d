#include "checkpoint/contents.hpp"

#include <cstring>
#include <sstream>

#include "checkpoint/checksum.hpp"
#include "checkpoint/commit.hpp"
#include "staging/transfer.hpp"

namespace sw::checkpoint {
namespace {

// The replica that stores each tensor. One that has stored the least so far takes the next.
std::vector<int> share_out(const ShardMap& map) {
  std::vector<std::size_t> loads(static_cast<std::size_t>(map.group().replicas));
  std::vector<int> writers;
  for (const TensorSpec& tensor : map.model().tensors()) {
    const auto least = std::ranges::min_element(loads);
    *least += tensor.count();
    writers.push_back(static_cast<int>(least - loads.begin()));
  }
  return writers;
}

}  // namespace

Contents::Contents(Optimizer& optimizer, const Request& request, FailurePoller& poller)
    : optimizer_(optimizer),
      request_(request),
      poller_(poller),
      writers_(share_out(store_.map())) {}

void Contents::collect(const Label& label) {
  const Slices& slices = optimizer_.slices();
  slices.agree(
      label, [&] { optimizer_.require_same_weights("no checkpoint was saved", *request_.stream); });
  slices.everyone().agree(label, [&] {
    add_settings();
    add_tensors();
    add_extras();
    for (const Source& source : extras_) fingerprints_ += fingerprint(source);
  });
  if (!request_.weights_only) slices.agree(label, [&] { require_data_stored(label); });
}

bool Contents::writes(Id tensor) const { return writers_[tensor] == store_.map().group().replica; }
bool Contents::writes_data(Id tensor) const {
  return writes(tensor) && place_among_state_owners(store_.map(), tensor) == 0;
}

std::vector<RangeRecord> Contents::range_records(Id tensor,
                                                 const std::vector<ShardMap::Owner>& owners) const {
  std::vector<RangeRecord> ranges;
  for (const auto& [place, elements] : owners) {
    const int rank = store_.sharding().rank_at(writers_[tensor], place);
    ranges.push_back({static_cast<std::size_t>(rank), elements.begin, elements.size()});
  }
  return ranges;
}

void Contents::add_settings() {
  manifest_.chunk_bytes = kChunkBytes;
  if (request_.weights_only) return;
  require_state(optimizer_.reducer().passes() == 0,
                "a checkpoint can't be saved in the middle of an accumulation window, as it would "
                "lose the gradients; step or clear them first, or save weights only");
  for (const auto& [id, data] : given_.tensor_data) {
    const TensorSpec& tensor = store_.model().tensor(id);
    require(tensor.trained(), "the extras have data for tensor \"", tensor.name,
            "\", which is frozen and has no optimizer state");
  }
  const OptimizerOptions& options = optimizer_.options();
  OptimizerRecord& record = manifest_.optimizer.emplace();
  record.rules = rule_records(store_.model(), options.algorithm);
  for (std::size_t i = 0; i < options.groups; ++i) {
    record.groups.push_back({store_.model().rule_of(static_cast<int>(i)), optimizer_.group(i)});
  }
  record.dynamic_scale = options.loss_scale_rules.window > 0;
  record.loss_scale = optimizer_.loss_scale();
}

void Contents::add_tensors() {
  const Model& model = optimizer_.model();
  const Slot& weights = *store_.find(kWeights);
  for (Id id = 0; id < model.tensors().size(); ++id) {
    const TensorSpec& tensor = model.tensors()[id];
    if (request_.partial && !tensor.trained()) continue;
    TensorRecord& record = manifest_.tensors.emplace_back();
    record.name = tensor.name;
    record.aliases = tensor.aliases;
    record.type = array_type(tensor);
    record.ranges = range_records(id, store_.map().owners(id));
    add_shard(id, weights, record.weights());
    if (!tensor.trained() || !manifest_.optimizer) continue;
    add_state(id, record, manifest_.optimizer->rules[tensor.rule]);
    add_tensor_data(id, manifest_.tensors.size() - 1);
  }
}

void Contents::add_state(Id id, TensorRecord& record, const RuleRecord& rule) {
  const TensorSpec& tensor = store_.model().tensor(id);
  record.group = static_cast<std::size_t>(tensor.group);
  record.steps = static_cast<std::size_t>(optimizer_.tensor_steps()[id]);
  if (record.has_master()) add_shard(id, *store_.find(kMaster), record.master());
  std::vector<RangeRecord> ranges = range_records(id, store_.map().state_owners(id));
  if (ranges != record.ranges && !rule.states.empty()) record.state_ranges = std::move(ranges);
  for (const StateRecord& state : rule.states) {
    add_shard(id, *store_.find(state.name, tensor.rule), record.state(state));
  }
}

void Contents::add_tensor_data(Id id, std::size_t index) {
  const auto found = given_.tensor_data.find(id);
  if (found == given_.tensor_data.end() || !writes_data(id)) return;
  const std::string& data = found->second;
  const auto read = [this, &data](std::size_t begin, std::size_t count, void* values) {
    poller_.poll();
    std::memcpy(values, data.data() + begin, count);
  };
  sources_.push_back(
      {data_key(manifest_.tensors[index].name), {element_type(DType::uint8), {data.size()}}, read});
  tensors_with_data_ += cat(" ", index);
}

void Contents::require_data_stored(const Label& label) {
  enum : std::uint8_t { kNone, kElsewhere, kStored };
  const std::vector<TensorSpec>& tensors = store_.model().tensors();
  std::vector<std::uint8_t> where(tensors.size(), kNone);
  for (const auto& [id, data] : given_.tensor_data) {
    if (tensors[id].count() == 0) continue;
    where[id] = writes_data(id) ? kStored : kElsewhere;
  }
  comm_.host_all_reduce(where.data(), where.size(), DType::uint8, ReduceOp::max, label);
  const auto lost = static_cast<Id>(std::ranges::find(where, kElsewhere) - where.begin());
  if (lost == where.size()) return;
  fail(SW_ERROR_MISMATCH, "some rank has data for tensor \"", tensors[lost].name,
       "\", but not rank ", range_records(lost, store_.map().state_owners(lost))[0].rank,
       ", which holds its state and would store it; no checkpoint was saved");
}

void Contents::add_shard(Id id, const Slot& slot, const StoredArray& array) {
  const Range owned = slot.held(id);
  if (owned.empty() || !writes(id)) return;
  const auto read = [this, id, &slot, owned](std::size_t begin, std::size_t count, void* values) {
    poller_.poll();
    store_.read(slot, id, {owned.begin + begin, owned.begin + begin + count}, values,
                *request_.stream);
  };
  const bool on_disk = request_.background && store_.on_disk(slot, id);
  sources_.push_back({array.key,
                      {array.element, {owned.size()}},
                      read,
                      on_disk ? Source::Home::disk : Source::Home::shards});
  sources_.back().computed = slot.kind() == SlotKind::master;
}

void Contents::add_extras() {
  const auto add = [&](const std::string& key, const ArrayType& type, const void* data) {
    const std::size_t width = type.element.bytes;
    extras_.push_back({key, type, [=, this](std::size_t begin, std::size_t count, void* values) {
                         transfer(comm_, element(data, DType::uint8, begin * width), DType::uint8,
                                  values, DType::uint8, count * width, *request_.stream);
                       }});
  };
  for (const CallerBuffer& buffer : given_.buffers) {
    manifest_.buffers.push_back({buffer.name, buffer.type});
    add(buffer_key(buffer.name), buffer.type, buffer.data);
  }
  add(kExtraKey, {element_type(DType::uint8), {given_.data.size()}}, given_.data.data());
}

void Contents::add_distinct_extras(const std::string& rank_zeros) {
  for (std::size_t i = 0; i < extras_.size(); ++i) {
    const std::size_t at = i * kChecksumDigits;
    if (comm_.rank() == 0 ||
        fingerprints_.compare(at, kChecksumDigits, rank_zeros, at, kChecksumDigits) != 0) {
      sources_.push_back(extras_[i]);
    }
  }
}

std::string Contents::report_of(const FileRecord& file) const {
  return cat(file.bytes, " ", file.header_checksum, " ", file.table_checksum.value_or(""),
             tensors_with_data_);
}

void Contents::add_files(const std::string& save_id, const std::vector<std::string>& reports) {
  for (std::size_t rank = 0; rank < reports.size(); ++rank) {
    std::istringstream words(reports[rank]);
    words.imbue(std::locale::classic());
    FileRecord& file = manifest_.files.emplace_back();
    file.name = rank_file_name(save_id, static_cast<int>(rank));
    words >> file.bytes >> file.header_checksum >> file.table_checksum.emplace();
    for (std::size_t index = 0; words >> index;) manifest_.tensors.at(index).data_rank = rank;
  }
}

}  // namespace sw::checkpoint
