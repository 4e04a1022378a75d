// The machine's cores and memory nodes, from hwloc.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <vector>

#include "base/affinity.hpp"

namespace sw {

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

// Empty if hwloc can be loaded. Only a build with hwloc has this.
std::string hwloc_unavailable_reason();

// The size of the last cache level.
std::size_t cache_bytes();

}  // namespace sw
