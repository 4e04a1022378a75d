// The CPUs on which threads may run.
#pragma once

#include <vector>

namespace sw {

// The operating system's CPU numbers, ascending.
using CpuSet = std::vector<int>;

// Of the calling thread. Empty if it can't be read.
CpuSet thread_cpus();
// Placement is advice: a refusal leaves the thread where it was.
void bind_this_thread(const CpuSet& cpus);

// What the launcher gave this process. That is the calling thread's affinity, unless OpenMP has
// pinned the thread to one of its places, as it does for OMP_PROC_BIND.
CpuSet process_cpus();
// Gives a new thread all of the places that process_cpus() has found, instead of its creator's one.
void unpin_this_thread();

}  // namespace sw
