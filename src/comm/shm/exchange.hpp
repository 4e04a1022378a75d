#pragma once

#include "comm/shm/moves.hpp"
#include "comm/shm/process_reader.hpp"
#include "comm/shm/rounds.hpp"
#include "device/workers.hpp"

namespace sw::shm {

// Runs a call's moves in rounds. A rank lends data that peers can read where it lies. Other data
// goes through its window, a piece in each round. The pieces depend on nothing but the call, so
// each rank chooses for itself; when all ranks lend everything, one round does it all.
//
// No rank writes another's memory, so one that fails can't harm a peer that has moved on.
class Exchange {
 public:
  Exchange(Rounds& rounds, const Heap& heap, PeerViews views, ProcessReader reader,
           Workers& workers, const Roster& roster, std::size_t window_bytes);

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

  // These return whether anything was lent in the last round.
  bool run_moves(std::span<const Move> moves, bool first);
  bool agree_on_pieces(std::span<const Move> moves, std::size_t begin, bool lends_all, bool first);
  // Sets loans_, and returns whether nothing needs the window.
  bool choose_loans(std::span<const Move> moves);
  // Sets pieces_: one for each of the first few moves, with the first starting at `begin`.
  void cut(std::span<const Move> moves, std::size_t begin, std::size_t room);
  void stage(const Move& move, const Piece& piece, std::byte* window);
  void gather(const Move& move, const Piece& piece, std::size_t index);
  void reduce(const Move& move, const Piece& piece, std::size_t index);
  [[nodiscard]] Loan loan_of(int rank, std::size_t index) const;
  // Where to read `bytes` bytes of a rank's offer, from `offset` in it. They are at `in_window` if
  // not lent, and are fetched to `landing` if lent from the rank's process.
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
  std::vector<std::byte> landing_;  // For what a reduction fetches. Sized when first used.

  // Of the call that is running.
  const Call* call_ = nullptr;
  cpu::Stores stores_ = cpu::Stores::cached;
  Plan plan_;
  std::vector<Loan> loans_;
  std::vector<Piece> pieces_;
  std::vector<const void*> sources_;
  std::atomic<std::uint64_t> staged_{0};
};

}  // namespace sw::shm
