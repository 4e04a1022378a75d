#include "conformance/trainer.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace sw::test {
namespace {

Floats noise_table(int rank, int64_t count) {
  Floats table(count * kNoiseCycle);
  for (int64_t i = 0; i < count * kNoiseCycle; ++i) {
    table[i] = gradient_noise(rank, static_cast<int>(i / count), i % count);
  }
  return table;
}

bool gives(const Habits& habits, const Net& net, int rank, int tensor) {
  return net.at(tensor).group != SW_FROZEN && (!habits.gives || habits.gives(rank, tensor));
}

void pause(const Habits& habits) {
  if (habits.between_calls) habits.between_calls();
}

}  // namespace

Trainer::Trainer(const Rank& rank, Net net, const sw_optimizer_config& config)
    : rank_(rank),
      net_(std::move(net)),
      config_(config),
      offsets_(net_.offsets()),
      reference_(net_, config, rank.size),
      seen_(rank.comm, Floats(offsets_.back())),
      noise_(rank.comm, noise_table(rank.rank, offsets_.back())),
      stream_(make_stream(rank.comm)) {
  sw_optimizer* optimizer = nullptr;
  ok(sw_optimizer_create(rank.comm, describe(net_).get(), &config, &optimizer));
  optimizer_.reset(optimizer);
  write_initial_weights(partition(), net_);
  int groups = 0;
  for (const TensorDef& tensor : net_.tensors) {
    for (; groups <= tensor.group; ++groups) set_group(groups, settings_for(0.01, 0.1));
  }
}

void Trainer::set_group(int group, const sw_group_settings& settings) {
  ok(sw_optimizer_set_group(get(), group, &settings));
  reference_.set_group(group, settings);
}

void Trainer::forward(sw_pass pass, const std::vector<int>& units, const Habits& habits) {
  ok(sw_optimizer_begin_pass(get(), pass, SW_SYNC_DEFAULT, stream()));
  for (const int unit : units) {
    ok(sw_optimizer_enter(get(), unit, stream()));
    for (int tensor = 0; tensor < net_.size(); ++tensor) {
      const TensorDef& def = net_.at(tensor);
      if (def.unit != unit) continue;
      void* whole = nullptr;
      ok(sw_partition_data(partition(), tensor, &whole));
      ok(sw_copy(rank_.comm, whole, seen_.data() + offsets_[tensor],
                 def.count * width_of(def.dtype), stream()));
    }
    pause(habits);
    if (unit != 0 || !net_.outer) ok(sw_optimizer_leave(get(), unit, stream()));
  }
  ok(sw_optimizer_end_pass(get(), stream()));
}

void Trainer::evaluate(const std::vector<int>& units, sw_pass pass) { forward(pass, units, {}); }

void Trainer::backward_unit(int unit, const Habits& habits) {
  std::vector<int> tensors;
  for (int tensor = 0; tensor < net_.size(); ++tensor) {
    if (net_.at(tensor).unit == unit && gives(habits, net_, rank_.rank, tensor))
      tensors.push_back(tensor);
  }
  if (rank_.rank % 2 == 1) std::ranges::reverse(tensors);
  const auto add_noise = [&](bool late) {
    for (const int tensor : tensors) {
      if (late != (habits.late && habits.late(rank_.rank, tensor))) continue;
      const float* values =
          noise_.data() + passes_ % kNoiseCycle * offsets_.back() + offsets_[tensor];
      ok(sw_optimizer_add_gradient(get(), tensor, values, SW_FLOAT32, stream()));
    }
  };
  for (const int tensor : tensors) {
    const sw_dtype dtype = net_.at(tensor).dtype;
    void* whole = nullptr;
    ok(sw_partition_data(partition(), tensor, &whole));
    ok(sw_optimizer_add_gradient(get(), tensor, seen_.data() + offsets_[tensor], dtype, stream()));
    ok(sw_optimizer_add_gradient(get(), tensor, whole, dtype, stream()));
  }
  add_noise(false);
  pause(habits);
  ok(sw_optimizer_leave(get(), unit, stream()));
  add_noise(true);
}

void Trainer::accumulate(const Habits& habits) {
  std::vector<int> units(net_.units());
  std::iota(units.begin(), units.end(), 0);
  forward(SW_PASS_FORWARD, units, habits);
  ok(sw_optimizer_begin_pass(get(), SW_PASS_BACKWARD, habits.sync, stream()));
  if (net_.outer) ok(sw_optimizer_enter(get(), 0, stream()));
  for (int unit = net_.units() - 1; unit >= 0; --unit) {
    if (unit != 0 || !net_.outer) ok(sw_optimizer_enter(get(), unit, stream()));
    backward_unit(unit, habits);
  }
  ok(sw_optimizer_end_pass(get(), stream()));

  reference_.accumulate(passes_++,
                        [&](int rank, int tensor) { return gives(habits, net_, rank, tensor); });
}

