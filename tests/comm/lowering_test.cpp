// The lowering, run for all ranks in one process and compared with each collective's definition.
#include "comm/calls/lowering.hpp"

#include <deque>
#include <map>
#include <numeric>
#include <set>

#include "comm/calls/route.hpp"
#include "support/property.hpp"

namespace sw::test {
namespace {

using Values = std::vector<std::int64_t>;
using Kind = CollectiveKind;

std::vector<std::size_t> starts_of(const std::vector<std::size_t>& counts) {
  std::vector<std::size_t> starts(counts.size() + 1);
  std::partial_sum(counts.begin(), counts.end(), starts.begin() + 1);
  return starts;
}

// One call of a whole job. counts[a][b] elements go from rank a to rank b, if any do.
struct JobCall {
  explicit JobCall(Kind of_kind, int least_ranks = 1)
      : kind(of_kind), size(pick(least_ranks, 9)), root(pick(0, size - 1)) {
    const bool listed = kind != Kind::all_reduce && !pattern_of(kind).rooted() && pick(0, 1) == 1;
    const auto count = pick<std::size_t>(0, 300);
    counts.assign(size, std::vector(size, count));
    for (int a = 0; listed && a < size; ++a) {
      for (int b = 0; b < size; ++b) {
        counts[a][b] = pick(0, 2) == 0 ? 0 : pick<std::size_t>(1, 40);
        if (kind == Kind::all_gather) counts[a][b] = counts[a][0];
        if (kind == Kind::reduce_scatter) counts[a][b] = counts[0][b];
      }
    }
    for (int rank = 0; rank < size; ++rank) {
      sends.emplace_back(size * std::max<std::size_t>(count, 40));
      std::iota(sends.back().begin(), sends.back().end(), 100'000 * (rank + 1));
      recvs.emplace_back(sends.back().size(), -1);
      calls.push_back({kind, sends[rank].data(), recvs[rank].data(), listed ? 0 : count,
                       DType::int64, ReduceOp::sum, root});
      if (listed) add_lists(rank, calls.back());
    }
  }

  void add_lists(int rank, Collective& call) const {
    std::vector<std::size_t> incoming;
    for (const auto& row : counts) incoming.push_back(row[rank]);
    if (kind != Kind::all_gather) call.send_starts = starts_of(counts[rank]);
    if (kind != Kind::reduce_scatter) call.recv_starts = starts_of(incoming);
    if (kind != Kind::all_to_all) return;
    for (const auto& row : counts) {
      call.origins.push_back(starts_of(row)[rank]);
      call.count = std::max(call.count, std::ranges::max(row));
    }
  }

  [[nodiscard]] Values expected(int rank) const {
    const auto is = [&](auto... kinds) { return ((kind == kinds) || ...); };
    Values result;
    for (int from = 0; from < size && (rank == root || !is(Kind::reduce, Kind::gather)); ++from) {
      if (from != root && is(Kind::broadcast, Kind::scatter)) continue;
      const bool own_part = is(Kind::reduce_scatter, Kind::scatter, Kind::all_to_all);
      const std::int64_t* piece =
          sends[from].data() + (own_part ? starts_of(counts[from])[rank] : 0);
      if (from > 0 && is(Kind::reduce_scatter, Kind::all_reduce, Kind::reduce)) {
        for (std::int64_t& sum : result) sum += *piece++;
      } else {
        result.insert(result.end(), piece, piece + counts[from][rank]);
      }
    }
    return result;
  }

  void verify() const {
    for (int rank = 0; rank < size; ++rank) {
      Values whole = expected(rank);
      RC_ASSERT(lower(calls[rank], rank, size).result_count() == whole.size());
      whole.resize(recvs[rank].size(), -1);
      RC_ASSERT(recvs[rank] == whole);
    }
  }

  Kind kind;
  int size;
  int root;
  std::vector<std::vector<std::size_t>> counts;
  std::vector<Values> sends;
  std::vector<Values> recvs;
  std::vector<Collective> calls;
};

// Moves the pieces as a transport would, and checks that both ends of each agree on it.
void carry(const std::vector<Move>& moves) {
  for (const Move& taker : moves) {
    RC_ASSERT(taker.longest == moves[0].longest);
    auto* result = reinterpret_cast<std::int64_t*>(taker.result);
    for (const Move& giver : moves) {
      const Piece given = giver.gives(taker.rank);
      const Piece taken = taker.takes(giver.rank);
      RC_ASSERT(given.count == taken.count);
      if (given.count == 0) continue;
      RC_ASSERT(given.count <= taker.longest);
      RC_ASSERT(given.begin == taker.origin(giver.rank));
      RC_ASSERT(given.begin + given.count <= giver.source_count());
      const auto* source = reinterpret_cast<const std::int64_t*>(giver.source) + given.begin;
      for (std::size_t i = 0; i < taken.count; ++i) {
        std::int64_t& value = result[taken.begin + i];
        value = source[i] + (taker.reduces && giver.rank > 0 ? value : 0);
      }
    }
  }
}

RC_GTEST_PROP(Lowering, GivesEachKindItsDefinedResult, ()) {
  for (int kind = 0; kind < static_cast<int>(Kind::barrier); ++kind) {
    const JobCall job(static_cast<Kind>(kind));
    std::vector<Move> moves;
    for (int rank = 0; rank < job.size; ++rank)
      moves.push_back(lower(job.calls[rank], rank, job.size));
    carry(moves);
    job.verify();
  }
}

RC_GTEST_PROP(Lowering, RelaysAWholeMoveToTheSameResultInEvenShares, ()) {
  for (const Kind kind : {Kind::all_reduce, Kind::reduce, Kind::broadcast}) {
    JobCall job(kind, 2);
    const std::size_t count = job.calls[0].count;
    std::vector<Values> held(job.size, Values(count));
    std::vector<Move> spreads;
    std::vector<Move> collects;
    for (int rank = 0; rank < job.size; ++rank) {
      auto [spread, collect] = relay(lower(job.calls[rank], rank, job.size));
      RC_ASSERT(spread.longest <= count / (job.size - 1) + 64);
      RC_ASSERT((spread.result == nullptr) == (kind == Kind::reduce && rank != job.root));
      if (spread.result == nullptr) {
        collect.source = spread.result = reinterpret_cast<std::byte*>(held[rank].data());
      }
      spreads.push_back(spread);
      collects.push_back(collect);
    }
    carry(spreads);
    carry(collects);
    if (kind == Kind::broadcast) {
      std::copy_n(job.sends[job.root].begin(), count, job.recvs[job.root].begin());
    }
    job.verify();
  }
}

// A call's routes on random machines, as one team among the ranks of a communicator.
struct RoutedCall {
  RoutedCall(Kind kind, SumOrder order) : job(kind), team(job.size + pick(0, 3)) {
    const int machine_count = pick(1, std::min<int>(4, team.size()));
    for (std::size_t rank = 0; rank < team.size(); ++rank) {
      machines.push_back(pick(0, machine_count - 1));
      team[rank] = static_cast<int>(rank);
      std::swap(team[rank], team[pick<std::size_t>(0, rank)]);
    }
    for (int place = 0; place < job.size; ++place) {
      Move move = lower(job.calls[place], place, job.size);
      move.team = team.data();
      const Route& way = routes.emplace_back(route(move, machines, order));
      RC_ASSERT(way.stages.size() == routes[0].stages.size());
      RC_ASSERT(way.longest == routes[0].longest);
      RC_ASSERT(way.slots <= slots_for_each_rank(order) * job.size);
      slots.emplace_back(way.slots, Values(way.longest));
    }
    for (std::size_t stage = 0; stage < routes[0].stages.size(); ++stage) run(stage);
  }

