#pragma once

#include "partition/pool.hpp"
#include "shard/store.hpp"

namespace sw {

// One tensor's whole gradient, in device memory.
struct Gradient {
  Id tensor = 0;
  const void* data = nullptr;
  DType type = DType::float32;
};

// This rank's gradients of each part, on their way to a reduction. A part has memory only from its
// first gradient until it is sent, and that memory is never cleared ahead of use.
class WholeGradients {
 public:
  enum class Source { homes, ring, spill };

  WholeGradients(const ShardStore& store, Pool& pool, Source source);

  // Narrow parts keep gradients in the part's own type, and so can't add them up. Others keep fp32
  // sums. It may change only while no part is held.
  void set_narrow(bool narrow) { narrow_ = narrow; }
  [[nodiscard]] DType type_of(Id part) const {
    return narrow_ ? model_.parts()[part].type : DType::float32;
  }
  // Whether the gradient can be kept here without rounding.
  [[nodiscard]] bool accepts(Id tensor, DType type) const;
  // Whether the tensor's place takes the gradient as it is.
  [[nodiscard]] bool takes_as_is(Id tensor, DType type) const;
  // Whether the parts hold only values of their own types.
  [[nodiscard]] bool exact_in_own_types() const;

  std::byte* place(Id tensor, Stream& stream);
  // Counts the gradient as added, and returns the work that does so.
  Conversion add(const Gradient& gradient, Stream& stream);
  // Zeroes the padding and the tensors that got no gradient, and returns the padded part.
  std::byte* complete(Id part, Stream& stream);
  // Moves a part that is held to spill, and returns its old memory for the caller to give back.
  std::byte* move_out(Id part, Stream& stream);
  // Empties the part. Its memory is reused after `done`.
  void retire(Id part, const EventPtr& done);
  // Has the next bucket fill the ring's other end.
  void turn() { end_ = other(end_); }

  [[nodiscard]] bool holds(Id part) const { return parts_[part].memory != nullptr; }
  [[nodiscard]] bool empty() const { return held_ == 0; }

 private:
  struct Part {
    std::byte* memory = nullptr;
    bool exact = true;
  };

  std::byte* memory_of(Id part, Stream& stream);

  Communicator& comm_;
  const Model& model_;
  const ShardMap& map_;
  Pool& pool_;
  Source source_;
  bool narrow_ = false;
  Pool::End end_ = Pool::End::low;
  std::vector<Part> parts_;
  std::size_t held_ = 0;
  std::vector<bool> written_;  // For each tensor.
};

}  // namespace sw
