#pragma once

#include "comm/transports/shm/moves.hpp"
#include "comm/transports/shm/process_reader.hpp"
#include "comm/transports/shm/rounds.hpp"
#include "device/workers.hpp"

namespace sw::shm {

// Runs a call's moves in rounds. An offer that peers can read where it lies is zero-copy: the
// rank publishes only its location. Other offers go through the rank's window, a slice in each
// round. The slices depend on nothing but the call, so each rank chooses for itself which offers
// are zero-copy. When all offers of all ranks are, one round does it all.
//
// No rank writes another's memory, so one that fails can't harm a peer that has moved on.
class Exchange {
 public:
  Exchange(Rounds& rounds, const Heap& heap, PeerViews views, ProcessReader reader,
           Workers& workers, const Roster& roster, std::size_t window_bytes);

  void run(const Call& call);

  [[nodiscard]] Counters counters() const { return {counter("shm_bytes_staged", staged_.load())}; }

 private:
  // What one round carries of a move: the same range of elements from each of its parts.
  struct Slice {
    std::size_t begin;
    std::size_t count;
    std::size_t window_offset;
    std::size_t stride;  // Bytes between the parts in the window.
  };

  // These return whether any rank had a zero-copy offer in the last round.
  bool run_moves(std::span<const Move> moves, bool first);
  bool agree_on_slices(std::span<const Move> moves, std::size_t begin, bool all_zero_copy,
                       bool first);
  // Sets locations_, and returns whether nothing needs the window.
  bool choose_locations(std::span<const Move> moves);
  // Sets slices_ to a slice for each leading move that fits in `room` bytes. The first slice starts
  // at element `begin`.
  void cut(std::span<const Move> moves, std::size_t begin, std::size_t room);
  void stage(const Move& move, const Slice& slice, std::byte* window);
  void gather(const Move& move, const Slice& slice, std::size_t index);
  void reduce(const Move& move, const Slice& slice, std::size_t index);
  [[nodiscard]] SourceLocation location_of(int rank, std::size_t index) const;
  // Where to read `bytes` bytes of a rank's offer, from `offset` in it. They are at `in_window` if
  // the offer was copied to the window, and are fetched to `landing` if it is in the rank's
  // process.
  const std::byte* source(int rank, const Move& move, std::size_t index, std::size_t offset,
                          std::size_t bytes, std::size_t in_window, std::byte* landing);

  Rounds& rounds_;
  const Heap& heap_;
  PeerViews views_;
  ProcessReader reader_;
  Workers& workers_;
  int rank_;
  int size_;
  std::size_t window_bytes_;
  std::size_t cache_share_;
  std::vector<std::byte> landing_;  // Holds what a reduction fetches. Sized at first use.

  // The state of the call that is running.
  const Call* call_ = nullptr;
  cpu::Stores stores_ = cpu::Stores::cached;
  Plan plan_;
  std::vector<SourceLocation> locations_;
  std::vector<Slice> slices_;
  std::vector<const void*> sources_;
  std::atomic<std::uint64_t> staged_{0};
};

}  // namespace sw::shm
