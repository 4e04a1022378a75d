#include "comm/shm/exchange.hpp"

#include <algorithm>
#include <cstring>

#include "comm/traffic.hpp"

namespace sw::shm {
namespace {

constexpr std::size_t kLine = 64;
// A loan takes a second round, to end it. Copying this much into the window is quicker.
constexpr std::size_t kLendAbove = std::size_t{8} << 10U;
// Below this, other threads and stores that bypass the cache gain nothing.
constexpr std::size_t kSmallWork = std::size_t{256} << 10U;
constexpr std::size_t kUnlimited = std::size_t{1} << 62U;

// How much of a part of `part` elements lies in the piece.
std::size_t overlap(std::size_t part, std::size_t begin, std::size_t count) {
  return std::min(count, part - std::min(part, begin));
}

}  // namespace

Exchange::Exchange(Rounds& rounds, const Heap& heap, PeerViews views, Workers& workers,
                   const Roster& roster, std::size_t window_bytes)
    : rounds_(rounds),
      heap_(heap),
      views_(std::move(views)),
      workers_(workers),
      rank_(roster.rank),
      size_(roster.size()),
      window_bytes_(window_bytes),
      sources_(static_cast<std::size_t>(size_)) {}

void Exchange::run(const Call& call) {
  plan_.make(call.group, rank_, size_);
  bool lent = run_moves(plan_.early, call, true);
  if (!plan_.late.empty()) lent = run_moves(plan_.late, call, false);
  if (lent) {
    rounds_.open();
    rounds_.meet(call, false);
  }
}

bool Exchange::run_moves(std::span<const Move> moves, const Call& call, bool first) {
  const bool lends_all = choose_loans(moves);
  std::span<const std::uint64_t> loans = loans_;
  std::size_t begin = 0;
  bool anyone_lends = false;
  do {
    cut(moves, begin, lends_all ? kUnlimited : window_bytes_);
    Slot& mine = rounds_.open();
    bool lends_some = false;
    for (std::size_t i = 0; i < pieces_.size(); ++i) {
      if (loans[i] == Slot::kInWindow) {
        stage(moves[i], pieces_[i], mine.window());
      } else {
        lends_some = true;
      }
    }
    for (std::size_t i = 0; lends_some && i < pieces_.size(); ++i) mine.loan(i) = loans[i];
    mine.lends_some = lends_some;
    mine.lends_all = lends_all;
    rounds_.meet(call, std::exchange(first, false));

    bool all_lend_all = lends_all;
    anyone_lends = lends_some;
    for (int rank = 0; rank < size_; ++rank) {
      if (rank == rank_) continue;
      all_lend_all = all_lend_all && rounds_.slot_of(rank).lends_all;
      anyone_lends = anyone_lends || rounds_.slot_of(rank).lends_some;
    }
    if (lends_all && !all_lend_all) cut(moves, begin, window_bytes_);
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
    loans = loans.last(moves.size());
  } while (!moves.empty());
  return anyone_lends;
}

bool Exchange::choose_loans(std::span<const Move> moves) {
  std::size_t bytes = 0;
  for (const Move& move : moves) bytes += move.offered * move.element;
  loans_.clear();
  bool lends_all = true;
  for (const Move& move : moves) {
    const bool needed = move.offered > 0 && size_ > 1;
    // Every rank writes all of such a move's result, which may be its offer.
    const bool may_lend = needed && bytes > kLendAbove && move.kind != Move::Kind::everywhere;
    const auto loan =
        may_lend ? heap_.locate(move.offer, move.offered * move.element) : std::nullopt;
    loans_.push_back(loan.value_or(Slot::kInWindow));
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

const std::byte* Exchange::source(int rank, const Move& move, std::size_t index, std::size_t first,
                                  std::size_t count, std::size_t window_offset) {
  if (rank == rank_) return move.offer + first * move.element;
  Slot& slot = rounds_.slot_of(rank);
  const std::uint64_t loan = slot.lends_some ? slot.loan(index) : Slot::kInWindow;
  if (loan == Slot::kInWindow) return slot.window() + window_offset;
  return views_.find(rank, loan + first * move.element, count * move.element);
}

void Exchange::gather(const Move& move, const Piece& piece, std::size_t index) {
  std::size_t offset = 0;
  for (int rank = 0; rank < size_; ++rank) {
    const std::size_t part = move.part(rank);
    const std::size_t count = overlap(part, piece.begin, piece.count);
    if (count > 0) {
      const std::byte* from = source(rank, move, index, piece.begin, count, piece.window_offset);
      std::byte* to = move.result + (offset + piece.begin) * move.element;
      const std::size_t bytes = count * move.element;
      if (from != to && bytes <= kSmallWork) std::memcpy(to, from, bytes);
      if (from != to && bytes > kSmallWork) workers_.copy(from, to, bytes);
    }
    offset += part;
  }
}

void Exchange::reduce(const Move& move, const Piece& piece, std::size_t index) {
  const std::size_t count = overlap(move.part(rank_), piece.begin, piece.count);
  if (count == 0) return;
  const std::size_t position =
      move.kind == Move::Kind::scatter ? static_cast<std::size_t>(rank_) : 0;
  for (int rank = 0; rank < size_; ++rank) {
    sources_[static_cast<std::size_t>(rank)] =
        source(rank, move, index, move.own_offset + piece.begin, count,
               piece.window_offset + position * piece.stride);
  }
  const Collective& collective = *move.collective;
  const DType result_type = collective.widen ? DType::float32 : collective.type;
  const cpu::Reduction work{.sources = sources_,
                            .source_type = collective.type,
                            .destination = move.result + piece.begin * size_of(result_type),
                            .destination_type = result_type,
                            .count = count,
                            .op = collective.op,
                            .add = collective.add};
  if (count * move.element <= kSmallWork) {
    cpu::reduce(work);
  } else {
    workers_.reduce(work);
  }
}

}  // namespace sw::shm