  std::span<std::int64_t> values(int place, const Route::Stretch& stretch) {
    RC_ASSERT(stretch.count <= routes[place].longest);
    return {stretch.slot < 0 ? reinterpret_cast<std::int64_t*>(stretch.data)
                             : slots[place].at(stretch.slot).data(),
            stretch.count};
  }

  void run(std::size_t stage) {
    std::map<std::pair<int, int>, std::deque<Values>> under_way;
    for (int place = 0; place < job.size; ++place) {
      for (const auto& [peer, stretch] : routes[place].stages[stage].sends) {
        RC_ASSERT(peer != team[place]);
        const auto sent = values(place, stretch);
        under_way[{team[place], peer}].emplace_back(sent.begin(), sent.end());
        if (machines[peer] != machine_at(place)) arrived[machines[peer]] += sent.size();
      }
    }
    for (int place = 0; place < job.size; ++place) {
      const Route::Stage& mine = routes[place].stages[stage];
      for (const auto& [peer, stretch] : mine.receives) {
        std::deque<Values>& queue = under_way[{peer, team[place]}];
        RC_ASSERT(!queue.empty());
        RC_ASSERT(queue.front().size() == stretch.count);
        std::ranges::copy(queue.front(), values(place, stretch).begin());
        queue.pop_front();
      }
      for (const auto& [from, to] : mine.copies) {
        std::ranges::copy(values(place, from), values(place, to).begin());
      }
      for (const Route::Sum& sum : mine.sums) {
        Values total(sum.result.count);
        for (const Route::Stretch& term : sum.terms) {
          RC_ASSERT(term.count == total.size());
          std::ranges::transform(total, values(place, term), total.begin(), std::plus());
        }
        std::ranges::copy(total, values(place, sum.result).begin());
      }
    }
    for (const auto& [ends, queue] : under_way) RC_ASSERT(queue.empty());
  }

