#include "reduce/reducer.hpp"

#include "staging/transfer.hpp"

namespace sw {
namespace {

constexpr const char* kSamePasses =
    "ranks must make the same backward passes and steps, and agree on which passes defer";

}  // namespace

Reducer::Reducer(std::shared_ptr<Communicator> comm, std::shared_ptr<const Model> model,
                 const ReducerOptions& options)
    : comm_(std::move(comm)),
      model_(std::move(model)),
      options_(options),
      plan_(*model_, options, comm_->size()),
      schedule_(*model_),
      shards_{comm_->device().allocate(plan_.shards.device.bytes(), Tier::device),
              comm_->device().allocate(plan_.shards.host.bytes(), Tier::host)},
      wire_(comm_->allocate(plan_.wire_bytes)),
      landing_(comm_->device().allocate(plan_.landing_bytes, Tier::device)),
      pool_(*comm_, plan_.pool),
      open_(*comm_, *model_, pool_, WholeGradients::Source::planned),
      late_(*comm_, *model_, pool_, WholeGradients::Source::spill),
      used_(model_->tensors().size()),
      side_(*comm_, "reductions", options.overlap && plan_.pool.ring.end > 0) {}

void Reducer::begin_pass(Pass pass, Sync sync, bool held) {
  schedule_.begin(pass, held);
  if (pass != Pass::backward) return;
  accumulating_ = true;
  finished_ = false;
  reducing_ = sync == Sync::now || (sync == Sync::by_default && !options_.defer);
  deferred_ = true;
  if (reducing_) agree_on_order();
}

void Reducer::leave(Id unit, Stream& stream) {
  schedule_.leave(unit);
  if (reducing_) launch_closed(stream);
}

void Reducer::add_gradient(Id tensor, const void* gradient, DType type, Stream& stream) {
  const TensorSpec& spec = model_->tensor(tensor);
  require(spec.trained(), "tensor \"", spec.name, "\" is frozen and takes no gradient");
  require(is_trainable(type), "the gradient of \"", spec.name, "\" is ", name_of(type),
          ", but must be float32, float16 or bfloat16");
  require(gradient != nullptr || spec.count() == 0, "the gradient of \"", spec.name, "\" is null");
  require(reinterpret_cast<std::uintptr_t>(gradient) % size_of(type) == 0, "the gradient of \"",
          spec.name, "\" is not aligned to its ", name_of(type), " elements");
  require_state(pass().in(Pass::backward), "the gradient of \"", spec.name,
                "\" comes outside a backward pass");
  if (spec.count() > 0) comm_->device().require_reachable(gradient, "the gradient");
  used_[tensor] = 1;
  if (spec.count() == 0) return;
  side_.await_use(stream);
  // Closing decides, not launching, so that this rank adds in the same order at any bucket size.
  (reducing_ && schedule_.closed(spec.unit) ? late_ : open_).add(tensor, gradient, type, stream);
  side_.track_use(stream);
}

void Reducer::end_pass(Stream& stream) {
  schedule_.end();
  if (!std::exchange(reducing_, false)) return;
  launch_rest(stream);
  launch_spilled(stream);
}

void Reducer::finish(Stream& stream) {
  pass().require_between_passes("finishing the gradients");
  agree_on_order();
  // The last flag asks for a reduction, which a rank that made no pass must join too.
  std::vector<std::uint8_t> flags = used_;
  flags.push_back(deferred_ || !shards_valid_ ? 1 : 0);
  comm_->host_all_reduce(flags.data(), flags.size(), DType::uint8, ReduceOp::max,
                         {"finishing the gradients", kSamePasses});
  if (flags.back() != 0) launch_rest(stream);
  flags.pop_back();
  used_ = std::move(flags);
  side_.await_use(stream);
  stream.wait(*record_event(comm_->device(), side_.stream(stream)));
  schedule_.forget_uses();
  pool_.trim();
  finished_ = true;
  ++revision_;
}

void Reducer::clear(Stream& stream) {
  pass().require_between_passes("clearing the gradients");
  side_.await_use(stream);
  side_.track_use(stream);  // The next reduction must not overtake this stream's use of the shards.
  if (deferred_) {
    const EventPtr done = record_event(comm_->device(), stream);
    for (Id part = 0; part < plan_.parts.size(); ++part) open_.retire(part, done);
  }
  std::ranges::fill(used_, 0);
  deferred_ = shards_valid_ = accumulating_ = finished_ = false;
}

void Reducer::require_finished(const char* call) const {
  require_state(finished_, call, " needs the gradients to be finished first");
}

void Reducer::agree_on_order() {
  if (buckets_) return;
  std::vector<Id> order = schedule_.proposed_order();
  if (comm_->rank() != 0) std::ranges::fill(order, 0);
  static_assert(sizeof(Id) == size_of(DType::int64));
  comm_->host_all_reduce(order.data(), order.size(), DType::int64, ReduceOp::sum,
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
  deferred_ = false;
  shards_valid_ = true;
}

void Reducer::launch_spilled(Stream& stream) {
  std::vector<std::uint8_t> spilled(model_->units().size());
  for (Id part = 0; part < plan_.parts.size(); ++part) {
    if (late_.holds(part)) spilled[model_->parts()[part].unit] = 1;
  }
  comm_->host_all_reduce(spilled.data(), spilled.size(), DType::uint8, ReduceOp::max,
                         {"the end of a backward pass", kSamePasses});
  for (Bucket bucket : *buckets_) {
    std::erase_if(bucket, [&](Id unit) { return spilled[unit] == 0; });
    spilled_units_ += bucket.size();
    if (!bucket.empty()) launch(bucket, late_, stream);
  }
}

void Reducer::launch(const Bucket& bucket, WholeGradients& gradients, Stream& stream) {
  side_.await_use(stream);
  Device& device = comm_->device();
  std::vector<Id> parts;
  std::vector<Collective> group;
  for (const Id unit : bucket) {
    for (const Id part : model_->units()[unit].parts) {
      const std::size_t count = plan_.parts[part].stretch.host.end;
      if (count == 0) continue;
      parts.push_back(part);
      group.push_back({.kind = CollectiveKind::reduce_scatter,
                       .send = gradients.complete(part, stream),
                       .recv = part_shard(part, Tier::device),
                       .count = count,
                       .type = options_.wire,
                       .op = options_.op,
                       .widen = true,
                       .add = shards_valid_});
    }
  }

  Stream& side = side_.stream(stream);
  side.wait(*record_event(device, stream));
  const Label label{model_->name_units(bucket), kSamePasses};
  const StreamRange range(side, "reduce", label.subject);
  const auto offloaded = [&](Id part) { return !plan_.parts[part].stretch.host.empty(); };
  std::byte* wire = wire_.data();
  std::byte* landing = landing_.data();
  for (std::size_t i = 0; i < parts.size(); ++i) {
    Collective& call = group[i];
    const Layout layout = model_->layout(parts[i], comm_->size());
    bytes_sent_ += layout.sent() * size_of(call.type);
    if (call.type != DType::float32) {
      device.convert({call.send, DType::float32, wire, call.type, layout.padded()}, side);
      call.send = std::exchange(wire, element(wire, call.type, layout.padded()));
    }
    // The device does the adding for the host too, so no CPU thread has to follow the stream.
    if (offloaded(parts[i])) {
      if (call.add) move_shard(parts[i], landing, Direction::to_landing, side);
      call.recv = std::exchange(landing, element(landing, DType::float32, call.count));
    }
  }
  comm_->submit(group, side, label);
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
    const Range stretch = plan_.parts[part].stretch[tier];
    if (stretch.empty()) continue;
    void* from = part_shard(part, tier);
    void* to = element(landing, DType::float32, stretch.begin);
    if (direction == Direction::to_shards) std::swap(from, to);
    comm_->device().copy(from, to, stretch.size() * sizeof(float), stream);
  }
}

float* Reducer::part_shard(Id part, Tier tier) const {
  return reinterpret_cast<float*>(shards_[tier].data() + plan_.parts[part].offset[tier]);
}

ShardView Reducer::shard(Id tensor, Tier tier) const {
  const TensorSpec& spec = model_->tensor(tensor);
  require(spec.trained(), "tensor \"", spec.name, "\" is frozen and has no gradient");
  require_finished("reading a gradient shard");
  const std::size_t first = model_->layout(spec.part, comm_->size()).owned_by(comm_->rank()).begin;
  const Range stretch = plan_.parts[spec.part].stretch[tier];
  const Slice slice = slice_of(spec.place, {first + stretch.begin, first + stretch.end});
  return {slice.elements, element(part_shard(spec.part, tier), DType::float32, slice.offset), tier};
}

Footprint Reducer::footprint() const {
  return {{shards_.device.size() + pool_.planned_bytes() + wire_.size() + landing_.size(),
           shards_.host.size()},
          plan_.footprint.state,
          pool_.spill_bytes()};
}

Counters Reducer::counters() const {
  return {counter("gradient_bytes", plan_.footprint.state), counter("buckets", launches_),
          counter("gradient_bytes_sent", bytes_sent_), counter("spilled_units", spilled_units_)};
}

}  // namespace sw
