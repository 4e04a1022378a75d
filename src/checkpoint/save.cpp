#include <cstring>
#include <memory>
#include <sstream>

#include "checkpoint/checkpoint.hpp"
#include "checkpoint/checksum.hpp"
#include "checkpoint/failure_poller.hpp"
#include "checkpoint/rank_file.hpp"
#include "checkpoint/slice_folders.hpp"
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

// One save, as one rank takes part in it.
class Saver {
 public:
  Saver(Optimizer& optimizer, const Request& request)
      : optimizer_(optimizer), comm_(optimizer.comm()), request_(request) {}

  void run() {
    const Label label{"saving a checkpoint"};
    Communicator& everyone = slices_.everyone();
    slices_.agree(label, [&] {
      optimizer_.require_same_weights("no checkpoint was saved", *request_.stream);
    });
    std::string fingerprints;
    everyone.agree(label, [&] {
      add_settings();
      add_tensors();
      add_extras();
      for (const Source& source : extras_) fingerprints += fingerprint(source);
    });
    if (!request_.weights_only) slices_.agree(label, [&] { require_data_stored(label); });
    std::unique_ptr<Transaction> transaction = begin_save(
        request_.folder, comm_, slices_, optimizer_.loaded_checkpoint(), manifest_, label);
    const std::string plan =
        comm_.host_all_gather(transaction ? transaction->save_id() + fingerprints : "", label)[0];
    const std::string save_id = plan.substr(0, kChecksumDigits);
    keep_distinct_extras(fingerprints, plan.substr(kChecksumDigits));

    // Rank 0 ends the transaction within the last call, so that once any rank has returned, with an
    // error or without, the folder is tidy and unlocked.
    FileRecord mine;
    std::optional<Error> failure;
    try {
      everyone.agree(label, [&] {
        // Also here: a network file system may still remember that the folder was absent.
        const std::string folder = own_folder(request_.folder, slices_);
        make_folder(folder);
        mine = write_rank_file(folder, rank_file_name(save_id, comm_.rank()), sources_);
      });
    } catch (const Error& error) {
      failure = error;
    }
    const auto reports = comm_.host_all_gather(report_of(mine), label);
    const auto commit = [&](Transaction* held) {
      if (held == nullptr || failure) return;
      add_files(save_id, reports);
      held->commit(manifest_);
    };
    // Slices commit in a call of their own, and keep their previous checkpoints until all have.
    try {
      if (slices_.several()) everyone.agree(label, [&] { commit(transaction.get()); });
    } catch (const Error& error) {
      failure = error;
    }
    everyone.agree(label, [&] {
      const std::unique_ptr<Transaction> ending = std::move(transaction);
      if (!slices_.several()) return commit(ending.get());
      if (ending && !failure) ending->drop_previous();
    });
    if (failure) fail(failure->status(), failure->what());
  }

 private:
  [[nodiscard]] bool writes(Id tensor) const {
    return writers_[tensor] == store_.map().group().replica;
  }
  [[nodiscard]] bool writes_data(Id tensor) const {
    return writes(tensor) && place_among_state_owners(store_.map(), tensor) == 0;
  }

  [[nodiscard]] std::vector<RangeRecord> range_records(
      Id tensor, const std::vector<ShardMap::Owner>& owners) const {
    std::vector<RangeRecord> ranges;
    for (const auto& [place, elements] : owners) {
      const int rank = store_.sharding().rank_at(writers_[tensor], place);
      ranges.push_back({static_cast<std::size_t>(rank), elements.begin, elements.size()});
    }
    return ranges;
  }

  void add_settings() {
    manifest_.chunk_bytes = kChunkBytes;
    if (request_.weights_only) return;
    require_state(
        optimizer_.reducer().passes() == 0,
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

  void add_tensors() {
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

  void add_state(Id id, TensorRecord& record, const RuleRecord& rule) {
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

  // `index` is the tensor's in the manifest.
  void add_tensor_data(Id id, std::size_t index) {
    const auto found = given_.tensor_data.find(id);
    if (found == given_.tensor_data.end() || !writes_data(id)) return;
    const std::string& data = found->second;
    const auto read = [this, &data](std::size_t begin, std::size_t count, void* values) {
      poller_.poll();
      std::memcpy(values, data.data() + begin, count);
    };
    sources_.push_back({data_key(manifest_.tensors[index].name),
                        {element_type(DType::uint8), {data.size()}},
                        read});
    tensors_with_data_ += cat(" ", index);
  }

  // Collective. Data that only other ranks than the storing one have would be lost.
  void require_data_stored(const Label& label) {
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

  void add_shard(Id id, const Slot& slot, const StoredArray& array) {
    const Range owned = slot.held(id);
    if (owned.empty() || !writes(id)) return;
    const auto read = [this, id, &slot, owned](std::size_t begin, std::size_t count, void* values) {
      poller_.poll();
      store_.read(slot, id, {owned.begin + begin, owned.begin + begin + count}, values,
                  *request_.stream);
    };
    sources_.push_back({array.key, {array.element, {owned.size()}}, read});
  }

  void add_extras() {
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

  void keep_distinct_extras(const std::string& mine, const std::string& rank_zeros) {
    for (std::size_t i = 0; i < extras_.size(); ++i) {
      const std::size_t at = i * kChecksumDigits;
      if (comm_.rank() == 0 ||
          mine.compare(at, kChecksumDigits, rank_zeros, at, kChecksumDigits) != 0) {
        sources_.push_back(extras_[i]);
      }
    }
  }

  // What rank 0 needs of this rank for the manifest, as words.
  [[nodiscard]] std::string report_of(const FileRecord& file) const {
    return cat(file.bytes, " ", file.header_checksum, " ", file.table_checksum.value_or(""),
               tensors_with_data_);
  }

  void add_files(const std::string& save_id, const std::vector<std::string>& reports) {
    for (std::size_t rank = 0; rank < reports.size(); ++rank) {
      std::istringstream words(reports[rank]);
      words.imbue(std::locale::classic());
      FileRecord& file = manifest_.files.emplace_back();
      file.name = rank_file_name(save_id, static_cast<int>(rank));
      words >> file.bytes >> file.header_checksum >> file.table_checksum.emplace();
      for (std::size_t index = 0; words >> index;) manifest_.tensors.at(index).data_rank = rank;
    }
  }

  Optimizer& optimizer_;
  const ShardStore& store_ = optimizer_.store();
  const std::vector<int> writers_ = share_out(store_.map());
  Communicator& comm_;
  const Request& request_;
  const Extras none_{};
  const Extras& given_ = request_.extras != nullptr ? *request_.extras : none_;
  const Slices& slices_ = optimizer_.slices();
  FailurePoller poller_{comm_, slices_};
  Manifest manifest_;
  std::vector<Source> sources_;
  std::vector<Source> extras_;
  std::string tensors_with_data_;
};

}  // namespace

void save(Optimizer& optimizer, const Request& request) { Saver(optimizer, request).run(); }

}  // namespace sw::checkpoint
