#pragma once

#include "comm/shm/moves.hpp"
#include "comm/shm/rounds.hpp"
#include "device/workers.hpp"

namespace sw::shm {

// Runs a call's moves in rounds. A rank lends data that lies in its heap, and peers read it there.
// Other data goes through its window, a piece in each round. The pieces depend on nothing but the
// call, so each rank chooses for itself; when all ranks lend everything, one round does it all.
//
// No rank writes another's memory, so one that fails can't harm a peer that has moved on.
class Exchange {
 public:
  Exchange(Rounds& rounds, const Heap& heap, PeerViews views, Workers& workers,
           const Roster& roster, std::size_t window_bytes);

  void run(const Call& call);

  [[nodiscard]] Counters counters() const { return {counter("shm_bytes_staged", staged_.load())}; }

 private:
  // The same elements of each part of a move.
  struct Piece {
    std::size_t begin;
    std::size_t count;
    std::size_t window_offset;
    std::size_t stride;  // Bytes between the parts in the window.
  };

  // Returns whether anything was lent in the last round.
  bool run_moves(std::span<const Move> moves, const Call& call, bool first);
  // Sets loans_, and returns whether nothing needs the window.
  bool choose_loans(std::span<const Move> moves);
  // Sets pieces_: one for each of the first few moves, with the first starting at `begin`.
  void cut(std::span<const Move> moves, std::size_t begin, std::size_t room);
  void stage(const Move& move, const Piece& piece, std::byte* window);
  void gather(const Move& move, const Piece& piece, std::size_t index);
  void reduce(const Move& move, const Piece& piece, std::size_t index);
  // Where `count` elements of a peer's offer are, from element `first` of it.
  const std::byte* source(int rank, const Move& move, std::size_t index, std::size_t first,
                          std::size_t count, std::size_t window_offset);

  Rounds& rounds_;
  const Heap& heap_;
  PeerViews views_;
  Workers& workers_;
  int rank_;
  int size_;
  std::size_t window_bytes_;

  Plan plan_;
  std::vector<std::uint64_t> loans_;
  std::vector<Piece> pieces_;
  std::vector<const void*> sources_;
  std::atomic<std::uint64_t> staged_{0};
};

}  // namespace sw::shm
