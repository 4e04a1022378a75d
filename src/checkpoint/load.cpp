#include <algorithm>
#include <exception>

#include "checkpoint/checkpoint.hpp"
#include "checkpoint/converter.hpp"
#include "checkpoint/failure_poller.hpp"
#include "checkpoint/match.hpp"
#include "checkpoint/slice_folders.hpp"
#include "comm/agreement.hpp"
#include "device/workers.hpp"
#include "staging/transfer.hpp"

namespace sw::checkpoint {
namespace {

// The kernel reads ahead about as far as one read asks for, and a chunk is too little to keep a
// disk busy. Cached bytes go faster a chunk at a time, which stays in a core's cache.
constexpr std::size_t kDiskReadBytes = std::size_t{4} << 20;

// One load, as one rank takes part in it. Nothing changes before apply().
class Loader {
 public:
  Loader(Optimizer& optimizer, const Request& request, Reader reader)
      : optimizer_(optimizer),
        comm_(optimizer.comm()),
        request_(request),
        stream_(*request.stream),
        reader_(std::move(reader)) {
    if (!request.weights_only) {
      rules_ = rule_records(optimizer.model(), optimizer.options().algorithm);
      check_settings();
    }
    match_ = match(reader_, optimizer.model(), rules_, request);
    for (const TensorRecord* saved : match_.tensors) {
      if (saved == nullptr || !saved->data_rank || request.weights_only ||
          request.extras != nullptr)
        continue;
      refuse(
          "the checkpoint \"", request.folder, "\" has data for tensor \"", saved->name,
          "\", which is part of its optimizer state; give extras to take it, or load weights only");
    }
  }

  void verify() {
    for (Id id = 0; id < match_.tensors.size(); ++id) {
      if (match_.tensors[id] != nullptr) plan_tensor(id, *match_.tensors[id]);
    }
    if (request_.extras != nullptr) plan_extras();
    // The kernel reads ahead only for a reader that goes through a file in order.
    std::sort(moves_.begin(), moves_.end(), [](const Move& a, const Move& b) {
      if (a.excerpt.file != b.excerpt.file) return std::less<>()(a.excerpt.file, b.excerpt.file);
      return a.excerpt.entry->offset < b.excerpt.entry->offset;
    });
    for_moves(true, [&](std::span<const Move> moves) { verify(moves); });
  }

  void apply() {
    optimizer_.store().count_overwrite();
    if (!request_.partial) optimizer_.partition().forget_written_back();
    try {
      for_moves(cpu_copies_, [&](std::span<const Move> moves) {
        for (const Move& move : moves) carry_out(move);
      });
      optimizer_.store().flush_disk();
    } catch (const Error& error) {
      fail(error.status(), error.what(), "; the state is now partly loaded");
    }
    if (request_.extras != nullptr) apply_extras(*request_.extras);
    if (!request_.weights_only) apply_settings();
  }

 private:
  // Memory for the elements of a tensor from `first` on.
  struct Target {
    void* data;
    std::size_t first;
    ElementType type;
    DiskPlace disk{};  // In place of `data`.
  };
  struct Move {
    Excerpt excerpt;
    Target target;
  };

  void for_moves(bool in_parallel, const std::function<void(std::span<const Move>)>& work) {
    std::vector<std::exception_ptr> failures(moves_.size());
    const auto run = [&](std::size_t begin, std::size_t end) {
      try {
        work(std::span(moves_).subspan(begin, end - begin));
      } catch (...) {
        failures[begin] = std::current_exception();
      }
    };
    comm_.device().workers().for_ranges(moves_.size(), in_parallel ? 1 : moves_.size(), run);
    for (const std::exception_ptr& failure : failures) {
      if (failure) std::rethrow_exception(failure);
    }
  }

