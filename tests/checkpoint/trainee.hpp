// A small training job for checkpoint tests, through the C API alone.
#pragma once

#include <dirent.h>

#include <cmath>
#include <cstring>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "support/ranks.hpp"

namespace sw::test::checkpoints {

struct Tensor {
  std::string name;
  std::vector<int64_t> shape;
  sw_dtype dtype;
  int32_t group;
  std::string alias{};

  [[nodiscard]] int64_t count() const {
    int64_t product = 1;
    for (const int64_t extent : shape) product *= extent;
    return product;
  }
  [[nodiscard]] size_t bytes() const {
    const bool wide = dtype == SW_INT64 || dtype == SW_FLOAT64;
    const bool half = dtype == SW_FLOAT16 || dtype == SW_BFLOAT16;
    return static_cast<size_t>(count()) * (wide ? 8 : half ? 2 : dtype >= SW_UINT8 ? 1 : 4);
  }
};

inline const std::string kOddName = "a \"quoted\"/../名前\\\n\xF0\x9F\x99\x82";

// Group 1 is so small that most ranks own none of it, and group 2 is empty.
inline std::vector<Tensor> tensors(sw_dtype half = SW_BFLOAT16, int64_t rows = 13) {
  return {{"embed", {rows, 23}, half, 0, "head"}, {kOddName, {197}, SW_FLOAT32, 0},
          {"rare", {3}, SW_FLOAT32, 1},           {"scalar", {}, half, 0},
          {"empty", {0, 4}, SW_FLOAT32, 0},       {"frozen", {7, 11}, half, SW_FROZEN},
          {"indices", {9}, SW_INT64, SW_FROZEN}};
}

// With these rows the first tensor has several chunks on each of three ranks.
inline const std::vector<Tensor> kLarge = tensors(SW_BFLOAT16, 9001);

struct Recipe {
  int32_t stage = 3;
  double offload_ratio = 0;
  size_t units = 3;
  sw_algorithm algorithm = SW_ADAMW;
  std::vector<Tensor> tensors = checkpoints::tensors();
  bool offload_params = false;
  // With these, group 0 has a rule of the caller's, whose one state starts as noise. Such a job
  // only saves and loads.
  std::optional<int32_t> rule_flags{};
  std::pair<sw_comm*, int> slice{};  // All slices' ranks, and the number of this one.
  int64_t shard_size = 0;
  int64_t host_limit = SW_AUTO;
  const char* disk_path = nullptr;
};

inline std::vector<float> noise(int64_t count, int seed) {
  std::vector<float> values(static_cast<size_t>(count));
  auto state = static_cast<uint32_t>(seed) * 2654435761U;
  for (float& value : values) {
    state = state * 1664525U + 1013904223U;
    value = static_cast<float>(state >> 8U) / (1U << 23U) - 1;
  }
  return values;
}

class Trainee {
 public:
  Trainee(const Rank& rank, const Recipe& recipe, int seed) : rank_(rank), recipe_(recipe) {
    sw_model* model = describe();
    sw_optimizer_config config;
    ok(sw_optimizer_config_init(&config, sizeof config));
    config.stage = recipe.stage;
    config.algorithm = recipe.algorithm;
    config.groups = kGroups;
    config.offload_ratio = recipe.offload_ratio;
    config.offload_params = recipe.offload_params ? 1 : 0;
    config.keep_bytes = 0;
    config.shard_size = recipe.shard_size;
    config.host_limit_bytes = recipe.host_limit;
    config.disk_path = recipe.disk_path;
    config.all_slices = recipe.slice.first;
    config.slice = recipe.slice.second;
    if (recipe.tensors[0].dtype == SW_FLOAT16) {
      config.loss_scale_window = 3;
      config.hysteresis = 2;
    }
    const sw_status created = sw_optimizer_create(rank.comm, model, &config, &optimizer_);
    sw_model_destroy(model);
    ok(created);
    ok(sw_optimizer_partition(optimizer_, &partition_));
    for (int32_t id = 0; id < tensor_count(); ++id) fill(id, seed);
    set_rate(0.01 / (seed + 2));
  }
  Trainee(const Trainee&) = delete;
  Trainee& operator=(const Trainee&) = delete;
  ~Trainee() { sw_optimizer_destroy(optimizer_); }

