// The calls of optimizer.h that need no optimizer: its config and the memory plan.
#include "api/optimizer_config.hpp"

namespace sw::api {
namespace {

constexpr double kHalfLossScale = 65536;
constexpr std::int64_t kHalfLossScaleWindow = 1000;
constexpr std::int32_t kMaxPlannedRanks = 1 << 20;

sw_optimizer_config default_config() {
  sw_optimizer_config config{};
  config.stage = 3;
  config.algorithm = SW_ADAMW;
  config.groups = SW_AUTO;
  config.bucket_bytes = config.prefetch_bytes = config.keep_bytes = SW_AUTO;
  config.reduce_dtype = SW_FLOAT32;
  config.overlap = 1;
  config.device_limit_bytes = config.host_limit_bytes = SW_AUTO;
  config.loss_scale = SW_AUTO;
  config.loss_scale_window = SW_AUTO;
  config.hysteresis = 1;
  config.min_loss_scale = 1;
  config.disk_ratio = 1;
  return config;
}

std::size_t count_groups(const sw_optimizer_config& config, const Model& model) {
  std::size_t needed = 0;
  for (const TensorSpec& tensor : model.tensors()) {
    needed = std::max(needed, tensor.trained() ? static_cast<std::size_t>(tensor.group) + 1 : 0);
  }
  const std::size_t groups = to_setting(config.groups, "groups").value_or(needed);
  require(groups >= needed && groups <= kMaxGroups, "groups is ", groups, ", but the model needs ",
          needed, " and the limit is ", kMaxGroups);
  return groups;
}

void read_loss_scale(const sw_optimizer_config& config, const Model& model,
                     OptimizerOptions& options) {
  const bool half = std::ranges::any_of(model.parts(), [](const PartSpec& part) {
    return part.trained && part.type == DType::float16;
  });
  const double automatic = half ? kHalfLossScale : 1;
  options.loss_scale =
      config.loss_scale == SW_AUTO ? automatic : to_loss_scale(config.loss_scale, "loss_scale");
  require(config.hysteresis >= 1, "hysteresis is ", config.hysteresis, ", but must be 1 or more");
  const std::size_t window = to_setting(config.loss_scale_window, "loss_scale_window")
                                 .value_or(half ? kHalfLossScaleWindow : 0);
  options.loss_scale_rules = {static_cast<std::int64_t>(window), config.hysteresis,
                              config.consecutive_hysteresis != 0,
                              to_loss_scale(config.min_loss_scale, "min_loss_scale")};
}

void read_disk(const sw_optimizer_config& config, OptimizerOptions& options) {
  if (config.disk_path == nullptr) return;
  require(config.disk_path[0] != 0, "disk_path is empty");
  require(config.disk_ratio == SW_AUTO || (config.disk_ratio >= 0 && config.disk_ratio <= 1),
          "disk_ratio is ", config.disk_ratio, ", but must be from 0 to 1, or automatic");
  require(config.offload_ratio != 0 || config.offload_params != 0,
          "disk_path takes a share of what is offloaded, but nothing is; set offload_ratio too");
  options.disk_path = config.disk_path;
  options.disk_ratio =
      config.disk_ratio == SW_AUTO ? std::nullopt : std::optional(config.disk_ratio);
  options.partition.offload_to_disk =
      options.partition.offload && config.offload_params != SW_PARAMS_IN_MEMORY;
}

}  // namespace

double to_loss_scale(double value, const char* name) {
  require(value >= 1 / kMaxLossScale && value <= kMaxLossScale, name, " is ", value,
          ", but must be from 2^-64 to 2^64");
  return value;
}

OptimizerOptions to_options(const sw_optimizer_config* given, const Model& model) {
  const sw_optimizer_config config = read_struct(given, default_config(), "config");
  require(config.algorithm >= SW_ADAMW && config.algorithm <= SW_NO_UPDATE, config.algorithm,
          " is not an sw_algorithm");
  require(config.algorithm != SW_NO_UPDATE || model.rules().size() == 1,
          "a model with a rule needs master weights, which SW_NO_UPDATE lacks; keep the default "
          "algorithm");
  require(config.clip_norm >= 0, "clip_norm is ", config.clip_norm, ", but must be 0 or more");
  require(
      config.offload_ratio == SW_AUTO || (config.offload_ratio >= 0 && config.offload_ratio <= 1),
      "offload_ratio is ", config.offload_ratio, ", but must be from 0 to 1, or automatic");

  OptimizerOptions options;
  options.algorithm = static_cast<Algorithm>(config.algorithm);
  options.groups = count_groups(config, model);
  options.clip_norm = config.clip_norm;
  options.partition =
      to_options(sw_partition_config{0, config.keep_bytes, config.prefetch_bytes,
                                     config.offload_params, config.overlap, config.memory});
  options.partition.masters = options.algorithm != Algorithm::none;
  options.reducer = to_options(
      sw_reducer_config{0, config.bucket_bytes, config.reduce_dtype, SW_AVG, 0, config.overlap});
  options.reducer.memory = to_memory(config.gradient_memory);
  options.set_stage(config.stage);
  static_assert(kShardByMachine == SW_SHARD_BY_MACHINE);
  require(config.shard_size == kShardByMachine ||
              (config.shard_size >= 0 && config.shard_size <= kMaxPlannedRanks),
          "shard_size is ", config.shard_size,
          ", but must be a number of ranks, 0 or SW_SHARD_BY_MACHINE");
  options.shard_size = static_cast<int>(config.shard_size);
  options.offload_ratio =
      config.offload_ratio == SW_AUTO ? std::nullopt : std::optional(config.offload_ratio);
  options.sliced = config.all_slices != nullptr;
  require(options.sliced || config.slice == 0, "slice is ", config.slice,
          ", but all_slices is null; give the communicator of all slices' ranks");
  options.follow_edits = config.follow_edits != 0;
  options.limits = {to_setting(config.device_limit_bytes, "device_limit_bytes"),
                    to_setting(config.host_limit_bytes, "host_limit_bytes")};
  read_loss_scale(config, model, options);
  read_disk(config, options);
  return options;
}

SliceChoice to_slice_choice(const sw_optimizer_config* given) {
  sw_optimizer_config config{};
  if (given != nullptr) std::memcpy(&config, given, std::min(given->size, sizeof config));
  if (config.all_slices == nullptr) return {};
  return {checked(config.all_slices, "all_slices").comm, config.slice};
}

void write_plan(const MemoryPlan& plan, sw_memory_plan* out, std::size_t size) {
  const auto wide = [](std::size_t bytes) { return static_cast<std::int64_t>(bytes); };
  const sw_memory_plan summary{0,
                               wide(plan.footprint.bytes.device),
                               wide(plan.footprint.bytes.host),
                               wide(plan.footprint.state),
                               plan.offload_ratio,
                               plan.fits(Tier::device) && plan.fits(Tier::host) ? 1 : 0,
                               wide(plan.reducer.bytes_sent),
                               wide(plan.partition.gather_bytes_sent),
                               wide(plan.partition.publish_bytes_sent),
                               wide(plan.reducer.replica_bytes_sent),
                               wide(plan.snapshot_bytes),
                               wide(plan.footprint.disk),
                               plan.disk_ratio};
  write_struct(summary, out, size, "plan");
}

}  // namespace sw::api

using namespace sw;
using namespace sw::api;

sw_status sw_optimizer_config_init(sw_optimizer_config* config, size_t size) {
  return guard([&] { write_struct(default_config(), config, size, "config"); });
}

sw_status sw_plan_memory(const sw_model* model, const sw_optimizer_config* config,
                         int32_t world_size, sw_memory_plan* plan, size_t size) {
  return guard([&] {
    const Model& described = checked(model, "model").model;
    require(world_size >= 1 && world_size <= kMaxPlannedRanks, "world_size is ", world_size,
            ", but must be from 1 to ", kMaxPlannedRanks);
    const OptimizerOptions options = to_options(config, described);
    const ShardGroup group = planned_group(world_size, options.shard_size);
    write_plan(MemoryPlan(described, choose_ratios(described, options, group), group), plan, size);
  });
}