void Trainer::give(const std::vector<std::pair<int, Floats>>& gradients, sw_sync sync) {
  followed_ = false;
  ok(sw_optimizer_begin_pass(get(), SW_PASS_BACKWARD, sync, stream()));
  for (const auto& [tensor, values] : gradients) {
    float* place = seen_.data() + offsets_[tensor];
    ok(sw_copy(rank_.comm, values.data(), place, net_.at(tensor).count * 4, stream()));
    ok(sw_optimizer_add_gradient(get(), tensor, place, SW_FLOAT32, stream()));
  }
  ok(sw_optimizer_end_pass(get(), stream()));
  ok(sw_stream_synchronize(stream()));
}

sw_step_result Trainer::step() {
  double loss_scale = 0;
  ok(sw_optimizer_loss_scale(get(), &loss_scale));
  const double norm = reference_.step(loss_scale);
  sw_step_result result{};
  ok(sw_optimizer_step(get(), &result, sizeof result, stream()));
  if (followed_) {
    EXPECT_EQ(result.skipped, 0);
    EXPECT_NEAR(result.grad_norm, norm, norm * (config_.reduce_dtype == SW_FLOAT32 ? 1e-4 : 1e-2));
  }
  return result;
}

void Trainer::train(int steps, int passes, const Habits& habits) {
  for (int i = 0; i < steps; ++i) {
    for (int pass = 0; pass < passes; ++pass) accumulate(habits);
    step();
  }
}

Floats Trainer::weights(int tensor) const {
  ok(sw_stream_synchronize(stream()));
  return read_tensor(partition(), net_, tensor);
}

Floats Trainer::state(int tensor, sw_state kind) const {
  sw_tensor_info info{};
  ok(sw_partition_tensor_info(partition(), tensor, &info, sizeof info));
  Floats values(info.shard_count);
  ok(sw_optimizer_read_state(get(), tensor, kind, values.data(), nullptr, stream()));
  return values;
}

int64_t Trainer::steps_of(int tensor) const {
  int64_t steps = 0;
  ok(sw_optimizer_read_state(get(), tensor, SW_STATE_MASTER, nullptr, &steps, stream()));
  return steps;
}

std::string Trainer::bits() const {
  std::string all;
  const auto append = [&](const Floats& values) {
    if (!values.empty())
      all.append(reinterpret_cast<const char*>(values.data()), values.size() * 4);
  };
  for (int tensor = 0; tensor < net_.size(); ++tensor) {
    append(weights(tensor));
    if (net_.at(tensor).group != SW_FROZEN) append(state(tensor, SW_STATE_MASTER));
  }
  return std::to_string(std::hash<std::string>{}(all));
}

void Trainer::expect_reference() const {
  for (int tensor = 0; tensor < net_.size(); ++tensor) {
    const TensorDef& def = net_.at(tensor);
    const std::vector<double>& expected = reference_.weights(tensor);
    const Floats whole = weights(tensor);
    // A master weight beside a rounding boundary gives another 16-bit weight, so another gradient.
    const bool exact = def.dtype == SW_FLOAT32 && config_.reduce_dtype == SW_FLOAT32;
    const double tolerance = exact ? 2e-6 : 3e-4;
    const double spacing = def.dtype == SW_FLOAT32    ? 0
                           : def.dtype == SW_BFLOAT16 ? 0x1p-8
                                                      : 0x1p-11;
    int wrong = 0;
    for (int64_t i = 0; i < def.count; ++i) {
      wrong +=
          std::abs(whole[i] - expected[i]) <= tolerance + spacing * std::abs(expected[i]) ? 0 : 1;
    }
    if (def.group != SW_FROZEN) {
      sw_tensor_info info{};
      ok(sw_partition_tensor_info(partition(), tensor, &info, sizeof info));
      const Floats master = state(tensor, SW_STATE_MASTER);
      for (int64_t i = 0; i < info.shard_count; ++i) {
        const int64_t at = info.shard_begin + i;
        const bool near = std::abs(master[i] - expected[at]) <= tolerance;
        wrong += near && whole[at] == round_to(def.dtype, master[i]) ? 0 : 1;
      }
    }
    EXPECT_EQ(wrong, 0) << "tensor " << tensor << " at stage " << config_.stage
                        << ", W = " << rank_.size << ", ratio " << config_.offload_ratio;
    EXPECT_EQ(steps_of(tensor), reference_.steps(tensor)) << "tensor " << tensor;
  }
}

}  // namespace sw::test
