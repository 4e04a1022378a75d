// What the machine and this process's cgroups (version 1 or 2) still allow.
#pragma once

#include <cstddef>
#include <optional>
#include <string>

namespace sw {

// `root` is put before /proc and /sys.

// RAM that can be had without swapping. File cache counts as free.
std::size_t free_memory_bytes(const std::string& root = "");

// The CPU time that a quota allows, in cores.
std::optional<double> cpu_quota(const std::string& root = "");

}  // namespace sw
