// What the machine and this process's cgroups (version 1 or 2) still allow.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace sw {

// The same for one cgroup in all containers of a kernel.
using CgroupId = std::uint64_t;

// How many ranks divide each limit. A cgroup that is not listed has one.
struct Sharers {
  int machine = 1;
  std::map<CgroupId, int> cgroups{};
};

// `root` is put before /proc and /sys.

// The cgroups of this process and their ancestors, as far as it can see them.
std::vector<CgroupId> own_cgroups(const std::string& root = "");

// RAM that each sharer can have without swapping. File cache counts as free.
std::size_t free_memory_bytes(const std::string& root = "", const Sharers& sharers = {});

// The CPU time that quotas allow each sharer, in cores.
std::optional<double> cpu_quota(const std::string& root = "", const Sharers& sharers = {});

}  // namespace sw
