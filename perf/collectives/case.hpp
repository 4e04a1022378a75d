// One row of a table: a collective's sizes, and what each rank gives to each other.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "perf/collectives/collective.hpp"

namespace sw::perf {

// What one rank gives to another, in elements.
struct Piece {
  int giver;
  int taker;
  std::int64_t send_offset;  // At the giver.
  std::int64_t recv_offset;  // At the taker.
  std::int64_t count;
};

// One rank's arguments, as NCCL and the C API take them.
struct Call {
  Collective collective;
  const void* send;
  void* recv;
  std::int64_t count;
  sw_dtype dtype;
  sw_op op;
  int root;
  std::vector<Piece> gives;
  std::vector<Piece> takes;
  // The counts of those pieces.
  std::vector<std::int64_t> send_counts;
  std::vector<std::int64_t> recv_counts;
};

struct Case {
  Collective collective;
  int world_size;
  std::int64_t wanted_bytes;  // Of the whole buffer; rounded down to whole elements on each rank.
  sw_dtype dtype = SW_FLOAT32;
  sw_op op = SW_SUM;
  int root = 0;
  bool in_place = false;

  [[nodiscard]] bool has(unsigned traits) const { return describe(collective).has(traits); }
  [[nodiscard]] std::int64_t element_bytes() const { return kTypeBytes[dtype]; }
  // The call's count. Where a buffer has parts it is one part, or their mean if they are uneven.
  [[nodiscard]] std::int64_t count() const;
  [[nodiscard]] std::int64_t bytes() const;
  // Bus bandwidth over algorithm bandwidth.
  [[nodiscard]] double bus_factor() const;

  // In the order of the other ranks.
  [[nodiscard]] std::vector<Piece> gives(int rank) const;
  [[nodiscard]] std::vector<Piece> takes(int rank) const;
  [[nodiscard]] std::int64_t send_bytes(int rank) const;
  [[nodiscard]] std::int64_t recv_bytes(int rank) const;

  // The call of `rank`. In place, it uses `recv` alone.
  [[nodiscard]] Call call(int rank, std::byte* send, std::byte* recv) const;
};

// Bytes that hold either buffer of any rank, for every type and every size up to `wanted_bytes`.
std::int64_t room_for(Collective collective, int world_size, std::int64_t wanted_bytes);

}  // namespace sw::perf
