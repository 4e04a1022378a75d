#include "optimizer/optimizer.hpp"

#include <cmath>
#include <limits>

#include "comm/agreement.hpp"
#include "device/host/host_device.hpp"
#include "partition/warm_up.hpp"

namespace sw {
namespace {

constexpr double kClipEpsilon = 1e-6;

// Frozen weights may be most of a model, so few steps read them. The first one does.
Partition::Scope scope_of_step(std::size_t step) {
  constexpr std::size_t kFrozenPeriod = 16;
  return step % kFrozenPeriod == 0 ? Partition::Scope::all : Partition::Scope::trained;
}

// What each rank brings to a step.
struct StepSummary {
  double sum_of_squares;
  double scale;
  double loss_scale;
  std::uint64_t settings;
  std::uint64_t weights;
};

}  // namespace

std::unique_ptr<Optimizer> Optimizer::create(const std::shared_ptr<Communicator>& comm,
                                             const std::shared_ptr<const Model>& model,
                                             OptimizerOptions options) {
  const Label label{"creating an optimizer"};
  require_same_everywhere(*comm, options.describe() + model->describe(), label);
  options.reducer.adapt_to(*comm);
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
  if (!options.offload_ratio) {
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
  optimizer->partition_.make_windows(label);
  return optimizer;
}

Optimizer::Optimizer(const std::shared_ptr<Communicator>& comm,
                     const std::shared_ptr<const Model>& model, const OptimizerOptions& options,
                     MemoryPlan plan)
    : options_(options),
      plan_(std::move(plan)),
      device_sum_(comm->device().allocate(sizeof(double), Tier::host)),
      store_(comm, model, plan_.offload_ratio),
      pass_(*model),
      partition_(store_, options.partition),
      prefetcher_(partition_, pass_),
      reducer_(store_, pass_, options.reducer),
      driver_(pass_, &prefetcher_, &reducer_),
      updater_(comm, store_, plan_.update),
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
  settings.check(options_.algorithm);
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
}

StepResult Optimizer::step(Stream& stream) {
  require_updates();
  pass_.require_between_passes(Track::gradients, "a step");
  reducer_.finish(stream);
  edits_.inspect(scope_of_step(steps_), stream);
  local_norm(stream);
  return agree_and_update(std::nullopt, stream);
}

double Optimizer::local_norm(Stream& stream) {
  reducer_.require_finished("the norm");
  pass_.require_between_passes(Track::gradients, "the norm");
  prefetcher_.drop_all(stream);
  local_norm_ = reducer_.sum_of_squares(reinterpret_cast<double*>(device_sum_.data()), stream) /
                (loss_scale_.scale * loss_scale_.scale);
  norm_revision_ = reducer_.revision();
  return local_norm_;
}

StepResult Optimizer::apply(double scale, Stream& stream) {
  require_updates();
  reducer_.require_finished("applying an update");
  pass_.require_between_passes(Track::gradients, "applying an update");
  edits_.inspect(scope_of_step(steps_), stream);
  if (norm_revision_ != reducer_.revision()) {
    local_norm(stream);
  } else {
    prefetcher_.drop_all(stream);
    if (store_.map().offloads() || edits_.enabled()) comm().synchronize(stream);
  }
  return agree_and_update(scale, stream);
}

void Optimizer::require_updates() const {
  require_state(options_.algorithm != Algorithm::none,
                "an optimizer that was created with SW_NO_UPDATE takes no steps");
}

StepResult Optimizer::agree_and_update(std::optional<double> scale, Stream& stream) {
  StepSummary mine{local_norm_, scale.value_or(1), loss_scale_.scale, 0, edits_.digest()};
  for (const GroupSettings& settings : groups_) mine.settings = settings.digest(mine.settings);
  std::vector<StepSummary> summaries(static_cast<std::size_t>(comm().size()));
  comm().host_all_gather(&mine, summaries.data(), sizeof mine, {scale ? "an update" : "a step"});

  double sum = 0;
  bool finite = true;
  for (std::size_t rank = 0; rank < summaries.size(); ++rank) {
    if (summaries[rank].settings != summaries[0].settings) {
      fail(SW_ERROR_MISMATCH,
           "the parameter groups' settings, such as lr, differ between rank 0 and rank ", rank,
           "; the step was not taken");
    }
    if (summaries[rank].loss_scale != summaries[0].loss_scale) {
      fail(SW_ERROR_MISMATCH, "the loss scale is ", summaries[0].loss_scale, " on rank 0 but ",
           summaries[rank].loss_scale, " on rank ", rank, "; the step was not taken");
    }
    if (summaries[rank].weights != summaries[0].weights) {
      edits_.refuse("the step was not taken", stream);
    }
    sum += summaries[rank].sum_of_squares;
    finite = finite && std::isfinite(summaries[rank].scale);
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
  std::vector<std::optional<UpdateCoefficients>> coefficients(tensor_steps_.size());
  for (Id tensor = 0; tensor < coefficients.size(); ++tensor) {
    if (!reducer_.used(tensor)) continue;
    const auto group = static_cast<std::size_t>(model().tensors()[tensor].group);
    coefficients[tensor] = coefficients_for(options_.algorithm, groups_[group],
                                            ++tensor_steps_[tensor], gradient_scale);
  }
  edits_.mark_edits();
  updater_.update(coefficients, stream);
  edits_.updated(stream);
  partition_.publish(stream, Partition::Scope::trained);
}

Counters Optimizer::counters() const {
  const Footprint total = partition_.footprint() + reducer_.footprint() + plan_.update.footprint;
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
