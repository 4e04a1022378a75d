// A caller with two update rules beside AdamW, which is held against one unsharded process.
#pragma once

#include <array>
#include <deque>
#include <optional>

#include "conformance/models.hpp"

namespace sw::test {

// Each is a rule's number and that of its group. Lion also has the next group, at another rate.
// The mirror moves each weight by the momentum at the tensor's other end, scaled by the norms of
// both, so it is wrong on anything less than a whole tensor.
enum : int { kAdamW, kMirror, kLion, kSlowLion };

// Tensors of every rule, among them empty ones and ones of fewer elements than there are ranks.
// The mirror's take several rounds. Most of Lion's have the first type, and the mirror's the
// second.
Net mixed_net(sw_dtype lions = SW_FLOAT32, sw_dtype mirrors = SW_BFLOAT16);
// As `describe`. Both rules keep a "momentum", and "visits" in an integer type of their own.
Owned<sw_model> describe_with_rules(const Net& net);

// A stretch of one tensor, in host memory.
struct Stretch {
  int tensor = 0;
  int group = 0;
  int64_t begin = 0;
  int64_t step = 0;
  Floats weights{}, gradient{}, momentum{};
  std::vector<int64_t> visits{};
};

struct UpdateOptions {
  sw_update_scope scope = SW_UPDATE_USED;
  std::optional<double> scale{};
};

class RuleTrainer {
 public:
  RuleTrainer(const Rank& rank, Net net, const sw_optimizer_config& config);

  [[nodiscard]] sw_optimizer* get() const { return optimizer_.get(); }
  [[nodiscard]] sw_stream* stream() const { return stream_.get(); }
  [[nodiscard]] sw_partition* partition() const { return partition_of(get()); }
  [[nodiscard]] sw_reducer* reducer() const { return reducer_of(get()); }
  [[nodiscard]] int64_t counter(const char* key) const { return counter_of(get(), key); }
  [[nodiscard]] double loss_scale() const { return loss_scale_of(get()); }
  void destroy_optimizer() { optimizer_.reset(); }

  // A forward and a backward pass. The last rank's gradient of `overflows` ends with an infinity.
  void backward(const std::function<bool(int rank, int tensor)>& gives = {}, int overflows = -1,
                sw_sync sync = SW_SYNC_DEFAULT);
  // One rule's whole update, here and, unless it is skipped, in the reference.
  sw_step_result update(int rule, const UpdateOptions& options = {});
  void step(const std::array<int, 3>& order = {kAdamW, kMirror, kLion});
  // Sets every weight of a resident or gathered tensor in place, and tells only the reference.
  void overwrite(int tensor, float value);

  // Hands `work` the pieces of an update that has begun, in at most `most` batches, and returns how
  // many there were. It waits for the stream only to read the device's tier.
  int visit(const std::function<void(Stretch&)>& work, int most = 1000);

  [[nodiscard]] Floats weights(int tensor) const;
  // This rank's share of a state, by the element's index, from both tiers.
  [[nodiscard]] std::vector<std::pair<int64_t, double>> state(int tensor, const char* name) const;
  [[nodiscard]] double gradient_norm(int tensor) const;  // The reference's.
  void expect_reference() const;
  [[nodiscard]] std::size_t bits() const;

 private:
  struct Tensor : Stretch {
    Floats squares{};
    std::vector<double> sum{};  // The gradient, without the loss scale. Empty while there is none.
  };

  void follow(Tensor& tensor, double scale, sw_update_scope scope);
  template <class T>
  std::vector<T> fetch(const void* data, int64_t count, sw_tier tier) const;
  template <class T>
  void store(const std::vector<T>& values, void* data, sw_tier tier);

  Rank rank_;
  Net net_;
  sw_optimizer_config config_;
  std::vector<int64_t> offsets_;
  std::vector<Tensor> reference_;
  int passes_ = 0;
  std::optional<double> norm_;  // Of the step that is under way.
  std::deque<std::string> on_their_way_;
  DeviceArray<float> gradients_;
  DeviceArray<float> seen_;
  Owned<sw_stream> stream_;
  Owned<sw_optimizer> optimizer_{nullptr, sw_optimizer_destroy};
};

}  // namespace sw::test
