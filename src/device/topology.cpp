#include "device/topology.hpp"

#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <memory>

#include "base/config.hpp"
#include "base/error.hpp"
#include "base/symbols.hpp"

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

// clang-format off
#define SW_HWLOC_FUNCTIONS(X) \
  X(topology_init) X(topology_destroy) X(topology_load) X(topology_set_flags) \
  X(topology_set_cache_types_filter) X(topology_set_type_filter) \
  X(get_type_depth) X(get_obj_by_depth) X(bitmap_next) X(bitmap_isset)
// clang-format on

// hwloc is opened at run time, so that the library also loads without it. The inline functions of
// its header call it directly, and can't be used.
struct Hwloc {
  Hwloc() {
    // Every release of hwloc 2 has this name.
    void* library = dlopen("libhwloc.so.15", RTLD_NOW | RTLD_LOCAL);
#define SW_BIND(name) &&find_function(library, "hwloc_" #name, name)
    if (library != nullptr SW_HWLOC_FUNCTIONS(SW_BIND)) return;
#undef SW_BIND
    absent = cat("hwloc could not be loaded (",
                 dlerror(),  // NOLINT(concurrency-mt-unsafe): glibc keeps it per thread.
                 "); install libhwloc15, or put its folder on LD_LIBRARY_PATH");
  }

// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define SW_DECLARE(name) decltype(&hwloc_##name) name = nullptr;
  SW_HWLOC_FUNCTIONS(SW_DECLARE)
#undef SW_DECLARE
  std::string absent;  // Why, if it is.
};

const Hwloc& hwloc() {
  static const Hwloc kLoaded;
  return kLoaded;
}

using Topology = std::unique_ptr<hwloc_topology, decltype(&hwloc_topology_destroy)>;

// Null if hwloc is absent, or can't read the machine.
Topology load(hwloc_type_filter_e devices) {
  hwloc_topology_t raw = nullptr;
  if (!hwloc().absent.empty() || hwloc().topology_init(&raw) != 0) return {nullptr, nullptr};
  Topology topology(raw, hwloc().topology_destroy);
  hwloc().topology_set_flags(raw, HWLOC_TOPOLOGY_FLAG_DONT_CHANGE_BINDING);
  hwloc().topology_set_cache_types_filter(raw, HWLOC_TYPE_FILTER_KEEP_NONE);
  hwloc().topology_set_type_filter(raw, HWLOC_OBJ_BRIDGE, devices);
  hwloc().topology_set_type_filter(raw, HWLOC_OBJ_PCI_DEVICE, devices);
  if (hwloc().topology_load(raw) != 0) topology.reset();
  return topology;
}

CpuSet cpus_of(const hwloc_obj& object) {
  CpuSet cpus;
  for (int cpu = -1; (cpu = hwloc().bitmap_next(object.cpuset, cpu)) >= 0;) cpus.push_back(cpu);
  return cpus;
}

std::vector<const hwloc_obj*> objects_of(const Topology& topology, hwloc_obj_type_t type) {
  std::vector<const hwloc_obj*> objects;
  const int depth = hwloc().get_type_depth(topology.get(), type);
  for (const hwloc_obj* object = hwloc().get_obj_by_depth(topology.get(), depth, 0);
       object != nullptr; object = object->next_cousin) {
    objects.push_back(object);
  }
  return objects;
}

// The part of the machine with CPUs from which the device hangs, or null.
const hwloc_obj* parent_of_device(const Topology& topology, const std::string& pci_bus_id) {
  unsigned domain = 0, bus = 0, slot = 0, function = 0;
  // NOLINTNEXTLINE(cert-err34-c): an address that overflows matches no device.
  if (std::sscanf(pci_bus_id.c_str(), "%x:%x:%x.%x", &domain, &bus, &slot, &function) != 4) {
    return nullptr;
  }
  for (const hwloc_obj* object : objects_of(topology, HWLOC_OBJ_PCI_DEVICE)) {
    const auto& pci = object->attr->pcidev;
    if (pci.domain != domain || pci.bus != bus || pci.dev != slot || pci.func != function) continue;
    while (object->cpuset == nullptr) object = object->parent;
    return object;
  }
  return nullptr;
}

NumaNode node_of(const hwloc_obj& node) { return {static_cast<int>(node.os_index), cpus_of(node)}; }

#endif

}  // namespace

#ifdef SHARDWIRE_WITH_HWLOC

Machine Machine::discover() {
  const Topology topology = load(HWLOC_TYPE_FILTER_KEEP_NONE);
  if (!topology) return flat_machine();
  Machine machine;
  auto cores = objects_of(topology, HWLOC_OBJ_CORE);
  if (cores.empty()) cores = objects_of(topology, HWLOC_OBJ_PU);
  for (const hwloc_obj* core : cores) machine.cores.push_back(cpus_of(*core));
  for (const hwloc_obj* node : objects_of(topology, HWLOC_OBJ_NUMANODE)) {
    machine.nodes.push_back(node_of(*node));
  }
  machine.packages = std::max(1, static_cast<int>(objects_of(topology, HWLOC_OBJ_PACKAGE).size()));
  return machine;
}

std::optional<NumaNode> node_near(const std::string& pci_bus_id) {
  const Topology topology = load(HWLOC_TYPE_FILTER_KEEP_IMPORTANT);
  if (!topology) return std::nullopt;
  const hwloc_obj* parent = parent_of_device(topology, pci_bus_id);
  // A device that hangs from the whole machine is no nearer to one node than to another.
  if (parent == nullptr || parent->parent == nullptr) return std::nullopt;
  for (const hwloc_obj* node : objects_of(topology, HWLOC_OBJ_NUMANODE)) {
    if (hwloc().bitmap_isset(parent->nodeset, node->os_index) != 0) return node_of(*node);
  }
  return std::nullopt;
}

std::string hwloc_unavailable_reason() { return hwloc().absent; }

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
