#include "device/topology.hpp"

#include <unistd.h>

#include <algorithm>
#include <memory>

#include "base/config.hpp"

#ifdef SHARDWIRE_WITH_HWLOC
#include <hwloc.h>
#endif

namespace sw {
namespace {

Machine flat_machine() {
  Machine machine;
  const auto cpus = static_cast<int>(sysconf(_SC_NPROCESSORS_CONF));
  for (int cpu = 0; cpu < cpus; ++cpu) machine.cores.push_back({cpu});
  return machine;
}

#ifdef SHARDWIRE_WITH_HWLOC

using Hwloc = std::unique_ptr<hwloc_topology, decltype(&hwloc_topology_destroy)>;

// Null if hwloc can't read the machine.
Hwloc load(hwloc_type_filter_e devices) {
  hwloc_topology_t raw = nullptr;
  if (hwloc_topology_init(&raw) != 0) return {nullptr, hwloc_topology_destroy};
  Hwloc topology(raw, hwloc_topology_destroy);
  hwloc_topology_set_flags(raw, HWLOC_TOPOLOGY_FLAG_DONT_CHANGE_BINDING);
  hwloc_topology_set_cache_types_filter(raw, HWLOC_TYPE_FILTER_KEEP_NONE);
  hwloc_topology_set_type_filter(raw, HWLOC_OBJ_BRIDGE, devices);
  hwloc_topology_set_type_filter(raw, HWLOC_OBJ_PCI_DEVICE, devices);
  if (hwloc_topology_load(raw) != 0) topology.reset();
  return topology;
}

CpuSet cpus_of(const hwloc_obj& object) {
  CpuSet cpus;
  for (int cpu = hwloc_bitmap_first(object.cpuset); cpu >= 0;
       cpu = hwloc_bitmap_next(object.cpuset, cpu)) {
    cpus.push_back(cpu);
  }
  return cpus;
}

std::vector<const hwloc_obj*> objects_of(const Hwloc& topology, hwloc_obj_type_t type) {
  std::vector<const hwloc_obj*> objects;
  for (hwloc_obj_t object = nullptr;
       (object = hwloc_get_next_obj_by_type(topology.get(), type, object)) != nullptr;) {
    objects.push_back(object);
  }
  return objects;
}

NumaNode node_of(const hwloc_obj& node) { return {static_cast<int>(node.os_index), cpus_of(node)}; }

#endif

}  // namespace

#ifdef SHARDWIRE_WITH_HWLOC

Machine Machine::discover() {
  const Hwloc topology = load(HWLOC_TYPE_FILTER_KEEP_NONE);
  if (!topology) return flat_machine();
  Machine machine;
  auto cores = objects_of(topology, HWLOC_OBJ_CORE);
  if (cores.empty()) cores = objects_of(topology, HWLOC_OBJ_PU);
  for (const hwloc_obj* core : cores) machine.cores.push_back(cpus_of(*core));
  for (const hwloc_obj* node : objects_of(topology, HWLOC_OBJ_NUMANODE)) {
    machine.nodes.push_back(node_of(*node));
  }
  machine.packages = std::max(1, hwloc_get_nbobjs_by_type(topology.get(), HWLOC_OBJ_PACKAGE));
  return machine;
}

std::optional<NumaNode> node_near(const std::string& pci_bus_id) {
  const Hwloc topology = load(HWLOC_TYPE_FILTER_KEEP_IMPORTANT);
  if (!topology) return std::nullopt;
  hwloc_obj_t device = hwloc_get_pcidev_by_busidstring(topology.get(), pci_bus_id.c_str());
  if (device == nullptr) return std::nullopt;
  const hwloc_obj* parent = hwloc_get_non_io_ancestor_obj(topology.get(), device);
  // A device that hangs from the whole machine is no nearer to one node than to another.
  if (parent->parent == nullptr) return std::nullopt;
  for (const hwloc_obj* node : objects_of(topology, HWLOC_OBJ_NUMANODE)) {
    if (hwloc_bitmap_isset(parent->nodeset, node->os_index) != 0) return node_of(*node);
  }
  return std::nullopt;
}

#else

Machine Machine::discover() { return flat_machine(); }

std::optional<NumaNode> node_near(const std::string& /*pci_bus_id*/) { return std::nullopt; }

#endif

const Machine& Machine::current() {
  static const Machine kMachine = discover();
  return kMachine;
}

std::size_t cache_bytes() {
  // Some CPUs report the sum over their chiplets, of which a core can use only its own.
  constexpr long kMost = 32L << 20;
  static const long kReported = sysconf(_SC_LEVEL3_CACHE_SIZE);
  return static_cast<std::size_t>(kReported > 0 ? std::min(kReported, kMost) : kMost);
}

}  // namespace sw
