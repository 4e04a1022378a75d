#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "base/dtype.hpp"

namespace sw {

enum class CollectiveKind : std::int32_t {
  all_gather,
  reduce_scatter,
  all_reduce,
  broadcast,
  barrier
};

// One collective, with the C API's meaning of counts and of "in place".
struct Collective {
  CollectiveKind kind = CollectiveKind::barrier;
  const void* send = nullptr;
  void* recv = nullptr;
  std::size_t count = 0;
  std::vector<std::size_t> counts{};  // If not empty, a count for each rank in place of `count`.
  DType type = DType::float32;
  ReduceOp op = ReduceOp::sum;
  int root = 0;

  // A gradient reduce-scatter (sum or avg, equal counts): `recv` is fp32 whatever `type` is, lies
  // apart from `send`, and the transport may overwrite `send`. With `add`, the result is added to
  // it.
  bool widen = false;
  bool add = false;
};

// All-gathers or reduce-scatters that a job will make.
struct Workload {
  CollectiveKind kind = CollectiveKind::all_gather;
  DType type = DType::float32;
  // The range of a call's count for each rank. A group's counts add up.
  std::size_t least = 0;
  std::size_t most = 0;
};

// What a call is about. Ranks must agree on `subject`, which errors and traces quote.
struct Label {
  std::string subject{};         // Such as the unit names; empty for the caller's own collectives.
  const char* advice = nullptr;  // A literal, appended when ranks disagree on this call.
};

}  // namespace sw
