// The protocol among a few ranks, in every order in which they can take their actions.
#include "passes/protocol.hpp"

#include <algorithm>
#include <set>
#include <stdexcept>

#include "base/hash.hpp"
#include "comm/calls/precedence.hpp"
#include "support/property.hpp"

namespace sw::test {
namespace {

using Kind = Protocol::Request::Kind;
using Level = Precedence::Level;
// A request of no kind stands for a step, which waits as an idle call.
using Script = std::vector<Protocol::Request>;

constexpr std::uint32_t kUnits = 4;
constexpr std::uint32_t kResident = 3;
constexpr Opening kForward{Pass::forward, Tracks::both};
constexpr Opening kEvaluate{Pass::evaluate, Tracks::both};
constexpr Opening kDeferring{Pass::backward, Tracks::both};
constexpr Opening kReducing{Pass::backward, Tracks::both, 1};

void insist(bool holds, const char* what) {
  if (!holds) throw std::logic_error(what);
}

struct Posted {
  Level level = Level::none;
  std::uint32_t subject = 0;  // A gathered unit, or kUnits more than a reduced one.
  Protocol::Bid bid{};
};

// A rank, with the least that a prefetcher and a reducer do. Its scheduled calls don't block.
struct Peer {
  [[nodiscard]] bool present(Id unit) const {
    return unit == kResident || fetched.at(unit) ||
           std::ranges::count(pinned, unit, &Visit::unit) > 0;
  }

  void post(Level level, std::uint32_t subject = 0, const Protocol::Bid& bid = {}) {
    posted.push_back({level, subject, bid});
    if (level == Level::scheduled) protocol.called();
  }

  void refresh() {
    const std::vector<Id> wanted = protocol.upcoming(window);
    for (std::uint32_t unit = 0; unit < kResident; ++unit) {
      const bool needed = depths.at(unit) > 0 || std::ranges::count(wanted, unit) > 0;
      if (!std::exchange(fetched.at(unit), needed) && needed) post(Level::scheduled, unit);
    }
  }

  void take(const Protocol::Begin& begin) {
    course = hash_value(begin.opening, course);
    unreduced = begin.opening.reduces != 0 ? kUnits : 0;
    refresh();
  }
  void take(const Visit& visit) {
    course = hash_value(visit, course);
    insist((depths.at(visit.unit) += visit.enters != 0 ? 1 : -1) >= 0, "an exit with no entry");
    refresh();
    for (; visit.enters == 0 && unreduced > visit.unit; --unreduced) {
      post(Level::scheduled, kUnits + unreduced);
    }
  }
  void take(const Protocol::End& end) {
    course = hash_bytes(end.all.data(), end.all.size() * sizeof(Visit), course);
    depths = {};
    refresh();
    for (; unreduced > 0; --unreduced) post(Level::scheduled, kUnits + unreduced);
  }
  void take(const Protocol::Bid& bid) {
    ++bids;
    post(Level::bid, 0, bid);
  }
  void take(const Protocol::Share& /*share*/) { post(Level::none); }
  void take(const Protocol::Done& /*done*/) {
    requested = false;
    const Protocol::Request& request = script->at(at);
    if (request.kind == Kind::none) return;  // It has served, and tries its step again.
    if (request.kind == Kind::visit && request.visit.enters != 0) {
      insist(present(request.visit.unit), "an entered unit is not whole");
      pinned.push_back(request.visit);
    }
    ++at;
  }

  [[nodiscard]] bool can_act() const {
    return at < script->size() && (posted.empty() || posted.back().level == Level::scheduled);
  }
  void act() {
    history = hash_value(1, history);
    if (!requested) {
      const Protocol::Request& request = script->at(at);
      if (request.kind == Kind::none) return post(Level::idle);
      if (request.kind == Kind::end) pinned.clear();
      if (request.kind == Kind::visit && request.visit.enters == 0) {
        pinned.erase(std::ranges::find(pinned, request.visit.entry()));
      }
      protocol.request(request);
      requested = true;
    }
    std::visit([this](const auto& action) { take(action); },
               protocol.next([this](Id unit) { return present(unit); }));
  }

