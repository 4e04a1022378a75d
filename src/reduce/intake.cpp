#include "reduce/intake.hpp"

#include <set>

namespace sw {

Intake::Intake(const ShardStore& store, const PassState& pass, const Schedule& schedule, Pool& pool,
               WholeGradients::Source source)
    : device_(store.comm().device()),
      model_(store.model()),
      pass_(pass),
      schedule_(schedule),
      pool_(pool),
      open_(store, pool, source),
      late_(store, pool, WholeGradients::Source::spill) {}

void Intake::check(Id tensor, DType type) const {
  const TensorSpec& spec = model_.tensor(tensor);
  require(spec.trained(), "tensor \"", spec.name, "\" is frozen and takes no gradient");
  require(is_trainable(type), "the gradient of \"", spec.name, "\" is ", name_of(type),
          ", but must be float32, float16 or bfloat16");
  require_state(pass_.current(Track::gradients) == Pass::backward, "the gradient of \"", spec.name,
                "\" comes outside a backward pass");
}

void Intake::check(const Gradient& gradient) const {
  check(gradient.tensor, gradient.type);
  const TensorSpec& spec = model_.tensors()[gradient.tensor];
  if (spec.count() == 0) return;
  require(gradient.data != nullptr, "the gradient of \"", spec.name, "\" is null");
  require(reinterpret_cast<std::uintptr_t>(gradient.data) % size_of(gradient.type) == 0,
          "the gradient of \"", spec.name, "\" is not aligned to its ", name_of(gradient.type),
          " elements");
  if (const auto loan = loans_.find(gradient.tensor); loan != loans_.end()) {
    require(loan->second.data == gradient.data && loan->second.type == gradient.type, "a ",
            name_of(loan->second.type), " buffer was lent for the next gradient of \"", spec.name,
            "\", but another is given");
    return;
  }
  const auto recalled = recalled_.find(gradient.tensor);
  require_state(recalled == recalled_.end() || recalled->second != gradient.data,
                "the buffer for the gradient of \"", spec.name,
                "\" was lent only until it was added or its unit was left");
  device_.require_reachable(gradient.data, "the gradient");
}

// Closing decides, not launching, so that this rank adds in the same order at any bucket size.
WholeGradients& Intake::destination(Id tensor, DType type, bool closing) {
  const bool closed = closing && schedule_.closed(model_.tensors()[tensor].unit);
  return closed || !open_.accepts(tensor, type) ? late_ : open_;
}

void Intake::add(std::span<const Gradient> gradients, bool closing, Stream& stream) {
  std::vector<Conversion> batch;
  std::set<const void*> targets;
  std::vector<std::byte*> spill;
  for (const Gradient& gradient : gradients) {
    if (model_.tensors()[gradient.tensor].count() == 0) continue;
    auto loan = loans_.extract(gradient.tensor);
    if (loan) recalled_[gradient.tensor] = gradient.data;
    if (loan && !loan.mapped().in_place) spill.push_back(loan.mapped().data);
    const Conversion work =
        destination(gradient.tensor, gradient.type, closing).add(gradient, stream);
    if (loan && work.destination == work.source) continue;
    if (!targets.insert(work.destination).second) {
      device_.convert_all(std::exchange(batch, {}), stream);
    }
    batch.push_back(work);
  }
  if (!batch.empty()) device_.convert_all(batch, stream);
  for (std::byte* data : spill) pool_.give(data, record_event(device_, stream));
}

std::byte* Intake::lend(Id tensor, DType type, bool closing, Stream& stream) {
  const TensorSpec& spec = model_.tensors()[tensor];
  require_state(pass_.entered(Track::gradients, spec.unit), "a buffer for the gradient of \"",
                spec.name, "\" needs its unit to be entered");
  require_state(!loans_.contains(tensor), "the last buffer for the gradient of \"", spec.name,
                "\" has not been added");
  if (spec.count() == 0) return nullptr;
  WholeGradients& sums = destination(tensor, type, closing);
  const bool in_place = sums.takes_as_is(tensor, type);
  std::byte* data = in_place ? sums.place(tensor, stream)
                             : pool_.take_spill(spec.count() * size_of(type), stream);
  loans_[tensor] = {data, type, in_place};
  return data;
}

void Intake::recall(std::optional<Id> unit, Stream& stream) {
  std::erase_if(loans_, [&](const auto& entry) {
    const auto& [tensor, loan] = entry;
    if (unit && model_.tensors()[tensor].unit != *unit) return false;
    if (!loan.in_place) pool_.give(loan.data, record_event(device_, stream));
    recalled_[tensor] = loan.data;
    return true;
  });
  if (unit) return;
  recalled_.clear();
  for (std::byte* data : std::exchange(spared_, {}))
    pool_.give(data, record_event(device_, stream));
}

void Intake::spare_loans(Id part, Stream& stream) {
  const auto lies_in_part = [&](const auto& entry) {
    return entry.second.in_place && model_.tensors()[entry.first].part == part;
  };
  if (open_.holds(part) && std::ranges::any_of(loans_, lies_in_part)) {
    spared_.push_back(open_.move_out(part, stream));
  }
}

}  // namespace sw
