#include "shard/map.hpp"

#include "kernels/work.hpp"

namespace sw {

namespace {

std::size_t share_of(std::size_t count, double ratio) {
  return static_cast<std::size_t>(std::ceil(ratio * static_cast<double>(count)));
}

// Takes up to `wanted` elements from the end of `range`, and more to cut it at a norm block.
Range take_tail(Range range, std::size_t& wanted) {
  const std::size_t taken = std::min(wanted, range.size());
  wanted -= taken;
  return {taken == 0 ? range.end : (range.end - taken) / kNormBlock * kNormBlock, range.end};
}

}  // namespace

ShardMap::ShardMap(const Model& model, ShardGroup group, double offload_ratio, double disk_ratio)
    : model_(&model), group_(group), disk_ratio_(disk_ratio) {
  std::size_t trained = 0;
  for (const PartSpec& spec : model.parts()) {
    parts_.push_back({round_up(ceil_div(spec.count, ranks()), model.alignment()), {}, {}});
    if (spec.trained) trained += parts_.back().shard;
  }
  std::size_t for_host = share_of(trained, offload_ratio);
  offloads_ = for_host > 0;
  std::size_t offloaded = 0;
  for (Id id = parts_.size(); id-- > 0;) {
    if (!model.parts()[id].trained) continue;
    const Range host = take_tail({0, parts_[id].shard}, for_host);
    parts_[id].split = {{0, host.begin}, host};
    offloaded += host.size();
  }
  std::size_t for_disk = share_of(offloaded, disk_ratio);
  for (Id id = parts_.size(); id-- > 0;)
    parts_[id].on_disk = take_tail(parts_[id].split.host, for_disk);
  std::vector<std::size_t> loads(std::min(ranks(), model.tensors().size()));
  assignments_.resize(model.rules().size());
  for (Id rule = 0; rule < model.rules().size(); ++rule) {
    if (!model.rules()[rule].whole) continue;
    assignments_[rule] = Assignment(model, rule, group.size);
    assignments_[rule].even_out(model, loads);
    for (const std::vector<Assignment::Task>& round : assignments_[rule].rounds) {
      for (const Assignment::Task& task : round) whole_owners_[task.tensor] = task.owner;
    }
  }
}

Slice ShardMap::slice(Id tensor, Range range) const {
  const TensorSpec& spec = model_->tensor(tensor);
  const std::size_t first = shard_begin(spec.part);
  const Range common = spec.place.within({first + range.begin, first + range.end});
  return {{common.begin - spec.place.begin, common.end - spec.place.begin},
          common.empty() ? range.begin : common.begin - first};
}

Range ShardMap::owned(Id tensor) const {
  return slice(tensor, {0, shard_size(model_->tensor(tensor).part)}).elements;
}

std::span<const Id> ShardMap::tensors_in(Run run) const {
  const std::vector<Id>& all = model_->parts()[run.part].tensors;
  const std::size_t begin = shard_begin(run.part) + run.range.begin;
  const std::size_t end = begin + run.range.size();
  const auto place = [&](Id id) { return model_->tensors()[id].place; };
  const auto first =
      std::partition_point(all.begin(), all.end(), [&](Id id) { return place(id).end <= begin; });
  return {first,
          std::partition_point(first, all.end(), [&](Id id) { return place(id).begin < end; })};
}

std::vector<ShardMap::Owner> ShardMap::owners(Id tensor) const {
  const TensorSpec& spec = model_->tensor(tensor);
  const std::size_t shard = shard_size(spec.part);
  std::vector<Owner> found;
  for (std::size_t begin = 0; begin < spec.count(); begin = found.back().elements.end) {
    const std::size_t rank = (spec.place.begin + begin) / shard;
    const std::size_t end = std::min(spec.count(), (rank + 1) * shard - spec.place.begin);
    found.push_back({static_cast<int>(rank), {begin, end}});
  }
  return found;
}

bool ShardMap::lies_in(Id tensor, Range tail) const {
  const Range place = model_->tensor(tensor).place;
  return (place.begin + place.end) / 2 >= tail.begin * ranks();
}

Tier ShardMap::tier_of_whole(Id tensor) const {
  return lies_in(tensor, split(model_->tensor(tensor).part).host) ? Tier::host : Tier::device;
}

bool ShardMap::whole_on_disk(Id tensor) const {
  return lies_in(tensor, on_disk(model_->tensor(tensor).part));
}

std::vector<ShardMap::Owner> ShardMap::state_owners(Id tensor) const {
  const auto whole = whole_owners_.find(tensor);
  if (whole == whole_owners_.end()) return owners(tensor);
  return {{whole->second, {0, model_->tensors()[tensor].count()}}};
}

Range ShardMap::state_owned(Id tensor) const {
  const auto whole = whole_owners_.find(tensor);
  if (whole == whole_owners_.end()) return owned(tensor);
  return {0, whole->second == group_.rank ? model_->tensors()[tensor].count() : 0};
}

}  // namespace sw