  std::size_t window = 0;
  const Script* script = nullptr;
  std::size_t at = 0;
  bool requested = false;
  Protocol protocol{{true, true, true, false}};
  std::array<bool, kUnits> fetched{};
  std::array<int, kUnits> depths{};
  Path pinned{};
  std::uint32_t unreduced = 0;
  std::vector<Posted> posted{};  // The calls that have not ended.
  std::size_t bids = 0;
  std::uint64_t course = 0;
  std::uint64_t history = 0;  // Of all that it did and heard, so it stands for its whole state.
};

using World = std::vector<Peer>;

// Ends the oldest call, which every rank has posted, as a transport does.
void meet(World& world) {
  Posted top;
  for (const Peer& peer : world) {
    if (peer.posted[0].level >= top.level) top = peer.posted[0];
  }
  bool contested = false;
  std::vector<Protocol::Bid> bids;
  std::vector<Path> paths;
  for (const Peer& peer : world) {
    const Posted& call = peer.posted[0];
    insist(call.level == top.level ? call.subject == top.subject : call.level != Level::none,
           "the calls differ");
    contested = contested || call.level != top.level;
    bids.push_back(call.bid);
    paths.push_back(peer.protocol.path());
  }
  for (Peer& peer : world) {
    const Level level = peer.posted[0].level;
    if (contested && level == top.level) continue;
    peer.posted.erase(peer.posted.begin());
    if (level == Level::scheduled) continue;
    peer.history = hash_value(top.level, peer.history);
    if (contested) {
      if (top.level == Level::scheduled) peer.protocol.overruled();
      if (level == Level::idle) peer.protocol.request({Kind::serve});
      peer.requested = true;
    } else if (level == Level::bid) {
      peer.history = hash_bytes(bids.data(), bids.size() * sizeof bids[0], peer.history);
      peer.protocol.met(bids);
    } else if (level == Level::none) {
      peer.protocol.shared(paths);
    } else {
      ++peer.at;
    }
  }
}

// Runs each rank's script in every interleaving, or in just one. Throws unless all of them end, in
// one state, and with one course on every rank.
World explore(World start, const std::vector<Script>& scripts, bool every = true) {
  for (std::size_t rank = 0; rank < start.size(); ++rank) {
    start[rank].script = &scripts[rank];
    start[rank].at = start[rank].bids = 0;
  }
  std::set<std::uint64_t> seen;
  std::vector<World> waiting{std::move(start)};
  std::vector<World> ends;
  const auto reach = [&](World world) {
    std::uint64_t key = 0;
    for (const Peer& peer : world) key = hash_value(peer.history + peer.posted.size(), key);
    if (!every || seen.insert(key).second) waiting.push_back(std::move(world));
  };
  while (!waiting.empty()) {
    const World world = std::move(waiting.back());
    waiting.pop_back();
    bool moves = std::ranges::none_of(world, [](const Peer& peer) { return peer.posted.empty(); });
    if (moves) {
      World next = world;
      meet(next);
      reach(std::move(next));
    }
    for (std::size_t rank = 0; rank < world.size() && (every || !moves); ++rank) {
      if (!world[rank].can_act()) continue;
      moves = true;
      World next = world;
      next[rank].act();
      reach(std::move(next));
    }
    if (!moves) ends.push_back(world);
  }
  insist(ends.size() == 1, "the outcome depends on timing");
  for (const Peer& peer : ends[0]) {
    insist(peer.at == peer.script->size() && peer.posted.empty(), "a deadlock");
    insist(peer.course == ends[0][0].course, "the courses differ");
  }
  return ends[0];
}

Path sequence(const std::vector<std::uint32_t>& units) {
  Path path;
  for (const std::uint32_t unit : units) {
    path.insert(path.end(), {{unit, Tracks::both, 1}, {unit, Tracks::both, 0}});
  }
  return path;
}

Path nest(std::uint32_t outer, Path inner) {
  inner.insert(inner.begin(), {outer, Tracks::both, 1});
  inner.push_back({outer, Tracks::both, 0});
  return inner;
}

void add_pass(Script& script, const Opening& opening, const Path& path) {
  script.push_back({Kind::begin, opening});
  for (const Visit& visit : path) script.push_back({Kind::visit, {}, visit});
  script.push_back({Kind::end});
}

Script training(const Path& path) {
  Script script;
  add_pass(script, kForward, path);
  add_pass(script, kReducing, mirror(path));
  script.emplace_back();
  return script;
}

World after(std::size_t ranks, std::size_t window, const std::vector<Script>& earlier) {
  World world(ranks, Peer{window});
  for (const Script& script : earlier) world = explore(world, std::vector(ranks, script), false);
  return world;
}

TEST(Protocol, EndsForAnyTwoShortPathsInEveryInterleaving) {
  std::vector<Path> paths{{}};
  for (const std::uint32_t a : {0U, 1U, kResident}) {
    paths.push_back(sequence({a}));
    for (const std::uint32_t b : {0U, 1U, kResident}) {
      paths.push_back(sequence({a, b}));
      if (a != b) paths.push_back(nest(a, sequence({b})));
    }
  }
  const Script usual = training(sequence({0, kResident, 1}));
  for (const World& start : {after(2, 1, {}), after(2, 0, {usual}), after(2, 2, {usual})}) {
    for (std::size_t a = 0; a < paths.size(); ++a) {
      for (std::size_t b = a; b < paths.size(); ++b) {
        ASSERT_NO_THROW(explore(start, {training(paths[a]), training(paths[b])})) << a << " " << b;
      }
    }
  }
}

TEST(Protocol, EndsForAnyThreeRanksWithUpToTwoPassesInEveryInterleaving) {
  const Path path = sequence({0});
  std::vector<Script> scripts{{{}}, {{Kind::pause}, {}}, training(path)};
  for (const Opening& opening : {kForward, kEvaluate, kDeferring, kReducing}) {
    add_pass(scripts.emplace_back(), opening, sequence({1}));
    scripts.back().emplace_back();
  }
  scripts.push_back(training(path));
  scripts.back().insert(scripts.back().begin() + 2, {Kind::rest});
  const World start = after(3, 1, {training(path)});
  for (std::size_t a = 0; a < scripts.size(); ++a) {
    for (std::size_t b = a; b < scripts.size(); ++b) {
      for (std::size_t c = b; c < scripts.size(); ++c) {
        ASSERT_NO_THROW(explore(start, {scripts[a], scripts[b], scripts[c]})) << a << b << c;
      }
    }
  }
}

Path any_visits(int depth = 0) {
  Path path;
  for (int count = pick(0, depth == 0 ? 5 : 2); count > 0; --count) {
    const bool nests = depth < 2 && pick(0, 3) == 0;
    const Path part = nest(pick(0U, kUnits - 1), nests ? any_visits(depth + 1) : Path());
    path.insert(path.end(), part.begin(), part.end());
  }
  return path;
}

RC_GTEST_PROP(Protocol, EndsForLongerRandomScripts, ()) {
  constexpr std::array kOpenings{kForward, kEvaluate, kDeferring, kReducing};
  std::vector<Script> scripts(pick<std::size_t>(1, 4));
  for (Script& script : scripts) {
    for (int step = 0; step < 4; ++step) {
      for (int passes = pick(0, 3); passes > 0; --passes) {
        add_pass(script, kOpenings.at(pick<std::size_t>(0, 3)), any_visits());
        if (pick(0, 3) == 0) script.insert(script.end() - 1, {Kind::rest});
        if (pick(0, 7) == 0) script.push_back({Kind::pause});
      }
      script.emplace_back();
    }
  }
  explore(after(scripts.size(), pick<std::size_t>(0, 3), {}), scripts, false);
}

// So units close exactly as they do where nothing is gathered, and the bits are the same.
RC_GTEST_PROP(Protocol, TakesExactlyTheRanksPathInBackwardWhileTheyAgree, ()) {
  Protocol protocol({true, true, true, false});
  for (int pass = 0; pass < 4; ++pass) {
    const Path path = any_visits();
    Script script;
    add_pass(script, kReducing, path);
    Path course;
    for (const Protocol::Request& request : script) {
      protocol.request(request);
      for (Protocol::Action action = Protocol::Share{}; action.index() != 0;) {
        action = protocol.next([](Id unit) { return unit % 2 == 1; });
        if (const auto* visit = std::get_if<Visit>(&action)) course.push_back(*visit);
        if (const auto* bid = std::get_if<Protocol::Bid>(&action)) protocol.met({bid, 1});
      }
    }
    RC_ASSERT(course == path);
  }
}

TEST(Protocol, ARegularStepBidsToEndEachPassAndToBeginTheOneThatReduces) {
  const Script usual = training(nest(0, sequence({1, kResident, 2, 1})));
  for (const Peer& peer : after(3, 2, {usual, usual})) EXPECT_EQ(peer.bids, 3U);
}

TEST(Protocol, ARankThatSkipsAPrefetchedUnitDoesNotBidForIt) {
  const Script usual = training(sequence({0, 1, 2}));
  const std::vector scripts{usual, training(sequence({0, 2}))};
  for (const Peer& peer : explore(after(2, 2, {usual, usual}), scripts)) {
    EXPECT_EQ(peer.bids, 3U);
  }
}

}  // namespace
}  // namespace sw::test
