#include "passes/protocol.hpp"

#include <algorithm>
#include <utility>

#include "base/error.hpp"
#include "base/hash.hpp"

namespace sw {
namespace {

using RequestKind = Protocol::Request::Kind;

// Keeps the cost of a visit constant, however many resident units a rank could skip.
constexpr std::size_t kLongestSkip = 1024;

// Entries beyond a bid's last bit share it.
std::uint64_t bit_of_entry(std::size_t index) {
  return std::uint64_t{1} << std::min<std::size_t>(index, 63);
}

std::ptrdiff_t entries_in(const Path& entries, const Visit& visit) {
  return std::ranges::count(entries, visit.entry());
}

bool remove_latest(Path& entries, const Visit& visit) {
  const auto found = std::find(entries.rbegin(), entries.rend(), visit.entry());
  if (found == entries.rend()) return false;
  entries.erase(std::next(found).base());
  return true;
}

// Passes go in this order when ranks want different ones, so that a rank with more of them catches
// up before the others reduce.
auto urgency_of(const Opening& opening) {
  return std::tuple(opening.pass != Pass::evaluate, opening.pass, opening.reduces, opening.tracks);
}

}  // namespace

void Protocol::request(const Request& request) {
  request_ = request;
  if (request.kind == RequestKind::end) inside_.clear();
  if (request.kind != RequestKind::visit) return;
  path_.push_back(request.visit);
  if (request.visit.enters != 0) {
    inside_.push_back(request.visit);
  } else {
    remove_latest(inside_, request.visit);
  }
}

Protocol::Action Protocol::next(const Present& present) {
  if (decided_) return *std::exchange(decided_, std::nullopt);
  for (;;) {
    if (steps_due_ == 0 && !following_) {
      if (request_.kind == RequestKind::visit) {
        const Visit& visit = request_.visit;
        if (has_arrived()) return Done{};
        steps_due_ = steps_to_visit(present);
        const bool waits = exact_ || (needs_gather(visit) && !present(visit.unit));
        if (steps_due_ == 0 && !waits) return Done{};
      } else if (request_.kind == RequestKind::none) {
        return Done{};
      } else if (request_.kind == RequestKind::begin && !opening_) {
        steps_due_ = request_.opening == expected() ? 1 : 0;
      }
      if (steps_due_ == 0) return bid();
    }
    if (steps_due_ > 0) --steps_due_;
    if (std::optional<Action> action = step()) return *action;
  }
}

bool Protocol::has_arrived() const {
  const std::ptrdiff_t spare =
      entries_in(open_, request_.visit) - entries_in(inside_, request_.visit);
  return request_.visit.enters != 0 ? spare >= 0 : spare <= 0;
}

// A rank skips only units that are gathered already, so nothing is gathered that no rank wants.
std::size_t Protocol::steps_to_visit(const Present& present) const {
  for (std::size_t at = 0; at < std::min(ahead_.size(), kLongestSkip); ++at) {
    const Visit& visit = ahead_[at];
    if (visit == request_.visit) return at + 1;
    if (visit.enters != 0) {
      if (exact_ || (needs_gather(visit) && !present(visit.unit))) break;
    } else if (entries_in(open_, visit) > 0 && (exact_ || entries_in(inside_, visit) > 0)) {
      break;
    }
  }
  return 0;
}

Protocol::Bid Protocol::bid() const {
  Bid bid{request_, position_};
  Path needed = inside_;
  for (std::size_t at = 0; at < open_.size(); ++at) {
    if (remove_latest(needed, open_[at])) bid.inside |= bit_of_entry(at);
  }
  if (request_.kind == RequestKind::end && !path_.empty()) {
    bid.path = hash_bytes(path_.data(), path_.size() * sizeof(Visit));
  }
  return bid;
}

// An exit whose entry was skipped is a step with no action.
std::optional<Protocol::Action> Protocol::step() {
  if (const std::optional<Opening> usual = expected(); usual && !opening_) return begin(*usual);
  if (ahead_.empty()) {
    fail(SW_ERROR_MISMATCH,
         "another rank has gathered a unit that this one already holds; ranks "
         "must hold the same units gathered while they make passes together");
  }
  ++position_;
  const Visit visit = ahead_.front();
  ahead_.pop_front();
  if (visit.enters != 0) {
    open_.push_back(visit);
    const bool detour = std::exchange(detour_next_, false);
    if (needs_gather(visit)) detours_ = detour ? detours_ + 1 : 0;
  } else if (!remove_latest(open_, visit)) {
    return std::nullopt;
  }
  return visit;
}

Protocol::Begin Protocol::begin(const Opening& opening) {
  own_ = request_.kind == RequestKind::begin && request_.opening == opening;
  if (own_) request_ = {};
  const bool unasked = own_ && opening == expected();
  records_.began(opening);
  opening_ = opening;
  position_ = 1;
  take_up_record(records_.path(opening.pass));
  into_backward_ = opening.pass == Pass::forward;
  exact_ =
      opening.pass == Pass::backward && has(opening.tracks, Track::gradients) && !records_.varied();
  return {opening, own_, unasked};
}

void Protocol::take_up_record(std::span<const Visit> visits) {
  ahead_.assign(visits.begin(), visits.end());
  for (Visit& visit : ahead_) visit.tracks = visit.tracks & opening_.value().tracks;
}

void Protocol::overruled() {
  following_ = true;
  exact_ = false;
}

void Protocol::met(std::span<const Bid> bids) {
  // Steps that make no call leave no trace, so a rank may be ahead. The others catch up, and all
  // bid again.
  const auto [last, first] = std::ranges::minmax(bids, {}, &Bid::position);
  const auto any_wants = [&](RequestKind kind) {
    return std::ranges::any_of(bids, [&](const Bid& bid) { return bid.request.kind == kind; });
  };
  if (last.position < first.position) {
    steps_due_ = first.position - position_;
    exact_ = exact_ && steps_due_ == 0;
  } else if (!opening_) {
    choose_pass(bids);
  } else if (any_wants(RequestKind::visit)) {
    change_course(bids);
  } else if (any_wants(RequestKind::rest)) {
    if (request_.kind == RequestKind::rest) request_ = {};
  } else if (std::ranges::all_of(bids, [&](const Bid& b) { return b.path == bids[0].path; })) {
    shared({&path_, 1});
  } else {
    decided_ = Share{};
  }
}

void Protocol::choose_pass(std::span<const Bid> bids) {
  std::optional<Opening> chosen;
  bool pauses = false;
  for (const Bid& bid : bids) {
    const Request& request = bid.request;
    pauses = pauses || request.kind == RequestKind::pause;
    if (request.kind != RequestKind::begin) continue;
    if (!chosen || urgency_of(request.opening) < urgency_of(*chosen)) chosen = request.opening;
  }
  if (chosen && !(pauses && chosen->pass == Pass::backward)) {
    decided_ = begin(*chosen);
  } else if (request_.kind != RequestKind::begin) {
    request_ = {};
  }
}

void Protocol::change_course(std::span<const Bid> bids) {
  std::uint64_t needed = 0;
  Path wanted;
  for (const Bid& bid : bids) {
    needed |= bid.inside;
    if (bid.request.kind != RequestKind::visit) continue;
    exact_ = exact_ && bid.request == request_;
    if (bid.request.visit.enters != 0) wanted.push_back(bid.request.visit);
  }
  // So that an exit which shares a bid's last bit is not asked for again and again.
  if (wanted.empty() && open_.size() > 63) exact_ = false;

  if (!wanted.empty()) bring_forward(wanted);
  steps_due_ = wanted.empty() ? 0 : 1;
  for (std::size_t at = 0; at < open_.size(); ++at) {
    if ((needed & bit_of_entry(at)) != 0) continue;
    const auto planned = std::ranges::find(ahead_, open_[at].exit());
    if (planned - ahead_.begin() >= static_cast<std::ptrdiff_t>(steps_due_) &&
        planned != ahead_.end()) {
      ahead_.erase(planned);
    }
    ahead_.push_front(open_[at].exit());
    ++steps_due_;
  }
}

// Makes one of the wanted entries the next step. One that the course lacks goes first, since that
// keeps the course for the other ranks. Otherwise the course skips to the nearest.
void Protocol::bring_forward(std::span<const Visit> wanted) {
  const Pass pass = opening_.value().pass;
  std::optional<Visit> lacking;
  auto nearest = ahead_.end();
  for (const Visit& visit : wanted) {
    const auto place = std::ranges::find(ahead_, visit);
    nearest = std::min(nearest, place);
    if (place == ahead_.end() && (!lacking || comes_first(pass, visit, *lacking))) lacking = visit;
  }
  if (!lacking) {
    const Visit entry = *nearest;
    const auto skipped = [&](const Visit& v) { return v.enters != 0 || entries_in(open_, v) == 0; };
    ++nearest;
    ahead_.erase(std::remove_if(ahead_.begin(), nearest, skipped), nearest);
    ahead_.push_front(entry);
    return;
  }
  // A rank that has had to follow the others to the end takes up the record again.
  const Path& record = records_.path(pass);
  const bool spent = std::ranges::none_of(ahead_, [](const Visit& v) { return v.enters != 0; });
  const auto known = spent ? std::ranges::find(record, *lacking) : record.end();
  if (known != record.end()) return take_up_record({known, record.end()});
  ahead_.insert(ahead_.begin(), {*lacking, lacking->exit()});
  detour_next_ = true;
}

void Protocol::shared(std::span<const Path> paths) {
  const Opening opening = opening_.value();
  Path all;
  bool differed = false;
  for (const Path& path : paths) {
    if (path.empty()) continue;
    differed = differed || (!all.empty() && path != all);
    all = merge(all, path, opening.pass);
  }
  // A call of one resident module says nothing about the model's passes.
  const bool gathered = std::ranges::any_of(all, [&](const Visit& v) { return needs_gather(v); });
  if (gathered) records_.learn(opening.pass, all, differed);
  into_backward_ = into_backward_ && gathered;

  if (own_ || request_.kind == RequestKind::serve) request_ = {};
  opening_.reset();
  position_ = detours_ = 0;
  ahead_.clear();
  open_.clear();
  path_.clear();
  decided_ = End{opening, own_, std::move(all)};
}

bool Protocol::returns_to(Id unit) const {
  const Visit entry{static_cast<std::uint32_t>(unit), Tracks::both};
  return records_.varied() && std::ranges::find(ahead_, entry) != ahead_.end();
}

std::vector<Id> Protocol::upcoming(std::size_t count) const {
  std::vector<Id> units;
  const auto take = [&](const auto& visits) {
    for (auto visit = visits.begin(); visit != visits.end() && units.size() < count; ++visit) {
      if (needs_gather(*visit)) units.push_back(visit->unit);
    }
  };
  // Each detour takes the room of a prefetched unit, so a pass that stays away prefetches nothing.
  if (detours_ > 1) return units;
  take(ahead_);
  if (into_backward_) take(records_.path(Pass::backward));
  return units;
}

}  // namespace sw
