#include <memory>

#include "checkpoint/checkpoint.hpp"
#include "checkpoint/checksum.hpp"
#include "checkpoint/commit.hpp"
#include "checkpoint/failure_poller.hpp"
#include "checkpoint/rank_file.hpp"
#include "staging/transfer.hpp"

namespace sw::checkpoint {
namespace {

bool is_saved(const Slot& slot, const TensorRecord& tensor) {
  if (slot.kind() == SlotKind::master) return tensor.has_master();
  return slot.kind() == SlotKind::weights || (slot.kind() == SlotKind::state && tensor.group);
}

// One save, as one rank takes part in it.
class Saver {
 public:
  Saver(Optimizer& optimizer, const Request& request)
      : optimizer_(optimizer), comm_(optimizer.comm()), request_(request) {}

  void run() {
    const Label label{"saving a checkpoint"};
    optimizer_.require_same_weights("no checkpoint was saved", *request_.stream);
    std::string fingerprints;
    comm_.agree(label, [&] {
      add_settings();
      add_tensors();
      add_extras();
      for (const Source& source : extras_) fingerprints += fingerprint(source);
    });
    std::unique_ptr<Transaction> transaction;
    comm_.agree(label, [&] {
      if (comm_.rank() == 0) transaction = std::make_unique<Transaction>(request_.folder);
    });
    const std::string plan =
        comm_.host_all_gather(transaction ? transaction->save_id() + fingerprints : "", label)[0];
    const std::string save_id = plan.substr(0, kChecksumDigits);
    keep_distinct_extras(fingerprints, plan.substr(kChecksumDigits));

    // Rank 0 ends the transaction within the last call, so that once any rank has returned, with an
    // error or without, the folder is tidy and unlocked.
    FileRecord mine;
    std::optional<Error> failure;
    try {
      comm_.agree(label, [&] {
        // Also here: a network file system may still remember that the folder was absent.
        make_folder(request_.folder);
        mine = write_rank_file(request_.folder, rank_file_name(save_id, comm_.rank()), sources_);
      });
    } catch (const Error& error) {
      failure = error;
    }
    const auto reports = comm_.host_all_gather(cat(mine.header_checksum, mine.bytes), label);
    comm_.agree(label, [&] {
      const std::unique_ptr<Transaction> ending = std::move(transaction);
      if (!ending || failure) return;
      add_files(save_id, reports);
      ending->commit(manifest_);
    });
    if (failure) fail(failure->status(), failure->what());
  }

 private:
  void add_settings() {
    manifest_.chunk_bytes = kChunkBytes;
    if (request_.weights_only) return;
    require_state(
        optimizer_.reducer().passes() == 0,
        "a checkpoint can't be saved in the middle of an accumulation window, as it would "
        "lose the gradients; step or clear them first, or save weights only");
    const OptimizerOptions& options = optimizer_.options();
    OptimizerRecord& record = manifest_.optimizer.emplace();
    record.algorithm = options.algorithm;
    for (std::size_t i = 0; i < options.groups; ++i) record.groups.push_back(optimizer_.group(i));
    record.dynamic_scale = options.loss_scale_rules.window > 0;
    record.loss_scale = optimizer_.loss_scale();
  }

  void add_tensors() {
    const Model& model = optimizer_.model();
    for (Id id = 0; id < model.tensors().size(); ++id) {
      const TensorSpec& tensor = model.tensors()[id];
      if (request_.partial && !tensor.trained()) continue;
      TensorRecord& record = manifest_.tensors.emplace_back();
      record.name = tensor.name;
      record.aliases = tensor.aliases;
      record.type = array_type(tensor);
      if (tensor.trained() && manifest_.optimizer) {
        record.group = static_cast<std::size_t>(tensor.group);
        record.steps = static_cast<std::size_t>(optimizer_.tensor_steps()[id]);
      }
      for (const auto& [rank, elements] : store_.map().owners(id)) {
        record.ranges.push_back({static_cast<std::size_t>(rank), elements.begin, elements.size()});
      }
      for (const Slot& slot : store_.slots()) {
        if (is_saved(slot, record)) add_shard(id, record, slot);
      }
    }
  }

  void add_shard(Id id, const TensorRecord& record, const Slot& slot) {
    const Range owned = store_.map().owned(id);
    if (owned.empty()) return;
    const auto read = [this, id, &slot, owned](std::size_t begin, std::size_t count, void* values) {
      poller_.poll();
      store_.read(slot, id, {owned.begin + begin, owned.begin + begin + count}, values,
                  *request_.stream);
    };
    sources_.push_back(
        {key_of(slot.name(), record.name), {record.element_of(slot.name()), {owned.size()}}, read});
  }

  void add_extras() {
    const auto add = [&](const std::string& key, const ArrayType& type, const void* data) {
      const std::size_t width = type.element.bytes;
      extras_.push_back({key, type, [=, this](std::size_t begin, std::size_t count, void* values) {
                           transfer(comm_, element(data, DType::uint8, begin * width), DType::uint8,
                                    values, DType::uint8, count * width, *request_.stream);
                         }});
    };
    const Extras none;
    const Extras& extras = request_.extras != nullptr ? *request_.extras : none;
    for (const CallerBuffer& buffer : extras.buffers) {
      manifest_.buffers.push_back({buffer.name, buffer.type});
      add(buffer_key(buffer.name), buffer.type, buffer.data);
    }
    add(kExtraKey, {element_type(DType::uint8), {extras.data.size()}}, extras.data.data());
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

  // A rank's report is its header's checksum and then its file's size.
  void add_files(const std::string& save_id, const std::vector<std::string>& reports) {
    for (const std::string& report : reports) {
      manifest_.files.push_back({rank_file_name(save_id, static_cast<int>(manifest_.files.size())),
                                 std::stoull(report.substr(kChecksumDigits)),
                                 report.substr(0, kChecksumDigits)});
    }
  }

  Optimizer& optimizer_;
  const ShardStore& store_ = optimizer_.store();
  Communicator& comm_;
  const Request& request_;
  FailurePoller poller_{comm_};
  Manifest manifest_;
  std::vector<Source> sources_;
  std::vector<Source> extras_;
};

}  // namespace

void save(Optimizer& optimizer, const Request& request) { Saver(optimizer, request).run(); }

}  // namespace sw::checkpoint
