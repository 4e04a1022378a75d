#include "optimizer/updater.hpp"

#include <limits>

#include "device/workers.hpp"

namespace sw {
namespace {

constexpr std::size_t kUncut = std::numeric_limits<std::size_t>::max();
// fp32 weights are copied straight from the pinned master, a run at a time.
constexpr std::size_t kFloatRun = std::size_t{1} << 20;

void cut(Run rest, std::size_t longest, std::vector<Run>& runs) {
  while (!rest.range.empty()) {
    const std::size_t end = rest.range.begin + std::min(longest, rest.range.size());
    runs.push_back({rest.part, {std::exchange(rest.range.begin, end), end}});
  }
}

}  // namespace

Updater::Updater(const std::shared_ptr<Communicator>& comm, ShardStore& store,
                 const UpdatePlan& plan)
    : comm_(*comm),
      store_(store),
      weights_(*store.find(kWeights)),
      gradient_(*store.find(kGradient)),
      device_chunk_(comm->device().allocate(plan.chunk_bytes.device, Tier::device)),
      pipeline_(plan.chunk_bytes.host == 0
                    ? nullptr
                    : std::make_unique<Pipeline>(comm, plan.chunk_bytes.host,
                                                 UpdatePlan::kPipelineDepth)),
      walk_(store, plan.walk),
      copies_(*comm, "weight copies", store.map().offloads()) {
  for (const SlotPlan& slot : plan.slots) store.add(slot);
  master_ = store.find(kMaster);
  moments_ = {store.find(kMoments[0]), store.find(kMoments[1])};
}

void Updater::carry_out(Job job, Stream& stream) {
  // The stream is synchronized, so the copies need not wait for the device's update behind them.
  begin_disk_update(job);
  update_device(job, stream);
  if (store_.map().offloads()) {
    Stream& copies = copies_.stream(stream);
    update_host(job, copies);
    update_disk(job, copies);
    stream.wait(*record_event(comm_.device(), copies));
  }
  copies_.track_use(stream);
  // No rank's step succeeds unless every rank has written its state.
  if (store_.uses_disk()) comm_.agree({"writing the state to disk"}, [&] { store_.flush_disk(); });
}

void Updater::refresh_masters(Stream& stream) {
  const std::vector<Id> edited = store_.take_edited();
  for (const Id part : edited) {
    if (store_.derived(part)) continue;
    for (const Tier tier : kTiers) {
      const SlotPlan::Place& place = master_->plan().parts[part][tier];
      if (place.offset) refresh_masters({part, place.range}, tier, stream);
    }
  }
  store_.derive_again(stream);
  if (edited.empty() || !store_.map().offloads()) return;
  copies_.track_use(stream);
  comm_.synchronize(stream);
}

void Updater::refresh_master(Id tensor, Tier tier, Stream& stream) {
  const Id part = store_.model().tensor(tensor).part;
  const SlotPlan::Place& place = master_->plan().parts[part][tier];
  const Slice slice = store_.map().slice(tensor, place.range);
  if (store_.derived(part) || !place.offset || slice.elements.empty()) return;
  if (store_.map().offloads()) comm_.synchronize(stream);
  store_.count_overwrite();
  refresh_masters({part, {slice.index, slice.index + slice.elements.size()}}, tier, stream);
  copies_.track_use(stream);
}

// `tier` is that of the run's master weights.
void Updater::refresh_masters(Run run, Tier tier, Stream& stream) {
  if (!weights_.on_disk(run.part).empty() ||
      !run.range.within(master_->on_disk(run.part)).empty()) {
    return refresh_masters_by_copies(run, stream);
  }
  Device& device = comm_.device();
  const auto refine = [&](Run some, const void* shown) {
    return refinement(shown, type_of(some), master(some), some.range.size());
  };
  std::vector<Run> chunks;
  if (type_of(run) == DType::float32) {
    device.copy(weights(run), master(run), run.range.size() * sizeof(float), stream);
  } else if (tier == weights_.plan().tier_of(run.part)) {
    if (tier == Tier::host) return device.workers().convert(refine(run, weights(run)));
    device.convert(refine(run, weights(run)), stream);
  } else if (tier == Tier::device) {
    cut(run, device_chunk_.size() / 2, chunks);
    for (const Run& chunk : chunks) {
      device.copy(weights(chunk), device_chunk_.data(), chunk.range.size() * 2, stream);
      device.convert(refine(chunk, device_chunk_.data()), stream);
    }
  } else {
    cut(run, pipeline_->chunk_bytes() / 2, chunks);
    std::vector<Pipeline::Trip> trips;
    trips.reserve(chunks.size());
    for (const Run& chunk : chunks)
      trips.push_back({weights(chunk), nullptr, chunk.range.size() * 2});
    const auto take = [&](std::size_t index, std::byte* shown) {
      device.workers().convert(refine(chunks[index], shown));
    };
    pipeline_->run(trips, take, stream);
  }
}

void Updater::update_device(Job job, Stream& stream) {
  Device& device = comm_.device();
  std::vector<UpdateSegment> segments = segments_beside_weights(Tier::device, job);
  for (const Run& run : runs(job.rule, Tier::device, Tier::host, kUncut)) {
    add_segments(segments, run, job.coefficients, nullptr);
  }
  const StreamRange range(stream, "update", "device");
  if (!segments.empty()) device.update(segments, stream);
  device.convert_all(roundings_beside_weights(Tier::device, job), stream);

  const std::size_t longest = device_chunk_.size() == 0 ? kUncut : device_chunk_.size() / 2;
  for (const Run& run : runs(job.rule, Tier::device, Tier::host, longest)) {
    const DType type = type_of(run);
    const void* source = master(run);
    if (type != DType::float32) {
      device.convert({source, DType::float32, device_chunk_.data(), type, run.range.size()},
                     stream);
      source = device_chunk_.data();
    }
    if (weights_.on_disk(run.part).empty()) {
      device.copy(source, weights(run), run.range.size() * size_of(type), stream);
    } else {
      store_.put(weights_, run, source, stream);
    }
  }
}

void Updater::update_host(Job job, Stream& copies) {
  Device& device = comm_.device();
  const StreamRange range(copies, "update", "host");
  std::vector<UpdateSegment> segments;
  for (const Run& run : runs(job.rule, Tier::host, Tier::device, kFloatRun)) {
    if (type_of(run) != DType::float32) continue;
    segments.clear();
    add_segments(segments, run, job.coefficients, nullptr);
    if (segments.empty() && job.rule == kBuiltIn) continue;
    device.workers().update(segments);
    device.copy(master(run), weights(run), run.range.size() * sizeof(float), copies);
  }

  if (pipeline_) {
    std::vector<Run> chunks =
        runs(job.rule, Tier::host, Tier::device, pipeline_->chunk_bytes() / 2);
    std::erase_if(chunks, [&](Run run) { return type_of(run) == DType::float32; });
    std::vector<Pipeline::Trip> trips;
    trips.reserve(chunks.size());
    for (const Run& run : chunks) trips.push_back({nullptr, weights(run), run.range.size() * 2});
    const auto fill = [&](std::size_t index, std::byte* chunk) {
      const Run run = chunks[index];
      const float* first = master(run);
      segments.clear();
      add_segments(segments, run, job.coefficients, chunk);
      device.workers().update(segments);
      // The whole chunk travels, so what the update left alone is rounded from its master again.
      std::size_t filled = 0;
      const auto round_up_to = [&](std::size_t end) {
        cpu::convert(
            {first + filled, DType::float32, chunk + 2 * filled, type_of(run), end - filled});
      };
      for (const UpdateSegment& segment : segments) {
        const auto begin = static_cast<std::size_t>(segment.weight - first);
        round_up_to(begin);
        filled = begin + segment.count;
      }
      round_up_to(run.range.size());
    };
    pipeline_->run(trips, fill, copies);
  }

  device.workers().update(segments_beside_weights(Tier::host, job));
  for (const Conversion& work : roundings_beside_weights(Tier::host, job))
    device.workers().convert(work);
}

std::vector<Run> Updater::runs(Id rule, Tier tier, Tier weights_tier, std::size_t longest) const {
  std::vector<Run> found;
  for (Id part = 0; part < store_.model().parts().size(); ++part) {
    if (store_.model().parts()[part].rule != rule) continue;
    if (weights_.plan().tier_of(part) != weights_tier) continue;
    cut({part, tier == Tier::host ? walk_.in_memory(part) : store_.map().split(part).device},
        longest, found);
  }
  return found;
}

std::vector<UpdateSegment> Updater::segments_beside_weights(Tier tier, Job job) const {
  std::vector<UpdateSegment> segments;
  for (const Run& run : runs(job.rule, tier, tier, kUncut)) {
    add_segments(segments, run, job.coefficients,
                 type_of(run) == DType::float32 ? nullptr : weights(run));
  }
  return segments;
}

std::vector<Conversion> Updater::roundings_beside_weights(Tier tier, Job job) const {
  std::vector<Conversion> works;
  if (job.rule == kBuiltIn) return works;
  for (const Run& run : runs(job.rule, tier, tier, kUncut)) {
    if (type_of(run) == DType::float32 || store_.derived(run.part)) continue;
    works.push_back({master(run), DType::float32, weights(run), type_of(run), run.range.size()});
  }
  return works;
}

void Updater::add_segments(std::vector<UpdateSegment>& segments, Run run, Coefficients coefficients,
                           std::byte* rounded, const std::optional<Arrays>& elsewhere) const {
  if (coefficients.empty()) return;
  const auto first_of = [&](const Slot* slot) {
    return slot == nullptr ? nullptr : slot->floats(run.part, run.range.begin);
  };
  const auto [masters, moments1, moments2] =
      elsewhere ? *elsewhere
                : Arrays{first_of(master_), first_of(moments_[0]), first_of(moments_[1])};
  for (const Id tensor : store_.map().tensors_in(run)) {
    const std::optional<UpdateCoefficients>& own = coefficients[tensor];
    const Slice slice = store_.map().slice(tensor, run.range);
    if (!own || slice.elements.empty()) continue;
    const auto at = [&](float* first) {
      return first == nullptr ? nullptr : first + (slice.index - run.range.begin);
    };
    // With a momentum of zero, PyTorch leaves the buffer alone and ignores dampening.
    const bool plain_sgd = own->rule == UpdateRule::sgd && own->momentum == 0;
    segments.push_back(
        {.weight = at(masters),
         .gradient = at(first_of(&gradient_)),
         .moment1 = plain_sgd ? nullptr : at(moments1),
         .moment2 = at(moments2),
         .rounded = rounded == nullptr ? nullptr : rounded + 2 * (slice.index - run.range.begin),
         .rounded_type = type_of(run),
         .count = slice.elements.size(),
         .coefficients = *own});
  }
}

}  // namespace sw
