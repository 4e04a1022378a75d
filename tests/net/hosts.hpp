#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "support/process.hpp"

namespace sw::test {

// Two machines, node-0 and node-1, joined by one cable. Each has loopback, a container link with
// the same address on both, and eth0 at 10.77.0.1 or .2. Their namespaces have no names, and end
// with the processes in them.
class TwoHosts {
 public:
  // Why they can't be made here, or nothing.
  static std::string obstacle();

  TwoHosts();

  // Moves this process, which is a forked child, to a host.
  void connect_to_leader(int host) const;
  void cut_cable() const;
  // What a host has put on the cable so far, with all headers.
  [[nodiscard]] std::int64_t bytes_sent(int host) const;

 private:
  void run(int host, const std::string& script) const;

  std::vector<Process> holders_;
};

}  // namespace sw::test