  [[nodiscard]] int machine_at(int place) const { return machines[team[place]]; }
  [[nodiscard]] std::set<int> machines_in_use() const {
    std::set<int> used;
    for (int place = 0; place < job.size; ++place) used.insert(machine_at(place));
    return used;
  }

  JobCall job;
  std::vector<int> team;  // Its first ranks make the call.
  std::vector<int> machines;
  std::vector<Route> routes;
  std::vector<std::vector<Values>> slots;
  std::map<int, std::size_t> arrived;  // The elements that entered each machine.
};

RC_GTEST_PROP(Route, GivesEachKindItsDefinedResultOnAnyMachines, ()) {
  for (int kind = 0; kind < static_cast<int>(Kind::barrier); ++kind) {
    for (const SumOrder order : {SumOrder::rank, SumOrder::machine}) {
      RoutedCall(static_cast<Kind>(kind), order).job.verify();
    }
  }
}

RC_GTEST_PROP(Route, BringsEachMachineWhatItLacksOnce, ()) {
  for (const Kind kind : {Kind::all_gather, Kind::broadcast, Kind::gather, Kind::scatter}) {
    RoutedCall call(kind, SumOrder::rank);
    const JobCall& job = call.job;
    const bool from_root = kind == Kind::broadcast || kind == Kind::scatter;
    std::map<int, std::map<std::pair<int, int>, std::size_t>> lacking;  // By giver and part.
    for (int giver = 0; giver < job.size; ++giver) {
      for (int taker = 0; taker < job.size && (!from_root || giver == job.root); ++taker) {
        if (kind == Kind::gather && taker != job.root) continue;
        if (call.machine_at(giver) == call.machine_at(taker)) continue;
        lacking[call.machine_at(taker)][{giver, kind == Kind::scatter ? taker : 0}] =
            job.counts[giver][taker];
      }
    }
    for (const int machine : call.machines_in_use()) {
      std::size_t least = 0;
      for (const auto& [piece, count] : lacking[machine]) least += count;
      RC_ASSERT(call.arrived[machine] == least);
    }
  }
}

RC_GTEST_PROP(Route, SendsOneSumFromEachMachineInMachineOrder, ()) {
  for (const Kind kind : {Kind::reduce_scatter, Kind::all_reduce}) {
    RoutedCall call(kind, SumOrder::machine);
    const std::vector<std::size_t>& counts = call.job.counts[0];
    // An all-reduce then brings each sum to the other machines.
    const std::size_t sums = kind == Kind::all_reduce ? 2 * counts[0] : starts_of(counts).back();
    std::size_t crossed = 0;
    for (const auto& [machine, count] : call.arrived) crossed += count;
    RC_ASSERT(crossed == sums * (call.machines_in_use().size() - 1));
  }
}

}  // namespace
}  // namespace sw::test
