// One row of a table: a collective's shape, and the values that go in and must come out.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "perf/collectives/backend.hpp"

namespace sw::perf {

// nccl-tests' names, in the order of the enums.
inline constexpr std::array kCollectiveNames = {"all_gather", "reduce_scatter", "all_reduce",
                                                "broadcast"};
inline constexpr std::array kTypeNames = {"float", "half",  "bfloat16", "double",
                                          "int32", "int64", "uint8"};
inline constexpr std::array kOpNames = {"sum", "min", "max", "avg"};

constexpr bool reduces(Collective collective) {
  return collective == Collective::reduce_scatter || collective == Collective::all_reduce;
}

constexpr bool defined_for(sw_op op, sw_dtype dtype) { return op != SW_AVG || dtype <= SW_FLOAT64; }

struct Case {
  Collective collective;
  int world_size;
  std::int64_t wanted_bytes;  // Of the whole buffer; rounded down to whole elements on each rank.
  sw_dtype dtype = SW_FLOAT32;
  sw_op op = SW_SUM;
  int root = 0;
  bool in_place = false;

  [[nodiscard]] std::int64_t element_bytes() const;
  // The call's count, which for all-gather and reduce-scatter is one rank's part.
  [[nodiscard]] std::int64_t count() const;
  [[nodiscard]] std::int64_t send_count() const;
  [[nodiscard]] std::int64_t recv_count() const;
  [[nodiscard]] std::int64_t bytes() const;
  // Bus bandwidth over algorithm bandwidth.
  [[nodiscard]] double bus_factor() const;

  // The call of `rank`. In place, it uses `recv` alone.
  [[nodiscard]] Call call(int rank, std::byte* send, std::byte* recv) const;

  // Inputs are small integers, whose sums are exact in every type and in any order.
  [[nodiscard]] std::vector<std::byte> input(int rank, int seed) const;
  [[nodiscard]] std::int64_t count_wrong(const std::vector<std::byte>& output, int rank,
                                         int seed) const;
};

}  // namespace sw::perf
