#include "reduce/reducer.hpp"

#include "staging/transfer.hpp"

namespace sw {
namespace {

constexpr const char* kSamePasses =
    "ranks must make the same backward passes and steps, and agree on which passes defer";

}  // namespace

Reducer::Reducer(ShardStore& store, const PassState& pass, const ReducerOptions& options)
    : comm_(store.comm()),
      model_(store.model()),
      map_(store.map()),
      pass_(pass),
      options_(options),
      plan_(map_, options),
      schedule_(model_, pass),
      shards_(store.add(plan_.gradient)),
      wire_(comm_.allocate(plan_.wire_bytes)),
      landing_(comm_.device().allocate(plan_.landing_bytes, Tier::device)),
      pool_(comm_, plan_.pool),
      open_(store, pool_, WholeGradients::Source::planned),
      late_(store, pool_, WholeGradients::Source::spill),
      used_(model_.tensors().size()),
      side_(comm_, "reductions", options.overlap && plan_.pool.ring.end > 0) {}

void Reducer::began(Sync sync, bool held) {
  schedule_.began(held);
  if (pass_.current(Track::gradients) != Pass::backward) return;
  ++passes_;
  const bool now = sync == Sync::now || (sync == Sync::by_default && !options_.defer);
  state_ = now ? Gradients::reducing : Gradients::local;
  if (now) agree_on_order();
}

void Reducer::left(Id unit, Stream& stream) {
  schedule_.left(unit);
  if (state_ == Gradients::reducing) launch_closed(stream);
}

void Reducer::ended(Pass pass, Stream& stream) {
  schedule_.ended(pass);
  if (state_ != Gradients::reducing) return;
  launch_rest(stream);
  launch_late(stream);
}

void Reducer::add_gradient(Id tensor, const void* gradient, DType type, Stream& stream) {
  const TensorSpec& spec = model_.tensor(tensor);
  require(spec.trained(), "tensor \"", spec.name, "\" is frozen and takes no gradient");
  require(is_trainable(type), "the gradient of \"", spec.name, "\" is ", name_of(type),
          ", but must be float32, float16 or bfloat16");
  require(gradient != nullptr || spec.count() == 0, "the gradient of \"", spec.name, "\" is null");
  require(reinterpret_cast<std::uintptr_t>(gradient) % size_of(type) == 0, "the gradient of \"",
          spec.name, "\" is not aligned to its ", name_of(type), " elements");
  require_state(pass_.current(Track::gradients) == Pass::backward, "the gradient of \"", spec.name,
                "\" comes outside a backward pass");
  if (spec.count() > 0) comm_.device().require_reachable(gradient, "the gradient");
  used_[tensor] = 1;
  if (spec.count() == 0) return;
  side_.await_use(stream);
  // Closing decides, not launching, so that this rank adds in the same order at any bucket size.
  const bool late = state_ == Gradients::reducing && schedule_.closed(spec.unit);
  (late ? late_ : open_).add(tensor, gradient, type, stream);
  side_.track_use(stream);
}

void Reducer::finish(Stream& stream) {
  pass_.require_between_passes(Track::gradients, "finishing the gradients");
  agree_on_order();
  if (agree_on_gradients(stream)) launch_rest(stream);
  side_.await_use(stream);
  stream.wait(*record_event(comm_.device(), side_.stream(stream)));
  schedule_.forget_uses();
  pool_.trim();
  state_ = Gradients::finished;
  ++revision_;
}

bool Reducer::agree_on_gradients(Stream& stream) {
  std::vector<std::uint8_t> flags = used_;
  flags.push_back(state_ == Gradients::local || reductions_ == 0 ? 1 : 0);
  // The maximum of a byte's complement tells its minimum, and so whether ranks differ.
  for (const std::size_t count :
       {reductions_, std::exchange(clears_, 0), std::exchange(discards_, 0)}) {
    flags.push_back(static_cast<std::uint8_t>(count));
    flags.push_back(static_cast<std::uint8_t>(~count));
  }
  comm_.host_all_reduce(flags.data(), flags.size(), DType::uint8, ReduceOp::max,
                        {"finishing the gradients", kSamePasses});
  const std::span<const std::uint8_t> agreed = std::span(flags).subspan(used_.size());
  const auto differs = [&](std::size_t at) { return (agreed[at] ^ agreed[at + 1]) != 0xFF; };
  const bool reductions_differ = differs(1);
  const bool clears_differ = differs(3);
  const bool discards_differ = differs(5);
  // One rank may clear when it has nothing to lose, and all may clear when only some have.
  if (reductions_differ || (clears_differ && discards_differ)) {
    discard(stream);
    fail(SW_ERROR_MISMATCH,
         "some ranks cleared their gradients (zero_grad) and others did not, so all gradients were "
         "discarded and no step was taken; every rank must clear them at the same point");
  }
  std::copy_n(flags.begin(), used_.size(), used_.begin());
  return agreed[0] != 0;
}

void Reducer::clear(Stream& stream) {
  pass_.require_between_passes(Track::gradients, "clearing the gradients");
  ++clears_;
  if (state_ == Gradients::local || state_ == Gradients::reduced) ++discards_;
  discard(stream);
}

void Reducer::discard(Stream& stream) {
  side_.await_use(stream);
  side_.track_use(stream);  // The next reduction must not overtake this stream's use of the shards.
  if (state_ == Gradients::local || state_ == Gradients::reducing) {
    const EventPtr done = record_event(comm_.device(), stream);
    for (Id part = 0; part < model_.parts().size(); ++part) open_.retire(part, done);
  }
  std::ranges::fill(used_, 0);
  passes_ = reductions_ = 0;
  state_ = Gradients::none;
}

void Reducer::require_finished(const char* call) const {
  require_state(state_ == Gradients::finished, call, " needs the gradients to be finished first");
}

void Reducer::agree_on_order() {
  if (buckets_) return;
  std::vector<Id> order = schedule_.proposed_order();
  if (comm_.rank() != 0) std::ranges::fill(order, 0);
  static_assert(sizeof(Id) == size_of(DType::int64));
  comm_.host_all_reduce(order.data(), order.size(), DType::int64, ReduceOp::sum,
                        {"the order of buckets", kSamePasses});
  schedule_.set_order(order);
  buckets_ = make_buckets(order, plan_.unit_bytes, plan_.bucket_bytes);
}

void Reducer::launch_closed(Stream& stream) {
  for (; next_bucket_ < buckets_->size(); ++next_bucket_, next_unit_ = 0) {
    const Bucket& bucket = (*buckets_)[next_bucket_];
    while (next_unit_ < bucket.size() && schedule_.closed(bucket[next_unit_])) ++next_unit_;
    if (next_unit_ < bucket.size()) return;
    launch(bucket, open_, stream);
  }
}

void Reducer::launch_rest(Stream& stream) {
  for (; next_bucket_ < buckets_->size(); ++next_bucket_) {
    launch((*buckets_)[next_bucket_], open_, stream);
  }
  next_bucket_ = next_unit_ = 0;
  ++reductions_;
  state_ = Gradients::reduced;
}

void Reducer::launch_late(Stream& stream) {
  std::vector<std::uint8_t> late(model_.units().size());
  for (Id part = 0; part < model_.parts().size(); ++part) {
    if (late_.holds(part)) late[model_.parts()[part].unit] = 1;
  }
  comm_.host_all_reduce(late.data(), late.size(), DType::uint8, ReduceOp::max,
                        {"the end of a backward pass", kSamePasses});
  for (Bucket bucket : *buckets_) {
    std::erase_if(bucket, [&](Id unit) { return late[unit] == 0; });
    late_units_ += bucket.size();
    if (!bucket.empty()) launch(bucket, late_, stream);
  }
}

void Reducer::launch(const Bucket& bucket, WholeGradients& gradients, Stream& stream) {
  side_.await_use(stream);
  Device& device = comm_.device();
  std::vector<Id> parts;
  std::vector<Collective> group;
  for (const Id unit : bucket) {
    for (const Id part : model_.units()[unit].parts) {
      const std::size_t count = map_.shard_size(part);
      if (count == 0 || !model_.parts()[part].trained) continue;
      parts.push_back(part);
      group.push_back({.kind = CollectiveKind::reduce_scatter,
                       .send = gradients.complete(part, stream),
                       .recv = shards_.at(part, 0),
                       .count = count,
                       .type = options_.wire,
                       .op = options_.op,
                       .widen = true,
                       .add = reductions_ > 0});
    }
  }

  Stream& side = side_.stream(stream);
  side.wait(*record_event(device, stream));
  const Label label{model_.name_units(bucket), kSamePasses};
  const StreamRange range(side, "reduce", label.subject);
  const auto offloaded = [&](Id part) { return !map_.split(part).host.empty(); };
  std::byte* wire = wire_.data();
  std::byte* landing = landing_.data();
  for (std::size_t i = 0; i < parts.size(); ++i) {
    Collective& call = group[i];
    const std::size_t padded = map_.padded_size(parts[i]);
    bytes_sent_ += map_.sent_size(parts[i]) * size_of(call.type);
    if (call.type != DType::float32) {
      device.convert({call.send, DType::float32, wire, call.type, padded}, side);
      call.send = std::exchange(wire, element(wire, call.type, padded));
    }
    // The device does the adding for the host too, so no CPU thread has to follow the stream.
    if (offloaded(parts[i])) {
      if (call.add) move_shard(parts[i], landing, Direction::to_landing, side);
      call.recv = std::exchange(landing, element(landing, DType::float32, call.count));
    }
  }
  comm_.submit(group, side, label);
  ++launches_;

  const EventPtr sent = record_event(device, side);
  for (std::size_t i = 0; i < parts.size(); ++i) {
    gradients.retire(parts[i], sent);
    if (offloaded(parts[i])) {
      move_shard(parts[i], static_cast<std::byte*>(group[i].recv), Direction::to_shards, side);
    }
  }
  side_.track_use(stream);
}

void Reducer::move_shard(Id part, std::byte* landing, Direction direction, Stream& stream) {
  const StreamRange range(stream, "copy", "gradient shard");
  for (const Tier tier : kTiers) {
    const Range stretch = map_.split(part)[tier];
    if (stretch.empty()) continue;
    void* from = shards_.at(part, stretch.begin);
    void* to = element(landing, DType::float32, stretch.begin);
    if (direction == Direction::to_shards) std::swap(from, to);
    comm_.device().copy(from, to, stretch.size() * sizeof(float), stream);
  }
}

Window Reducer::shard(Id tensor, Tier tier) const {
  const TensorSpec& spec = model_.tensor(tensor);
  require(spec.trained(), "tensor \"", spec.name, "\" is frozen and has no gradient");
  require_finished("reading a gradient shard");
  return shards_.window(tensor, tier);
}

Footprint Reducer::footprint() const {
  return plan_.footprint + Footprint{{}, 0, pool_.spill_bytes()};
}

Counters Reducer::counters() const {
  return {counter("gradient_bytes", plan_.footprint.state), counter("buckets", launches_),
          counter("gradient_bytes_sent", bytes_sent_), counter("spilled_units", late_units_)};
}

}  // namespace sw
