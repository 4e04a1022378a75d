// How a reducer sends its buckets. reducer.cpp decides when.
#include "reduce/reducer.hpp"
#include "shard/callers_memory.hpp"
#include "staging/transfer.hpp"

namespace sw {

void Reducer::agree_on_order() {
  if (buckets_) return;
  std::vector<Id> order = schedule_.proposed_order();
  if (comm_.rank() != 0) std::ranges::fill(order, 0);
  static_assert(sizeof(Id) == size_of(DType::int64));
  comm_.host_all_reduce(order.data(), order.size(), DType::int64, ReduceOp::sum,
                        label("the order of buckets"));
  schedule_.set_order(order);
  buckets_ = make_buckets(order, plan_.unit_bytes, plan_.bucket_bytes);
}

void Reducer::launch_closed(Stream& stream) {
  for (; next_bucket_ < buckets_->size(); ++next_bucket_, next_unit_ = 0) {
    const Bucket& bucket = (*buckets_)[next_bucket_];
    while (next_unit_ < bucket.size() && schedule_.closed(bucket[next_unit_])) ++next_unit_;
    if (next_unit_ < bucket.size()) return;
    launch(bucket, intake_.open(), stream);
  }
}

void Reducer::launch_rest(Stream& stream) {
  for (; next_bucket_ < buckets_->size(); ++next_bucket_) {
    launch((*buckets_)[next_bucket_], intake_.open(), stream);
  }
  next_bucket_ = next_unit_ = 0;
  ++reductions_;
  state_ = Gradients::reduced;
}

void Reducer::launch_late(Stream& stream) {
  narrow_ = false;
  std::vector<std::uint8_t> late(model_.units().size());
  for (Id part = 0; part < model_.parts().size(); ++part) {
    if (intake_.late().holds(part)) late[model_.parts()[part].unit] = 1;
  }
  comm_.host_all_reduce(late.data(), late.size(), DType::uint8, ReduceOp::max,
                        label("the end of a backward pass"));
  for (Bucket bucket : *buckets_) {
    std::erase_if(bucket, [&](Id unit) { return late[unit] == 0; });
    late_units_ += bucket.size();
    if (bucket.empty()) continue;
    replicas_.note_late();
    launch(bucket, intake_.late(), stream);
  }
}

std::vector<Id> Reducer::parts_of(const Bucket& bucket) const {
  std::vector<Id> parts;
  for (const Id unit : bucket) {
    for (const Id part : model_.units()[unit].parts) {
      if (model_.parts()[part].count > 0 && model_.parts()[part].trained) parts.push_back(part);
    }
  }
  return parts;
}

void Reducer::launch(const Bucket& bucket, WholeGradients& gradients, Stream& stream) {
  side_.await_use(stream);
  Device& device = comm_.device();
  const std::vector<Id> parts = parts_of(bucket);
  std::vector<Collective> group;
  for (const Id part : parts) {
    intake_.spare_loans(part, stream);
    if (!landing_.serves(part) && !shards_.stores(part, Tier::device)) {
      const std::size_t bytes = map_.shard_size(part) * sizeof(float);
      shards_.attach(part, acquire_from(options_.memory, store_, part, bytes));
    }
    const DType type = options_.wire.value_or(narrow_ ? model_.parts()[part].type : DType::float32);
    Collective& call = group.emplace_back(Collective{.kind = CollectiveKind::reduce_scatter,
                                                     .send = gradients.complete(part, stream),
                                                     .recv = shards_.at(part, 0),
                                                     .count = map_.shard_size(part),
                                                     .type = type,
                                                     .op = options_.op,
                                                     .widen = true,
                                                     .add = reductions_ > 0,
                                                     .teams = store_.sharding().within});
    if (narrow_ && type != DType::float32) call.scratch = {scratch_.data(), scratch_.size()};
    bytes_sent_ += map_.sent_size(part) * size_of(type);
  }

  Stream& side = side_.stream(stream);
  side.wait(*record_event(device, stream));
  const Label units = label(model_.name_units(bucket));
  float* const landed = landing_.take(parts, side);
  {
    const StreamRange range(side, "reduce", units.subject);
    std::byte* wire = wire_.data();
    float* landing = landed;
    for (std::size_t i = 0; i < parts.size(); ++i) {
      Collective& call = group[i];
      if (const DType kept = gradients.type_of(parts[i]); kept != call.type) {
        const std::size_t padded = map_.padded_size(parts[i]);
        device.convert({call.send, kept, wire, call.type, padded}, side);
        call.send = std::exchange(wire, element(wire, call.type, padded));
      }
      if (landing_.serves(parts[i])) {
        call.recv = std::exchange(landing, landing + call.count);
        call.add = false;
      }
    }
    comm_.submit(group, side, units);
  }
  ++launches_;

  const EventPtr sent = record_event(device, side);
  for (const Id part : parts) gradients.retire(part, sent);
  gradients.turn();
  deliver(parts, landed, reductions_ > 0 ? Landing::Earlier::add : Landing::Earlier::drop, units,
          side);
  side_.track_use(stream);
}

void Reducer::launch_average(const Bucket& bucket, Stream& stream) {
  side_.await_use(stream);
  Stream& side = side_.stream(stream);
  const std::vector<Id> parts = parts_of(bucket);
  deliver(parts, landing_.take(parts, side), Landing::Earlier::only,
          label(model_.name_units(bucket)), side);
  side_.track_use(stream);
}

void Reducer::deliver(std::span<const Id> parts, float* landed, Landing::Earlier earlier,
                      const Label& units, Stream& side) {
  std::vector<std::span<float>> staying;
  for (const Id part : parts) {
    if (!landing_.serves(part))
      staying.emplace_back(shards_.floats(part, 0), map_.shard_size(part));
  }
  replicas_.average(staying, units, side);
  const auto average = [&](std::span<float> shard, Stream& copies) {
    replicas_.average({&shard, 1}, units, copies);
  };
  landing_.deliver(parts, landed, earlier, average, side);
}

}  // namespace sw
