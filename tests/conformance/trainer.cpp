#include "conformance/trainer.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

namespace sw::test {
namespace {

constexpr int kNoiseCycle = 4;

float unit_noise(std::uint64_t key) {
  key = (key ^ (key >> 30U)) * 0xBF58476D1CE4E5B9U;
  key = (key ^ (key >> 27U)) * 0x94D049BB133111EBU;
  return static_cast<float>(key >> 48U) / 65536;
}

// It keeps its sign and outweighs the weights, because Adam magnifies a gradient near zero.
float noise(int rank, int pass, int64_t index) {
  const float size =
      1 + unit_noise(index * 1000 + int64_t{rank} * kNoiseCycle + pass % kNoiseCycle + 1);
  return index % 3 == 0 ? -size : size;
}

int64_t width_of(sw_dtype dtype) { return dtype == SW_FLOAT32 ? 4 : 2; }

std::vector<int64_t> offsets_of(const Net& net) {
  std::vector<int64_t> offsets{0};
  for (const TensorDef& tensor : net.tensors) offsets.push_back(offsets.back() + tensor.count);
  return offsets;
}

Floats noise_table(int rank, int64_t count) {
  Floats table(count * kNoiseCycle);
  for (int64_t i = 0; i < count * kNoiseCycle; ++i) {
    table[i] = noise(rank, static_cast<int>(i / count), i % count);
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

int Net::units() const {
  int count = 0;
  for (const TensorDef& tensor : tensors) count = std::max(count, tensor.unit + 1);
  return count;
}

Net chain(const std::vector<int64_t>& counts, sw_dtype dtype) {
  Net net;
  for (const int64_t count : counts) net.tensors.push_back({net.size(), count, dtype});
  return net;
}

Net transformer(int blocks, int64_t count, sw_dtype dtype) {
  Net net{{{0, count / 2, dtype}}, true};
  for (int block = 1; block <= blocks; ++block) {
    net.tensors.push_back({block, count, dtype});
    net.tensors.push_back({block, 13, dtype});
  }
  return net;
}

Owned<sw_model> describe(const Net& net) {
  sw_model* model = nullptr;
  ok(sw_model_create(net.alignment, &model));
  Owned<sw_model> owned(model, sw_model_destroy);
  int32_t id = 0;
  for (int unit = 0; unit < net.units(); ++unit) {
    const std::string name = std::string("u").append(std::to_string(unit));
    ok(sw_model_add_unit(model, name.c_str(), net.outer && unit == 0 ? SW_UNIT_OUTER : 0, &id));
  }
  for (int tensor = 0; tensor < net.size(); ++tensor) {
    const TensorDef& def = net.at(tensor);
    const std::string name = std::string("t").append(std::to_string(tensor));
    ok(sw_model_add_tensor(model, def.unit, name.c_str(), def.dtype, &def.count, 1, def.group,
                           &id));
  }
  return owned;
}

Owned<sw_stream> make_stream(sw_comm* comm) {
  sw_stream* stream = nullptr;
  ok(sw_stream_create(comm, &stream));
  return {stream, sw_stream_destroy};
}

sw_optimizer_config config_for(int stage, double offload_ratio) {
  sw_optimizer_config config;
  ok(sw_optimizer_config_init(&config, sizeof config));
  config.stage = stage;
  config.keep_bytes = 0;
  config.offload_ratio = offload_ratio;
  return config;
}

sw_group_settings settings_for(double lr, double weight_decay) {
  sw_group_settings settings;
  ok(sw_group_settings_init(&settings, sizeof settings));
  settings.lr = lr;
  settings.weight_decay = weight_decay;
  return settings;
}

float round_to(sw_dtype dtype, float value) {
  if (dtype == SW_FLOAT32 || value == 0) return value;
  const int spacing =
      dtype == SW_BFLOAT16 ? std::ilogb(value) - 7 : std::max(std::ilogb(value), -14) - 10;
  return std::ldexp(std::nearbyint(std::ldexp(value, -spacing)), spacing);
}

Floats to_floats(const std::vector<std::uint16_t>& bits, sw_dtype dtype) {
  Floats values;
  for (const std::uint32_t word : bits) {
    const auto exponent = static_cast<int>(word >> 10U & 31U);
    const auto digits = static_cast<float>((word & 1023U) + (exponent == 0 ? 0 : 1024));
    const float half = std::ldexp(word >> 15U == 0 ? digits : -digits, std::max(exponent, 1) - 25);
    values.push_back(dtype == SW_BFLOAT16 ? std::bit_cast<float>(word << 16U) : half);
  }
  return values;
}

Floats initial_weights(int tensor, int64_t count) {
  Floats values(count);
  for (int64_t i = 0; i < count; ++i) values[i] = (unit_noise(i * 4099 + tensor + 7) - 0.5F) / 3;
  return values;
}

Floats read_floats(sw_comm* comm, const void* data, int64_t count, sw_dtype dtype) {
  Floats values(count);
  std::vector<std::uint16_t> bits(count);
  void* target = dtype == SW_FLOAT32 ? static_cast<void*>(values.data()) : bits.data();
  ok(sw_copy(comm, data, target, count * width_of(dtype), nullptr));
  return dtype == SW_FLOAT32 ? values : to_floats(bits, dtype);
}

Floats read_tensor(sw_partition* partition, const Net& net, int tensor) {
  const TensorDef& def = net.at(tensor);
  Floats values(def.count);
  std::vector<std::uint16_t> bits(def.count);
  void* target = def.dtype == SW_FLOAT32 ? static_cast<void*>(values.data()) : bits.data();
  ok(sw_partition_read(partition, tensor, target, nullptr));
  return def.dtype == SW_FLOAT32 ? values : to_floats(bits, def.dtype);
}

void write_initial_weights(sw_partition* partition, const Net& net) {
  for (int tensor = 0; tensor < net.size(); ++tensor) {
    const int64_t count = net.at(tensor).count;
    const Floats values = initial_weights(tensor, count);
    ok(sw_partition_write(partition, tensor, 0, count, values.data(), SW_FLOAT32, nullptr));
  }
}

Trainer::Trainer(const Rank& rank, Net net, const sw_optimizer_config& config)
    : rank_(rank),
      net_(std::move(net)),
      config_(config),
      offsets_(offsets_of(net_)),
      seen_(rank.comm, Floats(offsets_.back())),
      noise_(rank.comm, noise_table(rank.rank, offsets_.back())),
      stream_(make_stream(rank.comm)) {
  sw_optimizer* optimizer = nullptr;
  ok(sw_optimizer_create(rank.comm, describe(net_).get(), &config, &optimizer));
  optimizer_.reset(optimizer);
  write_initial_weights(partition(), net_);
  for (int tensor = 0; tensor < net_.size(); ++tensor) {
    const Floats start = initial_weights(tensor, net_.at(tensor).count);
    const std::vector<double> zeros(start.size());
    reference_.push_back({{start.begin(), start.end()}, zeros, zeros, zeros});
    for (auto group = static_cast<int>(groups_.size()); group <= net_.at(tensor).group; ++group) {
      set_group(group, settings_for(0.01, 0.1));
    }
  }
}

sw_partition* Trainer::partition() const {
  sw_partition* partition = nullptr;
  ok(sw_optimizer_partition(get(), &partition));
  return partition;
}

sw_reducer* Trainer::reducer() const {
  sw_reducer* reducer = nullptr;
  ok(sw_optimizer_reducer(get(), &reducer));
  return reducer;
}

int64_t Trainer::counter(const char* key) const {
  int64_t value = 0;
  ok(sw_optimizer_counter(get(), key, &value));
  return value;
}

void Trainer::set_group(int group, const sw_group_settings& settings) {
  ok(sw_optimizer_set_group(get(), group, &settings));
  groups_.resize(std::max<std::size_t>(groups_.size(), group + 1));
  groups_[group] = settings;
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

void Trainer::evaluate(const std::vector<int>& units) { forward(SW_PASS_EVALUATE, units, {}); }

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

  for (int tensor = 0; tensor < net_.size(); ++tensor) {
    Reference& ref = reference_[tensor];
    for (int rank = 0; rank < rank_.size; ++rank) {
      if (!gives(habits, net_, rank, tensor)) continue;
      ref.used = true;
      for (int64_t i = 0; i < net_.at(tensor).count; ++i) {
        const double weight = round_to(net_.at(tensor).dtype, static_cast<float>(ref.weight[i]));
        ref.gradient[i] += (2 * weight + noise(rank, passes_, offsets_[tensor] + i)) / rank_.size;
      }
    }
  }
  ++passes_;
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

double Trainer::step_reference() {
  double loss_scale = 0;
  ok(sw_optimizer_loss_scale(get(), &loss_scale));
  double squares = 0;
  for (const Reference& ref : reference_) {
    for (const double g : ref.gradient) squares += g * g;
  }
  const double norm = std::sqrt(squares) / loss_scale;
  const double clip = config_.clip_norm > 0 ? std::min(1.0, config_.clip_norm / (norm + 1e-6)) : 1;
  for (int tensor = 0; tensor < net_.size(); ++tensor) {
    Reference& ref = reference_[tensor];
    if (!std::exchange(ref.used, false)) continue;
    const sw_group_settings& s = groups_[net_.at(tensor).group];
    ++ref.steps;
    for (std::size_t i = 0; i < ref.weight.size(); ++i) {
      double& w = ref.weight[i];
      double& m = ref.moment1[i];
      double& v = ref.moment2[i];
      double g = std::exchange(ref.gradient[i], 0) * clip / loss_scale * (s.maximize != 0 ? -1 : 1);
      if (config_.algorithm == SW_ADAMW) {
        w *= 1 - s.lr * s.weight_decay;
      } else {
        g += s.weight_decay * w;
      }
      if (config_.algorithm == SW_ADAMW || config_.algorithm == SW_ADAM) {
        m = s.beta1 * m + (1 - s.beta1) * g;
        v = s.beta2 * v + (1 - s.beta2) * g * g;
        g = m / (1 - std::pow(s.beta1, ref.steps)) /
            (std::sqrt(v / (1 - std::pow(s.beta2, ref.steps))) + s.eps);
      } else if (s.momentum != 0) {
        m = ref.steps == 1 ? g : s.momentum * m + (1 - s.dampening) * g;
        g = s.nesterov != 0 ? g + s.momentum * m : m;
      }
      w -= s.lr * g;
    }
  }
  return norm;
}

sw_step_result Trainer::step() {
  const double norm = step_reference();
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
  sw_shard shard{};
  ok(sw_partition_shard(partition(), tensor, &shard));
  Floats values(shard.count);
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
    const std::vector<double>& expected = reference_[tensor].weight;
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
      sw_shard shard{};
      ok(sw_partition_shard(partition(), tensor, &shard));
      const Floats master = state(tensor, SW_STATE_MASTER);
      for (int64_t i = 0; i < shard.count; ++i) {
        const int64_t at = shard.begin + i;
        const bool near = std::abs(master[i] - expected[at]) <= tolerance;
        wrong += near && whole[at] == round_to(def.dtype, master[i]) ? 0 : 1;
      }
    }
    EXPECT_EQ(wrong, 0) << "tensor " << tensor << " at stage " << config_.stage
                        << ", W = " << rank_.size << ", ratio " << config_.offload_ratio;
    EXPECT_EQ(steps_of(tensor), reference_[tensor].steps) << "tensor " << tensor;
  }
}

}  // namespace sw::test
