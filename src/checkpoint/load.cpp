#include <algorithm>
#include <exception>

#include "checkpoint/checkpoint.hpp"
#include "checkpoint/converter.hpp"
#include "checkpoint/match.hpp"
#include "checkpoint/vigil.hpp"
#include "device/workers.hpp"
#include "partition/agreement.hpp"
#include "partition/transfer.hpp"

namespace sw::checkpoint {
namespace {

// One load, as one rank takes part in it. Nothing changes before apply().
class Loader {
 public:
  Loader(Optimizer& optimizer, const Request& request)
      : optimizer_(optimizer),
        comm_(optimizer.comm()),
        request_(request),
        stream_(*request.stream),
        reader_(request.folder) {
    if (!request.weights_only) check_settings();
    match_ = match(reader_, optimizer.model(), request);
  }

  [[nodiscard]] const std::string& identity() const { return reader_.identity(); }

  void verify() {
    for (Id id = 0; id < match_.tensors.size(); ++id) {
      if (match_.tensors[id] != nullptr) plan_tensor(id, *match_.tensors[id]);
    }
    if (request_.extras != nullptr) plan_extras();
    // The kernel reads ahead only for a reader that goes through a file in order.
    std::sort(moves_.begin(), moves_.end(), [](const Move& a, const Move& b) {
      if (a.piece.file != b.piece.file) return std::less<>()(a.piece.file, b.piece.file);
      return a.piece.entry->offset < b.piece.entry->offset;
    });
    std::vector<std::exception_ptr> failures(moves_.size());
    comm_.device().workers().for_ranges(moves_.size(), 1, [&](std::size_t begin, std::size_t end) {
      try {
        for (std::size_t i = begin; i < end; ++i) {
          moves_[i].piece.read([&](auto&&...) { vigil_.keep(); });
        }
      } catch (...) {
        failures[begin] = std::current_exception();
      }
    });
    for (const std::exception_ptr& failure : failures) {
      if (failure) std::rethrow_exception(failure);
    }
  }

  void apply() {
    try {
      for (const Move& move : moves_) {
        move.piece.read([&](std::size_t begin, std::size_t count, const void* values) {
          vigil_.keep();
          move.sink(begin, count, values);
        });
      }
    } catch (const Error& error) {
      fail(error.status(), error.what(), "; the state is now partly loaded");
    }
    if (request_.extras != nullptr) request_.extras->data = std::move(extra_);
    if (!request_.weights_only) apply_settings();
  }

 private:
  struct Move {
    Piece piece;
    Sink sink;
  };

  void check_settings() const {
    const std::optional<OptimizerRecord>& saved = reader_.manifest().optimizer;
    const OptimizerOptions& live = optimizer_.options();
    const std::string source = cat("the checkpoint \"", request_.folder, "\"");
    const char* advice = "; load weights only, with no optimizer, to use it anyway";
    if (!saved) refuse(source, " has no optimizer state", advice);
    if (saved->algorithm != live.algorithm) {
      refuse(source, " holds the state of ", algorithm_name(saved->algorithm),
             ", but the optimizer is ", algorithm_name(live.algorithm), advice);
    }
    if (saved->groups.size() != live.groups) {
      refuse(source, " has ", saved->groups.size(), " parameter groups, but the optimizer has ",
             live.groups, advice);
    }
    try {
      for (const GroupSettings& group : saved->groups) group.check(live.algorithm);
    } catch (const Error& error) {
      refuse(source, " has a bad setting: ", error.what());
    }
  }

  void apply_settings() {
    const OptimizerRecord& saved = reader_.manifest().optimizer.value();
    for (std::size_t i = 0; i < saved.groups.size(); ++i) optimizer_.set_group(i, saved.groups[i]);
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

  void plan_tensor(Id id, const TensorRecord& saved) {
    const ShardView shard = optimizer_.partition().shard(id);
    const auto plan = [&](Field field, const Sink& sink) {
      for (const Piece& piece :
           reader_.pieces(saved, field, shard.elements.begin, shard.elements.size())) {
        moves_.push_back({piece, sink});
      }
    };
    const ElementType type = element_type(optimizer_.model().tensor(id).type);
    const Field weights = best_field(saved, type);
    if (weights == Field::weights && saved.has_master() &&
        optimizer_.state().has(id, StateKind::master)) {
      plan(Field::weights, into_memory(shard.data, shard.elements.begin, type, type));
      plan(Field::master, into_state(id, Field::master));
    } else {
      plan(weights, into_weights_and_master(id, saved.element_of(weights), type));
    }
    if (request_.weights_only) return;
    for (const Field field : reader_.manifest().fields_of(saved)) {
      if (field == Field::moment1 || field == Field::moment2) plan(field, into_state(id, field));
    }
  }

  void plan_extras() {
    const auto rank = static_cast<std::size_t>(comm_.rank());
    for (std::size_t i = 0; i < match_.buffers.size(); ++i) {
      const BufferRecord* saved = match_.buffers[i];
      if (saved == nullptr) continue;
      const CallerBuffer& buffer = request_.extras->buffers[i];
      moves_.push_back({reader_.piece(*saved, rank),
                        into_memory(buffer.data, 0, saved->type.element, buffer.type.element)});
    }
    extra_ = reader_.read_extra(rank);
  }

  // `data` holds the elements from `first` on.
  Sink into_memory(std::byte* data, std::size_t first, ElementType from, ElementType to) {
    return [=, this](std::size_t begin, std::size_t count, const void* values) {
      transfer(comm_, converter_.convert(values, from, to, count), DType::uint8,
               data + (begin - first) * to.bytes, DType::uint8, count * to.bytes, stream_);
    };
  }

  Sink into_state(Id id, Field field) {
    return [=, this](std::size_t begin, std::size_t count, const void* values) {
      optimizer_.state().write(id, state_kind(field), {begin, begin + count},
                               static_cast<const float*>(values), stream_);
    };
  }

  Sink into_weights_and_master(Id id, ElementType from, ElementType to) {
    // The partition does the rounding to 16 bits, after it has given the master weights fp32.
    if (from != to && is_16_bit(to.dtype.value())) to = element_type(DType::float32);
    return [=, this](std::size_t begin, std::size_t count, const void* values) {
      optimizer_.partition().write(id, {begin, begin + count},
                                   converter_.convert(values, from, to, count), to.dtype.value(),
                                   stream_);
    };
  }

  Optimizer& optimizer_;
  Communicator& comm_;
  const Request& request_;
  Stream& stream_;
  Vigil vigil_{comm_};
  Reader reader_;
  Match match_;
  std::vector<Move> moves_;
  std::string extra_;
  Converter converter_;
};

}  // namespace

void load(Optimizer& optimizer, const Request& request) {
  Communicator& comm = optimizer.comm();
  const Label label{"loading a checkpoint"};
  std::optional<Loader> loader;
  comm.agree(label, [&] { loader.emplace(optimizer, request); });
  require_same_everywhere(comm, cat("the checkpoint with checksum ", loader->identity()), label);
  comm.agree(label, [&] { loader->verify(); });

  optimizer.prefetcher().drop_all(*request.stream);
  comm.synchronize(*request.stream);
  comm.agree(label, [&] { loader->apply(); });
  optimizer.partition().publish(*request.stream);
  comm.synchronize(*request.stream);
}

}  // namespace sw::checkpoint