  [[nodiscard]] sw_optimizer* optimizer() const { return optimizer_; }

  sw_status save(const std::string& path, int32_t flags = 0, sw_extras* extras = nullptr) {
    return sw_checkpoint_save(optimizer_, path.c_str(), flags, extras, nullptr);
  }
  sw_status wait() { return sw_checkpoint_wait(optimizer_); }
  bool saved() {
    int32_t done = 0;
    ok(sw_checkpoint_poll(optimizer_, &done));
    return done != 0;
  }
  sw_status load(const std::string& path, int32_t flags = 0, sw_extras* extras = nullptr) {
    return sw_checkpoint_load(optimizer_, path.c_str(), flags, extras, nullptr);
  }

  void set_rate(double rate) {
    for (int32_t group = 0; group < kGroups; ++group) {
      sw_group_settings settings;
      ok(sw_group_settings_init(&settings, sizeof settings));
      settings.lr = rate * (group + 1);
      settings.weight_decay = rate;
      settings.momentum = recipe_.algorithm == SW_SGD_MOMENTUM ? 0.9 : 0;
      settings.dampening = settings.momentum / 9;
      settings.maximize = group % 2;
      ok(sw_optimizer_set_group(optimizer_, group, &settings));
    }
  }

  // Group 1 has gradients on odd steps only, so step counts differ between tensors.
  void backward(int step, bool overflow = false) {
    ok(sw_optimizer_begin_pass(optimizer_, SW_PASS_BACKWARD, SW_SYNC_DEFAULT, nullptr));
    for (int32_t id = 0; id < tensor_count(); ++id) {
      if (tensor(id).group == SW_FROZEN || (tensor(id).group == 1 && step % 2 == 0)) continue;
      std::vector<float> values = noise(tensor(id).count() + 1, step * 1000 + id * 10 + rank_.rank);
      if (overflow) values[0] = INFINITY;
      const DeviceArray<float> gradient(rank_.comm, values);
      ok(sw_optimizer_add_gradient(optimizer_, id, gradient.data(), SW_FLOAT32, nullptr));
    }
    ok(sw_optimizer_end_pass(optimizer_, nullptr));
  }
  void step() { ok(sw_optimizer_step(optimizer_, nullptr, 0, nullptr)); }
  void train(int first, int end) {
    for (int i = first; i < end; ++i) {
      backward(i);
      step();
    }
  }

  [[nodiscard]] std::string weights(int32_t id) const {
    std::string bytes(tensor(id).bytes(), '\0');
    ok(sw_partition_read(partition_, id, bytes.data(), nullptr));
    return bytes;
  }

  // All ranks' shards. Summing the bits as integers keeps every one.
  [[nodiscard]] std::string state(int32_t id, sw_state kind) const {
    sw_shard shard;
    ok(sw_partition_shard(partition_, id, &shard));
    std::vector<float> values(static_cast<size_t>(tensor(id).count()) + 1);
    ok(sw_optimizer_read_state(optimizer_, id, kind, values.data() + shard.begin, nullptr,
                               nullptr));
    const DeviceArray<float> all(rank_.comm, values);
    ok(sw_all_reduce(all.data(), all.data(), tensor(id).count(), SW_INT32, SW_SUM, rank_.comm,
                     nullptr));
    values = all.read();
    return {reinterpret_cast<const char*>(values.data()), (values.size() - 1) * sizeof(float)};
  }

