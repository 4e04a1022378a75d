#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

namespace sw {

inline constexpr int kMaxRanks = 16384;

// Plain bytes that cross processes and machines.
struct Member {
  std::uint64_t machine = 0;  // Equal for ranks that share a kernel and a network namespace.
  std::int32_t pid = 0;
  std::array<char, 68> host{};

  // Ranks with different `machine_name`s are on different machines, wherever they run.
  static Member self(const std::string& machine_name = {});
};

// Who is in the job.
struct Roster {
  int rank = 0;
  std::vector<Member> members;

  [[nodiscard]] int size() const { return static_cast<int>(members.size()); }
  [[nodiscard]] bool is_local(int other) const {
    return members[other].machine == members[rank].machine;
  }
  // Among the ranks on this machine.
  [[nodiscard]] int local_rank() const;
  [[nodiscard]] int local_size() const;
  // Each rank's machine. They are numbered from 0, in the order of their first ranks.
  [[nodiscard]] std::vector<int> machine_numbers() const;

  // "rank 3 (pid 4117 on node-b)"
  [[nodiscard]] std::string describe(int other) const;
  // The first few of them like that, and how many more there are.
  [[nodiscard]] std::string describe(std::span<const int> ranks) const;
};

}  // namespace sw