  void verify(std::span<const Move> moves) {
    std::vector<std::byte> block;
    for (const auto& [excerpt, target] : moves) {
      if (block.empty() && excerpt.count * excerpt.entry->type.element.bytes > kChunkBytes &&
          !excerpt.file->is_cached(*excerpt.entry, excerpt.begin + excerpt.count - 1)) {
        block.resize(kDiskReadBytes);
      }
      const Sink discard = [&](auto&&...) { poller_.poll(); };
      excerpt.file->read(*excerpt.entry, excerpt.begin, excerpt.count, discard, block);
    }
  }

  void carry_out(const Move& move) {
    const Target& target = move.target;
    Converter converter;
    move.excerpt.read([&](std::size_t begin, std::size_t count, const void* stored) {
      poller_.poll();
      const void* values =
          converter.convert(stored, move.excerpt.entry->type.element, target.type, count);
      const std::size_t skipped = (begin - target.first) * target.type.bytes;
      const std::size_t bytes = count * target.type.bytes;
      if (const auto [file, offset] = target.disk; file != nullptr) {
        Stream& stream = cpu_copies_ ? comm_.device().default_stream() : stream_;
        return file->copy_in(values, DType::uint8, offset + skipped, DType::uint8, bytes, stream);
      }
      void* place = element(target.data, DType::uint8, skipped);
      if (cpu_copies_) {
        cpu::copy(values, place, bytes, cpu::Stores::streaming);
      } else {
        transfer(comm_, values, DType::uint8, place, DType::uint8, bytes, stream_);
      }
    });
  }

  // Settings mean nothing to another rule. No loaded tensor is in a group whose rule differs.
  [[nodiscard]] std::vector<std::size_t> groups_to_load() const {
    const OptimizerRecord& saved = reader_.manifest().optimizer.value();
    std::vector<std::size_t> groups;
    for (std::size_t i = 0; i < saved.groups.size(); ++i) {
      const RuleRecord& live = rules_[optimizer_.model().rule_of(static_cast<int>(i))];
      if (saved.rule_of(i).matches(live)) groups.push_back(i);
    }
    return groups;
  }

  void check_settings() const {
    const std::optional<OptimizerRecord>& saved = reader_.manifest().optimizer;
    const OptimizerOptions& live = optimizer_.options();
    const std::string source = cat("the checkpoint \"", request_.folder, "\"");
    const char* advice = "; load weights only, with no optimizer, to use it anyway";
    if (!saved) refuse(source, " has no optimizer state", advice);
    if (saved->groups.size() != live.groups) {
      refuse(source, " has ", saved->groups.size(), " parameter groups, but the optimizer has ",
             live.groups, advice);
    }
    try {
      for (const std::size_t group : groups_to_load()) {
        const bool built_in = saved->rule_of(group).built_in;
        saved->groups[group].settings.check(built_in ? std::optional(live.algorithm)
                                                     : std::nullopt);
      }
    } catch (const Error& error) {
      refuse(source, " has a bad setting: ", error.what());
    }
  }

  void apply_settings() {
    const OptimizerRecord& saved = reader_.manifest().optimizer.value();
    for (const std::size_t i : groups_to_load()) optimizer_.set_group(i, saved.groups[i].settings);
    for (Id id = 0; id < match_.tensors.size(); ++id) {
      if (match_.tensors[id] == nullptr) continue;
      optimizer_.tensor_steps()[id] = static_cast<std::int64_t>(match_.tensors[id]->steps);
    }
    // A fixed scale is a setting of the job, and says nothing of what another job needs.
    const LossScaleRules& rules = optimizer_.options().loss_scale_rules;
    if (saved.dynamic_scale && rules.window > 0) {
      LossScale& scale = optimizer_.loss_scale();
      scale = saved.loss_scale;
      scale.scale = std::min(std::max(scale.scale, rules.minimum), kMaxLossScale);
    }
    optimizer_.reducer().clear(stream_);
  }

