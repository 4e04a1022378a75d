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

void WholeGradients::add(Id tensor, const void* gradient, DType type, Stream& stream) {
  const TensorSpec& spec = model_.tensors()[tensor];
  std::byte* sum = element(memory_of(spec.part, stream), DType::float32, spec.place.begin);
  comm_.device().convert({gradient, type, sum, DType::float32, spec.count(), written_[tensor]},
                         stream);
  written_[tensor] = true;
}

std::byte* WholeGradients::complete(Id part, Stream& stream) {
  std::byte* whole = memory_of(part, stream);
  std::size_t filled = 0;
  const auto zero_up_to = [&](std::size_t end) {
    if (end == filled) return;
    comm_.device().zero(element(whole, DType::float32, filled), (end - filled) * sizeof(float),
                        stream);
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

void WholeGradients::retire(Id part, const EventPtr& done) {
  if (!holds(part)) return;
  pool_.give(std::exchange(parts_[part], nullptr), done);
  for (const Id tensor : model_.parts()[part].tensors) written_[tensor] = false;
}

std::byte* WholeGradients::memory_of(Id part, Stream& stream) {
  if (!holds(part)) {
    parts_[part] =
        source_ == Source::planned ? pool_.take(part, stream) : pool_.take_spill(part, stream);
  }
  return parts_[part];
}

}  // namespace sw