  [[nodiscard]] std::string rule_state(int32_t id) const {
    const DeviceArray<float> all(rank_.comm,
                                 std::vector<float>(static_cast<size_t>(tensor(id).count()) + 1));
    for (const sw_shard& shard : rule_shards(id)) {
      ok(sw_copy(rank_.comm, shard.data, all.data() + shard.begin, 4 * shard.count, nullptr));
    }
    ok(sw_all_reduce(all.data(), all.data(), tensor(id).count(), SW_INT32, SW_SUM, rank_.comm,
                     nullptr));
    const std::vector<float> values = all.read();
    return {reinterpret_cast<const char*>(values.data()), (values.size() - 1) * sizeof(float)};
  }
  // The pieces of the rule's state that this rank holds.
  [[nodiscard]] std::vector<sw_shard> rule_shards(int32_t id) const {
    std::vector<sw_shard> shards;
    if (!has_rule(id)) return shards;
    for (const sw_tier tier : {SW_TIER_DEVICE, SW_TIER_HOST}) {
      sw_shard shard;
      ok(sw_optimizer_state_shard(optimizer_, id, "trace", tier, &shard, nullptr));
      if (shard.count > 0) shards.push_back(shard);
    }
    return shards;
  }

  // These two don't depend on the layout. They have a line for each item, so that a diff names it.
  [[nodiscard]] std::string all_weights() const {
    std::string text;
    for (int32_t id = 0; id < tensor_count(); ++id) text += line("weights", id, weights(id));
    return text;
  }
  [[nodiscard]] std::string snapshot() const {
    std::string text = all_weights();
    const int last = recipe_.algorithm == SW_SGD ? 0 : recipe_.algorithm == SW_SGD_MOMENTUM ? 1 : 2;
    for (int32_t id = 0; id < tensor_count(); ++id) {
      if (tensor(id).group == SW_FROZEN) continue;
      if (has_rule(id)) text += line("trace", id, rule_state(id));
      for (int kind = 0; kind <= (has_rule(id) ? 0 : last); ++kind) {
        text += line("state" + std::to_string(kind), id, state(id, kind));
      }
      text += line("steps", id, std::to_string(steps(id)));
    }
    for (int32_t group = 0; group < kGroups; ++group) {
      sw_group_settings settings;
      ok(sw_optimizer_get_group(optimizer_, group, &settings, sizeof settings));
      text += line("group", group, {reinterpret_cast<const char*>(&settings), sizeof settings});
    }
    double scale = 0;
    ok(sw_optimizer_loss_scale(optimizer_, &scale));
    return text + "loss scale " + std::to_string(scale);
  }

  [[nodiscard]] int64_t steps(int32_t id) const {
    int64_t count = 0;
    ok(sw_optimizer_read_state(optimizer_, id, SW_STATE_MASTER, nullptr, &count, nullptr));
    return count;
  }

 private:
  static constexpr int32_t kGroups = 3;

  [[nodiscard]] int32_t tensor_count() const {
    return static_cast<int32_t>(recipe_.tensors.size());
  }
  [[nodiscard]] const Tensor& tensor(int32_t id) const {
    return recipe_.tensors[static_cast<size_t>(id)];
  }
  [[nodiscard]] bool has_rule(int32_t id) const {
    return recipe_.rule_flags && tensor(id).group == 0;
  }
  static std::string line(const std::string& what, int32_t id, const std::string& bytes) {
    return what + " " + std::to_string(id) + ": " +
           std::to_string(std::hash<std::string>()(bytes)) + "\n";
  }

