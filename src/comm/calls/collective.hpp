#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "base/dtype.hpp"
#include "comm/calls/precedence.hpp"
#include "comm/calls/teams.hpp"

namespace sw {

enum class CollectiveKind : std::int32_t {
  all_gather,
  reduce_scatter,
  all_reduce,
  broadcast,
  reduce,
  gather,
  scatter,
  all_to_all,
  barrier
};

// All that tells one kind of collective from another.
struct Pattern {
  enum Trait : unsigned {
    kFromRoot = 1,  // Only the root gives.
    kToRoot = 2,    // Only the root takes.
    kScatters = 4,  // `send` has a part for each rank that takes.
    kGathers = 8,   // `recv` has a part for each rank that gives.
    kReduces = 16,  // What a rank takes is combined, in rank order.
  };

  const char* name;
  const char* counter;  // Of the bytes that it sends.
  unsigned traits;

  [[nodiscard]] constexpr bool has(unsigned any) const { return (traits & any) != 0; }
  [[nodiscard]] constexpr bool rooted() const { return has(kFromRoot | kToRoot); }
};

inline constexpr std::array kPatterns{
    Pattern{"all_gather", "all_gather_bytes_sent", Pattern::kGathers},
    Pattern{"reduce_scatter", "reduce_scatter_bytes_sent", Pattern::kScatters | Pattern::kReduces},
    Pattern{"all_reduce", "all_reduce_bytes_sent", Pattern::kReduces},
    Pattern{"broadcast", "broadcast_bytes_sent", Pattern::kFromRoot},
    Pattern{"reduce", "reduce_bytes_sent", Pattern::kToRoot | Pattern::kReduces},
    Pattern{"gather", "gather_bytes_sent", Pattern::kToRoot | Pattern::kGathers},
    Pattern{"scatter", "scatter_bytes_sent", Pattern::kFromRoot | Pattern::kScatters},
    Pattern{"all_to_all", "all_to_all_bytes_sent", Pattern::kScatters | Pattern::kGathers},
    Pattern{"barrier", nullptr, 0}};
static_assert(kPatterns.size() == static_cast<std::size_t>(CollectiveKind::barrier) + 1);

constexpr const Pattern& pattern_of(CollectiveKind kind) {
  return kPatterns[static_cast<std::size_t>(kind)];
}

// One collective, with the C API's meaning of counts and of "in place".
struct Collective {
  CollectiveKind kind = CollectiveKind::barrier;
  const void* send = nullptr;
  void* recv = nullptr;
  std::size_t count = 0;
  DType type = DType::float32;
  ReduceOp op = ReduceOp::sum;
  int root = 0;

  // A gradient reduce-scatter (sum or avg, equal counts): `recv` is fp32 whatever `type` is, lies
  // apart from `send`, and the transport may overwrite `send`. With `add`, the result is added to
  // it.
  bool widen = false;
  bool add = false;
  // With `widen` and a 16-bit type: device memory in which a device transport collects the peers'
  // pieces, a stretch at a time, to sum them in fp32 and in rank order. Ranks give equal sizes, of
  // at least kBufferAlignment bytes for each peer. Without it, NCCL sums in `type`.
  std::span<std::byte> scratch{};

  // With listed counts in place of `count`: where each rank's part of that buffer starts, and then
  // where the last one ends.
  std::vector<std::size_t> send_starts{};
  std::vector<std::size_t> recv_starts{};

  // With both lists, a rank knows only its own counts. CountComparer learns the rest: where each
  // rank's part for this one starts in that rank's `send`, and as `count` the job's longest part.
  std::vector<std::size_t> origins{};

  // It runs in each of these teams apart, with the same shape in all. The root, the parts and the
  // order of sums then go by places in a team. A call's collectives share their teams, and have no
  // counts by pair.
  TeamsPtr teams{};

  [[nodiscard]] const Pattern& pattern() const { return pattern_of(kind); }
  [[nodiscard]] bool counts_by_pair() const { return !send_starts.empty() && !recv_starts.empty(); }
};

// A send or a receive.
struct Message {
  bool sends = false;
  int peer = 0;
  void* data = nullptr;  // A send only reads it.
  std::size_t count = 0;
  DType type = DType::float32;

  [[nodiscard]] std::size_t bytes() const { return count * size_of(type); }
  // The messages of one lane run in order. A rank has two lanes for each peer.
  [[nodiscard]] std::size_t lane() const {
    return 2 * static_cast<std::size_t>(peer) + (sends ? 1 : 0);
  }
};

// Collectives that a job will make.
struct Workload {
  CollectiveKind kind = CollectiveKind::all_gather;
  DType type = DType::float32;
  // The range of a call's count for each rank. A group's counts add up.
  std::size_t least = 0;
  std::size_t most = 0;
  TeamsPtr teams{};
};

// What a call is about. Ranks must agree on `subject`, which errors and traces quote.
struct Label {
  std::string subject{};         // Such as the unit names; empty for the caller's own collectives.
  const char* advice = nullptr;  // A literal, appended when ranks disagree on this call.
  Precedence precedence{};
};

}  // namespace sw
