#include "passes/driver.hpp"

namespace sw {
namespace {

constexpr const char* kSameHolds =
    "ranks may take different paths through a model, but must make all other collective calls "
    "together, after a join, and never on one rank alone";

std::vector<bool> gathered_units(const Model& model, const Prefetcher* prefetcher) {
  std::vector<bool> gathered(model.units().size());
  for (Id unit = 0; unit < gathered.size() && prefetcher != nullptr; ++unit) {
    gathered[unit] = prefetcher->gathers(unit);
  }
  return gathered;
}

}  // namespace

PassDriver::PassDriver(const ShardStore& store, PassState& state, Prefetcher* prefetcher,
                       Reducer* reducer)
    : store_(store),
      comm_(store.comm()),
      state_(state),
      prefetcher_(prefetcher),
      reducer_(reducer),
      protocol_(gathered_units(store.model(), prefetcher)) {
  comm_.set_server(store_.number(),
                   [this](Precedence winner, Stream& stream) { serve(winner, stream); });
}

PassDriver::~PassDriver() { comm_.set_server(store_.number(), {}); }

// Only calls for the weights have a stream that gathers may be ordered on.
Tracks PassDriver::on_course(Tracks tracks) const {
  const std::optional<Opening>& opening = postponed_ ? postponed_ : protocol_.opening();
  return opening && has(tracks, Track::weights) ? tracks & opening->tracks : Tracks::none;
}

void PassDriver::begin(Tracks tracks, Pass pass, Sync sync, Stream& stream) {
  const bool differentiates = has(tracks, Track::gradients) && pass == Pass::backward;
  if (differentiates) reducer_->require_none_left_over();
  state_.begin(tracks, pass);
  const Opening opening{pass, tracks, differentiates && reducer_->reduces(sync)};
  const bool held = has(tracks, Track::weights) && prefetcher_->all_held();
  if (held || !has(tracks, Track::weights)) {
    tell_begin(opening, held, stream);
  } else if (pass == Pass::evaluate &&
             (protocol_.expected() != opening || prefetcher_->any_held())) {
    postponed_ = opening;
  } else {
    run({Kind::begin, opening}, stream);
  }
}

void PassDriver::enter(Tracks tracks, Id unit, Stream& stream) {
  state_.enter(tracks, unit);
  const bool weights = has(tracks, Track::weights);
  if (postponed_ && weights && !prefetcher_->present(unit)) {
    run({Kind::begin, *std::exchange(postponed_, std::nullopt)}, stream);
  }
  const Tracks shared = on_course(tracks);
  const auto number = static_cast<std::uint32_t>(unit);
  if (shared != Tracks::none && !postponed_) run({Kind::visit, {}, {number, shared}}, stream);
  tell_visit({number, tracks - shared}, stream);
  if (weights) prefetcher_->use(unit, stream);
}

void PassDriver::leave(Tracks tracks, Id unit, Stream& stream) {
  state_.leave(tracks, unit);
  if (has(tracks, Track::weights)) prefetcher_->end_use(unit, stream);
  if (has(tracks, Track::gradients)) reducer_->recall_loans(unit, stream);
  const auto number = static_cast<std::uint32_t>(unit);
  const Tracks shared = on_course(tracks);
  const Path& entries = protocol_.entries();
  auto entry = std::ranges::find(entries, Visit{number, shared});
  // The caller may have entered the tracks together and leave them apart, or the reverse.
  if (entry == entries.end()) entry = std::ranges::find(entries, number, &Visit::unit);
  if (shared != Tracks::none && entry != entries.end()) {
    tracks = tracks - entry->tracks;
    run({Kind::visit, {}, entry->exit()}, stream);
  }
  tell_visit({number, shared == Tracks::none ? tracks : tracks - Tracks::weights, 0}, stream);
}

void PassDriver::end(Tracks tracks, Stream& stream) {
  state_.end(tracks);
  if (has(tracks, Track::weights)) prefetcher_->end_uses(stream);
  if (has(tracks, Track::gradients)) reducer_->recall_loans(std::nullopt, stream);
  ending_ = tracks & on_course(Tracks::both);
  if (ending_ != Tracks::none && !std::exchange(postponed_, std::nullopt)) run({Kind::end}, stream);
  tell_end(tracks - ending_, true, stream);
}

void PassDriver::join(Join until, Stream& stream) {
  state_.require_no_update("a join");
  if (state_.in_any_pass()) {
    if (protocol_.opening()) run({Kind::rest}, stream);
  } else if (until == Join::forward) {
    if (!prefetcher_->all_held()) run({Kind::pause}, stream);
  } else if (reducer_ != nullptr) {
    reducer_->join(stream);
  } else {
    comm_.join({kJoinSubject, kSameHolds}, stream);
  }
}

void PassDriver::refuse(const std::string& what) {
  comm_.abort({SW_ERROR_MISMATCH, cat("rank ", comm_.rank(), " ", what, "; ", kSameHolds)});
  comm_.check();
}

void PassDriver::serve_hold(Id unit, Stream& stream) {
  if (protocol_.opening() || prefetcher_->present(unit)) {
    refuse(cat(protocol_.opening() ? "is inside a pass" : "already has the unit",
               ", while another gathers \"", store_.model().units()[unit].name, " (to hold)\""));
  }
  prefetcher_->serve_hold(unit, stream);
}

void PassDriver::serve(Precedence winner, Stream& stream) {
  if (state_.in_any_pass()) {
    refuse("waits for the others from inside a pass, while they go on with that model");
  }
  if (winner.held != 0) return serve_hold(winner.held - 1, stream);
  const bool scheduled = winner.level == Precedence::Level::scheduled;
  // Where nothing is gathered, only a pass that reduces makes calls.
  if (scheduled && reducer_ != nullptr && (prefetcher_ == nullptr || prefetcher_->all_held())) {
    tell_begin({Pass::backward, Tracks::gradients, 1}, prefetcher_ != nullptr, stream);
    return tell_end(Tracks::gradients, true, stream);
  }
  if (scheduled) protocol_.overruled();
  run({Kind::serve}, stream);
}

void PassDriver::run(const Protocol::Request& request, Stream& stream) {
  protocol_.request(request);
  const Protocol::Present present = [this](Id unit) { return prefetcher_->present(unit); };
  try {
    for (;;) {
      const Protocol::Action action = protocol_.next(present);
      if (std::holds_alternative<Protocol::Done>(action)) return;
      if (const auto* mine = std::get_if<Protocol::Bid>(&action)) {
        bid(*mine, stream);
      } else if (std::holds_alternative<Protocol::Share>(action)) {
        share_paths();
      } else {
        take(action, stream);
      }
    }
  } catch (...) {
    comm_.abort(current_error());  // This rank can't keep to the course any more.
    throw;
  }
}

void PassDriver::take(const Protocol::Action& action, Stream& stream) {
  const std::uint64_t calls = comm_.calls();
  const auto* begun = std::get_if<Protocol::Begin>(&action);
  if (begun != nullptr) calls_before_pass_ = begun->unasked ? calls : 0;
  comm_.set_precedence(protocol_.opening() ? precedence(Precedence::Level::scheduled)
                                           : Precedence());
  if (begun != nullptr) {
    tell_begin(begun->opening, false, stream);
  } else if (const auto* visit = std::get_if<Visit>(&action)) {
    // In forward the reducer counts what ranks really used, which is known only at the end.
    const bool counts = protocol_.opening().value().pass == Pass::backward;
    tell_visit(
        {visit->unit, visit->tracks & (counts ? Tracks::both : Tracks::weights), visit->enters},
        stream);
  } else if (const auto* ended = std::get_if<Protocol::End>(&action)) {
    for (const Visit& used : ended->all) {
      if (ended->opening.pass != Pass::forward) break;
      tell_visit({used.unit, used.tracks & Tracks::gradients, used.enters}, stream);
    }
    tell_end(ended->own ? ending_ : ended->opening.tracks, any_late_, stream);
  }
  comm_.set_precedence({});
  if (comm_.calls() > calls) protocol_.called();
}

void PassDriver::bid(const Protocol::Bid& bid, Stream& stream) {
  struct Offer {
    Protocol::Bid bid;
    std::uint64_t late;
  };
  const Offer mine{bid, reducer_ != nullptr && reducer_->has_late()};
  std::vector<Offer> offers(static_cast<std::size_t>(comm_.size()));
  const Collective gather{.kind = CollectiveKind::all_gather,
                          .send = &mine,
                          .recv = offers.data(),
                          .count = sizeof mine,
                          .type = DType::uint8};
  const Label label{"a pass", kSameHolds, precedence(Precedence::Level::bid)};
  if (const std::optional<Precedence> winner = comm_.offer(gather, label)) {
    return winner->held != 0 ? serve_hold(winner->held - 1, stream) : protocol_.overruled();
  }
  std::vector<Protocol::Bid> bids;
  bids.reserve(offers.size());
  for (const Offer& offer : offers) bids.push_back(offer.bid);
  any_late_ = std::ranges::any_of(offers, [](const Offer& offer) { return offer.late != 0; });
  protocol_.met(bids);
}

void PassDriver::share_paths() {
  const Path& mine = protocol_.path();
  const std::string bytes(reinterpret_cast<const char*>(mine.data()), mine.size() * sizeof(Visit));
  std::vector<Path> paths;
  for (const std::string& theirs : comm_.host_all_gather(bytes, {"the paths of a pass"})) {
    Path& path = paths.emplace_back(theirs.size() / sizeof(Visit));
    std::ranges::copy(theirs, reinterpret_cast<char*>(path.data()));
  }
  protocol_.shared(paths);
}

Precedence PassDriver::precedence(Precedence::Level level) const {
  return {level, protocol_.opening() && comm_.calls() > calls_before_pass_, store_.number()};
}

void PassDriver::tell_begin(const Opening& opening, bool held, Stream& stream) {
  if (has(opening.tracks, Track::gradients)) {
    reducer_->began(opening.pass, opening.reduces != 0, held);
  }
  if (has(opening.tracks, Track::weights)) {
    prefetcher_->began(opening.pass, held, protocol_.upcoming(Prefetcher::kLookahead), stream);
  }
}

// Compute waits for gathers but not for reductions, so the gathers go first.
void PassDriver::tell_visit(const Visit& visit, Stream& stream) {
  const bool weights = has(visit.tracks, Track::weights);
  const bool gathers = weights && prefetcher_->gathers(visit.unit);
  if (gathers) {
    const std::vector<Id> upcoming = protocol_.upcoming(Prefetcher::kLookahead);
    visit.enters != 0 ? prefetcher_->entered(visit.unit, upcoming, stream)
                      : prefetcher_->left(visit.unit, upcoming, stream);
  }
  if (!has(visit.tracks, Track::gradients)) return;
  if (visit.enters != 0) return reducer_->entered(visit.unit);
  Company company = gathers ? Company::in_step : Company::unknown;
  if (weights && !protocol_.opening() && prefetcher_->all_held()) company = Company::independent;
  reducer_->left(
      visit.unit, company, [this](Id unit) { return protocol_.returns_to(unit); }, stream);
}

void PassDriver::tell_end(Tracks tracks, bool maybe_late, Stream& stream) {
  if (has(tracks, Track::weights)) {
    prefetcher_->ended(protocol_.upcoming(Prefetcher::kLookahead), stream);
  }
  if (has(tracks, Track::gradients)) reducer_->ended(maybe_late, stream);
}

}  // namespace sw
