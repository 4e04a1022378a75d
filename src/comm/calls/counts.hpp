// An all-to-all with listed counts has different counts on each rank, so no signature covers them.
#pragma once

#include <algorithm>
#include <vector>

#include "comm/transports/transport.hpp"

namespace sw {

inline bool has_counts_by_pair(std::span<const Collective> group) {
  return std::ranges::any_of(group, &Collective::counts_by_pair);
}

// Each two ranks compare what one sends with what the other expects, in an extra run of the call.
// Returns the call's group with `origins` and `count` filled in.
std::vector<Collective> compare_counts(const Call& call, HostTransport& transport,
                                       const Roster& roster);

}  // namespace sw
