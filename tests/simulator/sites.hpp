// The call sites of waits. With these, mutate_waits.py takes out one wait at a time without a
// rebuild.
#pragma once

#include <string>

namespace sw::sim {

// For the wait that is being made now, by a stream or by the host. Adds its stack to the file
// SHARDWIRE_SIM_SITES, and tells whether it holds a return address in SHARDWIRE_SIM_DROP.
bool wait_is_dropped();

// The program's return addresses, for addr2line, if SHARDWIRE_SIM_STACKS is set.
std::string stack_if_wanted();

}  // namespace sw::sim
