#include "optimizer/optimizer.hpp"

#include <limits>

#include "comm/agreement.hpp"
#include "device/host/host_device.hpp"
#include "optimizer/replicas.hpp"
#include "partition/warm_up.hpp"

namespace sw {

std::unique_ptr<Optimizer> Optimizer::create(const std::shared_ptr<Communicator>& comm,
                                             const std::shared_ptr<const Model>& model,
                                             OptimizerOptions options) {
  const Label label{"creating an optimizer"};
  require_same_everywhere(*comm, options.describe() + model->describe(), label);
  const Sharding sharding(*comm, options.shard_size, label);
  options.reducer.adapt_to(comm->device(), sharding);
  warm_up_gathers(*comm, *model, sharding, label);
  warm_up_reductions(*comm, *model, sharding, options.reducer.wire, label);
  warm_up_whole_tensors(*comm, *model, sharding, label);
  comm->agree(label, [&] {
    if (tiers_share_memory(comm->device()) && !(options.limits.device && options.limits.host)) {
      options.both_tiers = comm->device().available_bytes(Tier::host);
    }
    for (const Tier tier : kTiers) {
      if (!options.limits[tier]) options.limits[tier] = comm->device().available_bytes(tier);
    }
  });
  // Ranks share their ratios, so the rank with the least room decides.
  const auto take_least = [&](std::optional<std::size_t>& limit) {
    constexpr std::size_t kNone = std::numeric_limits<std::int64_t>::max();
    auto least = static_cast<std::int64_t>(std::min(limit.value_or(kNone), kNone));
    comm->host_all_reduce(&least, 1, DType::int64, ReduceOp::min, label);
    limit = static_cast<std::size_t>(least);
  };
  if (!options.offload_ratio) take_least(options.limits.device);
  if (!options.disk_ratio) {
    take_least(options.limits.host);
    take_least(options.both_tiers);
  }
  options = choose_ratios(*model, options, sharding.group);
  const MemoryPlan plan(*model, options, sharding.group);
  comm->agree(label, [&] { plan.require_fits(); });
  std::unique_ptr<Optimizer> optimizer;
  comm->agree(label, [&] {
    optimizer = std::make_unique<Optimizer>(comm, model, sharding, options, plan);
  });
  optimizer->partition_.make_windows(label);
  return optimizer;
}

Optimizer::Optimizer(const std::shared_ptr<Communicator>& comm,
                     const std::shared_ptr<const Model>& model, const Sharding& sharding,
                     const OptimizerOptions& options, MemoryPlan plan)
    : options_(options),
      plan_(std::move(plan)),
      device_sum_(comm->device().allocate(sizeof(double), Tier::host)),
      store_(comm, model, sharding, {plan_.offload_ratio, plan_.disk_ratio, options.disk_path}),
      pass_(*model),
      partition_(store_, options.partition),
      prefetcher_(partition_),
      reducer_(store_, pass_, options.reducer),
      driver_(store_, pass_, &prefetcher_, &reducer_),
      updater_(comm, store_, plan_.update),
      wholes_(store_),
      edits_(partition_, options.follow_edits),
      groups_(options.groups),
      tensor_steps_(model->tensors().size()),
      loss_scale_{options.loss_scale} {}

const GroupSettings& Optimizer::group(std::size_t index) const {
  require(index < groups_.size(), "there is no group ", index, ": the optimizer has ",
          groups_.size());
  return groups_[index];
}

void Optimizer::set_group(std::size_t index, const GroupSettings& settings) {
  static_cast<void>(group(index));
  const bool built_in = model().rule_of(static_cast<int>(index)) == kBuiltIn;
  settings.check(built_in ? std::optional(options_.algorithm) : std::nullopt);
  groups_[index] = settings;
}

void Optimizer::set_loss_scale(double scale) {
  require_state(reducer_.passes() == 0,
                "the loss scale can't change while there are gradients; step or clear them first");
  loss_scale_ = {scale};
}

void Optimizer::require_same_weights(const char* outcome, Stream& stream) {
  edits_.inspect(Partition::Scope::all, stream);
  comm().synchronize(stream);
  const std::uint64_t mine = edits_.digest();
  std::vector<std::uint64_t> all(static_cast<std::size_t>(comm().size()));
  comm().host_all_gather(&mine, all.data(), sizeof mine, {"comparing the ranks' weights"});
  if (std::ranges::count(all, mine) != std::ssize(all)) edits_.refuse(outcome, stream);
  require_same_replicas(store_, outcome, stream);
}

const Slot& Optimizer::slot_of(Id tensor, std::string_view name, Id rule) const {
  const TensorSpec& spec = model().tensor(tensor);
  const Slot* slot = name == kWeights || name == kGradient ? nullptr : store_.find(name, rule);
  const std::string trainer =
      spec.rule == kBuiltIn ? name_of(options_.algorithm) : model().rules()[spec.rule].name;
  require(slot != nullptr && slot->covers(tensor), "tensor \"", spec.name,
          "\" has no such state: it is ", spec.trained() ? "trained with " + trainer : "frozen");
  return *slot;
}

Window Optimizer::state_shard(Id tensor, std::string_view name, Tier tier, Stream& stream) {
  const Slot& slot = slot_of(tensor, name, model().tensor(tensor).rule);
  const Window window = slot.lend(tensor, tier);
  // During an update, master weights are ahead of the weights.
  if (slot.kind() == SlotKind::master && !open_) updater_.refresh_master(tensor, tier, stream);
  return window;
}

Counters Optimizer::counters() const {
  const Footprint total = partition_.footprint() + reducer_.footprint() + plan_.update.footprint;
  Counters all{counter("steps", steps_),
               counter("skipped_steps", skipped_steps_),
               counter("device_bytes", total.bytes.device),
               counter("host_bytes", total.bytes.host),
               counter("disk_bytes", total.disk),
               counter("state_bytes", total.state),
               counter("spill_bytes", total.spill),
               counter("snapshot_bytes",
                       background_save_ != nullptr ? background_save_->snapshot_bytes() : 0),
               counter("bytes_between_machines", store_.comm().bytes_between_machines())};
  for (const Counters& more : {partition_.counters(), prefetcher_.counters(), reducer_.counters(),
                               store_.disk_counters()}) {
    all.insert(all.end(), more.begin(), more.end());
  }
  return all;
}

}  // namespace sw
