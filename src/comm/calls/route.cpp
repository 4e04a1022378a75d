#include "comm/calls/route.hpp"

#include <numeric>
#include <optional>

namespace sw {
namespace {

using Stretch = Route::Stretch;

class Router {
 public:
  Router(const Move& whole, std::span<const int> machines, SumOrder order)
      : whole_(whole),
        groups_(whole, machines),
        rank_(whole.rank),
        home_(groups_.machine_of(rank_)),
        sums_apart_(whole.reduces && groups_.sums_apart(order)) {}

  Route run() && {
    route_.widest = sums_apart_ ? size_of(partial_type(whole_.collective->type)) : whole_.element;
    if (!worth_relaying()) {
      route_.longest = whole_.longest;
      add(whole_);
      return std::move(route_);
    }
    const Relay halves = relay(whole_);
    route_.longest = halves.spread.longest;
    const std::size_t share = halves.spread.result_count();
    if (halves.spread.result == nullptr && share > 0) held_ = take_slot(share, whole_.element);
    add(halves.spread);
    if (whole_.givers.only == rank_ && !whole_.in_place()) {
      for (int holder = 0; holder < whole_.size; ++holder) {
        const Piece piece = halves.spread.gives(holder);
        copy(route_.stages.back(), in(whole_.source, piece), in(whole_.result, piece));
      }
    }
    add(halves.collect);
    return std::move(route_);
  }

 private:
  [[nodiscard]] bool worth_relaying() const {
    if (!whole_.whole()) return false;
    // Between two ranks, a relay sends no less unless both give and both take.
    if (whole_.takers.only == kNoRank) return whole_.size > (whole_.givers.only == kNoRank ? 1 : 2);
    // Nor between two machines that each have one sum to give.
    return (sums_apart_ ? groups_.count() : whole_.size) > 2;
  }

  void add(const Move& move) {
    if (move.reduces) return sums_apart_ ? sum_by_machine(move) : sum_in_rank_order(move);
    if (move.scatters || move.takers.only != kNoRank) return deliver(move);
    share(move);
  }

  // Each piece has one taker, and goes straight there.
  void deliver(const Move& move) {
    Route::Stage& stage = route_.stages.emplace_back();
    for_each_peer([&](int peer) {
      list(stage.receives, peer, in(move.result, move.takes(peer)));
      list(stage.sends, peer, given(move, peer));
    });
    keep_own(stage, move);
  }

  // Each piece goes to the giver's neighbours and to its agents, which hand it to theirs.
  void share(const Move& move) {
    // The root of a relayed broadcast has every share, so none needs to come back to its machine.
    const int root = move.takers.except;
    const auto supplier = [&](int giver, int taker) {
      const int machine = groups_.machine_of(taker);
      if (groups_.machine_of(giver) == machine) return giver;
      if (root != kNoRank && groups_.machine_of(root) == machine) return root;
      const int agent = groups_.agent(giver, machine);
      return agent == taker ? giver : agent;
    };
    Route::Stage& first = route_.stages.emplace_back();
    for_each_peer([&](int peer) {
      if (supplier(peer, rank_) == peer)
        list(first.receives, peer, in(move.result, move.takes(peer)));
      if (supplier(rank_, peer) == rank_) list(first.sends, peer, given(move, peer));
    });
    keep_own(first, move);
    if (groups_.count() == 1 || groups_.count() == move.size) return;

    Route::Stage& second = route_.stages.emplace_back();
    for (int giver = 0; giver < move.size; ++giver) {
      if (groups_.machine_of(giver) == home_) continue;
      const Stretch piece = rank_ == root ? in(whole_.source, move.result_parts.of(giver))
                                          : in(move.result, move.takes(giver));
      for (const int taker : groups_.ranks_on(home_)) {
        const int from = taker == root ? giver : supplier(giver, taker);
        if (from == rank_) list(second.sends, taker, piece);
        if (from != giver && taker == rank_) list(second.receives, from, piece);
      }
    }
  }

  void sum_in_rank_order(const Move& move) {
    Route::Stage& stage = route_.stages.emplace_back();
    const std::size_t count = move.result_count();
    std::vector<Stretch> terms(move.size, given(move, rank_));
    for_each_peer([&](int peer) {
      if (count > 0) terms[peer] = receive_term(stage, peer, count, move.element);
      list(stage.sends, peer, given(move, peer));
    });
    if (count > 0) stage.sums.push_back({SumKind::whole, terms, total_of(move)});
  }

