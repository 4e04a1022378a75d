#pragma once

#include <optional>

#include "comm/calls/lowering.hpp"
#include "comm/transports/shm/peer_memory.hpp"
#include "comm/transports/shm/rounds.hpp"

namespace sw::shm {

// Runs a call's moves in rounds. A source that peers can read where it lies is zero-copy: the rank
// publishes only its location. Other sources go through the rank's window, a slice in each round.
// The slices depend on nothing but the call, so each rank chooses for itself which sources are
// zero-copy. When all sources of all ranks are, nothing is sliced.
//
// No rank writes another's memory, so one that fails can't harm a peer that has moved on.
class Exchange {
 public:
  Exchange(Rounds& rounds, PeerMemory& memory, const Roster& roster);

  std::optional<Precedence> run(const Call& call);

 private:
  // A move, and where peers find its source. An empty location stands for the window.
  struct Offer {
    Move move;
    SourceLocation location{};
  };
  // One collective. The slices of `collect` run a round after those of `first`.
  struct Task {
    Task(const Collective& collective, int rank, int size) : first{lower(collective, rank, size)} {}

    Offer first;
    std::optional<Offer> collect;
  };
  // What one round carries of a move: the same range of elements from each of its pieces.
  struct Slice {
    const Offer* offer;
    const Offer* collect;  // What passes its result on, or null.
    std::size_t begin;
    std::size_t count;
    std::size_t window_offset;
    std::size_t stride;  // Bytes between the pieces in the window.
  };
  // The first slice that no round has carried.
  struct Position {
    std::size_t task = 0;
    std::size_t begin = 0;
  };

  // Sets tasks_, and what follows from them.
  void plan();
  void locate(Offer& offer);
  // Takes the place in which the next round's slices are staged.
  void open_window();
  // Adds slices to next_ until they would fill `room` bytes of a window.
  void cut(std::size_t room);
  void stage(const Slice& slice);
  // Meets the peers with next_. Returns whether any rank has a zero-copy source in it.
  bool meet(bool first);
  // Cuts the first round again, now that every rank's choice of sources is known.
  void follow_peers();
  // Where to read this rank's piece of the `index`th slice from a peer.
  [[nodiscard]] SourceLocation find(int giver, const Slice& slice, std::size_t index) const;
  const std::byte* read(int giver, const Slice& slice, std::size_t index, std::size_t count);
  void copy(const Slice& slice, std::size_t index);
  void reduce(const Slice& slice, std::size_t index);
  // These reduce sources_. The first also moves them on.
  void reduce_block(const Move& move, std::byte* sums, std::size_t bytes);
  // Stages the sums a block at a time, while they are in the cache. `result` may be null.
  void reduce_and_stage(const Move& move, std::size_t count, std::byte* result, std::byte* window);
  // For a result that peers will read where it lies.
  void reduce_for_peers(const Move& move, std::size_t count, std::byte* result);

  Rounds& rounds_;
  PeerMemory& memory_;
  int rank_;
  int size_;
  std::size_t slice_room_;  // What a round's new slices may fill. Relayed ones take as much again.
  std::vector<PeerView> views_;

  // Each round's window follows the last one's in a ring, which is made at its first use.
  SharedRegion ring_;
  std::size_t ring_head_ = 0;

  // The state of the call that is running. The vectors are reused, to spare allocations.
  const Call* call_ = nullptr;
  std::vector<Task> tasks_;
  bool fits_in_slot_ = true;
  bool all_zero_copy_ = true;  // No source needs a window: this rank's, and after a round anyone's.
  bool out_of_place_ = true;
  cpu::Stores stores_ = cpu::Stores::cached;
  Position position_;
  std::vector<Slice> current_;
  std::vector<Slice> next_;
  std::byte* window_ = nullptr;  // The next round's.
  std::size_t window_used_ = 0;
  std::vector<const void*> sources_;
  std::vector<std::byte> sums_;  // Sized at first use.
};

}  // namespace sw::shm
