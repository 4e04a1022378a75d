#include "reduce/whole_gradient.hpp"

#include "staging/transfer.hpp"

namespace sw {

WholeGradients::WholeGradients(const ShardStore& store, Pool& pool, Source source)
    : comm_(store.comm()),
      model_(store.model()),
      map_(store.map()),
      pool_(pool),
      source_(source),
      parts_(model_.parts().size()),
      written_(model_.tensors().size()) {}

bool WholeGradients::accepts(Id tensor, DType type) const {
  return type_of(model_.tensors()[tensor].part) == DType::float32 || takes_as_is(tensor, type);
}

bool WholeGradients::takes_as_is(Id tensor, DType type) const {
  return !written_[tensor] && type == type_of(model_.tensors()[tensor].part);
}

bool WholeGradients::exact_in_own_types() const {
  return std::ranges::all_of(parts_, &Part::exact);
}

std::byte* WholeGradients::place(Id tensor, Stream& stream) {
  const TensorSpec& spec = model_.tensors()[tensor];
  return element(memory_of(spec.part, stream), type_of(spec.part), spec.place.begin);
}

Conversion WholeGradients::add(const Gradient& gradient, Stream& stream) {
  const TensorSpec& spec = model_.tensors()[gradient.tensor];
  const bool adds = written_[gradient.tensor];
  written_[gradient.tensor] = true;
  if (spec.type != DType::float32 && (adds || gradient.type != spec.type)) {
    parts_[spec.part].exact = false;
  }
  return {gradient.data,      gradient.type, place(gradient.tensor, stream),
          type_of(spec.part), spec.count(),  adds};
}

std::byte* WholeGradients::complete(Id part, Stream& stream) {
  std::byte* whole = memory_of(part, stream);
  const DType type = type_of(part);
  std::size_t filled = 0;
  const auto zero_up_to = [&](std::size_t end) {
    if (end == filled) return;
    comm_.device().zero(element(whole, type, filled), (end - filled) * size_of(type), stream);
  };
  for (const Id tensor : model_.parts()[part].tensors) {
    if (!written_[tensor]) continue;
    const Range place = model_.tensors()[tensor].place;
    zero_up_to(place.begin);
    filled = place.end;
  }
  zero_up_to(map_.padded_size(part));
  return whole;
}

std::byte* WholeGradients::move_out(Id part, Stream& stream) {
  const std::size_t bytes = map_.padded_size(part) * size_of(type_of(part));
  std::byte* old = std::exchange(parts_[part].memory, pool_.take_spill(bytes, stream));
  comm_.device().copy(old, parts_[part].memory, bytes, stream);
  return old;
}

void WholeGradients::retire(Id part, const EventPtr& done) {
  if (!holds(part)) return;
  --held_;
  pool_.give(std::exchange(parts_[part], {}).memory, done);
  for (const Id tensor : model_.parts()[part].tensors) written_[tensor] = false;
}

std::byte* WholeGradients::memory_of(Id part, Stream& stream) {
  std::byte*& memory = parts_[part].memory;
  if (memory != nullptr) return memory;
  ++held_;
  const std::size_t bytes = map_.padded_size(part) * size_of(type_of(part));
  if (source_ == Source::homes) return memory = pool_.take(part, stream);
  if (source_ == Source::spill) return memory = pool_.take_spill(bytes, stream);
  // An outer unit outlasts the bucket that is filling, so behind that one it would leave a gap.
  const bool outer = model_.units()[model_.parts()[part].unit].outer;
  return memory = pool_.take_at(outer ? other(end_) : end_, bytes, stream);
}

}  // namespace sw
