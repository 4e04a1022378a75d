#include "partition/partition.hpp"

#include "base/hash.hpp"
#include "shard/callers_memory.hpp"
#include "staging/transfer.hpp"

namespace sw {
namespace {

constexpr const char* kSameUnits =
    "ranks may take different paths through a model, but must hold the same units gathered, and "
    "make all other collective calls alike";

}  // namespace

Partition::Partition(ShardStore& store, const PartitionOptions& options)
    : store_(store),
      comm_(store.comm()),
      model_(store.model()),
      memory_(options.memory),
      plan_(store.map(), options),
      weights_(store.add(plan_.weights)),
      pool_(comm_, plan_.pool),
      wholes_(model_.parts().size()),
      acquired_(model_.parts().size()),
      units_(plan_.units.size()),
      written_back_(plan_.units.size()),
      copy_stream_(comm_, "parameter copies", options.overlap && plan_.footprint.bytes.host > 0),
      gather_stream_(comm_, "gathers", options.overlap && plan_.gathered_bytes > 0) {
  if (plan_.read_ahead.windows > 0) read_ahead_.emplace(comm_, weights_, plan_.read_ahead);
  for (const Id part : resident_parts(Scope::all)) {
    wholes_[part] = weights_.at(part, 0) - map().shard_begin(part) * size_of(weights_.type(part));
  }
  for (Id unit = 0; unit < units_.size(); ++unit) units_transient_ += resident(unit) ? 0 : 1;
}

Partition::~Partition() {
  copy_stream_.drain();
  gather_stream_.drain();
  for (Id id = 0; id < wholes_.size(); ++id) {
    if (!resident(model_.parts()[id].unit)) let_go(id, nullptr);
  }
}

std::size_t Partition::part_bytes(Id part) const {
  return map().padded_size(part) * size_of(model_.parts()[part].type);
}

std::byte* Partition::own_stretch(Id part) const {
  return element(wholes_[part], weights_.type(part), map().shard_begin(part));
}

Window Partition::shard(Id tensor) {
  const Id part = model_.tensor(tensor).part;
  Stream& stream = comm_.device().default_stream();
  if (store_.derived(part)) gather_stream_.await_use(stream);  // An update may still be queued.
  store_.keep_stored(part, stream);
  return weights_.lend(tensor, plan_.weights.tier_of(part));
}

std::byte* Partition::data(Id tensor) const {
  const TensorSpec& spec = model_.tensor(tensor);
  require_state(readable(spec.unit), "tensor \"", spec.name, "\" is not whole here: its unit \"",
                model_.units()[spec.unit].name, "\" is neither gathered nor entered");
  return element(wholes_[spec.part], spec.type, spec.place.begin);
}

void Partition::write(Id tensor, Range elements, const void* values, DType type, Stream& stream) {
  const TensorSpec& spec = model_.tensor(tensor);
  require(elements.end <= spec.count(), "elements ", elements.begin, " to ", elements.end,
          " lie outside tensor \"", spec.name, "\", which has ", spec.count());
  require(type == spec.type || (is_trainable(type) && is_trainable(spec.type)), "tensor \"",
          spec.name, "\" is ", name_of(spec.type), " and can't be written from ", name_of(type));
  if (elements.empty()) return;
  require(values != nullptr, "values is null");

  if (present(spec.unit)) {
    await(spec.unit, stream);
    std::byte* whole = element(wholes_[spec.part], spec.type, spec.place.begin + elements.begin);
    transfer(comm_, values, type, whole, spec.type, elements.size(), stream);
  }
  const Range mine = elements.within(map().owned(tensor));
  if (mine.empty()) return;
  const std::byte* source = element(values, type, mine.begin - elements.begin);
  if (!resident(spec.unit)) store_.write(weights_, tensor, mine, source, type, stream);
  if (const Slot* master = store_.find(kMaster)) {
    store_.write(*master, tensor, mine, source, type, stream);
  }
}

void Partition::read(Id tensor, void* values, Stream& stream) {
  const TensorSpec& spec = model_.tensor(tensor);
  gather({&spec.unit, 1}, stream);
  if (values != nullptr) {
    transfer(comm_, data(tensor), spec.type, values, spec.type, spec.count(), stream);
  }
  release({&spec.unit, 1}, stream);
}

std::vector<Id> Partition::resident_parts(Scope scope) const {
  std::vector<Id> parts;
  for (Id id = 0; id < wholes_.size(); ++id) {
    const PartSpec& spec = model_.parts()[id];
    if (resident(spec.unit) && (scope == Scope::all || spec.trained)) parts.push_back(id);
  }
  return parts;
}

void Partition::publish(Stream& stream, std::optional<Id> rule) {
  std::vector<Id> parts;
  for (Id id = 0; id < wholes_.size(); ++id) {
    const PartSpec& spec = model_.parts()[id];
    if (!present(spec.unit) || (rule && (!spec.trained || spec.rule != rule))) continue;
    await(spec.unit, stream);
    parts.push_back(id);
  }
  publish_bytes_sent_ += all_gather(parts, {"new weights"}, stream, stream);
  gather_stream_.track_use(stream);
  if (!rule) trim();
}

void Partition::gather(std::span<const Id> units, Stream& stream) {
  for (const Id unit : units) model_.check_unit(unit);
  fetch(units, stream, true);
  for (const Id unit : units) {
    if (units_[unit].holds++ == 0 && !resident(unit)) ++units_held_;
    await(unit, stream);
  }
}

std::vector<Id> Partition::held_units() const {
  std::vector<Id> held;
  for (Id unit = 0; unit < units_.size(); ++unit) {
    if (units_[unit].holds > 0 && !resident(unit)) held.push_back(unit);
  }
  return held;
}

std::vector<Id> Partition::readable_parts(std::span<const Id> units) const {
  std::vector<Id> parts;
  for (const Id unit : units) {
    model_.check_unit(unit);
    const UnitSpec& spec = model_.units()[unit];
    require_state(readable(unit), "unit \"", spec.name, "\" is not gathered");
    parts.insert(parts.end(), spec.parts.begin(), spec.parts.end());
  }
  std::ranges::sort(parts);
  parts.erase(std::unique(parts.begin(), parts.end()), parts.end());
  std::erase_if(parts, [&](Id part) { return part_bytes(part) == 0; });
  return parts;
}

void Partition::write_back(std::span<const Id> units, Stream& stream) {
  for (const Id part : readable_parts(units)) store_.edit(part, own_stretch(part), stream);
  for (const Id unit : units) {
    // A resident copy lasts, so ranks can compare it later. Any other is about to be released.
    if (resident(unit) || map().group().alone()) continue;
    std::vector<ByteSpan> wholes;
    for (const Id part : readable_parts({&unit, 1})) wholes.push_back(whole(part));
    const std::uint64_t found = fingerprint_now(comm_, wholes, stream);
    WrittenBack& known = written_back_[unit];
    if (found != known.last) known = {found, hash_value(found, known.all)};
  }
}

void Partition::commit(std::span<const Id> units, int root, Stream& stream) {
  require(root >= 0 && root < comm_.size(), "root is ", root, ", but there are ", comm_.size(),
          " ranks");
  const std::vector<Id> parts = readable_parts(units);
  std::vector<Collective> group;
  group.reserve(parts.size());
  for (const Id part : parts) {
    group.push_back({.kind = CollectiveKind::broadcast,
                     .send = wholes_[part],
                     .recv = wholes_[part],
                     .count = part_bytes(part),
                     .type = DType::uint8,
                     .root = root});
  }
  if (!group.empty()) comm_.submit(group, stream, {model_.name_units(units)});
  for (const Id part : parts) store_.edit(part, own_stretch(part), stream);
  for (const Id unit : units) written_back_[unit] = {};
  comm_.synchronize(stream);
}

void Partition::release(std::span<const Id> units, Stream& stream) {
  std::map<Id, std::size_t> times;
  for (const Id unit : units) {
    model_.check_unit(unit);
    require_state(++times[unit] <= units_[unit].holds, "unit \"", model_.units()[unit].name,
                  "\" is released more often than it was gathered");
  }
  for (const Id unit : units) {
    if (--units_[unit].holds == 0 && !resident(unit)) --units_held_;
    drop(unit, stream);
  }
}

void Partition::fetch(std::span<const Id> units, Stream& stream, bool to_hold) {
  std::vector<Id> absent;
  std::vector<Id> parts;
  // The other ranks need this one's shard of a unit that it has pinned, and which its caller may
  // have edited. So that gather goes to a copy, which is dropped.
  std::vector<std::pair<Id, std::byte*>> pinned;
  for (const Id unit : units) {
    if (resident(unit) || units_[unit].fetches++ > 0) continue;
    absent.push_back(unit);
    for (const Id part : model_.units()[unit].parts) {
      parts.push_back(part);
      if (units_[unit].pins == 0) {
        acquire(part, stream);
      } else if (part_bytes(part) > 0) {
        pinned.emplace_back(part, pool_.take_spill(part_bytes(part), stream));
      }
    }
  }
  if (absent.empty()) return;

  Device& device = comm_.device();
  Stream& gathers = gather_stream_.stream(stream);
  Stream& first = plan_.footprint.bytes.host > 0 ? copy_stream_.stream(stream) : gathers;
  // The caller's stream has the last update of the shards, and the last users of the memory.
  first.wait(*record_event(device, stream));
  Label label{model_.name_units(absent).append(to_hold ? " (to hold)" : ""), kSameUnits};
  // A loss may read a weight between two passes. A rank that waits then takes part.
  if (to_hold && absent.size() == 1) {
    label.precedence = {.level = Precedence::Level::scheduled,
                        .model = store_.number(),
                        .held = static_cast<std::uint32_t>(absent[0] + 1)};
  }
  for (auto& [part, copy] : pinned) std::swap(wholes_[part], copy);
  try {
    gather_bytes_sent_ += all_gather(parts, label, first, gathers);
  } catch (...) {
    for (const auto& [part, own] : pinned) wholes_[part] = own;
    throw;
  }
  gathers_ += absent.size();
  const EventPtr arrival = record_event(device, gathers);
  for (const auto& [part, own] : pinned) pool_.give(std::exchange(wholes_[part], own), arrival);
  for (const Id unit : absent) units_[unit].arrival = arrival;
  gather_stream_.track_use(stream);
}

void Partition::expect(std::span<const Id> units) {
  if (!read_ahead_) return;
  std::vector<Id> parts;
  for (const Id unit : units) {
    if (units_[unit].fetches == 0)
      std::ranges::copy(model_.units()[unit].parts, std::back_inserter(parts));
  }
  read_ahead_->expect(parts);
}

void Partition::await(Id unit, Stream& stream) {
  if (!units_[unit].arrival) return;
  stream.wait(*units_[unit].arrival);
  units_[unit].awaited = true;
}

bool Partition::arrived(Id unit) const {
  return !units_[unit].arrival || units_[unit].arrival->done();
}

void Partition::drop(Id unit, Stream& stream) {
  if (resident(unit)) return;
  --units_[unit].fetches;
  free_if_unused(unit, stream);
}

void Partition::pin(Id unit, Stream& stream) {
  ++units_[unit].pins;
  await(unit, stream);
}

void Partition::unpin(Id unit, Stream& stream) {
  if (units_[unit].pins == 0) return;
  --units_[unit].pins;
  free_if_unused(unit, stream);
}

void Partition::unpin_all(Stream& stream) {
  for (Id unit = 0; unit < units_.size(); ++unit) {
    if (std::exchange(units_[unit].pins, 0) > 0) free_if_unused(unit, stream);
  }
}

void Partition::free_if_unused(Id unit, Stream& stream) {
  if (present(unit)) return;
  await(unit, stream);  // A prefetched unit that was never used may still be arriving.
  const EventPtr done = record_event(comm_.device(), stream);
  for (const Id part : model_.units()[unit].parts) let_go(part, done);
  units_[unit] = {};
  gather_stream_.track_use(stream);
}

void Partition::acquire(Id part, Stream& stream) {
  const std::size_t bytes = part_bytes(part);
  if (bytes == 0) return;
  if (memory_.acquire != nullptr) acquired_[part] = acquire_from(memory_, store_, part, bytes);
  wholes_[part] = memory_.acquire != nullptr ? acquired_[part].data() : pool_.take(part, stream);
  gathered_.add(bytes);
}

void Partition::let_go(Id part, const EventPtr& done) {
  std::byte* data = std::exchange(wholes_[part], nullptr);
  if (data == nullptr) return;
  gathered_.subtract(part_bytes(part));
  if (memory_.acquire == nullptr) pool_.give(data, done);
  acquired_[part] = {};
}

std::size_t Partition::all_gather(std::span<const Id> parts, const Label& label, Stream& copies,
                                  Stream& gathers) {
  Device& device = comm_.device();
  std::vector<Collective> group;
  std::size_t sent = 0;
  for (const Id part : parts) {
    const DType type = model_.parts()[part].type;
    const std::size_t count = map().shard_size(part);
    if (count == 0) continue;
    std::byte* source = own_stretch(part);
    if (store_.derived(part)) {
      store_.derive(part, source, gathers);
    } else if (read_ahead_ && !weights_.on_disk(part).empty()) {
      read_ahead_->copy(part, source, copies);
    } else if (!plan_.weights.parts[part].device.offset) {
      // It is on the host, or only this rank may store it. In a window, ranks must send alike.
      const StreamRange range(copies, "copy", label.subject);
      device.copy(weights_.at(part, 0), source, count * size_of(type), copies);
    } else {
      source = weights_.at(part, 0);
    }
    group.push_back({.kind = CollectiveKind::all_gather,
                     .send = source,
                     .recv = wholes_[part],
                     .count = count,
                     .type = type,
                     .teams = store_.sharding().within});
    sent += map().sent_size(part) * size_of(type);
  }
  if (group.empty()) return 0;
  if (&copies != &gathers) gathers.wait(*record_event(device, copies));
  const StreamRange range(gathers, "gather", label.subject);
  comm_.submit(group, gathers, label);
  return sent;
}

Footprint Partition::footprint() const {
  const std::size_t lent = memory_.acquire == nullptr ? 0 : gathered_.in_use();
  const std::size_t planned = std::min(lent, plan_.gathered_bytes);
  const std::size_t spill = pool_.spill_bytes() + lent - planned + weights_.attached_bytes();
  return plan_.weights.footprint() +
         Footprint{{pool_.planned_bytes() + planned, plan_.read_ahead.bytes()}, 0, spill};
}

Counters Partition::counters() const {
  return {counter("parameter_bytes", footprint().state),
          counter("gathered_bytes", gathered_.in_use()),
          counter("gathered_bytes_peak", gathered_.peak()),
          counter("gathers", gathers_),
          counter("gather_bytes_sent", gather_bytes_sent_),
          counter("publish_bytes_sent", publish_bytes_sent_)};
}

}  // namespace sw
