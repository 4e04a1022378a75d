#include "comm/shm/exchange.hpp"

#include <algorithm>
#include <cstring>

#include "comm/traffic.hpp"
#include "device/topology.hpp"

namespace sw::shm {
namespace {

constexpr std::size_t kLine = 64;
// Copying this much twice is quicker than a system call.
constexpr std::size_t kFetchAbove = std::size_t{4} << 10U;
constexpr std::size_t kFetchGrain = std::size_t{1} << 20U;
// About this many cores share a last-level cache.
constexpr int kRanksPerCache = 8;
constexpr std::size_t kUnlimited = std::size_t{1} << 62U;

// How much of a part of `part` elements lies in the piece.
std::size_t overlap(std::size_t part, std::size_t begin, std::size_t count) {
  return std::min(count, part - std::min(part, begin));
}

}  // namespace

Exchange::Exchange(Rounds& rounds, const Heap& heap, PeerViews views, ProcessReader reader,
                   Workers& workers, const Roster& roster, std::size_t window_bytes)
    : rounds_(rounds),
      heap_(heap),
      views_(std::move(views)),
      reader_(reader),
      workers_(workers),
      rank_(roster.rank),
      size_(roster.size()),
      window_bytes_(window_bytes),
      cache_share_(cache_bytes() / static_cast<std::size_t>(std::min(size_, kRanksPerCache))),
      sources_(static_cast<std::size_t>(size_)) {}

void Exchange::run(const Call& call) {
  call_ = &call;
  plan_.make(call.group, rank_, size_);
  // No piece knows how large the whole call is.
  std::size_t touched = 0;
  for (const Move& move : plan_.early)
    touched += move.longest * move.element *
               (move.collective->kind == CollectiveKind::broadcast ? 2 : sources_.size() + 1);
  stores_ = touched >= cache_share_ ? cpu::Stores::streaming : cpu::Stores::cached;

  bool lent = run_moves(plan_.early, true);
  if (!plan_.late.empty()) lent = run_moves(plan_.late, false);
  if (lent) {
    rounds_.open();
    rounds_.meet(call, false);
  }
}

bool Exchange::run_moves(std::span<const Move> moves, bool first) {
  const bool lends_all = choose_loans(moves);
  std::size_t begin = 0;
  bool anyone_lends = false;
  do {
    anyone_lends = agree_on_pieces(moves, begin, lends_all, std::exchange(first, false));
    if (pieces_.empty()) break;
    for (std::size_t i = 0; i < pieces_.size(); ++i) {
      if (moves[i].kind == Move::Kind::gather) {
        gather(moves[i], pieces_[i], i);
      } else {
        reduce(moves[i], pieces_[i], i);
      }
    }
    const std::size_t last = pieces_.size() - 1;
    const std::size_t end = pieces_[last].begin + pieces_[last].count;
    const bool ended = end == moves[last].longest;
    begin = ended ? 0 : end;
    moves = moves.subspan(ended ? last + 1 : last);
  } while (!moves.empty());
  return anyone_lends;
}

bool Exchange::agree_on_pieces(std::span<const Move> moves, std::size_t begin, bool lends_all,
                               bool first) {
  const std::span<const Loan> loans = std::span(loans_).last(moves.size());
  cut(moves, begin, lends_all ? kUnlimited : window_bytes_);
  Slot& mine = rounds_.open();
  bool lends_some = false;
  for (std::size_t i = 0; i < pieces_.size(); ++i) {
    if (loans[i]) {
      lends_some = true;
    } else {
      stage(moves[i], pieces_[i], mine.window());
    }
  }
  for (std::size_t i = 0; lends_some && i < pieces_.size(); ++i) mine.loan(i) = loans[i];
  const bool apart = first && size_ == 2 && !plan_.late.empty() && plan_.reduces_apart();
  mine.lends_some = lends_some;
  mine.lends_all = lends_all;
  mine.reduces_apart = apart;
  rounds_.meet(*call_, first);

  bool all_lend_all = lends_all;
  for (int rank = 0; rank < size_; ++rank) {
    if (rank == rank_) continue;
    all_lend_all = all_lend_all && rounds_.slot_of(rank).lends_all;
    lends_some = lends_some || rounds_.slot_of(rank).lends_some;
  }
  if (all_lend_all && apart && rounds_.slot_of(1 - rank_).reduces_apart) {
    plan_.reduce_everywhere();
    cut(moves, begin, kUnlimited);
  } else if (lends_all && !all_lend_all) {
    cut(moves, begin, window_bytes_);
  }
  return lends_some;
}

bool Exchange::choose_loans(std::span<const Move> moves) {
  std::size_t bytes = 0;
  for (const Move& move : moves) bytes += move.offered * move.element;
  loans_.clear();
  bool lends_all = true;
  for (const Move& move : moves) {
    const bool needed = move.offered > 0 && size_ > 1;
    Loan loan;
    // Every rank writes all of an `everywhere` move's result, which may be its offer.
    if (needed && bytes > kOneRoundBytes && move.kind != Move::Kind::everywhere) {
      if (const auto offset = heap_.locate(move.offer, move.offered * move.element)) {
        loan = Loan::in_heap(*offset);
      } else if (reader_.usable() && move.longest * move.element > kFetchAbove) {
        loan = Loan::in_process(move.offer);
      }
    }
    loans_.push_back(loan);
    lends_all = lends_all && (loan || !needed);
  }
  return lends_all;
}

void Exchange::cut(std::span<const Move> moves, std::size_t begin, std::size_t room) {
  pieces_.clear();
  std::size_t used = 0;
  for (const Move& move : moves.first(std::min(moves.size(), Slot::kMaxLoans))) {
    const std::size_t parts = move.kind == Move::Kind::scatter ? sources_.size() : 1;
    std::size_t count = move.longest - begin;
    std::size_t stride = round_up(count * move.element, kLine);
    const bool fits = stride * parts <= room - used;
    if (!fits) {
      stride = (room - used) / parts / kLine * kLine;
      count = stride / move.element;
    }
    if (count > 0) pieces_.push_back({begin, count, used, stride});
    if (!fits) return;
    used += stride * parts;
    begin = 0;
  }
}

void Exchange::stage(const Move& move, const Piece& piece, std::byte* window) {
  const auto put = [&](std::size_t offset, std::size_t part, std::size_t position) {
    const std::size_t bytes = overlap(part, piece.begin, piece.count) * move.element;
    if (bytes == 0) return;
    std::memcpy(window + piece.window_offset + position * piece.stride,
                move.offer + (offset + piece.begin) * move.element, bytes);
    bump(staged_, bytes);
  };
  if (size_ == 1) return;
  if (move.kind != Move::Kind::scatter) {
    put(0, move.offered, 0);
    return;
  }
  std::size_t offset = 0;
  for (int rank = 0; rank < size_; ++rank) {
    const std::size_t part = move.part(rank);
    if (rank != rank_) put(offset, part, static_cast<std::size_t>(rank));
    offset += part;
  }
}

Loan Exchange::loan_of(int rank, std::size_t index) const {
  Slot& slot = rounds_.slot_of(rank);
  return rank != rank_ && slot.lends_some ? slot.loan(index) : Loan();
}

const std::byte* Exchange::source(int rank, const Move& move, std::size_t index, std::size_t offset,
                                  std::size_t bytes, std::size_t in_window, std::byte* landing) {
  if (rank == rank_) return move.offer + offset;
  const Loan loan = loan_of(rank, index);
  if (!loan) return rounds_.slot_of(rank).window() + in_window;
  if (!loan.is_in_process()) return views_.find(rank, loan.position() + offset, bytes);

  std::atomic<int> failure{0};
  const auto fetch = [&](std::size_t begin, std::size_t end) {
    const std::uint64_t address = loan.position() + offset + begin;
    if (const int code = reader_.read(rank, address, landing + begin, end - begin)) failure = code;
  };
  workers_.for_ranges(bytes, kFetchGrain, std::cref(fetch));
  if (failure != 0) rounds_.explain_failed_read(*call_, rank, failure);
  return landing;
}

void Exchange::gather(const Move& move, const Piece& piece, std::size_t index) {
  std::size_t offset = 0;
  for (int rank = 0; rank < size_; ++rank) {
    const std::size_t part = move.part(rank);
    if (const std::size_t bytes = overlap(part, piece.begin, piece.count) * move.element) {
      std::byte* to = move.result + (offset + piece.begin) * move.element;
      const std::byte* from =
          source(rank, move, index, piece.begin * move.element, bytes, piece.window_offset, to);
      if (from != to) workers_.copy(from, to, bytes, stores_);
    }
    offset += part;
  }
}

void Exchange::reduce(const Move& move, const Piece& piece, std::size_t index) {
  const std::size_t count = overlap(move.part(rank_), piece.begin, piece.count);
  const std::size_t position =
      move.kind == Move::Kind::scatter ? static_cast<std::size_t>(rank_) : 0;
  const Collective& collective = *move.collective;
  const DType result_type = collective.widen ? DType::float32 : collective.type;

  // What is fetched needs room here, so the piece is then reduced in steps.
  std::size_t step = count;
  std::size_t room = 0;
  for (int rank = 0; rank < size_ && room == 0; ++rank) {
    if (!loan_of(rank, index).is_in_process()) continue;
    landing_.resize(window_bytes_);
    room = window_bytes_ / sources_.size() / kLine * kLine;
    step = room / move.element;
  }
  for (std::size_t done = 0; done < count; done += step) {
    const std::size_t first = piece.begin + done;
    const std::size_t elements = std::min(step, count - done);
    for (std::size_t rank = 0; rank < sources_.size(); ++rank) {
      sources_[rank] = source(static_cast<int>(rank), move, index,
                              (move.own_offset + first) * move.element, elements * move.element,
                              piece.window_offset + position * piece.stride + done * move.element,
                              landing_.data() + rank * room);
    }
    workers_.reduce({.sources = sources_,
                     .source_type = collective.type,
                     .destination = move.result + first * size_of(result_type),
                     .destination_type = result_type,
                     .count = elements,
                     .op = collective.op,
                     .add = collective.add},
                    stores_);
  }
}

}  // namespace sw::shm
