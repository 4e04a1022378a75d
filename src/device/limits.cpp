#include "device/limits.hpp"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <set>
#include <vector>

#include "base/hash.hpp"

namespace sw {
namespace {

// The file's word number `position`, or the word after `key`. "max" and -1 mean no limit.
std::optional<double> read_number(const std::string& path, const std::string& key = "",
                                  int position = 0) {
  std::ifstream file(path);
  std::string word;
  while (!key.empty() && file >> word && word != key) {
  }
  for (int i = 0; i < position; ++i) file >> word;
  long long value = 0;
  if (!(file >> value) || value < 0) return std::nullopt;
  return static_cast<double>(value);
}

// The folders of this process's cgroup and of its ancestors, each of which may set a limit. In a
// container some don't exist, and the last is the container's own.
std::vector<std::string> cgroup_folders(const std::string& root, const std::string& controller) {
  std::vector<std::string> folders;
  std::ifstream file(root + "/proc/self/cgroup");
  for (std::string line; std::getline(file, line);) {  // id:controllers:path
    const std::size_t first = line.find(':');
    const std::size_t second = line.find(':', first + 1);
    if (second == std::string::npos) continue;
    const std::string controllers = "," + line.substr(first + 1, second - first - 1) + ",";
    std::string mount = root + "/sys/fs/cgroup";
    if (controllers.find("," + controller + ",") != std::string::npos) {
      mount += "/" + controller;
    } else if (controllers != ",,") {
      continue;
    }
    const std::string path = line.substr(second + 1) + "/";
    for (std::size_t end = 0; end < path.size(); ++end) {
      if (path[end] == '/') folders.push_back(mount + path.substr(0, end + 1));
    }
  }
  return folders;
}

std::optional<double> room_in(const std::string& folder, const char* limit_file,
                              const char* usage_file, const std::string& stat_prefix) {
  const auto limit = read_number(folder + limit_file);
  if (!limit) return std::nullopt;
  double used = read_number(folder + usage_file).value_or(0);
  for (const char* cache : {"inactive_file", "active_file"}) {
    used -= read_number(folder + "memory.stat", stat_prefix + cache).value_or(0);
  }
  return std::clamp(*limit - used, 0.0, *limit);
}

// Paths differ between containers, but a cgroup's folder is one inode in all of them.
std::optional<CgroupId> id_of(const std::string& folder) {
  struct stat status {};
  if (stat(folder.c_str(), &status) != 0) return std::nullopt;
  return hash_bytes(&status.st_ino, sizeof status.st_ino, status.st_dev);
}

int ranks_in(const std::string& folder, const Sharers& sharers) {
  const auto found = sharers.cgroups.find(id_of(folder).value_or(0));
  return found == sharers.cgroups.end() ? 1 : found->second;
}

}  // namespace

std::vector<CgroupId> own_cgroups(const std::string& root) {
  std::set<CgroupId> ids;
  for (const char* controller : {"memory", "cpu"}) {
    for (const std::string& folder : cgroup_folders(root, controller)) {
      if (const std::optional<CgroupId> id = id_of(folder)) ids.insert(*id);
    }
  }
  return {ids.begin(), ids.end()};
}

std::size_t free_memory_bytes(const std::string& root, const Sharers& sharers) {
  const auto kib = read_number(root + "/proc/meminfo", "MemAvailable:");
  double bytes = kib ? *kib * 1024 : static_cast<double>(sysconf(_SC_PHYS_PAGES) * getpagesize());
  bytes /= sharers.machine;
  for (const std::string& folder : cgroup_folders(root, "memory")) {
    // Above memory.high nothing is killed, but the kernel all but stops the process.
    for (const std::optional<double>& room :
         {room_in(folder, "memory.max", "memory.current", ""),
          room_in(folder, "memory.high", "memory.current", ""),
          room_in(folder, "memory.limit_in_bytes", "memory.usage_in_bytes", "total_")}) {
      if (room) bytes = std::min(bytes, *room / ranks_in(folder, sharers));
    }
  }
  return static_cast<std::size_t>(bytes);
}

std::optional<double> cpu_quota(const std::string& root, const Sharers& sharers) {
  std::optional<double> least;
  for (const std::string& folder : cgroup_folders(root, "cpu")) {
    auto quota = read_number(folder + "cpu.max");
    if (!quota) quota = read_number(folder + "cpu.cfs_quota_us");
    if (!quota) continue;
    auto period = read_number(folder + "cpu.max", "", 1);
    if (!period) period = read_number(folder + "cpu.cfs_period_us");
    if (!period || *period == 0) continue;
    const double cores = *quota / *period / ranks_in(folder, sharers);
    if (!least || cores < *least) least = cores;
  }
  return least;
}

}  // namespace sw
