#include "base/affinity.hpp"

#include <dlfcn.h>
#include <link.h>
#include <sched.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <memory>
#include <set>
#include <string>
#include <string_view>

#include "base/settings.hpp"

namespace sw {
namespace {

// Room for 8192 CPUs, the most that Linux is built for.
using CpuMask = std::array<cpu_set_t, 8192 / CPU_SETSIZE>;

// Set once and never freed, since threads may still start while the process exits.
std::atomic<const CpuSet*> unpinned_cpus{nullptr};

bool openmp_may_pin() {
  return std::ranges::any_of(
      std::array{"OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY"},
      [](const char* variable) { return !environment(variable).empty(); });
}

// Wheels bring their own copies, under names such as libgomp-a34b3233.so.1.
std::vector<std::string> loaded_openmp_runtimes() {
  std::vector<std::string> paths;
  dl_iterate_phdr(
      [](dl_phdr_info* object, std::size_t, void* found) {
        const std::string_view path = object->dlpi_name;
        const std::string_view name = path.substr(path.rfind('/') + 1);
        if (name.starts_with("libgomp") || name.starts_with("libiomp") ||
            name.starts_with("libomp")) {
          static_cast<std::vector<std::string>*>(found)->emplace_back(path);
        }
        return 0;
      },
      &paths);
  return paths;
}

// A runtime makes its places from the affinity that the process had before it pinned anything.
void add_places(const std::string& runtime, std::set<int>& cpus) {
  const std::unique_ptr<void, int (*)(void*)> library(
      dlopen(runtime.c_str(), RTLD_LAZY | RTLD_NOLOAD), dlclose);
  if (!library) return;
  const auto find = [&](const char* name) { return dlsym(library.get(), name); };
  const auto places = reinterpret_cast<int (*)()>(find("omp_get_num_places"));
  const auto size_of_place = reinterpret_cast<int (*)(int)>(find("omp_get_place_num_procs"));
  const auto read_place = reinterpret_cast<void (*)(int, int*)>(find("omp_get_place_proc_ids"));
  if (places == nullptr || size_of_place == nullptr || read_place == nullptr) return;
  for (int place = 0, count = places(); place < count; ++place) {
    CpuSet ids(static_cast<std::size_t>(size_of_place(place)));
    read_place(place, ids.data());
    cpus.insert(ids.begin(), ids.end());
  }
}

}  // namespace

CpuSet thread_cpus() {
  CpuMask mask{};
  CpuSet cpus;
  if (sched_getaffinity(0, sizeof mask, mask.data()) != 0) return cpus;
  const auto count = static_cast<std::size_t>(CPU_COUNT_S(sizeof mask, mask.data()));
  for (int cpu = 0; cpus.size() < count; ++cpu) {
    if (CPU_ISSET_S(cpu, sizeof mask, mask.data())) cpus.push_back(cpu);
  }
  return cpus;
}

void bind_this_thread(const CpuSet& cpus) {
  CpuMask mask{};
  for (const int cpu : cpus) CPU_SET_S(cpu, sizeof mask, mask.data());
  sched_setaffinity(0, sizeof mask, mask.data());
}

CpuSet process_cpus() {
  CpuSet cpus = thread_cpus();
  if (!openmp_may_pin()) return cpus;
  std::set<int> all;
  for (const std::string& runtime : loaded_openmp_runtimes()) add_places(runtime, all);
  if (all.empty()) return cpus;
  all.insert(cpus.begin(), cpus.end());
  cpus.assign(all.begin(), all.end());
  static const CpuSet* const kFirst = new CpuSet(cpus);
  unpinned_cpus = kFirst;
  return cpus;
}

void unpin_this_thread() {
  if (const CpuSet* cpus = unpinned_cpus) bind_this_thread(*cpus);
}

}  // namespace sw
