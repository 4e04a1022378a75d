#pragma once

#include "perf/collectives/backend.hpp"

namespace sw::perf {

// The whole of a perf binary. Returns 0, 1 after a failure or a wrong value, or 2 for a bad flag.
int run_sweep(Collective collective, int argc, char** argv);

}  // namespace sw::perf
