#include "comm/transports/shm/exchange.hpp"

#include <algorithm>

namespace sw::shm {
namespace {

constexpr std::size_t kUnlimited = std::size_t{1} << 62U;
// While a rank reads no more than this of its peers, it reduces the whole, which saves a round.
constexpr std::size_t kOneRoundBytes = std::size_t{16} << 10U;
constexpr std::size_t kSumBlockBytes = std::size_t{64} << 10U;
constexpr std::size_t kLeastFetchedBytes = std::size_t{128} << 10U;
// The ring holds this many of the largest windows. With three, a window never meets the last one.
constexpr std::size_t kWindowsInRing = 4;

// A round's slices are few enough bytes to stay in cache between their writer and their readers.
// They grow with the number of ranks, among which a scatter divides them.
std::size_t slice_room_for(int ranks) {
  constexpr std::size_t kPerRank = std::size_t{32} << 10U;
  return std::clamp<std::size_t>(static_cast<std::size_t>(ranks), 8, 64) * kPerRank;
}

// How many pieces a giver stages. Its own needs no place.
std::size_t staged_pieces(const Move& move) {
  return move.scatters ? static_cast<std::size_t>(std::max(move.size - 1, 1)) : 1;
}

std::size_t place_of(const Move& move, int giver, int taker) {
  return move.scatters ? static_cast<std::size_t>(taker > giver ? taker - 1 : taker) : 0;
}

bool has_readers(const Move& move) {
  const std::size_t own = move.scatters ? move.gives(move.rank).count : 0;
  return move.size > 1 && move.source_count() > own && move.takers.only != move.rank;
}

// The two copies of staging are quicker than one process_vm_readv, unless a rank would stage for
// several peers while they have nothing to do, as the root of a scatter would.
bool worth_fetching(const Move& move) {
  return move.scatters && !move.reduces &&
         move.source_count() > 2 * std::max(move.result_count(), move.longest) &&
         move.longest * move.element >= kLeastFetchedBytes;
}

bool worth_relaying(const Move& move) {
  // Of two ranks, the root would read as much of the other either way.
  const int least_ranks = move.takers.only == kNoRank ? 2 : 3;
  return move.reduces && move.whole() && move.size >= least_ranks &&
         move.longest * move.element * (move.size - 1) > kOneRoundBytes;
}

}  // namespace

Exchange::Exchange(Rounds& rounds, PeerMemory& memory, const Roster& roster)
    : rounds_(rounds),
      memory_(memory),
      rank_(roster.rank),
      size_(roster.size()),
      slice_room_(slice_room_for(size_)) {
  for (int rank = 0; rank < size_; ++rank) views_.push_back(memory.view_of(rank));
}

std::optional<Precedence> Exchange::run(const Call& call) {
  call_ = &call;
  plan();
  open_window();
  bool any_zero_copy = false;
  for (bool first = true; first || position_.task < tasks_.size() || !next_.empty();
       first = false) {
    const std::size_t relayed = next_.size();
    cut(all_zero_copy_ ? kUnlimited : slice_room_);
    for (const Slice& slice : std::span(next_).subspan(relayed)) stage(slice);
    any_zero_copy = meet(first);
    if (rounds_.contest()) return rounds_.contest();
    if (first) follow_peers();

    current_.swap(next_);
    open_window();
    for (std::size_t i = 0; i < current_.size(); ++i) {
      current_[i].offer->move.reduces ? reduce(current_[i], i) : copy(current_[i], i);
    }
  }
  // Peers may still be reading this rank's own buffers, so one more round must pass before it
  // returns.
  if (any_zero_copy) rounds_.meet(call, false);
  return std::nullopt;
}

void Exchange::plan() {
  tasks_.clear();
  position_ = {};
  std::size_t staged = 0;
  std::size_t touched = 0;
  for (const Collective& collective : call_->group) {
    Task& task = tasks_.emplace_back(collective, rank_, size_);
    Move& move = task.first.move;
    touched += (move.source_count() + move.result_count()) * move.element;
    staged += round_up(move.longest * move.element, kLine) * staged_pieces(move);
    if (move.longest == 0) {
      tasks_.pop_back();
    } else if (worth_relaying(move)) {
      const Relay halves = relay(move);
      move = halves.spread;
      task.collect = Offer{halves.collect};
      staged += round_up(move.longest * move.element, kLine) * move.size;
    }
  }
  fits_in_slot_ = staged <= Slot::kWindowBytes;
  stores_ = memory_.stores_for(touched);

  all_zero_copy_ = true;
  out_of_place_ = true;
  for (Task& task : tasks_) {
    const Move& move = task.first.move;
    const bool in_place = move.collective->send == move.collective->recv;
    if (task.collect) out_of_place_ = out_of_place_ && !in_place;
    // In place, the sums of a whole move overwrite the source that peers are reading. Those of a
    // relayed one overwrite only this rank's share.
    const bool may_lend = staged > kStagedBytes && !(move.whole() && move.reduces && in_place &&
                                                     move.takers.only == kNoRank);
    for (Offer* offer : {&task.first, task.collect ? &*task.collect : nullptr}) {
      if (offer == nullptr || !has_readers(offer->move)) continue;
      if (may_lend) locate(*offer);
      all_zero_copy_ = all_zero_copy_ && offer->location;
    }
  }
}

void Exchange::locate(Offer& offer) {
  const Move& move = offer.move;
  if (move.source == nullptr) return;
  offer.location = memory_.locate(move.source, move.source_count() * move.element);
  if (!offer.location && worth_fetching(move) && memory_.can_fetch()) {
    offer.location = SourceLocation::in_process(move.source);
  }
}

void Exchange::open_window() {
  next_.clear();
  window_used_ = 0;
  window_ = nullptr;
  if (size_ == 1) return;
  if (fits_in_slot_) {
    window_ = rounds_.next().window.data();
  } else if (!all_zero_copy_) {
    const std::size_t largest = 2 * slice_room_;
    if (ring_.data == nullptr) ring_ = memory_.make_region(kWindowsInRing * largest);
    if (ring_head_ + largest > kWindowsInRing * largest) ring_head_ = 0;
    window_ = ring_.data + ring_head_;
  }
}

void Exchange::cut(std::size_t room) {
  for (std::size_t slices = 0; position_.task < tasks_.size() && slices < Slot::kMaxSlices / 2;
       ++slices) {
    const Task& task = tasks_[position_.task];
    const Move& move = task.first.move;
    const std::size_t pieces = staged_pieces(move);
    std::size_t count = move.longest - position_.begin;
    std::size_t stride = round_up(count * move.element, kLine);
    const bool fits = stride * pieces <= room;
    if (!fits) {
      stride = room / pieces / kLine * kLine;
      count = stride / move.element;
    }
    if (count > 0) {
      next_.push_back({&task.first, task.collect ? &*task.collect : nullptr, position_.begin, count,
                       window_used_, stride});
    }
    window_used_ += stride * pieces;
    room -= stride * pieces;
    if (!fits) {
      position_.begin += count;
      return;
    }
    position_ = {position_.task + 1, 0};
  }
}

void Exchange::stage(const Slice& slice) {
  const Move& move = slice.offer->move;
  if (slice.offer->location || !has_readers(move)) return;
  for (int taker = 0; taker < move.size; ++taker) {
    const Piece piece = move.gives(taker).slice(slice.begin, slice.count);
    if (taker == move.rank || piece.count == 0) continue;
    memory_.stage(move.source + piece.begin * move.element,
                  window_ + slice.window_offset + place_of(move, move.rank, taker) * slice.stride,
                  piece.count * move.element);
    if (!move.scatters) return;
  }
}

bool Exchange::meet(bool first) {
  bool any_zero_copy = std::ranges::any_of(
      next_, [](const Slice& slice) { return static_cast<bool>(slice.offer->location); });
  Slot& mine = rounds_.next();
  for (std::size_t i = 0; any_zero_copy && i < next_.size(); ++i) {
    mine.location(i) = next_[i].offer->location;
  }
  mine.any_zero_copy = any_zero_copy;
  mine.all_zero_copy = all_zero_copy_;
  mine.out_of_place = out_of_place_;
  if (!fits_in_slot_ && window_ != nullptr) {
    mine.window_offset = ring_.offset + ring_head_;
    ring_head_ += window_used_;
  }
  rounds_.meet(*call_, first);
  for (int rank = 0; rank < size_ && !any_zero_copy; ++rank) {
    any_zero_copy = rank != rank_ && rounds_.slot_of(rank).any_zero_copy;
  }
  return any_zero_copy;
}

void Exchange::follow_peers() {
  if (!all_zero_copy_) return;
  for (int rank = 0; rank < size_; ++rank) {
    if (rank == rank_) continue;
    all_zero_copy_ = all_zero_copy_ && rounds_.slot_of(rank).all_zero_copy;
    out_of_place_ = out_of_place_ && rounds_.slot_of(rank).out_of_place;
  }
  if (all_zero_copy_) {
    const auto relayed = [](const Task& task) { return task.collect.has_value(); };
    if (size_ != 2 || !out_of_place_ || std::ranges::none_of(tasks_, relayed)) return;
    // Two ranks that each reduce the whole read no more of each other, and save a round.
    for (Task& task : tasks_) {
      if (!task.collect) continue;
      task.first.move = lower(*task.first.move.collective, rank_, size_);
      task.collect.reset();
    }
  }
  position_ = {};
  next_.clear();
  window_used_ = 0;
  cut(all_zero_copy_ ? kUnlimited : slice_room_);
}

SourceLocation Exchange::find(int giver, const Slice& slice, std::size_t index) const {
  const Move& move = slice.offer->move;
  Slot& slot = rounds_.slot_of(move.rank_of(giver));
  const SourceLocation source = slot.any_zero_copy ? slot.location(index) : SourceLocation();
  return source ? source + (move.origin(giver) + slice.begin) * move.element : source;
}

const std::byte* Exchange::read(int giver, const Slice& slice, std::size_t index,
                                std::size_t count) {
  const Move& move = slice.offer->move;
  if (giver == move.rank)
    return move.source + (move.gives(giver).begin + slice.begin) * move.element;
  if (const SourceLocation source = find(giver, slice, index)) {
    return views_[move.rank_of(giver)].find(source.position(), count * move.element);
  }
  Slot& slot = rounds_.slot_of(move.rank_of(giver));
  const std::size_t offset = slice.window_offset + place_of(move, giver, move.rank) * slice.stride;
  if (fits_in_slot_) return slot.window.data() + offset;
  return views_[move.rank_of(giver)].find(slot.window_offset + offset, count * move.element);
}

void Exchange::copy(const Slice& slice, std::size_t index) {
  const Move& move = slice.offer->move;
  // This rank's own piece comes first, while staging it has left it in the cache.
  for (int distance = 0; distance < move.size; ++distance) {
    const int giver = move.rank + distance - (move.rank + distance < move.size ? 0 : move.size);
    const Piece piece = move.takes(giver).slice(slice.begin, slice.count);
    if (piece.count == 0) continue;
    std::byte* to = move.result + piece.begin * move.element;
    const std::size_t bytes = piece.count * move.element;
    const SourceLocation source = distance == 0 ? SourceLocation() : find(giver, slice, index);
    if (source.is_in_process()) {
      memory_.fetch(move.rank_of(giver), source, to, bytes, call_->signature);
    } else if (const std::byte* from = read(giver, slice, index, piece.count); from != to) {
      memory_.workers().copy(from, to, bytes, stores_);
    }
  }
}

void Exchange::reduce(const Slice& slice, std::size_t index) {
  const Move& move = slice.offer->move;
  const std::size_t count = move.takes(move.rank).slice(slice.begin, slice.count).count;
  std::byte* window = nullptr;
  if (slice.collect != nullptr) {
    next_.push_back({slice.collect, nullptr, slice.begin, slice.count, window_used_, slice.stride});
    if (!slice.collect->location && has_readers(slice.collect->move))
      window = window_ + window_used_;
    window_used_ += slice.stride;
  }
  if (count == 0) return;

  sources_.resize(static_cast<std::size_t>(move.size));
  for (int giver = 0; giver < move.size; ++giver)
    sources_[giver] = read(giver, slice, index, count);
  std::byte* result =
      move.result == nullptr ? nullptr : move.result + slice.begin * move.result_element();
  if (window != nullptr) return reduce_and_stage(move, count, result, window);
  if (slice.collect != nullptr && slice.collect->location)
    return reduce_for_peers(move, count, result);
  memory_.workers().reduce(move.reduction(sources_, result, count), stores_);
}

void Exchange::reduce_block(const Move& move, std::byte* sums, std::size_t bytes) {
  cpu::reduce(move.reduction(sources_, sums, bytes / move.element));
  for (const void*& source : sources_) source = static_cast<const std::byte*>(source) + bytes;
}

void Exchange::reduce_and_stage(const Move& move, std::size_t count, std::byte* result,
                                std::byte* window) {
  sums_.resize(kSumBlockBytes);
  const bool direct = result != nullptr && stores_ == cpu::Stores::cached;
  for (std::size_t done = 0; done < count * move.element; done += kSumBlockBytes) {
    const std::size_t bytes = std::min(kSumBlockBytes, count * move.element - done);
    std::byte* sums = direct ? result + done : sums_.data();
    reduce_block(move, sums, bytes);
    memory_.stage(sums, window + done, bytes);
    if (result != nullptr) cpu::copy(sums, result + done, bytes, stores_);
  }
}

void Exchange::reduce_for_peers(const Move& move, std::size_t count, std::byte* result) {
  StoreChooser& chooser = memory_.chooser();
  const std::size_t probed = chooser.bytes_to_probe(count * move.element);
  if (probed > 0) {
    sums_.resize(kSumBlockBytes);
    reduce_block(move, sums_.data(), probed);
    chooser.probe(sums_.data(), result, probed);
  }
  memory_.workers().reduce(move.reduction(sources_, result + probed, count - probed / move.element),
                           std::max(stores_, chooser.stores()));
}

}  // namespace sw::shm
