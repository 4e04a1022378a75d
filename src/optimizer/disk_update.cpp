// An updater's work on elements of which something lives on disk.
#include "device/workers.hpp"
#include "optimizer/updater.hpp"

namespace sw {

// A visit has the master weights, then the rule's moments, and last the 16-bit weights.
void Updater::begin_disk_update(Job job) {
  walk_.begin([&](Id part) -> std::vector<DiskWalk::Use> {
    const PartSpec& spec = store_.model().parts()[part];
    const bool built_in = job.rule == kBuiltIn;
    const auto changes = [&](Id tensor) { return job.coefficients[tensor].has_value(); };
    if (spec.rule != job.rule) return {};
    if (built_in ? std::ranges::none_of(spec.tensors, changes) : !master_->stores(part, Tier::host))
      return {};
    std::vector<DiskWalk::Use> uses{{.slot = master_, .writes = built_in}};
    for (const Slot* moment : moments_) {
      if (built_in && moment != nullptr) uses.push_back({moment});
    }
    if (spec.type == DType::float32) return uses;
    const bool on_host = weights_.plan().tier_of(part) == Tier::host;
    uses.push_back({.slot = on_host ? &weights_ : nullptr, .reads = false});
    return uses;
  });
}

void Updater::update_disk(Job job, Stream& copies) {
  if (!store_.uses_disk()) return;
  Device& device = comm_.device();
  const StreamRange range(copies, "update", "disk");
  for (auto visits = walk_.next(); !visits.empty(); visits = walk_.next()) {
    for (const auto& [run, data] : visits) {
      const DType type = type_of(run);
      Arrays arrays{};
      for (std::size_t i = 0; i < data.size() - (type == DType::float32 ? 0 : 1); ++i) {
        arrays.at(i) = reinterpret_cast<float*>(data[i]);
      }
      std::vector<UpdateSegment> segments;
      add_segments(segments, run, job.coefficients, nullptr, arrays);
      device.workers().update(segments);
      std::byte* shown = type == DType::float32 ? data.front() : data.back();
      if (type != DType::float32) {
        device.workers().convert({data.front(), DType::float32, shown, type, run.range.size()});
      }
      if (weights_.plan().tier_of(run.part) == Tier::device) {
        device.copy(shown, weights(run), run.range.size() * size_of(type), copies);
      }
    }
    // The window is about to be used again.
    wait_unless_poisoned(comm_, *record_event(device, copies));
  }
}

// Edits are rare, so this takes the simplest way.
void Updater::refresh_masters_by_copies(Run run, Stream& stream) {
  constexpr std::size_t kLongest = std::size_t{1} << 18;
  const std::size_t first_on_disk = master_->on_disk(run.part).begin;
  std::vector<float> masters(std::min(kLongest, run.range.size()));
  std::vector<std::uint16_t> shown(masters.size());
  for (std::size_t begin = run.range.begin; begin < run.range.end;) {
    std::size_t end = std::min(run.range.end, begin + kLongest);
    if (begin < first_on_disk) end = std::min(end, first_on_disk);
    const Run some{run.part, {std::exchange(begin, end), end}};
    if (type_of(run) == DType::float32) {
      store_.get(weights_, some, masters.data(), stream);
    } else {
      store_.get(weights_, some, shown.data(), stream);
      store_.get(*master_, some, masters.data(), stream);
      cpu::convert(refinement(shown.data(), type_of(run), masters.data(), some.range.size()));
    }
    store_.put(*master_, some, masters.data(), stream);
  }
}

}  // namespace sw
