#pragma once

#include <sstream>
#include <string>
#include <vector>

#include "support/process.hpp"

namespace sw::test {

// Two ranks each, kept on loopback. Open MPI 5 accepts that by its address alone.
constexpr const char* kOpenMpi =
    "mpirun.openmpi --allow-run-as-root --oversubscribe --mca oob_tcp_if_include 127.0.0.1/32 -np "
    "2";
constexpr const char* kMpich = "mpirun.mpich -launcher fork -iface lo -np 2";

inline std::vector<std::string> words_of(const std::string& line) {
  std::vector<std::string> words;
  std::istringstream stream(line);
  for (std::string word; stream >> word;) words.push_back(word);
  return words;
}

inline bool is_installed(const std::string& launcher) {
  return run_program({"sh", "-c", "command -v " + words_of(launcher)[0]}).code == 0;
}

// Runs a program of build/bin. Paths go in `more`, which is not split at spaces.
inline Output run_built(const std::string& launcher, const std::string& program,
                        const std::string& flags, const std::vector<std::string>& more = {}) {
  std::vector<std::string> command = words_of(launcher);
  command.push_back(BUILD_FOLDER "/bin/" + program);
  for (const auto& word : words_of(flags)) command.push_back(word);
  command.insert(command.end(), more.begin(), more.end());
  return run_program(command);
}

}  // namespace sw::test
