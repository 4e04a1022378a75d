// A step is: finish the gradients, agree, run a rule, round and publish.
#include <cmath>

#include "base/hash.hpp"
#include "optimizer/optimizer.hpp"
#include "optimizer/replicas.hpp"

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
  std::uint64_t save_stage_ended;
  std::uint64_t state_was_set;
};

}  // namespace

double Optimizer::local_norm(Stream& stream) {
  reducer_.require_finished("the norm");
  pass_.require_between_passes(Track::gradients, "the norm");
  reducer_.require_none_left_over();
  prefetcher_.drop_all(stream);
  const double scaled = loss_scale_.scale * loss_scale_.scale;
  const double all = reducer_.sum_of_squares(reinterpret_cast<double*>(device_sum_.data()), stream);
  replicated_squares_ = reducer_.replicated_squares(stream) / scaled;
  local_norm_ = slices().counted_once(all / scaled, replicated_squares_);
  norm_revision_ = reducer_.revision();
  return local_norm_;
}

StepResult Optimizer::update(const UpdateRequest& request, Stream& stream) {
  require_state(options_.algorithm != Algorithm::none,
                "an optimizer that was created with SW_NO_UPDATE takes no steps");
  bool has_built_in_group = model().rules().size() == 1;
  for (std::size_t group = 0; group < groups_.size() && !has_built_in_group; ++group) {
    has_built_in_group = model().rule_of(static_cast<int>(group)) == kBuiltIn;
  }
  require_state(
      has_built_in_group,
      "every parameter group has a rule of the caller's, so this call would train nothing; "
      "call sw_optimizer_begin_update");
  const auto [result, gradient_scale] = decide(request, stream);
  if (result.skipped) return result;
  std::vector<std::optional<UpdateCoefficients>> coefficients(tensor_steps_.size());
  for (Id tensor = 0; tensor < coefficients.size(); ++tensor) {
    const TensorSpec& spec = model().tensors()[tensor];
    if (!reducer_.used(tensor) || spec.rule != kBuiltIn) continue;
    const GroupSettings& settings = groups_[static_cast<std::size_t>(spec.group)];
    coefficients[tensor] =
        coefficients_for(options_.algorithm, settings, ++tensor_steps_[tensor], gradient_scale);
  }
  updater_.update(coefficients, stream);
  publish(kBuiltIn, stream);
  reducer_.use_up(kBuiltIn, stream);
  return result;
}

StepResult Optimizer::begin_update(const UpdateRequest& request, Stream& stream) {
  model().check_callers_rule(request.rule);
  const auto [result, gradient_scale] = decide(request, stream);
  std::vector<Batches::Need> needs(tensor_steps_.size(), Batches::Need::nothing);
  for (Id tensor = 0; tensor < needs.size() && !result.skipped; ++tensor) {
    if (model().tensors()[tensor].rule != request.rule) continue;
    if (request.scope != UpdateScope::edit && reducer_.used(tensor)) {
      needs[tensor] = Batches::Need::gradient_too;
      ++tensor_steps_[tensor];
    } else if (request.scope != UpdateScope::used) {
      needs[tensor] = Batches::Need::weights;
    }
  }
  open_.emplace(Open{
      request, result.skipped, {store_, wholes_, updater_.walk(), request.rule, std::move(needs)}});
  pass_.set_updating(true);
  open_->batches.scale_gradients(gradient_scale, stream);
  updater_.track_use(stream);
  return result;
}

Batches& Optimizer::batches() {
  if (!open_) fail(SW_ERROR_STATE, "no update is under way; call sw_optimizer_begin_update first");
  return open_->batches;
}

void Optimizer::end_update(Stream& stream) {
  // Other ranks need this one's shards for their batches.
  std::size_t missed = 0;
  do {
    batches().next(stream);
    missed += batches().pieces().size();
  } while (!batches().pieces().empty());
  const UpdateRequest request = open_.value().request;
  const bool skipped = open_.value().skipped;
  open_.reset();
  pass_.set_updating(false);
  if (skipped) return;
  if (store_.map().offloads()) comm().synchronize(stream);
  updater_.round(request.rule, stream);
  publish(request.rule, stream);
  if (request.scope != UpdateScope::edit) reducer_.use_up(request.rule, stream);
  require_state(missed == 0, "the update has ended, but ", missed,
                " of this rank's pieces stayed unchanged; ask for batches until there is none");
}

void Optimizer::publish(Id rule, Stream& stream) {
  edits_.updated(stream);
  partition_.publish(stream, rule);
}

// A rule whose tensors were all idle may find the gradients used up by the others.
bool Optimizer::continues_step(Id rule, Stream& stream) {
  if (reducer_.left_over()) return true;
  return !finding_.waiting.empty() && finding_.waiting[rule] && reducer_.used_up_everywhere(stream);
}