  void apply_extras(Extras& extras) {
    extras.data = std::move(extra_);
    if (request_.weights_only) return;
    std::erase_if(extras.tensor_data, [&](const auto& item) {
      return item.first < match_.tensors.size() && match_.tensors[item.first] != nullptr;
    });
    extras.tensor_data.merge(tensor_data_);
  }

  // Where the checkpoint has the values for a slot that wants them as `type`.
  [[nodiscard]] StoredArray source_of(const Slot& slot, const TensorRecord& saved,
                                      const ElementType& type) const {
    if (slot.kind() != SlotKind::state) return saved.best_weights(type);
    const RuleRecord& rule = reader_.manifest().optimizer.value().rule_of(saved.group.value());
    return saved.state(*rule.find(slot.name()));
  }

  void plan_tensor(Id id, const TensorRecord& saved) {
    const ShardStore& store = optimizer_.store();
    for (const Slot& slot : store.slots()) {
      const bool state = slot.kind() == SlotKind::state;
      if (slot.kind() == SlotKind::gradient || (state && request_.weights_only)) continue;
      if (!slot.covers(id)) continue;
      const ElementType type = element_type(slot.type(store.model().tensor(id).part));
      for (const auto& [elements, data, tier, disk] : slot.windows(id, slot.held(id))) {
        for (const Excerpt& excerpt : reader_.excerpts(source_of(slot, saved, type), elements)) {
          moves_.push_back({excerpt, {data, elements.begin, type, disk}});
        }
      }
    }
  }

  void plan_extras() {
    const auto rank = static_cast<std::size_t>(comm_.rank());
    for (std::size_t i = 0; i < match_.buffers.size(); ++i) {
      const BufferRecord* saved = match_.buffers[i];
      if (saved == nullptr) continue;
      const CallerBuffer& buffer = request_.extras->buffers[i];
      moves_.push_back({reader_.excerpt(*saved, rank), {buffer.data, 0, buffer.type.element}});
    }
    extra_ = reader_.read_extra(rank);
    if (request_.weights_only) return;
    for (Id id = 0; id < match_.tensors.size(); ++id) {
      const TensorRecord* saved = match_.tensors[id];
      if (saved == nullptr || !saved->data_rank) continue;
      if (!place_among_state_owners(optimizer_.store().map(), id)) continue;
      std::string data = reader_.read_data(*saved, [&] { poller_.poll(); });
      if (!data.empty()) tensor_data_[id] = std::move(data);
    }
  }

  Optimizer& optimizer_;
  Communicator& comm_;
  const Request& request_;
  Stream& stream_;
  // Where the device's copies are the CPU's own work, any thread can make them.
  const bool cpu_copies_ = comm_.device().default_stream().runs_inline();
  FailurePoller poller_{comm_, optimizer_.slices()};
  Reader reader_;
  std::vector<RuleRecord> rules_;  // The model's.
  Match match_;
  std::vector<Move> moves_;
  std::string extra_;
  std::unordered_map<Id, std::string> tensor_data_;
};

}  // namespace

void load(Optimizer& optimizer, const Request& request) {
  Communicator& comm = optimizer.comm();
  const Label label{"loading a checkpoint"};
  const Slices& slices = optimizer.slices();
  Communicator& everyone = slices.everyone();
  Reader reader = open_last_save(request.folder, slices, label);
  const std::string identity = reader.identity();
  std::optional<Loader> loader;
  everyone.agree(label, [&] { loader.emplace(optimizer, request, std::move(reader)); });
  slices.agree(label, [&] {
    require_same_everywhere(comm, cat("the checkpoint with checksum ", identity), label);
  });
  everyone.agree(label, [&] { loader->verify(); });

  optimizer.prefetcher().drop_all(*request.stream);
  comm.synchronize(*request.stream);
  everyone.agree(label, [&] { loader->apply(); });
  optimizer.loaded_checkpoint() = identity;
  optimizer.partition().publish(*request.stream);
  comm.synchronize(*request.stream);
}

}  // namespace sw::checkpoint
