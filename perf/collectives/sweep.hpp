#pragma once

#include "perf/collectives/backend.hpp"

namespace sw::perf {

// The whole of a perf binary. Returns 0, or 1 after a failure, a wrong value or too little
// bandwidth. Exits with 2 for a bad flag or variable.
int run_sweep(Collective collective, int argc, char** argv);

}  // namespace sw::perf
