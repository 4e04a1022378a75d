// The values that go into a case, and those that must come out.
#pragma once

#include "perf/collectives/case.hpp"

namespace sw::perf {

// The bytes that repeat through the rank's input. They are small integers, whose sums and products
// are exact in every type and in any order.
std::vector<std::byte> input_pattern(const Case& c, int rank, int seed);

// The wrong elements in the rank's whole output.
std::int64_t count_wrong(const Case& c, const std::vector<std::byte>& output, int rank, int seed);

}  // namespace sw::perf
