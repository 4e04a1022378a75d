#include "comm/transports/shm/exchange.hpp"

#include <algorithm>
#include <cstring>

#include "comm/calls/traffic.hpp"
#include "device/topology.hpp"

namespace sw::shm {
namespace {

constexpr std::size_t kLine = 64;
// Up to this size, two copies through the window are quicker than one process_vm_readv.
constexpr std::size_t kFetchAbove = std::size_t{4} << 10U;
constexpr std::size_t kFetchGrain = std::size_t{1} << 20U;
// About this many cores share a last-level cache.
constexpr int kRanksPerCache = 8;
constexpr std::size_t kUnlimited = std::size_t{1} << 62U;

// How much of a part of `part` elements lies in the slice.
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
  // Streaming stores pay when the whole call outgrows this rank's share of the cache. A kernel sees
  // only one slice, so the choice is made here.
  std::size_t touched = 0;
  for (const Move& move : plan_.early)
    touched += move.longest * move.element *
               (move.collective->kind == CollectiveKind::broadcast ? 2 : sources_.size() + 1);
  stores_ = touched >= cache_share_ ? cpu::Stores::streaming : cpu::Stores::cached;

  bool any_zero_copy = run_moves(plan_.early, true);
  if (!plan_.late.empty()) any_zero_copy = run_moves(plan_.late, false);
  // Peers may still be reading this rank's own buffers, so one more round must pass before it
  // returns.
  if (any_zero_copy) {
    rounds_.open();
    rounds_.meet(call, false);
  }
}

bool Exchange::run_moves(std::span<const Move> moves, bool first) {
  const bool all_zero_copy = choose_locations(moves);
  std::size_t begin = 0;
  bool any_zero_copy = false;
  do {
    any_zero_copy = agree_on_slices(moves, begin, all_zero_copy, std::exchange(first, false));
    if (slices_.empty()) break;
    for (std::size_t i = 0; i < slices_.size(); ++i) {
      if (moves[i].kind == Move::Kind::gather) {
        gather(moves[i], slices_[i], i);
      } else {
        reduce(moves[i], slices_[i], i);
      }
    }
    const std::size_t last = slices_.size() - 1;
    const std::size_t end = slices_[last].begin + slices_[last].count;
    const bool ended = end == moves[last].longest;
    begin = ended ? 0 : end;
    moves = moves.subspan(ended ? last + 1 : last);
  } while (!moves.empty());
  return any_zero_copy;
}

bool Exchange::agree_on_slices(std::span<const Move> moves, std::size_t begin, bool all_zero_copy,
                               bool first) {
  const std::span<const SourceLocation> locations = std::span(locations_).last(moves.size());
  cut(moves, begin, all_zero_copy ? kUnlimited : window_bytes_);
  Slot& mine = rounds_.open();
  bool any_zero_copy = false;
  for (std::size_t i = 0; i < slices_.size(); ++i) {
    if (locations[i]) {
      any_zero_copy = true;
    } else {
      stage(moves[i], slices_[i], mine.window());
    }
  }
  for (std::size_t i = 0; any_zero_copy && i < slices_.size(); ++i) mine.location(i) = locations[i];
  const bool out_of_place = first && size_ == 2 && !plan_.late.empty() && plan_.out_of_place();
  mine.any_zero_copy = any_zero_copy;
  mine.all_zero_copy = all_zero_copy;
  mine.out_of_place = out_of_place;
  rounds_.meet(*call_, first);

  bool all_ranks_zero_copy = all_zero_copy;
  for (int rank = 0; rank < size_; ++rank) {
    if (rank == rank_) continue;
    all_ranks_zero_copy = all_ranks_zero_copy && rounds_.slot_of(rank).all_zero_copy;
    any_zero_copy = any_zero_copy || rounds_.slot_of(rank).any_zero_copy;
  }
  // Only now is the peers' choice known. Two ranks that are both zero-copy skip the second
  // half of an all-reduce. If any rank needs its window, all must use slices that fit in one.
  if (all_ranks_zero_copy && out_of_place && rounds_.slot_of(1 - rank_).out_of_place) {
    plan_.reduce_everywhere();
    cut(moves, begin, kUnlimited);
  } else if (all_zero_copy && !all_ranks_zero_copy) {
    cut(moves, begin, window_bytes_);
  }
  return any_zero_copy;
}

bool Exchange::choose_locations(std::span<const Move> moves) {
  std::size_t bytes = 0;
  for (const Move& move : moves) bytes += move.offered * move.element;
  locations_.clear();
  bool all_zero_copy = true;
  for (const Move& move : moves) {
    const bool needed = move.offered > 0 && size_ > 1;
    SourceLocation location;
    // An `everywhere` move is never zero-copy: in place, its result overwrites the offer that peers
    // are reading.
    if (needed && bytes > kOneRoundBytes && move.kind != Move::Kind::everywhere) {
      if (const auto offset = heap_.locate(move.offer, move.offered * move.element)) {
        location = SourceLocation::in_heap(*offset);
      } else if (reader_.usable() && move.longest * move.element > kFetchAbove) {
        location = SourceLocation::in_process(move.offer);
      }
    }
    locations_.push_back(location);
    all_zero_copy = all_zero_copy && (location || !needed);
  }
  return all_zero_copy;
}

void Exchange::cut(std::span<const Move> moves, std::size_t begin, std::size_t room) {
  slices_.clear();
  std::size_t used = 0;
  for (const Move& move : moves.first(std::min(moves.size(), Slot::kMaxMoves))) {
    const std::size_t parts = move.kind == Move::Kind::scatter ? sources_.size() : 1;
    std::size_t count = move.longest - begin;
    std::size_t stride = round_up(count * move.element, kLine);
    const bool fits = stride * parts <= room - used;
    if (!fits) {
      stride = (room - used) / parts / kLine * kLine;
      count = stride / move.element;
    }
    if (count > 0) slices_.push_back({begin, count, used, stride});
    if (!fits) return;
    used += stride * parts;
    begin = 0;
  }
}

void Exchange::stage(const Move& move, const Slice& slice, std::byte* window) {
  const auto put = [&](std::size_t offset, std::size_t part, std::size_t position) {
    const std::size_t bytes = overlap(part, slice.begin, slice.count) * move.element;
    if (bytes == 0) return;
    std::memcpy(window + slice.window_offset + position * slice.stride,
                move.offer + (offset + slice.begin) * move.element, bytes);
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

SourceLocation Exchange::location_of(int rank, std::size_t index) const {
  Slot& slot = rounds_.slot_of(rank);
  return rank != rank_ && slot.any_zero_copy ? slot.location(index) : SourceLocation();
}

const std::byte* Exchange::source(int rank, const Move& move, std::size_t index, std::size_t offset,
                                  std::size_t bytes, std::size_t in_window, std::byte* landing) {
  if (rank == rank_) return move.offer + offset;
  const SourceLocation location = location_of(rank, index);
  if (!location) return rounds_.slot_of(rank).window() + in_window;
  if (!location.is_in_process()) return views_.find(rank, location.position() + offset, bytes);

  std::atomic<int> failure{0};
  const auto fetch = [&](std::size_t begin, std::size_t end) {
    const std::uint64_t address = location.position() + offset + begin;
    if (const int code = reader_.read(rank, address, landing + begin, end - begin)) failure = code;
  };
  workers_.for_ranges(bytes, kFetchGrain, std::cref(fetch));
  if (failure != 0) rounds_.explain_failed_read(*call_, rank, failure);
  return landing;
}

void Exchange::gather(const Move& move, const Slice& slice, std::size_t index) {
  std::size_t offset = 0;
  for (int rank = 0; rank < size_; ++rank) {
    const std::size_t part = move.part(rank);
    if (const std::size_t bytes = overlap(part, slice.begin, slice.count) * move.element) {
      std::byte* to = move.result + (offset + slice.begin) * move.element;
      const std::byte* from =
          source(rank, move, index, slice.begin * move.element, bytes, slice.window_offset, to);
      if (from != to) workers_.copy(from, to, bytes, stores_);
    }
    offset += part;
  }
}

void Exchange::reduce(const Move& move, const Slice& slice, std::size_t index) {
  const std::size_t count = overlap(move.part(rank_), slice.begin, slice.count);
  const std::size_t position =
      move.kind == Move::Kind::scatter ? static_cast<std::size_t>(rank_) : 0;
  const Collective& collective = *move.collective;
  const DType result_type = collective.widen ? DType::float32 : collective.type;

  // Offers in a peer's process are first fetched to landing_, so such a slice is reduced in steps
  // that fit there.
  std::size_t step = count;
  std::size_t room = 0;
  for (int rank = 0; rank < size_ && room == 0; ++rank) {
    if (!location_of(rank, index).is_in_process()) continue;
    landing_.resize(window_bytes_);
    room = window_bytes_ / sources_.size() / kLine * kLine;
    step = room / move.element;
  }
  for (std::size_t done = 0; done < count; done += step) {
    const std::size_t first = slice.begin + done;
    const std::size_t elements = std::min(step, count - done);
    for (std::size_t rank = 0; rank < sources_.size(); ++rank) {
      sources_[rank] = source(static_cast<int>(rank), move, index,
                              (move.own_offset + first) * move.element, elements * move.element,
                              slice.window_offset + position * slice.stride + done * move.element,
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
