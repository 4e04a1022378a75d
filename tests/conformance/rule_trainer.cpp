#include "conformance/rule_trainer.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <numeric>

namespace sw::test {
namespace {

constexpr float kRate = 0.01F;
constexpr float kDecay = 0.1F;

int rule_of(int group) { return std::min<int>(group, kLion); }

template <class Values>
double norm_of(const Values& values) {
  return std::sqrt(std::inner_product(values.begin(), values.end(), values.begin(), 0.0));
}

// Sums of these are exact in fp32, so no rounding turns the sign of a gradient.
float noise(int rank, int pass, int64_t index) {
  return unit_noise(index * 1000 + int64_t{rank} * 100 + pass + 1) - 0.5F;
}

// Without a gradient, both rules halve the weights.
void apply_rule(Stretch& s) {
  const std::size_t count = s.weights.size();
  for (std::size_t i = 0; i < count; ++i) s.visits[i] += s.step + (s.begin + int64_t(i)) % 3;
  if (s.gradient.empty()) {
    for (float& weight : s.weights) weight /= 2;
  } else if (s.group == kMirror) {
    for (std::size_t i = 0; i < count; ++i) s.momentum[i] = s.momentum[i] / 2 + s.gradient[i];
    const auto trust = static_cast<float>(norm_of(s.weights) / (norm_of(s.momentum) + 1));
    for (std::size_t i = 0; i < count; ++i) s.weights[i] -= trust * s.momentum[count - 1 - i] / 8;
  } else {
    const float rate = s.group == kLion ? kRate : kRate / 4;
    for (std::size_t i = 0; i < count; ++i) {
      const float blend = 0.5F * s.momentum[i] + 0.3F * s.gradient[i];
      const float sign = blend == 0 ? 0 : std::copysign(1.0F, blend);
      s.weights[i] -= rate * (sign + kDecay * s.weights[i]);
      s.momentum[i] = 0.29F * s.momentum[i] + 0.71F * s.gradient[i];
    }
  }
}

}  // namespace

Net mixed_net(sw_dtype lions, sw_dtype mirrors) {
  Net net{{{0, 700, lions, kAdamW},
           {0, 2, mirrors, kLion},
           {0, 1, lions, kMirror},
           {0, 50, lions, SW_FROZEN},
           {1, 5001, lions, kLion},
           {1, 0, lions, kLion},
           {1, 13, mirrors, kAdamW},
           {1, 4500, lions, kSlowLion},
           {1, 300, lions, kMirror}}};
  for (const int64_t count : {1700, 2101, 0, 1900, 3, 1500, 2003}) {
    net.tensors.push_back({2, count, mirrors, kMirror});
  }
  return net;
}

Owned<sw_model> describe_with_rules(const Net& net) {
  Owned<sw_model> model = describe({{}, false, net.alignment});
  const std::array<int32_t, 3> groups{kMirror, kLion, kSlowLion};
  int32_t id = 0;
  ok(sw_model_add_rule(model.get(), "mirror", SW_RULE_WHOLE, groups.data(), 1, &id));
  ok(sw_model_add_state(model.get(), id, "visits", SW_INT64));
  ok(sw_model_add_state(model.get(), id, "momentum", SW_FLOAT32));
  ok(sw_model_add_rule(model.get(), "lion", 0, &groups[1], 2, &id));
  ok(sw_model_add_state(model.get(), id, "visits", SW_UINT8));
  ok(sw_model_add_state(model.get(), id, "momentum", SW_FLOAT32));
  for (int unit = 0; unit < net.units(); ++unit) {
    ok(sw_model_add_unit(model.get(), std::to_string(unit).insert(0, 1, 'u').c_str(), 0, &id));
  }
  for (int tensor = 0; tensor < net.size(); ++tensor) {
    const TensorDef& def = net.at(tensor);
    ok(sw_model_add_tensor(model.get(), def.unit, std::to_string(tensor).insert(0, 1, 't').c_str(),
                           def.dtype, &def.count, 1, def.group, &id));
  }
  return model;
}

RuleTrainer::RuleTrainer(const Rank& rank, Net net, const sw_optimizer_config& config)
    : rank_(rank),
      net_(std::move(net)),
      config_(config),
      offsets_(net_.offsets()),
      gradients_(rank.comm, Floats(offsets_.back())),
      seen_(rank.comm, Floats(offsets_.back())),
      stream_(make_stream(rank.comm)) {
  sw_optimizer* optimizer = nullptr;
  ok(sw_optimizer_create(rank.comm, describe_with_rules(net_).get(), &config, &optimizer));
  optimizer_.reset(optimizer);
  write_initial_weights(partition(), net_);
  const sw_group_settings settings = settings_for(kRate, kDecay);
  ok(sw_optimizer_set_group(optimizer, kAdamW, &settings));
  for (int tensor = 0; tensor < net_.size(); ++tensor) {
    const TensorDef& def = net_.at(tensor);
    Tensor& ref = reference_.emplace_back(Tensor{{tensor, def.group}});
    ref.weights = initial_weights(tensor, def.count);
    ref.momentum = ref.squares = Floats(def.count);
    ref.visits.resize(def.count);
  }
}

template <class T>
std::vector<T> RuleTrainer::fetch(const void* data, int64_t count, sw_tier tier) const {
  const T* first = static_cast<const T*>(data);
  if (tier == SW_TIER_HOST) return {first, first + count};
  std::vector<T> values(count);
  ok(sw_copy(rank_.comm, data, values.data(), count * int64_t{sizeof(T)}, stream()));
  ok(sw_stream_synchronize(stream()));
  return values;
}

template <class T>
void RuleTrainer::store(const std::vector<T>& values, void* data, sw_tier tier) {
  if (tier == SW_TIER_HOST) return void(std::ranges::copy(values, static_cast<T*>(data)));
  const std::string& kept = on_their_way_.emplace_back(reinterpret_cast<const char*>(values.data()),
                                                       values.size() * sizeof(T));
  ok(sw_copy(rank_.comm, kept.data(), data, std::ssize(kept), stream()));
}

void RuleTrainer::backward(const std::function<bool(int, int)>& gives, int overflows,
                           sw_sync sync) {
  const auto given = [&](int rank, int tensor) {
    return net_.at(tensor).group != SW_FROZEN && (!gives || gives(rank, tensor));
  };
  const auto scale = static_cast<float>(loss_scale());
  Floats mine(offsets_.back());
  for (int64_t i = 0; i < offsets_.back(); ++i) mine[i] = scale * noise(rank_.rank, passes_, i);
  if (overflows >= 0 && rank_.rank == rank_.size - 1) mine[offsets_[overflows + 1] - 1] = INFINITY;
  store(mine, gradients_.data(), SW_TIER_DEVICE);

  for (const sw_pass pass : {SW_PASS_FORWARD, SW_PASS_BACKWARD}) {
    ok(sw_optimizer_begin_pass(get(), pass, sync, stream()));
    for (int i = 0; i < net_.units(); ++i) {
      const int unit = pass == SW_PASS_FORWARD ? i : net_.units() - 1 - i;
      ok(sw_optimizer_enter(get(), unit, stream()));
      for (int tensor = 0; tensor < net_.size(); ++tensor) {
        const TensorDef& def = net_.at(tensor);
        if (def.unit != unit) continue;
        void* whole = nullptr;
        ok(sw_partition_data(partition(), tensor, &whole));
        if (pass == SW_PASS_FORWARD) {
          ok(sw_copy(rank_.comm, whole, seen_.data() + offsets_[tensor],
                     def.count * width_of(def.dtype), stream()));
        } else if (given(rank_.rank, tensor)) {
          ok(sw_optimizer_add_gradient(get(), tensor, gradients_.data() + offsets_[tensor],
                                       SW_FLOAT32, stream()));
        }
      }
      ok(sw_optimizer_leave(get(), unit, stream()));
    }
    ok(sw_optimizer_end_pass(get(), stream()));
  }

  for (Tensor& ref : reference_) {
    for (int rank = 0; rank < rank_.size; ++rank) {
      if (!given(rank, ref.tensor)) continue;
      ref.sum.resize(ref.weights.size());
      for (int64_t i = 0; i < std::ssize(ref.sum); ++i) {
        ref.sum[i] += noise(rank, passes_, offsets_[ref.tensor] + i) / double(rank_.size);
      }
    }
  }
  if (overflows >= 0) reference_[overflows].sum.back() = INFINITY;
  ++passes_;
  norm_.reset();
}

int RuleTrainer::visit(const std::function<void(Stretch&)>& work, int most) {
  for (int batch = 0; batch < most; ++batch) {
    int32_t pieces = 0;
    ok(sw_optimizer_next_batch(get(), &pieces, stream()));
    if (pieces == 0) return batch;
    for (int32_t index = 0; index < pieces; ++index) {
      sw_piece piece{};
      ok(sw_optimizer_get_piece(get(), index, &piece, sizeof piece));
      const bool whole = piece.group == kMirror;
      EXPECT_EQ(piece.tier, whole ? SW_TIER_DEVICE : piece.state_tier);
      Stretch s{piece.tensor, piece.group, piece.begin, piece.step};
      s.momentum = fetch<float>(piece.state[1], piece.count, piece.state_tier);
      s.weights = fetch<float>(piece.weights, piece.count, piece.tier);
      if (piece.gradient != nullptr) {
        s.gradient = fetch<float>(piece.gradient, piece.count, piece.tier);
        store(Floats(piece.count, NAN), piece.gradient, piece.tier);
      }
      if (whole) {
        s.visits = fetch<int64_t>(piece.state[0], piece.count, piece.state_tier);
      } else {
        const auto bytes = fetch<std::uint8_t>(piece.state[0], piece.count, piece.state_tier);
        s.visits.assign(bytes.begin(), bytes.end());
      }
      work(s);
      store(s.weights, piece.weights, piece.tier);
      store(s.momentum, piece.state[1], piece.state_tier);
      if (whole) {
        store(s.visits, piece.state[0], piece.state_tier);
      } else {
        store<std::uint8_t>({s.visits.begin(), s.visits.end()}, piece.state[0], piece.state_tier);
      }
    }
  }
  return most;
}

sw_step_result RuleTrainer::update(int rule, const UpdateOptions& options) {
  sw_step_result result{};
  if (rule == kAdamW) {
    ok(options.scale ? sw_optimizer_apply(get(), *options.scale, &result, sizeof result, stream())
                     : sw_optimizer_step(get(), &result, sizeof result, stream()));
  } else {
    const sw_update_config config{sizeof config, options.scope,
                                  options.scale ? &*options.scale : nullptr, 0};
    ok(sw_optimizer_begin_update(get(), rule, &config, &result, sizeof result, stream()));
    const int batches = visit(apply_rule);
    EXPECT_TRUE(batches == 0 || result.skipped == 0);
    ok(sw_optimizer_end_update(get(), stream()));
  }

  const bool steps = options.scope != SW_UPDATE_EDIT;
  if (steps && !norm_) {
    std::vector<double> norms;
    for (const Tensor& ref : reference_) norms.push_back(norm_of(ref.sum));
    norm_ = norm_of(norms);
  }
  const double norm = steps ? *norm_ : 0;
  EXPECT_TRUE(result.grad_norm == norm || std::abs(result.grad_norm / norm - 1) < 1e-6)
      << "rule " << rule << " has the norm " << result.grad_norm << " for " << norm;
  const double clip = config_.clip_norm > 0 ? std::min(1.0, config_.clip_norm / (norm + 1e-6)) : 1;
  for (Tensor& ref : reference_) {
    if (rule_of(ref.group) != rule) continue;
    if (result.skipped == 0) follow(ref, options.scale.value_or(clip), options.scope);
    if (steps) ref.sum.clear();
  }
  return result;
}

void RuleTrainer::follow(Tensor& tensor, double scale, sw_update_scope scope) {
  tensor.gradient.clear();
  if (scope != SW_UPDATE_EDIT && !tensor.sum.empty()) {
    ++tensor.step;
    for (const double g : tensor.sum) tensor.gradient.push_back(static_cast<float>(g * scale));
  } else if (scope == SW_UPDATE_USED) {
    return;
  }
  if (tensor.group != kAdamW) return apply_rule(tensor);
  for (std::size_t i = 0; i < tensor.weights.size(); ++i) {
    const float g = tensor.gradient[i];
    const float m = tensor.momentum[i] = 0.9F * tensor.momentum[i] + 0.1F * g;
    const float v = tensor.squares[i] = 0.999F * tensor.squares[i] + 0.001F * g * g;
    const double move = m / (1 - std::pow(0.9, tensor.step)) /
                        (std::sqrt(v / (1 - std::pow(0.999, tensor.step))) + 1e-8);
    tensor.weights[i] -= kRate * (static_cast<float>(move) + kDecay * tensor.weights[i]);
  }
}

void RuleTrainer::step(const std::array<int, 3>& order) {
  for (const int rule : order) EXPECT_EQ(update(rule).skipped, 0);
}

void RuleTrainer::overwrite(int tensor, float value) {
  const TensorDef& def = net_.at(tensor);
  void* whole = nullptr;
  ok(sw_partition_data(partition(), tensor, &whole));
  if (def.dtype == SW_FLOAT32) {
    store(Floats(def.count, value), whole, SW_TIER_DEVICE);
  } else {
    ASSERT_EQ(def.dtype, SW_BFLOAT16);
    const std::uint16_t bits = std::bit_cast<std::uint32_t>(value) >> 16U;
    store(std::vector(def.count, bits), whole, SW_TIER_DEVICE);
  }
  for (float& weight : reference_[tensor].weights) {
    if (round_to(def.dtype, weight) != value) weight = value;
  }
}

Floats RuleTrainer::weights(int tensor) const {
  ok(sw_stream_synchronize(stream()));
  return read_tensor(partition(), net_, tensor);
}

std::vector<std::pair<int64_t, double>> RuleTrainer::state(int tensor, const char* name) const {
  std::vector<std::pair<int64_t, double>> found;
  for (const sw_tier tier : {SW_TIER_DEVICE, SW_TIER_HOST}) {
    sw_shard shard{};
    ok(sw_optimizer_state_shard(get(), tensor, name, tier, &shard, stream()));
    ok(sw_stream_synchronize(stream()));
    const auto append = [&](const auto& values) {
      for (int64_t i = 0; i < shard.count; ++i) found.emplace_back(shard.begin + i, values[i]);
    };
    if (std::strcmp(name, "visits") != 0) {
      append(fetch<float>(shard.data, shard.count, tier));
    } else if (net_.at(tensor).group == kMirror) {
      append(fetch<int64_t>(shard.data, shard.count, tier));
    } else {
      append(fetch<std::uint8_t>(shard.data, shard.count, tier));
    }
  }
  return found;
}

double RuleTrainer::gradient_norm(int tensor) const { return norm_of(reference_[tensor].sum); }

void RuleTrainer::expect_reference() const {
  std::vector<int64_t> held;
  std::vector<int64_t> expected;
  for (const Tensor& ref : reference_) {
    const TensorDef& def = net_.at(ref.tensor);
    SCOPED_TRACE(testing::Message() << "tensor " << ref.tensor << " at stage " << config_.stage
                                    << ", ratio " << config_.offload_ratio << ", W " << rank_.size);
    // The weights come first, since asking for master weights could mend them.
    const Floats whole = weights(ref.tensor);
    const double spacing = def.dtype == SW_FLOAT32 ? 0 : 0x1p-8;
    int wrong = 0;
    for (int64_t i = 0; i < def.count; ++i) {
      const double error = std::abs(whole[i] - ref.weights[i]);
      wrong += error <= 1e-6 + spacing * std::abs(ref.weights[i]) ? 0 : 1;
    }
    EXPECT_EQ(wrong, 0);
    if (def.group == SW_FROZEN) continue;
    const auto compare = [&](const char* name, const auto& values) {
      const auto mine = state(ref.tensor, name);
      const auto near = [&](auto at) { return std::abs(at.second - values.at(at.first)) <= 1e-6; };
      EXPECT_TRUE(std::ranges::all_of(mine, near)) << name;
      held.push_back(std::ssize(mine));
      expected.push_back(def.count);
    };
    compare("master", ref.weights);
    compare(def.group == kAdamW ? "moment1" : "momentum", ref.momentum);
    if (def.group != kAdamW) compare("visits", ref.visits);
  }
  // Each element's state is on exactly one rank.
  const DeviceArray<int64_t> sums(rank_.comm, held);
  ok(sw_all_reduce(sums.data(), sums.data(), std::ssize(held), SW_INT64, SW_SUM, rank_.comm,
                   nullptr));
  EXPECT_EQ(sums.read(), expected);
}

std::size_t RuleTrainer::bits() const {
  std::size_t hash = 0;
  for (int tensor = 0; tensor < net_.size(); ++tensor) {
    if (net_.at(tensor).group == SW_FROZEN) continue;
    for (const auto& [index, value] : state(tensor, "master")) {
      hash = hash * 1000003 + std::hash<double>{}(value);
    }
  }
  return hash;
}

}  // namespace sw::test
