// What each collective is, and nccl-tests' names for types and reductions.
#pragma once

#include <shardwire/types.h>

#include <array>
#include <cstddef>

namespace sw::perf {

enum class Collective {
  all_gather,
  reduce_scatter,
  all_reduce,
  broadcast,
  reduce,
  gather,
  scatter,
  alltoall,
  alltoallv,
  sendrecv,
  send  // One message. Only the comparison with MPI has it.
};

// Which ranks give to which.
enum class Route { all_to_all, from_root, to_root, to_next, first_to_second };

enum Trait : unsigned {
  kSendParts = 1,  // `send` has a part for each rank. Otherwise all that take get the whole of it.
  kRecvParts = 2,  // `recv` has a part for each rank.
  kReduces = 4,
  kInPlace = 8,
  kUneven = 16,  // The parts differ in size.
};

struct Description {
  [[nodiscard]] constexpr bool has(unsigned any) const { return (traits & any) != 0; }
  [[nodiscard]] constexpr bool has_root() const {
    return route == Route::from_root || route == Route::to_root;
  }

  const char* name;
  Route route;
  unsigned traits;
  // Bus bandwidth is algorithm bandwidth times this many (W-1)/W. With 0 the two are equal.
  int bus_passes;
};

// In the order of the enum.
inline constexpr std::array<Description, 11> kCollectives = {{
    {"all_gather", Route::all_to_all, kRecvParts | kInPlace, 1},
    {"reduce_scatter", Route::all_to_all, kSendParts | kReduces | kInPlace, 1},
    {"all_reduce", Route::all_to_all, kReduces | kInPlace, 2},
    {"broadcast", Route::from_root, kInPlace, 0},
    {"reduce", Route::to_root, kReduces | kInPlace, 0},
    {"gather", Route::to_root, kRecvParts | kInPlace, 1},
    {"scatter", Route::from_root, kSendParts | kInPlace, 1},
    {"alltoall", Route::all_to_all, kSendParts | kRecvParts, 1},
    {"alltoallv", Route::all_to_all, kSendParts | kRecvParts | kUneven, 1},
    {"sendrecv", Route::to_next, 0, 0},
    {"send", Route::first_to_second, 0, 0},
}};

constexpr const Description& describe(Collective collective) {
  return kCollectives[static_cast<std::size_t>(collective)];
}

// By sw_dtype and sw_op. nccl-tests has no bool.
inline constexpr std::array<const char*, 13> kTypeNames = {
    "float", "half",  "bfloat16", "double", "int32",  "int64", "uint8",
    "int8",  nullptr, "f8e4m3",   "f8e5m2", "uint32", "uint64"};
inline constexpr std::array kTypeBytes = {4, 2, 2, 8, 4, 8, 1, 1, 1, 1, 1, 4, 8};
inline constexpr std::array kOpNames = {"sum", "min", "max", "avg", "prod"};

constexpr bool can_reduce(sw_op op, sw_dtype dtype) {
  if (dtype == SW_FLOAT8_E4M3 || dtype == SW_FLOAT8_E5M2) return false;
  return op != SW_AVG || dtype <= SW_FLOAT64;
}

}  // namespace sw::perf
