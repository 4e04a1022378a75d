#include "optimizer/optimizer.hpp"

#include <cmath>
#include <limits>

#include "comm/agreement.hpp"
#include "device/host/host_device.hpp"
#include "partition/warm_up.hpp"

namespace sw {
namespace {

constexpr double kClipEpsilon = 1e-6;

// What each rank brings to a step.
struct Vote {
  double sum_of_squares;
  double scale;
  double loss_scale;
  std::uint64_t settings;
};

}  // namespace

std::unique_ptr<Optimizer> Optimizer::create(const std::shared_ptr<Communicator>& comm,
                                             const std::shared_ptr<const Model>& model,
                                             OptimizerOptions options) {
  const Label label{"creating an optimizer"};
  require_same_everywhere(*comm, options.describe() + model->describe(), label);
  warm_up_gathers(*comm, *model, label);
  warm_up_reductions(*comm, *model, options.reducer.wire, label);
  std::optional<std::size_t> both_tiers;
  comm->agree(label, [&] {
    if (tiers_share_memory(comm->device()) && !(options.limits.device && options.limits.host)) {
      both_tiers = comm->device().available_bytes(Tier::host);
    }
    for (const Tier tier : kTiers) {
      if (!options.limits[tier]) options.limits[tier] = comm->device().available_bytes(tier);
    }
  });
  if (options.automatic_ratio) {
    // Ranks share one ratio, so the rank with the least room decides.
    auto least = static_cast<std::int64_t>(std::min<std::size_t>(
        options.limits.device.value_or(0), std::numeric_limits<std::int64_t>::max()));
    comm->host_all_reduce(&least, 1, DType::int64, ReduceOp::min, label);
    options.limits.device = static_cast<std::size_t>(least);
    options = choose_ratio(*model, options, comm->size());
  }
  const MemoryPlan plan(*model, options, comm->size());
  comm->agree(label, [&] { plan.require_fits(both_tiers); });
  std::unique_ptr<Optimizer> optimizer;
  comm->agree(label, [&] { optimizer = std::make_unique<Optimizer>(comm, model, options, plan); });
  return optimizer;
}

Optimizer::Optimizer(const std::shared_ptr<Communicator>& comm,
                     const std::shared_ptr<const Model>& model, const OptimizerOptions& options,
                     MemoryPlan plan)
    : options_(options),
      plan_(std::move(plan)),
      partition_(comm, model, options.partition),
      prefetcher_(partition_),
      reducer_(comm, model, options.reducer),
      state_(partition_, options.algorithm, plan_),
      updater_(comm, partition_, reducer_, state_, plan_.state),
      groups_(options.groups),
      tensor_steps_(model->tensors().size()),
      loss_scale_{options.loss_scale} {
  partition_.set_follower(&state_);
}

Optimizer::~Optimizer() { partition_.set_follower(nullptr); }

const GroupSettings& Optimizer::group(std::size_t index) const {
  require(index < groups_.size(), "there is no group ", index, ": the optimizer has ",
          groups_.size());
  return groups_[index];
}

void Optimizer::set_group(std::size_t index, const GroupSettings& settings) {
  static_cast<void>(group(index));
  settings.check(options_.algorithm);
  groups_[index] = settings;
}

void Optimizer::set_loss_scale(double scale) {
  require_state(!reducer_.accumulating(),
                "the loss scale can't change while there are gradients; step or clear them first");
  loss_scale_ = {scale};
}

// The caller may also drive the prefetcher or the reducer alone. So each of these four calls first
// asks the one that goes second, lest its refusal leave the other changed.
void Optimizer::begin_pass(Pass pass, Sync sync, Stream& stream) {
  prefetcher_.pass().require_between_passes("beginning a pass");
  reducer_.begin_pass(pass, sync, partition_.all_held());
  prefetcher_.begin_pass(pass, stream);
}

void Optimizer::enter(Id unit, Stream& stream) {
  prefetcher_.pass().require_may_enter(unit);
  reducer_.enter(unit);
  prefetcher_.enter(unit, stream);
}

// Compute waits for gathers but not for reductions, so the gathers go first.
void Optimizer::leave(Id unit, Stream& stream) {
  reducer_.pass().require_may_leave(unit);
  prefetcher_.leave(unit, stream);
  reducer_.leave(unit, stream);
}

void Optimizer::end_pass(Stream& stream) {
  reducer_.pass().require_may_end();
  prefetcher_.end_pass(stream);
  reducer_.end_pass(stream);
}

StepResult Optimizer::step(Stream& stream) {
  require_updates();
  reducer_.pass().require_between_passes("a step");
  reducer_.finish(stream);
  local_norm(stream);
  return conclude(std::nullopt, stream);
}

double Optimizer::local_norm(Stream& stream) {
  reducer_.require_finished("the norm");
  reducer_.pass().require_between_passes("the norm");
  prefetcher_.drop_all(stream);
  local_norm_ = updater_.sum_of_squares(stream) / (loss_scale_.scale * loss_scale_.scale);
  norm_revision_ = reducer_.revision();
  return local_norm_;
}

StepResult Optimizer::apply(double scale, Stream& stream) {
  require_updates();
  reducer_.require_finished("applying an update");
  reducer_.pass().require_between_passes("applying an update");
  if (norm_revision_ != reducer_.revision()) {
    local_norm(stream);
  } else {
    prefetcher_.drop_all(stream);
    if (plan_.reducer.shards.host.bytes() > 0) comm().synchronize(stream);
  }
  return conclude(scale, stream);
}

void Optimizer::require_updates() const {
  require_state(options_.algorithm != Algorithm::none,
                "an optimizer that was created with SW_NO_UPDATE takes no steps");
}

StepResult Optimizer::conclude(std::optional<double> scale, Stream& stream) {
  Vote mine{local_norm_, scale.value_or(1), loss_scale_.scale, 0};
  for (const GroupSettings& settings : groups_) mine.settings = settings.digest(mine.settings);
  std::vector<Vote> votes(static_cast<std::size_t>(comm().size()));
  comm().host_all_gather(&mine, votes.data(), sizeof mine, {scale ? "an update" : "a step"});

  double sum = 0;
  bool finite = true;
  for (std::size_t rank = 0; rank < votes.size(); ++rank) {
    if (votes[rank].settings != votes[0].settings) {
      fail(SW_ERROR_MISMATCH,
           "the parameter groups' settings, such as lr, differ between rank 0 and rank ", rank,
           "; the step was not taken");
    }
    if (votes[rank].loss_scale != votes[0].loss_scale) {
      fail(SW_ERROR_MISMATCH, "the loss scale is ", votes[0].loss_scale, " on rank 0 but ",
           votes[rank].loss_scale, " on rank ", rank, "; the step was not taken");
    }
    sum += votes[rank].sum_of_squares;
    finite = finite && std::isfinite(votes[rank].scale);
  }
  const StepResult result{std::sqrt(sum), !finite || !std::isfinite(sum)};

  if (result.skipped) {
    reducer_.clear(stream);
    ++skipped_steps_;
    if (!loss_scale_.after_overflow(options_.loss_scale_rules)) {
      fail(SW_ERROR_NUMERIC, "gradients are not finite even at the smallest loss scale, ",
           loss_scale_.scale, "; the step was skipped, and the model has probably diverged");
    }
    return result;
  }
  if (!scale && options_.clip_norm > 0) {
    scale = std::min(1.0, options_.clip_norm / (result.grad_norm + kClipEpsilon));
  }
  update(scale.value_or(1) / loss_scale_.scale, stream);
  reducer_.clear(stream);
  ++steps_;
  loss_scale_.after_clean_step(options_.loss_scale_rules);
  return result;
}

void Optimizer::update(double gradient_scale, Stream& stream) {
  std::vector<std::optional<UpdateCoefficients>> orders(tensor_steps_.size());
  for (Id tensor = 0; tensor < orders.size(); ++tensor) {
    if (!reducer_.used(tensor)) continue;
    const auto group = static_cast<std::size_t>(model().tensors()[tensor].group);
    orders[tensor] = coefficients_for(options_.algorithm, groups_[group], ++tensor_steps_[tensor],
                                      gradient_scale);
  }
  updater_.update(orders, stream);
  partition_.publish(stream, Partition::Scope::trained);
}

Counters Optimizer::counters() const {
  const PerTier<std::size_t> state = state_.bytes();
  const Footprint total = partition_.footprint() + reducer_.footprint() +
                          Footprint{state, state.device + state.host} +
                          Footprint{updater_.buffer_bytes()};
  Counters all{counter("steps", steps_),
               counter("skipped_steps", skipped_steps_),
               counter("device_bytes", total.bytes.device),
               counter("host_bytes", total.bytes.host),
               counter("state_bytes", total.state),
               counter("spill_bytes", total.spill)};
  for (const Counters& more :
       {partition_.counters(), prefetcher_.counters(), reducer_.counters()}) {
    all.insert(all.end(), more.begin(), more.end());
  }
  return all;
}

}  // namespace sw
