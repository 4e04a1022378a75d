#include "optimizer/disk_walk.hpp"

#include <map>

#include "kernels/work.hpp"

namespace sw {
namespace {

// Long enough for a disk's full speed. One window is updated while the others are read or written.
constexpr std::size_t kMostWindowBytes = std::size_t{16} << 20;
constexpr std::size_t kWindowDepth = 4;
constexpr std::size_t kScratchWidth = 2;
static_assert(kNormBlock % kDiskBlock == 0, "runs of any type must start at blocks");

// The most state on disk that any rank needs for one round of whole tensors.
std::size_t largest_round_bytes(const ShardMap& map) {
  std::size_t largest = 0;
  for (Id rule = 0; rule < map.model().rules().size(); ++rule) {
    for (const std::vector<Assignment::Task>& round : map.assignment(rule).rounds) {
      std::map<int, std::size_t> owners;
      for (const auto& [tensor, owner, offset] : round) {
        if (!map.whole_on_disk(tensor)) continue;
        for (const StateSpec& state : map.model().rules()[rule].states) {
          const std::size_t bytes = map.model().tensors()[tensor].count() * size_of(state.type);
          largest = std::max(largest, owners[owner] += round_up(bytes, kDiskBlock));
        }
      }
    }
  }
  return largest;
}

}  // namespace

DiskWalkPlan::DiskWalkPlan(const ShardMap& map, const SlotPlan& weights,
                           std::span<const SlotPlan> slots) {
  std::size_t walked = 0;
  for (Id part = 0; part < map.model().parts().size(); ++part) {
    const bool all = !weights.parts[part].host.on_disk.empty();
    walked += (all ? map.split(part).host : map.on_disk(part)).size();
  }
  const std::size_t round = largest_round_bytes(map);
  if (walked == 0) return;
  std::size_t width = sizeof(float);
  for (const SlotPlan& slot : slots) width += size_of(slot.type);
  // The windows of a small model take a small share of what it has on disk.
  const std::size_t usual = std::min(kMostWindowBytes, round_up(walked / 2, kDiskBlock));
  window_bytes = std::max({usual, width * kNormBlock, round});
  depth = window_bytes > kMostWindowBytes ? 2 : kWindowDepth;
}

DiskWalk::DiskWalk(const ShardStore& store, const DiskWalkPlan& plan) : store_(store) {
  if (plan.depth > 0) pipeline_.emplace(store.comm(), plan.window_bytes, plan.depth);
}

Range DiskWalk::in_memory(Id part) const {
  const Range host = store_.map().split(part).host;
  const bool none = !store_.find(kWeights)->on_disk(part).empty();
  return {host.begin, none ? host.begin : store_.map().on_disk(part).begin};
}

void DiskWalk::begin(const std::function<std::vector<Use>(Id)>& uses_of) {
  if (!pipeline_) return;
  visits_.clear();
  room_ = 0;
  std::vector<DiskPipeline::Trip> trips;
  for (Id part = 0; part < store_.model().parts().size(); ++part) {
    const Range state_on_disk = store_.map().on_disk(part);
    const Range state_in_memory{in_memory(part).end, state_on_disk.begin};
    if (state_in_memory.empty() && state_on_disk.empty()) continue;
    const std::vector<Use> uses = uses_of(part);
    if (uses.empty()) continue;
    add({part, state_in_memory}, uses, trips);
    add({part, state_on_disk}, uses, trips);
  }
  pipeline_->begin(std::move(trips));
}

// Each slot has all of the run in memory, or all of it on disk.
void DiskWalk::add(Run run, std::span<const Use> uses, std::vector<DiskPipeline::Trip>& trips) {
  const auto width_of = [&](const Use& use) -> std::size_t {
    if (use.slot == nullptr) return kScratchWidth;
    const bool in_file = !run.range.within(use.slot->on_disk(run.part)).empty();
    return in_file ? size_of(use.slot->type(run.part)) : 0;
  };
  std::size_t width = 0;
  for (const Use& use : uses) width += width_of(use);
  const std::size_t block_bytes = std::max<std::size_t>(width, 1) * kNormBlock;
  for (std::size_t begin = run.range.begin; begin < run.range.end;) {
    if (room_ < block_bytes || visits_.back().back().run.part == run.part) {
      room_ = pipeline_->window_bytes();
      visits_.emplace_back();
      trips.emplace_back();
    }
    const std::size_t count = std::min(run.range.end - begin, room_ / block_bytes * kNormBlock);
    room_ -= ceil_div(count, kNormBlock) * block_bytes;
    Visit& visit = visits_.back().emplace_back(Visit{{run.part, {begin, begin + count}}});
    for (const Use& use : uses) {
      const std::size_t bytes = count * width_of(use);
      visit.data.push_back(bytes == 0 ? use.slot->at(run.part, begin) : nullptr);
      if (use.slot == nullptr) {
        trips.back().push_back({.bytes = bytes});
      } else if (bytes > 0) {
        const auto [file, offset] = use.slot->disk_place(run.part, begin);
        trips.back().push_back({file, offset, bytes, use.reads, use.writes});
      }
    }
    begin += count;
  }
}

std::vector<DiskWalk::Visit> DiskWalk::next() {
  const std::optional<std::size_t> trip = pipeline_ ? pipeline_->next() : std::nullopt;
  if (!trip) return {};
  const std::vector<std::byte*> addresses = pipeline_->addresses();
  auto address = addresses.begin();
  for (Visit& visit : visits_[*trip]) {
    for (std::byte*& data : visit.data) {
      if (data == nullptr) data = *address++;
    }
  }
  return std::move(visits_[*trip]);
}

}  // namespace sw
