#include "comm/calls/checks.hpp"

#include <algorithm>
#include <vector>

#include "comm/calls/call.hpp"

namespace sw {
namespace {

constexpr std::size_t kMaxBytes = std::size_t{1} << 56U;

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

BufferRanges ranges_of(const Collective& collective, int rank, int size) {
  const std::size_t element = size_of(collective.type);
  const std::size_t own = count_of(collective, rank) * element;
  if (collective.kind == CollectiveKind::all_reduce ||
      collective.kind == CollectiveKind::broadcast) {
    const bool sends = collective.kind == CollectiveKind::all_reduce || collective.root == rank;
    return {{collective.send, sends ? own : 0},
            {collective.recv, own},
            collective.send == collective.recv};
  }
  const std::size_t all = offset_of(collective, size) * element;
  const std::size_t before = offset_of(collective, rank) * element;
  const bool gathers = collective.kind == CollectiveKind::all_gather;
  const AddressRange send(collective.send, gathers ? own : all);
  const AddressRange recv(collective.recv, gathers ? all : own);
  return {send, recv,
          gathers ? send.begin == recv.begin + before : recv.begin == send.begin + before};
}

void check_size(const Collective& collective, int size) {
  const bool has_parts = collective.kind == CollectiveKind::all_gather ||
                         collective.kind == CollectiveKind::reduce_scatter;
  __uint128_t total = __uint128_t{collective.count} * static_cast<unsigned>(has_parts ? size : 1);
  for (const std::size_t count : collective.counts) total += count;
  require(total * size_of(collective.type) <= kMaxBytes, "the size of this ",
          name_of(collective.kind), " overflows the limit of 2^56 bytes");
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

const char* in_place_rule(CollectiveKind kind) {
  if (kind == CollectiveKind::all_gather) return "send is this rank's part of recv";
  if (kind == CollectiveKind::reduce_scatter) return "recv is this rank's part of send";
  return "send == recv";
}

}  // namespace

void check_collective(const Collective& collective, int rank, int size, Device& device) {
  const CollectiveKind kind = collective.kind;
  if (kind == CollectiveKind::barrier) return;
  if (kind == CollectiveKind::broadcast) {
    require(collective.root >= 0 && collective.root < size, "root ", collective.root,
            " is outside a world of ", size);
  }
  const bool reduces = kind == CollectiveKind::reduce_scatter || kind == CollectiveKind::all_reduce;
  if (reduces && is_opaque(collective.type)) {
    fail(SW_ERROR_ARGUMENT, name_of(kind), " can't reduce ", name_of(collective.type),
         "; that type can only be gathered and broadcast, so convert it to a wider one first");
  }
  if (reduces && collective.op == ReduceOp::avg && !is_float(collective.type)) {
    fail(SW_ERROR_ARGUMENT, "avg needs a floating-point type, not ", name_of(collective.type));
  }
  check_size(collective, size);

  const auto [send, recv, in_place] = ranges_of(collective, rank, size);
  const std::size_t alignment = reduces ? size_of(collective.type) : 1;
  check_buffer(collective.send, send, alignment, device, "send");
  check_buffer(collective.recv, recv, alignment, device, "recv");
  if (!in_place && std::max(send.begin, recv.begin) < std::min(send.end, recv.end)) {
    fail(SW_ERROR_ARGUMENT, "send and recv overlap; ", name_of(kind), " is in place only when ",
         in_place_rule(kind));
  }
}

void check_independent(std::span<const Collective> group, int rank, int size) {
  struct Use {
    AddressRange range;
    std::size_t member;
    bool writes;
  };
  std::vector<Use> uses;
  for (std::size_t member = 0; member < group.size(); ++member) {
    const auto [send, recv, in_place] = ranges_of(group[member], rank, size);
    const auto add = [&](AddressRange range, bool writes) {
      if (range.begin < range.end) uses.push_back({range, member, writes});
    };
    add(recv, true);
    // In place, only the rest of `send` is added, so that no member's uses overlap each other.
    AddressRange before = send;
    AddressRange after = send;
    before.end = in_place ? recv.begin : send.end;
    after.begin = in_place ? recv.end : send.end;
    if (send.empty()) continue;
    add(before, false);
    add(after, false);
  }
  std::sort(uses.begin(), uses.end(),
            [](const Use& a, const Use& b) { return a.range.begin < b.range.begin; });

  const Use* farthest = nullptr;
  const Use* farthest_write = nullptr;
  for (const Use& use : uses) {
    const Use* rival = use.writes ? farthest : farthest_write;
    if (rival != nullptr && use.range.begin < rival->range.end) {
      fail(SW_ERROR_ARGUMENT, "the buffers of collectives ", std::min(use.member, rival->member),
           " and ", std::max(use.member, rival->member),
           " of the group overlap; none may write what another reads or writes");
    }
    if (farthest == nullptr || use.range.end > farthest->range.end) farthest = &use;
    if (use.writes) farthest_write = &use;
  }
}

}  // namespace sw
