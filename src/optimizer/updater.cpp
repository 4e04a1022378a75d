#include "optimizer/updater.hpp"

#include <limits>
#include <numeric>

#include "device/workers.hpp"
#include "staging/transfer.hpp"

namespace sw {
namespace {

constexpr std::size_t kUncut = std::numeric_limits<std::size_t>::max();
// fp32 weights are copied straight from the pinned master, a run at a time.
constexpr std::size_t kFloatRun = std::size_t{1} << 20;

}  // namespace

Updater::Updater(const std::shared_ptr<Communicator>& comm, Partition& partition, Reducer& reducer,
                 State& state, const StatePlan& plan)
    : comm_(*comm),
      partition_(partition),
      reducer_(reducer),
      state_(state),
      device_sum_(comm->device().allocate(sizeof(double), Tier::host)),
      device_chunk_(comm->device().allocate(plan.chunk_bytes.device, Tier::device)),
      pipeline_(plan.chunk_bytes.host == 0 ? nullptr
                                           : std::make_unique<Pipeline>(comm, plan.chunk_bytes.host,
                                                                        StatePlan::kPipelineDepth)),
      host_works_(reducer.plan().shards.host.bytes() > 0),
      side_(*comm, "weight copies", host_works_) {}

double Updater::sum_of_squares(Stream& stream) {
  PerTier<std::vector<FloatSpan>> spans;
  for (Id part = 0; part < reducer_.plan().parts.size(); ++part) {
    for (const Tier tier : kTiers) {
      const std::size_t count = reducer_.plan().parts[part].stretch[tier].size();
      if (count > 0) spans[tier].push_back({reducer_.part_shard(part, tier), count});
    }
  }
  auto* sum = reinterpret_cast<double*>(device_sum_.data());
  const EventPtr reduced = host_works_ ? record_event(comm_.device(), stream) : nullptr;
  {
    const StreamRange range(stream, "update", "norm");
    comm_.device().sum_squares(spans.device, sum, stream);
  }
  side_.track_use(stream);
  if (reduced) comm_.wait(*reduced);
  const std::vector<double> blocks = comm_.device().workers().sum_squares(spans.host);
  comm_.synchronize(stream);
  // The host's blocks all come after the device's, so this continues one fixed order of additions.
  return std::accumulate(blocks.begin(), blocks.end(), *sum);
}

void Updater::update(Orders orders, Stream& stream) {
  // The caller has synchronized, so the copies need not wait for the device's update behind them.
  update_device(orders, stream);
  if (host_works_) {
    Stream& copies = side_.stream(stream);
    update_host(orders, copies);
    stream.wait(*record_event(comm_.device(), copies));
  }
  side_.track_use(stream);
}

void Updater::update_device(Orders orders, Stream& stream) {
  Device& device = comm_.device();
  std::vector<UpdateSegment> segments = segments_beside_shards(Tier::device, orders);
  for (const Run& run : runs(Tier::device, Tier::host, kUncut)) {
    add_segments(segments, run, Tier::device, orders, nullptr);
  }
  const StreamRange range(stream, "update", "device");
  if (!segments.empty()) device.update(segments, stream);

  const std::size_t longest = device_chunk_.size() == 0 ? kUncut : device_chunk_.size() / 2;
  for (const Run& run : runs(Tier::device, Tier::host, longest)) {
    const DType type = type_of(run);
    const void* source = master(run, Tier::device);
    if (type != DType::float32) {
      device.convert({source, DType::float32, device_chunk_.data(), type, run.range.size()},
                     stream);
      source = device_chunk_.data();
    }
    device.copy(source, weights(run), run.range.size() * size_of(type), stream);
  }
}

void Updater::update_host(Orders orders, Stream& copies) {
  Device& device = comm_.device();
  const StreamRange range(copies, "update", "host");
  std::vector<UpdateSegment> segments;
  for (const Run& run : runs(Tier::host, Tier::device, kFloatRun)) {
    if (type_of(run) != DType::float32) continue;
    segments.clear();
    add_segments(segments, run, Tier::host, orders, nullptr);
    if (segments.empty()) continue;
    device.workers().update(segments);
    device.copy(master(run, Tier::host), weights(run), run.range.size() * sizeof(float), copies);
  }

  if (pipeline_) {
    std::vector<Run> chunks = runs(Tier::host, Tier::device, pipeline_->chunk_bytes() / 2);
    std::erase_if(chunks, [&](Run run) { return type_of(run) == DType::float32; });
    std::vector<Pipeline::Piece> pieces;
    pieces.reserve(chunks.size());
    for (const Run& run : chunks) pieces.push_back({nullptr, weights(run), run.range.size() * 2});
    const auto fill = [&](std::size_t index, std::byte* chunk) {
      const Run run = chunks[index];
      const float* first = master(run, Tier::host);
      segments.clear();
      add_segments(segments, run, Tier::host, orders, chunk);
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
    pipeline_->run(pieces, fill, copies);
  }

  device.workers().update(segments_beside_shards(Tier::host, orders));
}

std::vector<Updater::Run> Updater::runs(Tier tier, Tier shard_tier, std::size_t longest) const {
  std::vector<Run> found;
  for (Id part = 0; part < partition_.plan().parts.size(); ++part) {
    if (partition_.plan().parts[part].tier != shard_tier) continue;
    for (Range rest = state_.stretch(part, tier).range; !rest.empty();) {
      found.push_back({part, {rest.begin, rest.begin + std::min(longest, rest.size())}});
      rest.begin = found.back().range.end;
    }
  }
  return found;
}

std::vector<UpdateSegment> Updater::segments_beside_shards(Tier tier, Orders orders) const {
  std::vector<UpdateSegment> segments;
  for (const Run& run : runs(tier, tier, kUncut)) {
    add_segments(segments, run, tier, orders,
                 type_of(run) == DType::float32 ? nullptr : weights(run));
  }
  return segments;
}

void Updater::add_segments(std::vector<UpdateSegment>& segments, Run run, Tier tier, Orders orders,
                           std::byte* rounded) const {
  const State::Stretch& stretch = state_.stretch(run.part, tier);
  const Model& model = partition_.model();
  const std::size_t first = model.layout(run.part, comm_.size()).owned_by(comm_.rank()).begin;
  for (const Id tensor :
       model.tensors_in(run.part, {first + run.range.begin, first + run.range.end})) {
    const std::optional<UpdateCoefficients>& order = orders[tensor];
    const Slice slice = state_.slice(tensor, run.range);
    if (!order || slice.elements.empty()) continue;
    const std::size_t offset = run.range.begin - stretch.range.begin + slice.offset;
    const auto at = [&](StateKind kind) {
      return stretch.array(kind) == nullptr ? nullptr : stretch.array(kind) + offset;
    };
    // With a momentum of zero, PyTorch leaves the buffer alone and ignores dampening.
    const bool plain_sgd = order->rule == UpdateRule::sgd && order->momentum == 0;
    segments.push_back({.weight = at(StateKind::master),
                        .gradient = reducer_.part_shard(run.part, tier) + offset,
                        .moment1 = plain_sgd ? nullptr : at(StateKind::moment1),
                        .moment2 = at(StateKind::moment2),
                        .rounded = rounded == nullptr ? nullptr : rounded + 2 * slice.offset,
                        .rounded_type = type_of(run),
                        .count = slice.elements.size(),
                        .coefficients = *order});
  }
}

std::byte* Updater::weights(Run run) const {
  return element(partition_.part_shard(run.part), type_of(run), run.range.begin);
}

float* Updater::master(Run run, Tier tier) const {
  const State::Stretch& stretch = state_.stretch(run.part, tier);
  return stretch.array(StateKind::master) + (run.range.begin - stretch.range.begin);
}

PerTier<std::size_t> Updater::buffer_bytes() const {
  return {device_chunk_.size(),
          pipeline_ ? pipeline_->chunk_bytes() * StatePlan::kPipelineDepth : 0};
}

}  // namespace sw
