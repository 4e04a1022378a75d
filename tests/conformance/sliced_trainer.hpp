// One rank of a tensor-parallel job, which is held against the reference for the uncut model.
#pragma once

#include <optional>

#include "conformance/reference.hpp"

namespace sw::test {

// The ranks of one slice, of which the job's rank r is in slice r % count.
struct SliceOfJob {
  SliceOfJob(const Rank& job, int slice_count);

  Rank all;
  int count;
  int index;
  Owned<sw_comm> comm{nullptr, sw_comm_destroy};
  Rank own{};

  // `config`, for this slice.
  [[nodiscard]] sw_optimizer_config join(sw_optimizer_config config) const;
};

// Tensors of odd numbers are replicated, and the others are cut unevenly. Group 1 may have a rule
// of the caller's, which is plain SGD.
class SlicedTrainer {
 public:
  // May change the gradient that this rank is about to give. One that it empties is not given.
  using Tamper = std::function<void(int tensor, Floats& gradient)>;

  static Net uncut_net(sw_dtype dtype = SW_FLOAT32);
  SlicedTrainer(const SliceOfJob& slice, const sw_optimizer_config& config, Net uncut = uncut_net(),
                std::optional<int32_t> rule_flags = {});

  [[nodiscard]] sw_optimizer* get() const { return optimizer_.get(); }
  [[nodiscard]] sw_partition* partition() const { return partition_of(get()); }
  [[nodiscard]] sw_reducer* reducer() const { return reducer_of(get()); }
  [[nodiscard]] double loss_scale() const { return loss_scale_of(get()); }

  // A backward pass, which the reference follows unless it is tampered with.
  void backward(const Tamper& tamper = {});
  // The reference's step, which returns its norm.
  double expected_step();
  sw_status try_step(sw_step_result* result = nullptr) const;
  sw_step_result step_of_rule() const;
  // Whole steps, whose norms are checked.
  void train(int steps);

  // The uncut tensor's gradient in the next pass, averaged over the ranks of a slice.
  [[nodiscard]] double next_norm_of(int tensor) const;
  [[nodiscard]] Floats weights(int tensor) const;
  [[nodiscard]] std::vector<Floats> all_weights() const;
  void expect_reference() const;

 private:
  const SliceOfJob& slice_;
  Net uncut_;
  Net net_;
  std::vector<int64_t> begins_;  // Of this slice's elements, in each uncut tensor.
  Reference reference_;
  int passes_ = 0;
  int32_t rule_ = 0;
  Owned<sw_stream> stream_;
  Owned<sw_optimizer> optimizer_{nullptr, sw_optimizer_destroy};
};

}  // namespace sw::test
