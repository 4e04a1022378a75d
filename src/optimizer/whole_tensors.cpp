#include "optimizer/whole_tensors.hpp"

#include <map>

namespace sw {

WholeTensors::Plan::Plan(const ShardMap& map) {
  for (Id rule = 0; rule < map.model().rules().size(); ++rule) {
    wholes = std::max(wholes, map.assignment(rule).longest);
    for (const std::vector<Assignment::Task>& round : map.assignment(rule).rounds) {
      std::map<Id, std::size_t> offloaded;
      for (const Assignment::Task& task : round) {
        const TensorSpec& spec = map.model().tensors()[task.tensor];
        if (!map.split(spec.part).host.empty()) offloaded[spec.part] += spec.count();
      }
      std::size_t most = 0;
      for (const auto& [part, count] : offloaded) most += std::min(count, map.shard_size(part));
      staged = std::max(staged, most);
    }
  }
}

WholeTensors::WholeTensors(const ShardStore& store)
    : store_(store),
      comm_(store.comm()),
      plan_(store.map()),
      wholes_(comm_.allocate(2 * plan_.wholes * sizeof(float))),
      staged_(comm_.allocate(2 * plan_.staged * sizeof(float))),
      uses_(comm_, "whole tensors", false) {}

float* WholeTensors::stretch_of(const Slot& slot, Id tensor, float*& staged) const {
  if (slot.window(tensor, Tier::device).elements.size() == store_.map().owned(tensor).size()) {
    return reinterpret_cast<float*>(slot.window(tensor, Tier::device).data);
  }
  return std::exchange(staged, staged + store_.map().owned(tensor).size());
}

std::vector<std::size_t> WholeTensors::starts_of(Id tensor) const {
  const std::vector<ShardMap::Owner> owners = store_.map().owners(tensor);
  std::vector<std::size_t> starts(static_cast<std::size_t>(owners.front().rank) + 1);
  for (const ShardMap::Owner& owner : owners) starts.push_back(owner.elements.end);
  starts.resize(static_cast<std::size_t>(store_.map().group().size) + 1,
                owners.back().elements.end);
  return starts;
}

void WholeTensors::fetch(std::span<const Trip> trips, const Label& label, Stream& stream) {
  std::vector<Collective> group;
  auto* staged = reinterpret_cast<float*>(staged_.data());
  const auto gather = [&](const Slot& slot, const Assignment::Task& task, float* whole) {
    const Range owned = store_.map().owned(task.tensor);
    float* mine = stretch_of(slot, task.tensor, staged);
    for (const Tier tier : kTiers) {
      const Window window = slot.window(task.tensor, tier);
      if (window.elements.empty()) continue;
      void* place = mine + (window.elements.begin - owned.begin);
      if (place == window.data) continue;
      comm_.device().copy(window.data, place, window.elements.size() * sizeof(float), stream);
    }
    if (const Window last = slot.disk_window(task.tensor); !last.elements.empty()) {
      last.read(comm_, DType::float32, mine + (last.elements.begin - owned.begin), stream);
    }
    group.push_back({.kind = CollectiveKind::gather,
                     .send = mine,
                     .recv = task.owner == store_.map().group().rank ? whole : nullptr,
                     .root = task.owner,
                     .recv_starts = starts_of(task.tensor),
                     .teams = store_.sharding().within});
  };
  for (const auto& [task, with_gradient] : trips) {
    gather(*store_.find(kMaster), task, weights(task));
    if (with_gradient) gather(*store_.find(kGradient), task, gradient(task));
  }
  const StreamRange range(stream, "gather", label.subject);
  comm_.submit(group, stream, label);
  uses_.track_use(stream);
}

void WholeTensors::give_back(std::span<const Trip> trips, const Label& label, Stream& stream) {
  const Slot& master = *store_.find(kMaster);
  std::vector<Collective> group;
  auto* staged = reinterpret_cast<float*>(staged_.data());
  for (const Trip& trip : trips) {
    const Assignment::Task& task = trip.task;
    group.push_back({.kind = CollectiveKind::scatter,
                     .send = task.owner == store_.map().group().rank ? weights(task) : nullptr,
                     .recv = stretch_of(master, task.tensor, staged),
                     .root = task.owner,
                     .send_starts = starts_of(task.tensor),
                     .teams = store_.sharding().within});
  }
  const StreamRange range(stream, "update", label.subject);
  comm_.submit(group, stream, label);
  for (std::size_t i = 0; i < trips.size(); ++i) {
    const Id tensor = trips[i].task.tensor;
    for (const Window& window : {master.window(tensor, Tier::device),
                                 master.window(tensor, Tier::host), master.disk_window(tensor)}) {
      if (window.elements.empty()) continue;
      const void* place = static_cast<const float*>(group[i].recv) +
                          (window.elements.begin - store_.map().owned(tensor).begin);
      if (window.disk.file != nullptr) {
        window.write(comm_, DType::float32, place, DType::float32, stream);
      } else if (place != window.data) {
        comm_.device().copy(place, window.data, window.elements.size() * sizeof(float), stream);
      }
    }
  }
  uses_.track_use(stream);
}

void warm_up_whole_tensors(Communicator& comm, const Model& model, const Sharding& sharding,
                           const Label& label) {
  const ShardMap map(model, sharding.group);
  std::size_t longest = 0;
  for (const TensorSpec& spec : model.tensors()) {
    if (!model.rules()[spec.rule].whole) continue;
    longest = std::max(longest, std::min(spec.count(), map.shard_size(spec.part)));
  }
  comm.warm_up({CollectiveKind::all_to_all, DType::float32, longest, longest, sharding.within},
               label);
}

}  // namespace sw