  [[nodiscard]] sw_model* describe() const {
    sw_model* model = nullptr;
    ok(sw_model_create(recipe_.units == 1 ? 1 : SW_AUTO, &model));
    int32_t id = 0;
    if (recipe_.rule_flags) {
      const int32_t group = 0;
      ok(sw_model_add_rule(model, "mine", *recipe_.rule_flags, &group, 1, &id));
      ok(sw_model_add_state(model, id, "trace", SW_FLOAT32));
    }
    for (size_t unit = 0; unit < recipe_.units; ++unit) {
      ok(sw_model_add_unit(model, ("unit" + std::to_string(unit)).c_str(), 0, &id));
    }
    for (size_t i = 0; i < recipe_.tensors.size(); ++i) {
      const Tensor& spec = recipe_.tensors[i];
      ok(sw_model_add_tensor(model, static_cast<int32_t>(i % recipe_.units), spec.name.c_str(),
                             spec.dtype, spec.shape.data(), static_cast<int32_t>(spec.shape.size()),
                             recipe_.algorithm == SW_NO_UPDATE ? SW_FROZEN : spec.group, &id));
      if (!spec.alias.empty()) ok(sw_model_add_alias(model, id, spec.alias.c_str()));
    }
    return model;
  }

  // A tensor of a type that can't be trained takes the floats' bits.
  void fill(int32_t id, int seed) {
    const std::vector<float> values = noise(2 * tensor(id).count() + 1, seed * 100 + id);
    const sw_dtype dtype = tensor(id).dtype <= SW_BFLOAT16 ? SW_FLOAT32 : tensor(id).dtype;
    ok(sw_partition_write(partition_, id, 0, tensor(id).count(), values.data(), dtype, nullptr));
    for (const sw_shard& shard : rule_shards(id)) {
      const float* first = values.data() + tensor(id).count() + shard.begin;
      ok(sw_copy(rank_.comm, first, shard.data, 4 * shard.count, nullptr));
    }
  }

  Rank rank_;
  Recipe recipe_;
  sw_optimizer* optimizer_ = nullptr;
  sw_partition* partition_ = nullptr;
};

class Extras {
 public:
  explicit Extras(const std::string& data = "") {
    ok(sw_extras_create(&extras_));
    ok(sw_extras_set_data(extras_, data.data(), static_cast<int64_t>(data.size())));
  }
  Extras(const Extras&) = delete;
  Extras& operator=(const Extras&) = delete;
  ~Extras() { sw_extras_destroy(extras_); }

  [[nodiscard]] sw_extras* get() const { return extras_; }
  void add(const char* name, const char* type, int64_t count, void* data) {
    ok(sw_extras_add_buffer(extras_, name, type, &count, 1, data));
  }
  [[nodiscard]] std::string data() const {
    const void* data = nullptr;
    int64_t bytes = 0;
    ok(sw_extras_get_data(extras_, &data, &bytes));
    return {static_cast<const char*>(data), static_cast<size_t>(bytes)};
  }
  void set_tensor_data(int32_t tensor, const std::string& data) {
    ok(sw_extras_set_tensor_data(extras_, tensor, data.data(), static_cast<int64_t>(data.size())));
  }
  [[nodiscard]] std::string tensor_data(int32_t tensor) const {
    const void* data = nullptr;
    int64_t bytes = 0;
    ok(sw_extras_get_tensor_data(extras_, tensor, &data, &bytes));
    return {static_cast<const char*>(data), static_cast<size_t>(bytes)};
  }

 private:
  sw_extras* extras_ = nullptr;
};

// Trains for three steps from `seed`, saves, and returns the snapshot.
inline std::string train_and_save(int world_size, const Recipe& recipe, const std::string& path,
                                  int seed = 1) {
  return collect_ranks(world_size, [&](const Rank& rank) {
    Trainee job(rank, recipe, seed);
    job.train(0, 3);
    ok(job.save(path));
    return job.snapshot();
  })[0];
}

// The names in a folder, sorted. With one checkpoint there: the manifest, then each rank's file.
inline std::vector<std::string> listing(const std::string& folder) {
  dirent** entries = nullptr;
  const int count = scandir(folder.c_str(), &entries, nullptr, alphasort);
  std::vector<std::string> names;
  for (int i = 0; i < count; ++i) {
    const std::string name = entries[i]->d_name;
    if (name != "." && name != "..") names.push_back(name);
    free(entries[i]);
  }
  free(entries);
  return names;
}

}  // namespace sw::test::checkpoints
