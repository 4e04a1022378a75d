#include "api/training.hpp"

namespace sw::api {

Id to_id(std::int32_t value, const char* name) { return to_size(value, name); }

std::optional<std::size_t> to_setting(std::int64_t value, const char* name) {
  if (value == SW_AUTO) return std::nullopt;
  return to_size(value, name);
}

Pass to_pass(sw_pass value) {
  require(value >= SW_PASS_FORWARD && value <= SW_PASS_EVALUATE, value, " is not an sw_pass");
  return static_cast<Pass>(value);
}

Sync to_sync(sw_sync value) {
  require(value >= SW_SYNC_DEFAULT && value <= SW_SYNC_DEFER, value, " is not an sw_sync");
  return static_cast<Sync>(value);
}

Join to_join(sw_join value) {
  require(value == SW_JOIN_ALL || value == SW_JOIN_FORWARD, value, " is not an sw_join");
  return static_cast<Join>(value);
}

sw_shard to_shard(const Window& window) {
  return {static_cast<std::int64_t>(window.elements.begin),
          static_cast<std::int64_t>(window.elements.size()),
          window.elements.empty() ? nullptr : window.data, static_cast<sw_tier>(window.tier)};
}

std::shared_ptr<const Model> copy_model(const sw_model* model) {
  return std::make_shared<const Model>(checked(model, "model").model);
}

sw_gather_memory to_memory(const sw_gather_memory& memory) {
  require((memory.acquire == nullptr) == (memory.release == nullptr),
          "the acquire and release callbacks come together or not at all");
  return memory;
}

PartitionOptions to_options(const sw_partition_config& config) {
  return {to_setting(config.keep_bytes, "keep_bytes"),
          to_setting(config.prefetch_bytes, "prefetch_bytes"), config.offload != 0,
          config.overlap != 0, to_memory(config.memory)};
}

ReducerOptions to_options(const sw_reducer_config& config) {
  const ReducerOptions options{
      to_setting(config.bucket_bytes, "bucket_bytes"),
      config.reduce_dtype == SW_AUTO ? std::nullopt : std::optional(to_dtype(config.reduce_dtype)),
      config.reduce_dtype == SW_AUTO,
      to_op(config.op),
      config.defer != 0,
      config.overlap != 0};
  const DType wire = options.wire.value_or(DType::float32);
  require(is_trainable(wire), "reduce_dtype is ", name_of(wire),
          ", but must be float32, float16 or bfloat16, or automatic");
  require(options.op == ReduceOp::sum || options.op == ReduceOp::avg,
          "gradients are reduced with sum or avg, not with ", name_of(options.op));
  return options;
}

void share_failure(Communicator& comm, Refusal refusal) noexcept {
  try {
    const Error error = current_error();
    const sw_status status = error.status();
    if (status == SW_ERROR_ARGUMENT || status == SW_ERROR_STATE || status == SW_ERROR_FORKED) {
      if (refusal == Refusal::numbered) comm.refuse(error.what());
    } else if (status != SW_ERROR_NUMERIC && status != SW_ERROR_MISMATCH) {
      // Every rank has those two already. Anything else left this rank halfway through the call.
      comm.abort(error);
    }
  } catch (...) {
    return;  // With no memory for a message, the peers learn of it at their timeout.
  }
}

}  // namespace sw::api
