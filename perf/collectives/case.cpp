#include "perf/collectives/case.hpp"

#include <algorithm>

namespace sw::perf {
namespace {

int parts_of(const Case& c) { return c.has(kSendParts | kRecvParts) ? c.world_size : 1; }

bool gives_to(const Case& c, int giver, int taker) {
  switch (describe(c.collective).route) {
    case Route::from_root:
      return giver == c.root;
    case Route::to_root:
      return taker == c.root;
    case Route::to_next:
      return taker == (giver + 1) % c.world_size;
    case Route::first_to_second:
      return giver == 0 && taker == 1;
    default:
      return true;
  }
}

// Where the part for `taker` starts in the giver's buffer. Uneven parts have the weights 1, 2, 3, 0
// in turn, and odd ranks start at 3: so two ranks already have an empty part, and what a rank
// sends differs from what it receives.
std::int64_t part_start(const Case& c, int giver, int taker) {
  if (!c.has(kUneven)) return taker * c.count();
  const auto weight_before = [&](int end) {
    int weight = end / 4 * 6;
    for (int i = 0; i < end % 4; ++i) weight += (2 * giver + i + 1) % 4;
    return weight;
  };
  return c.count() * c.world_size * weight_before(taker) / weight_before(c.world_size);
}

std::int64_t part_count(const Case& c, int giver, int taker) {
  return part_start(c, giver, taker + 1) - part_start(c, giver, taker);
}

Piece piece_of(const Case& c, int giver, int taker) {
  Piece piece{giver, taker, 0, 0, part_count(c, giver, taker)};
  if (c.has(kSendParts)) piece.send_offset = part_start(c, giver, taker);
  for (int rank = 0; c.has(kRecvParts) && rank < giver; ++rank) {
    piece.recv_offset += part_count(c, rank, taker);
  }
  return piece;
}

std::vector<std::int64_t> counts_of(const std::vector<Piece>& pieces) {
  std::vector<std::int64_t> counts;
  for (const Piece& piece : pieces) counts.push_back(piece.count);
  return counts;
}

}  // namespace

std::int64_t Case::count() const { return wanted_bytes / element_bytes() / parts_of(*this); }

std::int64_t Case::bytes() const { return count() * parts_of(*this) * element_bytes(); }

double Case::bus_factor() const {
  const double passes = describe(collective).bus_passes;
  return passes == 0 ? 1 : passes * (world_size - 1) / world_size;
}

std::vector<Piece> Case::gives(int rank) const {
  std::vector<Piece> pieces;
  for (int taker = 0; taker < world_size; ++taker) {
    if (gives_to(*this, rank, taker)) pieces.push_back(piece_of(*this, rank, taker));
  }
  return pieces;
}

std::vector<Piece> Case::takes(int rank) const {
  std::vector<Piece> pieces;
  for (int giver = 0; giver < world_size; ++giver) {
    if (gives_to(*this, giver, rank)) pieces.push_back(piece_of(*this, giver, rank));
  }
  return pieces;
}

std::int64_t Case::send_bytes(int rank) const {
  const auto pieces = gives(rank);
  return pieces.empty() ? 0 : (pieces.back().send_offset + pieces.back().count) * element_bytes();
}

std::int64_t Case::recv_bytes(int rank) const {
  const auto pieces = takes(rank);
  return pieces.empty() ? 0 : (pieces.back().recv_offset + pieces.back().count) * element_bytes();
}

Call Case::call(int rank, std::byte* send, std::byte* recv) const {
  if (in_place) {
    const std::int64_t own = rank * count() * element_bytes();
    send = recv + (has(kRecvParts) ? own : 0);
    recv += has(kSendParts) ? own : 0;
  }
  Call made{collective, send, recv, count(), dtype, op, root, gives(rank), takes(rank), {}, {}};
  made.send_counts = counts_of(made.gives);
  made.recv_counts = counts_of(made.takes);
  return made;
}

std::int64_t room_for(Collective collective, int world_size, std::int64_t wanted_bytes) {
  if (!describe(collective).has(kUneven)) return wanted_bytes;
  // Only the parity of a giver and a taker's place among four set a weight, so four takers suffice.
  const Case c{collective, world_size, wanted_bytes, SW_UINT8};
  std::int64_t most = wanted_bytes;
  for (int rank = 0; rank < std::min(world_size, 4); ++rank) {
    most = std::max(most, c.recv_bytes(rank));
  }
  // Another type or rank rounds each part differently.
  return most + std::int64_t{16} * world_size;
}

}  // namespace sw::perf
