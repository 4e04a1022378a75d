#pragma once

#include "reduce/schedule.hpp"
#include "reduce/whole_gradient.hpp"

namespace sw {

// Takes the caller's gradients in. Each goes to `open`, for its unit's bucket, unless the unit has
// closed or the bucket can't hold it exactly. Then it goes to `late`.
class Intake {
 public:
  Intake(const ShardStore& store, const PassState& pass, const Schedule& schedule, Pool& pool,
         WholeGradients::Source source);

  // Refuses a gradient that the caller must not give now. It may have no data yet.
  void check(Id tensor, DType type) const;
  void check(const Gradient& gradient) const;

  // These take what was checked. With `closing`, the pass sends units as they close.
  void add(std::span<const Gradient> gradients, bool closing, Stream& stream);
  std::byte* lend(Id tensor, DType type, bool closing, Stream& stream);
  // Takes back what was lent for the unit, or for all units, and never added.
  void recall(std::optional<Id> unit, Stream& stream);

  // The part is about to be sent, though the caller may still be writing into it. That happens when
  // this rank has had to follow others past the unit. Their gradients then come late.
  void spare_loans(Id part, Stream& stream);

  [[nodiscard]] bool has_late() const { return !late_.empty(); }
  WholeGradients& open() { return open_; }
  WholeGradients& late() { return late_; }

 private:
  struct Loan {
    std::byte* data = nullptr;
    DType type = DType::float32;
    bool in_place = false;  // Otherwise it is spill.
  };

  WholeGradients& destination(Id tensor, DType type, bool closing);

  Device& device_;
  const Model& model_;
  const PassState& pass_;
  const Schedule& schedule_;
  Pool& pool_;
  WholeGradients open_;
  WholeGradients late_;
  std::map<Id, Loan> loans_;  // By tensor.
  std::map<Id, const void*> recalled_;
  std::vector<std::byte*> spared_;  // What parts were moved out of, until the pass ends.
};

}  // namespace sw
