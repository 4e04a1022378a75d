#pragma once

#include <vector>

#include "support/ranks.hpp"

namespace sw::test {

using Floats = std::vector<float>;

// The collective that the tests of faults and launches make.
inline sw_status sum(const Rank& self, const DeviceArray<float>& x, int64_t count,
                     sw_stream* stream = {}) {
  return sw_all_reduce(x.data(), x.data(), count, SW_FLOAT32, SW_SUM, self.comm, stream);
}

}  // namespace sw::test
