// Counts what a piece of a program has its GPU do.
#pragma once

#include <map>
#include <ostream>
#include <set>

#include "simulator/simulator.hpp"

namespace sw::test {

struct Traffic {
  std::size_t launches = 0;
  std::size_t read = 0;  // In bytes.
  std::size_t written = 0;

  void operator+=(const Traffic& more) {
    launches += more.launches;
    read += more.read;
    written += more.written;
  }
  bool operator==(const Traffic&) const = default;
  friend std::ostream& operator<<(std::ostream& out, const Traffic& traffic) {
    return out << traffic.launches << " launches, " << traffic.read << " bytes read, "
               << traffic.written << " written";
  }
};

using Work = std::map<std::string, Traffic>;  // By sim::Activity::what.

struct Counts {
  Work work;
  std::map<std::string, std::set<std::size_t>> streams;
  std::size_t nccl_groups = 0;
  std::size_t host_waits = 0;
};

// Runs `program`, and then waits for the GPU. That wait is not counted.
template <class Program>
Counts count(const Program& program) {
  sim::start_journal();
  const std::size_t first = sim::journal().size();
  const std::size_t groups = sim::calls_of("ncclGroupEnd");
  const std::size_t waits = sim::host_waits();
  program();
  Counts counts;
  counts.nccl_groups = sim::calls_of("ncclGroupEnd") - groups;
  counts.host_waits = sim::host_waits() - waits;
  cudaDeviceSynchronize();
  const std::vector<sim::Activity> journal = sim::journal();
  for (std::size_t i = first; i < journal.size(); ++i) {
    counts.work[journal[i].what] += {1, journal[i].bytes_read, journal[i].bytes_written};
    counts.streams[journal[i].what].insert(journal[i].stream);
  }
  return counts;
}

}  // namespace sw::test
