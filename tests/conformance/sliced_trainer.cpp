#include "conformance/sliced_trainer.hpp"

#include <cmath>

namespace sw::test {
namespace {

constexpr double kSlicedRate = 0.01;

bool is_replicated(int tensor) { return tensor % 2 == 1; }

}  // namespace

SliceOfJob::SliceOfJob(const Rank& job, int slice_count)
    : all(job), count(slice_count), index(job.rank % slice_count) {
  sw_comm* child = nullptr;
  ok(sw_comm_split(job.comm, index, job.rank, &child));
  comm.reset(child);
  own = {child, job.rank / count, job.size / count};
}

sw_optimizer_config SliceOfJob::join(sw_optimizer_config config) const {
  config.all_slices = all.comm;
  config.slice = index;
  return config;
}

// The tensor of one element is in the last slice alone.
Net SlicedTrainer::uncut_net(sw_dtype dtype) {
  return {{{0, 9001, dtype},
           {0, 4500, dtype},
           {1, 1},
           {1, 7, dtype, 1},
           {1, 333, dtype, 1},
           {2, 65, dtype, SW_FROZEN},
           {2, 130, dtype}}};
}

SlicedTrainer::SlicedTrainer(const SliceOfJob& slice, const sw_optimizer_config& config, Net uncut,
                             std::optional<int32_t> rule_flags)
    : slice_(slice),
      uncut_(std::move(uncut)),
      net_(uncut_),
      reference_(uncut_, config, slice.own.size),
      stream_(make_stream(slice.own.comm)) {
  sw_model* made = nullptr;
  ok(sw_model_create(SW_AUTO, &made));
  const Owned<sw_model> model(made, sw_model_destroy);
  const int32_t ruled = 1;
  if (rule_flags) ok(sw_model_add_rule(made, "descent", *rule_flags, &ruled, 1, &rule_));
  int32_t id = 0;
  for (int unit = 0; unit < net_.units(); ++unit) ok(sw_model_add_unit(made, "layer", 0, &id));
  for (int tensor = 0; tensor < net_.size(); ++tensor) {
    TensorDef& def = net_.tensors[tensor];
    begins_.push_back(is_replicated(tensor) ? 0 : def.count * slice.index / slice.count);
    if (!is_replicated(tensor)) {
      def.count = def.count * (slice.index + 1) / slice.count - begins_.back();
    }
    const std::string name = std::string("t").append(std::to_string(tensor));
    ok(sw_model_add_tensor(made, def.unit, name.c_str(), def.dtype, &def.count, 1, def.group, &id));
    if (is_replicated(tensor)) ok(sw_model_mark_replicated(made, id));
  }
  const sw_optimizer_config joined = slice.join(config);
  sw_optimizer* optimizer = nullptr;
  ok(sw_optimizer_create(slice.own.comm, made, &joined, &optimizer));
  optimizer_.reset(optimizer);
  for (int tensor = 0; tensor < net_.size(); ++tensor) {
    const Floats start = initial_weights(tensor, uncut_.at(tensor).count);
    ok(sw_partition_write(partition(), tensor, 0, net_.at(tensor).count,
                          start.data() + begins_[tensor], SW_FLOAT32, nullptr));
  }
  const sw_group_settings settings = settings_for(kSlicedRate, rule_flags ? 0 : 0.1);
  for (const int group : {0, 1}) {
    ok(sw_optimizer_set_group(optimizer, group, &settings));
    reference_.set_group(group, settings);
  }
}

void SlicedTrainer::backward(const Tamper& tamper) {
  const std::vector<int64_t> offsets = uncut_.offsets();
  const std::vector<int64_t> places = net_.offsets();
  Floats values(places.back());
  std::vector<int> given;
  for (int tensor = 0; tensor < net_.size(); ++tensor) {
    if (net_.at(tensor).group == SW_FROZEN) continue;
    Floats gradient = weights(tensor);
    int64_t at = offsets[tensor] + begins_[tensor];
    for (float& value : gradient)
      value = 2 * value + gradient_noise(slice_.own.rank, passes_, at++);
    if (tamper) tamper(tensor, gradient);
    std::ranges::copy(gradient, values.begin() + places[tensor]);
    if (!gradient.empty()) given.push_back(tensor);
  }
  const DeviceArray<float> gradients(slice_.own.comm, values);
  ok(sw_optimizer_begin_pass(get(), SW_PASS_BACKWARD, SW_SYNC_DEFAULT, stream_.get()));
  for (const int tensor : given) {
    ok(sw_optimizer_add_gradient(get(), tensor, gradients.data() + places[tensor], SW_FLOAT32,
                                 stream_.get()));
  }
  ok(sw_optimizer_end_pass(get(), stream_.get()));
  ok(sw_stream_synchronize(stream_.get()));
  if (tamper) return;
  reference_.accumulate(passes_++,
                        [&](int, int tensor) { return net_.at(tensor).group != SW_FROZEN; });
}

double SlicedTrainer::expected_step() { return reference_.step(loss_scale()); }

sw_status SlicedTrainer::try_step(sw_step_result* result) const {
  const sw_status status = sw_optimizer_step(get(), result, sizeof *result, stream_.get());
  return status == SW_OK ? sw_stream_synchronize(stream_.get()) : status;
}

sw_step_result SlicedTrainer::step_of_rule() const {
  sw_step_result result{};
  ok(sw_optimizer_begin_update(get(), rule_, nullptr, &result, sizeof result, stream_.get()));
  for (int32_t pieces = 1; pieces > 0;) {
    ok(sw_optimizer_next_batch(get(), &pieces, stream_.get()));
    ok(sw_stream_synchronize(stream_.get()));
    for (int32_t i = 0; i < pieces; ++i) {
      sw_piece piece;
      ok(sw_optimizer_get_piece(get(), i, &piece, sizeof piece));
      Floats values = read_floats(slice_.own.comm, piece.weights, piece.count);
      const Floats gradient = read_floats(slice_.own.comm, piece.gradient, piece.count);
      for (int64_t at = 0; at < piece.count; ++at) values[at] -= float{kSlicedRate} * gradient[at];
      ok(sw_copy(slice_.own.comm, values.data(), piece.weights, 4 * piece.count, nullptr));
    }
  }
  ok(sw_optimizer_end_update(get(), stream_.get()));
  return result;
}

void SlicedTrainer::train(int steps) {
  for (int step = 0; step < steps; ++step) {
    backward();
    const double norm = expected_step();
    if (rule_ != 0) {
      EXPECT_NEAR(step_of_rule().grad_norm, norm, norm * 1e-5);
    }
    sw_step_result result{};
    ok(try_step(&result));
    EXPECT_EQ(result.skipped, 0);
    EXPECT_NEAR(result.grad_norm, norm, norm * 1e-5);
  }
}

double SlicedTrainer::next_norm_of(int tensor) const {
  if (uncut_.at(tensor).group == SW_FROZEN) return 0;
  int64_t at = uncut_.offsets()[tensor];
  double squares = 0;
  for (const double weight : reference_.weights(tensor)) {
    double mean = 2 * weight;
    for (int rank = 0; rank < slice_.own.size; ++rank) {
      mean += double{gradient_noise(rank, passes_, at)} / slice_.own.size;
    }
    squares += mean * mean;
    ++at;
  }
  return std::sqrt(squares);
}

Floats SlicedTrainer::weights(int tensor) const {
  ok(sw_stream_synchronize(stream_.get()));
  return read_tensor(partition(), net_, tensor);
}

std::vector<Floats> SlicedTrainer::all_weights() const {
  std::vector<Floats> all;
  for (int tensor = 0; tensor < net_.size(); ++tensor) all.push_back(weights(tensor));
  return all;
}

void SlicedTrainer::expect_reference() const {
  for (int tensor = 0; tensor < net_.size(); ++tensor) {
    const double tolerance = net_.at(tensor).dtype == SW_FLOAT32 ? 2e-7 : 1e-3;
    const double* expected = reference_.weights(tensor).data() + begins_[tensor];
    int wrong = 0;
    for (const float weight : weights(tensor)) {
      wrong += std::abs(weight - *expected++) <= tolerance ? 0 : 1;
    }
    EXPECT_EQ(wrong, 0) << "tensor " << tensor << " in slice " << slice_.index;
  }
}

}  // namespace sw::test
