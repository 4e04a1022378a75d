#include "reduce/reducer.hpp"

namespace sw {
namespace {

constexpr const char* kSamePasses =
    "ranks may make different passes, but must take the same steps, and must not use the "
    "gradients on one rank alone";

}  // namespace

Reducer::Reducer(ShardStore& store, const PassState& pass, const ReducerOptions& options)
    : store_(store),
      comm_(store.comm()),
      model_(store.model()),
      map_(store.map()),
      pass_(pass),
      options_(options),
      plan_(map_, options),
      schedule_(model_),
      shards_(store.add(plan_.gradient)),
      wire_(comm_.allocate(plan_.wire_bytes)),
      scratch_(comm_.device().allocate(plan_.scratch_bytes, Tier::device)),
      pool_(comm_, plan_.pool),
      intake_(store, pass, schedule_, pool_,
              options.defer ? WholeGradients::Source::homes : WholeGradients::Source::ring),
      landing_(comm_, map_, shards_, plan_.landing, options.overlap),
      replicas_(store),
      used_(model_.tensors().size()),
      side_(comm_, "reductions", options.overlap && plan_.pool.ring.end > 0) {}

// The calls of a pass overrule a rank that has none to make, which then takes part.
Label Reducer::label(std::string subject) const {
  Label label{std::move(subject), kSamePasses};
  if (in_reducing_pass_) {
    label.precedence = {.level = Precedence::Level::scheduled, .model = store_.number()};
  }
  return label;
}

void Reducer::began(Pass pass, bool reduces, bool held) {
  schedule_.began(pass, held);
  if (pass != Pass::backward) return;
  ++passes_;
  in_reducing_pass_ = reduces;
  const bool has_sums = state_ == Gradients::local;
  state_ = reduces ? Gradients::reducing : Gradients::local;
  if (reduces) {
    agree_on_order();
    replicas_.begin_pass();
  }
  // Ranks may have deferred different numbers of passes, and some of them none.
  narrow_ = reduces && plan_.narrow && !any_rank(has_sums, "the start of a backward pass");
  intake_.open().set_narrow(narrow_);
}

void Reducer::left(Id unit, Company company, const Schedule::ToCome& to_come, Stream& stream) {
  schedule_.left(unit, to_come);
  if (state_ != Gradients::reducing) return;
  if (schedule_.in_doubt(unit)) settle_doubt(unit, company);
  launch_closed(stream);
}

// A caller whose gradients travel as they arrive gives one for a tensor, so it holds that back
// until the last forward pass that backward goes through.
void Reducer::settle_doubt(Id unit, Company company) {
  if (!options_.as_they_arrive || company == Company::unknown || plan_.unit_bytes[unit] == 0)
    return;
  const bool given = std::ranges::any_of(model_.units()[unit].parts,
                                         [&](Id part) { return intake_.open().holds(part); });
  schedule_.assume_one_forward(
      company == Company::in_step ? any_rank(given, "the first gradients of a pass") : given);
}

void Reducer::ended(bool maybe_late, Stream& stream) {
  schedule_.ended();
  if (state_ != Gradients::reducing) return;
  launch_rest(stream);
  if (maybe_late) launch_late(stream);
  in_reducing_pass_ = false;
}

void Reducer::recall_loans(std::optional<Id> unit, Stream& stream) {
  if (!unit || !pass_.entered(Track::gradients, *unit)) intake_.recall(unit, stream);
}

void Reducer::add_gradients(std::span<const Gradient> gradients, Stream& stream) {
  for (const Gradient& gradient : gradients) intake_.check(gradient);
  for (const Gradient& gradient : gradients) used_[gradient.tensor] = 1;
  side_.await_use(stream);
  intake_.add(gradients, state_ == Gradients::reducing, stream);
  side_.track_use(stream);
}

std::byte* Reducer::gradient_buffer(Id tensor, DType type, Stream& stream) {
  intake_.check(tensor, type);
  side_.await_use(stream);
  std::byte* data = intake_.lend(tensor, type, state_ == Gradients::reducing, stream);
  side_.track_use(stream);
  return data;
}

bool Reducer::any_rank(bool mine, const char* subject) {
  std::uint8_t flag = mine ? 1 : 0;
  comm_.host_all_reduce(&flag, 1, DType::uint8, ReduceOp::max, label(subject));
  return flag != 0;
}

void Reducer::join(Stream& stream) {
  const auto mine = [this] { return std::vector<std::uint8_t>{passes_ > 0}; };
  const std::size_t any = after_all_passes(mine, kJoinSubject, stream)[0];
  passes_ = std::max(passes_, any);
}

void Reducer::finish(Stream& stream) {
  pass_.require_between_passes(Track::gradients, "finishing the gradients");
  const bool deferred = agree_on_gradients(stream);
  agree_on_order();
  intake_.open().set_narrow(false);
  const bool unaveraged = replicas_.finish(deferred);
  if (deferred) {
    launch_rest(stream);
  } else if (unaveraged) {
    for (const Bucket& bucket : *buckets_) launch_average(bucket, stream);
  }
  side_.await_use(stream);
  stream.wait(*record_event(comm_.device(), side_.stream(stream)));
  landing_.await(stream);
  schedule_.forget_uses();
  if (state_ != Gradients::finished) pool_.trim();
  state_ = Gradients::finished;
  ++revision_;
}

std::vector<std::uint8_t> Reducer::after_all_passes(
    const std::function<std::vector<std::uint8_t>()>& make, const char* subject, Stream& stream) {
  for (;;) {
    std::vector<std::uint8_t> flags = make();
    const Collective reduce{.kind = CollectiveKind::all_reduce,
                            .send = flags.data(),
                            .recv = flags.data(),
                            .count = flags.size(),
                            .type = DType::uint8,
                            .op = ReduceOp::max};
    const Label idle{subject, kSamePasses, {.model = store_.number()}};
    if (comm_.offer_or_serve(reduce, idle, stream)) return flags;
  }
}

bool Reducer::agree_on_gradients(Stream& stream) {
  const auto mine = [this] {
    std::vector<std::uint8_t> flags = used_;
    flags.push_back(state_ == Gradients::local || reductions_ == 0 ? 1 : 0);
    // The maximum of a byte's complement tells its minimum, and so whether ranks differ.
    for (const std::size_t count : {reductions_, clears_, discards_}) {
      flags.push_back(static_cast<std::uint8_t>(count));
      flags.push_back(static_cast<std::uint8_t>(~count));
    }
    flags.push_back(intake_.open().exact_in_own_types() ? 0 : 1);
    return flags;
  };
  std::vector<std::uint8_t> flags = after_all_passes(mine, "finishing the gradients", stream);
  slices().take_maximum(flags, {"finishing the gradients", "all slices must take the same steps"});
  clears_ = discards_ = 0;
  const std::span<const std::uint8_t> agreed = std::span(flags).subspan(used_.size());
  const auto differs = [&](std::size_t at) { return (agreed[at] ^ agreed[at + 1]) != 0xFF; };
  const bool reductions_differ = differs(1);
  const bool clears_differ = differs(3);
  const bool discards_differ = differs(5);
  // One rank may clear when it has nothing to lose, and all may clear when only some have.
  if (reductions_differ || (clears_differ && discards_differ)) {
    discard(stream);
    fail(SW_ERROR_MISMATCH,
         "some ranks cleared their gradients (zero_grad) and others did not, so all gradients were "
         "discarded and no step was taken; every rank must clear them at the same point",
         slices().several() ? ", and every slice must make the same number of passes that reduce"
                            : "");
  }
  std::copy_n(flags.begin(), used_.size(), used_.begin());
  if (passes_ == 0 && any_used()) passes_ = 1;  // Other ranks have deferred theirs.
  // One deferred pass leaves sums that lose nothing in their own types, if there is room for that.
  narrow_ = plan_.narrow && plan_.wire_bytes > 0 && flags.back() == 0;
  return agreed[0] != 0;
}

void Reducer::clear(Stream& stream) {
  pass_.require_between_passes(Track::gradients, "clearing the gradients");
  ++clears_;
  if (state_ == Gradients::local || state_ == Gradients::reduced) ++discards_;
  discard(stream);
}

void Reducer::use_up(Id rule, Stream& stream) {
  for (Id tensor = 0; tensor < used_.size(); ++tensor) {
    if (model_.tensors()[tensor].rule == rule) used_[tensor] = 0;
  }
  left_over_ = any_used();
  if (left_over_) return;
  clear(stream);
  used_up_ = true;
}

bool Reducer::used_up_everywhere(Stream& stream) {
  const auto mine = [this] {
    return std::vector<std::uint8_t>{!used_up_ || state_ != Gradients::none};
  };
  return after_all_passes(mine, "whether a new step has begun", stream)[0] == 0;
}

void Reducer::require_none_left_over() const {
  if (!left_over_) return;
  const auto tensor = static_cast<Id>(std::ranges::find(used_, 1) - used_.begin());
  fail(SW_ERROR_STATE, "one optimizer has taken its step, but the gradient of \"",
       model_.tensors()[tensor].name,
       "\" still waits for another's. Take that step, or clear the gradients (zero_grad), first");
}

void Reducer::discard(Stream& stream) {
  side_.await_use(stream);
  side_.track_use(stream);  // The next reduction must not overtake this stream's use of the shards.
  if (state_ == Gradients::local || state_ == Gradients::reducing) {
    const EventPtr done = record_event(comm_.device(), stream);
    for (Id part = 0; part < model_.parts().size(); ++part) intake_.open().retire(part, done);
  }
  if (plan_.acquired_bytes > 0) {
    stream.wait(*record_event(comm_.device(), side_.stream(stream)));
    for (Id part = 0; part < model_.parts().size(); ++part) shards_.attach(part, {});
  }
  std::ranges::fill(used_, 0);
  passes_ = reductions_ = 0;
  left_over_ = used_up_ = false;
  state_ = Gradients::none;
}

void Reducer::require_finished(const char* call) const {
  require_state(state_ == Gradients::finished, call, " needs the gradients to be finished first");
}

void Reducer::require_readable(Id tensor) const {
  const TensorSpec& spec = model_.tensor(tensor);
  require(spec.trained(), "tensor \"", spec.name, "\" is frozen and has no gradient");
  require_finished("reading a gradient shard");
}

Window Reducer::shard(Id tensor, Tier tier) {
  landing_.expose(model_.tensor(tensor).part);
  return shards_.window(tensor, tier);
}

double Reducer::sum_of_squares(double* pinned, Stream& stream) {
  std::vector<FloatSpan> spans;
  for (Id part = 0; part < model_.parts().size(); ++part) {
    const std::size_t count = map_.split(part).device.size();
    if (count > 0 && !landing_.serves(part)) spans.push_back({shards_.floats(part, 0), count});
  }
  {
    const StreamRange range(stream, "update", "norm");
    comm_.device().sum_squares(spans, pinned, stream);
  }
  side_.track_use(stream);
  comm_.synchronize(stream);
  // The offloaded parts come after all others, so this continues one fixed order of additions.
  return map_.group().counted_once(landing_.add_squares(*pinned, stream));
}

std::vector<double> Reducer::norms(Stream& stream) {
  require_finished("reading the norms");
  pass_.require_between_passes(Track::gradients, "reading the norms");
  return tensor_norms_.of_all(used_, stream);
}

Footprint Reducer::footprint() const {
  Footprint held = plan_.footprint;
  held.bytes.device -= plan_.acquired_bytes - shards_.attached_bytes();
  return held + Footprint{{}, 0, pool_.spill_bytes() + landing_.spill_bytes()};
}

Counters Reducer::counters() const {
  return {counter("gradient_bytes", plan_.footprint.state), counter("buckets", launches_),
          counter("gradient_bytes_sent", bytes_sent_),
          counter("replica_bytes_sent", replicas_.bytes_sent()),
          counter("spilled_units", late_units_)};
}

}  // namespace sw
