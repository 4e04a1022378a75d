#include "comm/calls/checks.hpp"

#include <algorithm>
#include <vector>

#include "base/error.hpp"
#include "comm/calls/lowering.hpp"

namespace sw {
namespace {

struct AddressRange {
  AddressRange(const void* data, std::size_t bytes)
      : begin(reinterpret_cast<std::uintptr_t>(data)), end(begin + bytes) {}
  [[nodiscard]] bool empty() const { return begin == end; }

  std::uintptr_t begin;
  std::uintptr_t end;
};

struct BufferRanges {
  AddressRange send;
  AddressRange recv;
  bool in_place;
};

[[gnu::always_inline]] inline BufferRanges ranges_of(const Move& move) {
  // In an all-to-all, the other ranks' parts would overwrite what is still to be sent.
  return {{move.source, move.source_count() * move.element},
          {move.result, move.result_count() * move.element},
          move.in_place() && !(move.scatters && move.gathers)};
}

void check_size(__uint128_t count, DType type, const char* call) {
  require(count * size_of(type) <= kMaxBufferBytes, "the size of this ", call,
          " overflows the limit of 2^56 bytes");
}

void check_rank(int rank, int size, const char* name) {
  require(rank >= 0 && rank < size, name, " ", rank, " is outside a world of ", size);
}

void check_reduction(const Collective& collective) {
  if (is_8_bit_float(collective.type)) {
    fail(SW_ERROR_ARGUMENT, collective.pattern().name, " can't reduce ", name_of(collective.type),
         "; that type can only be moved, so convert it to a wider one first");
  }
  if (collective.op == ReduceOp::avg && !is_float(collective.type)) {
    fail(SW_ERROR_ARGUMENT, "avg needs a floating-point type, not ", name_of(collective.type));
  }
}

void check_buffer(const void* data, const AddressRange& range, std::size_t alignment,
                  Device& device, const char* name) {
  if (range.empty()) return;
  require(range.begin != 0, name, " is null");
  require(range.begin < range.end, name, " runs past the end of the address space");
  require((range.begin & (alignment - 1)) == 0, name, " is not aligned to its elements of ",
          alignment, " bytes");
  device.require_reachable(data, name);
}

const char* in_place_rule(const Pattern& pattern) {
  const bool gathers = pattern.has(Pattern::kGathers);
  const bool scatters = pattern.has(Pattern::kScatters);
  if (gathers && scatters) return "never in place";
  if (gathers) return "in place only when send is this rank's part of recv";
  if (scatters) return "in place only when recv is this rank's part of send";
  return "in place only when send == recv";
}

}  // namespace

void check_collective(const Collective& collective, int rank, int size, Device& device) {
  const Pattern& pattern = collective.pattern();
  if (pattern.rooted()) check_rank(collective.root, size, "root");
  if (pattern.has(Pattern::kReduces)) check_reduction(collective);
  const unsigned parts = pattern.has(Pattern::kScatters | Pattern::kGathers) ? size : 1;
  check_size(__uint128_t{collective.count} * parts, collective.type, pattern.name);

  const Move move = lower(collective, rank, size);
  check_size(std::max(move.source_count(), move.result_count()), collective.type, pattern.name);
  if (collective.counts_by_pair()) {
    const std::size_t sent = move.gives(rank).count;
    const std::size_t expected = move.takes(rank).count;
    require(sent == expected, "this rank sends itself ", sent, " elements, but expects ", expected);
  }

  const auto [send, recv, in_place] = ranges_of(move);
  const std::size_t alignment = move.reduces ? move.element : 1;
  check_buffer(collective.send, send, alignment, device, "send");
  check_buffer(collective.recv, recv, alignment, device, "recv");
  if (!in_place && std::max(send.begin, recv.begin) < std::min(send.end, recv.end)) {
    fail(SW_ERROR_ARGUMENT, "send and recv overlap; ", pattern.name, " is ",
         in_place_rule(pattern));
  }
}

void check_message(const Message& message, int size, Device& device) {
  const char* name = message.sends ? "send" : "recv";
  check_rank(message.peer, size, "peer");
  check_size(message.count, message.type, name);
  check_buffer(message.data, {message.data, message.bytes()}, 1, device, name);
}

void check_independent(std::span<const Collective> group, std::span<const Message> messages,
                       int rank, int size) {
  struct Use {
    AddressRange range;
    std::size_t member;  // The messages come after the collectives.
    bool writes;
  };
  std::vector<Use> uses;
  std::size_t member = 0;
  const auto add = [&](AddressRange range, bool writes) {
    if (range.begin < range.end) uses.push_back({range, member, writes});
  };
  for (const Collective& collective : group) {
    const auto [send, recv, in_place] = ranges_of(lower(collective, rank, size));
    add(recv, true);
    // In place, only the rest of `send` is added, so that no member's uses overlap each other.
    AddressRange before = send;
    AddressRange after = send;
    before.end = in_place ? recv.begin : send.end;
    after.begin = in_place ? recv.end : send.end;
    if (!send.empty()) {
      add(before, false);
      add(after, false);
    }
    ++member;
  }
  for (const Message& message : messages) {
    add({message.data, message.bytes()}, !message.sends);
    ++member;
  }
  std::sort(uses.begin(), uses.end(),
            [](const Use& a, const Use& b) { return a.range.begin < b.range.begin; });

  const auto name_both = [count = group.size()](std::size_t a, std::size_t b) {
    if (b < count) return cat("collectives ", a, " and ", b);
    if (a < count) return cat("collective ", a, " and message ", b - count);
    return cat("messages ", a - count, " and ", b - count);
  };
  const Use* farthest = nullptr;
  const Use* farthest_write = nullptr;
  for (const Use& use : uses) {
    const Use* rival = use.writes ? farthest : farthest_write;
    if (rival != nullptr && use.range.begin < rival->range.end) {
      fail(SW_ERROR_ARGUMENT, "the buffers of ",
           name_both(std::min(use.member, rival->member), std::max(use.member, rival->member)),
           " of the group overlap; none may write what another reads or writes");
    }
    if (farthest == nullptr || use.range.end > farthest->range.end) farthest = &use;
    if (use.writes) farthest_write = &use;
  }
}

}  // namespace sw