Optimizer::Decision Optimizer::decide(const UpdateRequest& request, Stream& stream) {
  const char* call = request.scale ? "applying an update" : "a step";
  const bool steps = request.scope != UpdateScope::edit;
  pass_.require_between_passes(Track::gradients, call);
  const bool first = steps && !continues_step(request.rule, stream);
  if (first && request.scale) reducer_.require_finished(call);
  if (first && !request.scale) reducer_.finish(stream);
  edits_.inspect(scope_of_step(steps_), stream);
  if (first && norm_revision_ != reducer_.revision()) {
    local_norm(stream);
  } else {
    prefetcher_.drop_all(stream);
    if (store_.map().offloads() || edits_.enabled()) comm().synchronize(stream);
  }
  const auto [sum, finite_scale, save_stage_ended] = agree(request, first, stream);
  if (save_stage_ended) background_save_->advance();

  Decision decision;
  if (first) {
    finding_ = {std::sqrt(sum), loss_scale_.scale, false,
                std::vector(model().rules().size(), true)};
  }
  const bool known = finding_.overflow;
  if (steps) {
    finding_.waiting[request.rule] = false;
    finding_.overflow = known || !finite_scale || !std::isfinite(finding_.grad_norm);
    decision.result = {finding_.grad_norm, !finite_scale || overflowed(request.rule, stream)};
  }
  // A caller that clears the gradients between two rules' updates has taken no second step.
  const bool counts = first && (model().rules().size() == 1 || reducer_.any_used());
  if (decision.result.skipped) reducer_.use_up(request.rule, stream);
  if (counts || finding_.overflow != known) count_step(!finding_.overflow, stream);
  if (decision.result.skipped) return decision;
  if (steps) {
    const double limit = options_.clip_norm / (finding_.grad_norm + kClipEpsilon);
    decision.gradient_scale =
        request.scale.value_or(options_.clip_norm > 0 ? std::min(1.0, limit) : 1) /
        finding_.loss_scale;
  }
  edits_.mark_edits();
  updater_.refresh_masters(stream);
  return decision;
}

void Optimizer::count_step(bool clean, Stream& stream) {
  if (clean) {
    ++steps_;
    partition_.trim();
    loss_scale_.after_clean_step(options_.loss_scale_rules);
    return;
  }
  ++skipped_steps_;
  if (loss_scale_.after_overflow(options_.loss_scale_rules)) return;
  if (reducer_.left_over()) reducer_.clear(stream);
  fail(SW_ERROR_NUMERIC, "gradients are not finite even at the smallest loss scale, ",
       loss_scale_.scale, "; the step was skipped, and the model has probably diverged");
}

// Where neither clipping nor a loss scale ties the rules together, each answers for its own
// gradients, as under PyTorch's GradScaler.
bool Optimizer::overflowed(Id rule, Stream& stream) {
  if (!finding_.overflow) return false;
  if (model().rules().size() == 1 || options_.clip_norm > 0) return true;
  if (options_.loss_scale_rules.window > 0) return true;
  if (!reducer_.any_used()) return false;
  const std::vector<double> norms = reducer_.norms(stream);
  for (Id tensor = 0; tensor < norms.size(); ++tensor) {
    if (model().tensors()[tensor].rule == rule && !std::isfinite(norms[tensor])) return true;
  }
  return false;
}

StepTotals Optimizer::agree(const UpdateRequest& request, bool first, Stream& stream) {
  StepSummary mine{local_norm_,
                   request.scale.value_or(1),
                   loss_scale_.scale,
                   hash_value(request.scope, request.settings),
                   edits_.digest(),
                   background_save_ != nullptr && background_save_->stage_ended() ? 1U : 0U,
                   store_.state_was_set() ? 1U : 0U};
  for (const GroupSettings& settings : groups_) mine.settings = settings.digest(mine.settings);
  std::string subject = request.scale ? "an update" : "a step";
  if (request.rule != kBuiltIn) {
    subject += cat(" of rule ", request.rule, ", ", model().rules()[request.rule].name);
  }
  std::vector<StepSummary> summaries(static_cast<std::size_t>(comm().size()));
  comm().host_all_gather(&mine, summaries.data(), sizeof mine, {subject});

  double sum = 0;
  bool finite = true;
  bool stage_ended = true;
  for (std::size_t rank = 0; rank < summaries.size(); ++rank) {
    if (summaries[rank].settings != summaries[0].settings) {
      fail(SW_ERROR_MISMATCH, request.rule == kBuiltIn ? "" : "the update's scope or ",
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
    stage_ended = stage_ended && summaries[rank].save_stage_ended != 0;
  }
  const auto was_set = [](const StepSummary& summary) { return summary.state_was_set != 0; };
  if (first &&
      (scope_of_step(steps_) == Partition::Scope::all || std::ranges::any_of(summaries, was_set))) {
    require_same_replicas(store_, "the step was not taken", stream);
  }
  if (!slices().several()) return {sum, finite, stage_ended};
  if (first && steps_ == 0 && loaded_checkpoint_.empty())
    require_same_first_weights(store_, stream);
  return agree_across_slices(slices(),
                             {{sum, finite, stage_ended},
                              first ? replicated_squares_ : 0,
                              mine.scale,
                              mine.loss_scale,
                              mine.settings},
                             {subject});
}

}  // namespace sw