  // A taker's agent on each machine sums that machine's pieces, and the taker adds those sums up.
  void sum_by_machine(const Move& move) {
    Route::Stage first;
    Route::Stage second;
    Stretch own;
    for (int taker = 0; taker < move.size; ++taker) {
      const Stretch piece = given(move, taker);
      if (piece.count == 0) continue;
      if (const int agent = groups_.agent(taker, home_); agent != rank_) {
        list(first.sends, agent, piece);
        continue;
      }
      Route::Sum sum{SumKind::partial, {}, take_slot(piece.count, route_.widest)};
      for (const int giver : groups_.ranks_on(home_)) {
        sum.terms.push_back(giver == rank_ ? piece
                                           : receive_term(first, giver, piece.count, move.element));
      }
      if (taker == rank_) {
        own = sum.result;
      } else {
        list(second.sends, taker, sum.result);
      }
      first.sums.push_back(std::move(sum));
    }
    if (own.count > 0) {
      Route::Sum sum{SumKind::of_partial_sums, {}, total_of(move)};
      for (int machine = 0; machine < groups_.count(); ++machine) {
        const int agent = groups_.agent(rank_, machine);
        sum.terms.push_back(agent == rank_ ? own
                                           : receive_term(second, agent, own.count, own.element));
      }
      second.sums.push_back(std::move(sum));
    }
    route_.stages.push_back(std::move(first));
    route_.stages.push_back(std::move(second));
  }

  // Each rank begins with the next one, so that they don't all turn to the same.
  template <class Visit>
  void for_each_peer(const Visit& visit) const {
    for (int distance = 1; distance < whole_.size; ++distance) {
      visit((rank_ + distance) % whole_.size);
    }
  }

  [[nodiscard]] Stretch in(const std::byte* buffer, Piece piece) const {
    if (piece.count == 0) return {};
    return {piece.count, whole_.element,
            const_cast<std::byte*>(buffer) + piece.begin * whole_.element};
  }

  [[nodiscard]] Stretch given(const Move& move, int taker) const {
    const Piece piece = move.gives(taker);
    return held_ && !move.reduces && piece.count > 0 ? *held_ : in(move.source, piece);
  }

  [[nodiscard]] Stretch total_of(const Move& move) const {
    return held_.value_or(Stretch{move.result_count(), move.result_element(), move.result});
  }

  Stretch take_slot(std::size_t count, std::size_t element) {
    return {count, element, nullptr, route_.slots++};
  }

  Stretch receive_term(Route::Stage& stage, int giver, std::size_t count, std::size_t element) {
    list(stage.receives, giver, take_slot(count, element));
    return stage.receives.back().stretch;
  }

  void list(std::vector<Route::Transfer>& transfers, int peer, Stretch stretch) const {
    if (stretch.count > 0) transfers.push_back({whole_.rank_of(peer), stretch});
  }

  static void copy(Route::Stage& stage, Stretch from, Stretch to) {
    if (to.count > 0 && from.data != to.data) stage.copies.push_back({from, to});
  }

  void keep_own(Route::Stage& stage, const Move& move) const {
    copy(stage, given(move, rank_), in(move.result, move.takes(rank_)));
  }

  const Move& whole_;
  const MachineGroups groups_;
  const int rank_;
  const int home_;
  const bool sums_apart_;
  std::optional<Stretch> held_;  // This rank's share of a sum that it only passes on to the root.
  Route route_;
};

}  // namespace

MachineGroups::MachineGroups(const Move& move, std::span<const int> machines)
    : machine_of_(move.size), sorted_(move.size), positions_(move.size), starts_{0} {
  std::vector<int> numbers(machines.size(), -1);
  for (int rank = 0; rank < move.size; ++rank) {
    int& number = numbers[machines[move.rank_of(rank)]];
    if (number < 0) {
      number = count();
      starts_.push_back(0);
    }
    machine_of_[rank] = number;
    positions_[rank] = starts_[number + 1]++;
  }
  std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
  for (int rank = 0; rank < move.size; ++rank) {
    positions_[rank] += starts_[machine_of_[rank]];
    sorted_[positions_[rank]] = rank;
  }
}

int MachineGroups::agent(int rank, int machine) const {
  if (machine_of(rank) == machine) return rank;
  const std::span<const int> there = ranks_on(machine);
  return there[positions_[rank] % there.size()];
}

cpu::Reduction reduction(const Move& move, SumKind kind, std::span<const void* const> sources,
                         void* destination, std::size_t count) {
  cpu::Reduction work = move.reduction(sources, destination, count);
  if (kind == SumKind::partial) {
    work.destination_type = partial_type(work.source_type);
    if (work.op == ReduceOp::avg) work.op = ReduceOp::sum;
    work.add = false;
  } else if (kind == SumKind::of_partial_sums) {
    work.source_type = partial_type(work.source_type);
    work.terms = move.size;
  }
  return work;
}

Route route(const Move& move, std::span<const int> machines, SumOrder order) {
  return Router(move, machines, order).run();
}

}  // namespace sw
