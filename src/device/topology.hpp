// The machine's cores and memory nodes, from hwloc, and which of them a rank should use.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <vector>

namespace sw {

// The operating system's CPU numbers, ascending.
using CpuSet = std::vector<int>;

struct NumaNode {
  int index = 0;
  CpuSet cpus;
};

// Without hwloc, each CPU counts as a core, and there are no nodes.
struct Machine {
  std::vector<CpuSet> cores;  // Neighbours in the list are neighbours in the machine.
  std::vector<NumaNode> nodes;
  int packages = 1;

  // Follows HWLOC_SYNTHETIC and HWLOC_XMLFILE.
  static Machine discover();
  // Discovered once for the process.
  static const Machine& current();
};

// Nothing if the machine doesn't say which node is nearest to the PCI device.
std::optional<NumaNode> node_near(const std::string& pci_bus_id);

struct CoreShare {
  int cores = 1;
  CpuSet cpus;  // Where the rank's threads may run.
};

// `own` is the rank's affinity and `launcher` that of its parent. Ranks that inherited one set
// divide it; a rank that its launcher bound keeps its binding.
CoreShare share_of_cores(const Machine& machine, const CpuSet& own, const CpuSet& launcher,
                         int local_rank, int local_size);

// Of a process, or of the calling thread for 0. Empty if it can't be read.
CpuSet affinity_of(int pid);
// Placement is advice: a refusal leaves the thread where it was.
void bind_this_thread(const CpuSet& cpus);

// The size of the last cache level.
std::size_t cache_bytes();

}  // namespace sw
