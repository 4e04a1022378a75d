#include "simulator/sites.hpp"

#include <execinfo.h>
#include <link.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <set>
#include <span>

namespace sw::sim {
namespace {

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

struct Image {
  std::uintptr_t base = 0;
  std::uintptr_t end = 0;
};

Image find_program() {
  Image program;
  const auto first_is_it = [](dl_phdr_info* info, std::size_t /*size*/, void* result) {
    auto& image = *static_cast<Image*>(result);
    image.base = info->dlpi_addr;
    for (const auto& segment : std::span(info->dlpi_phdr, info->dlpi_phnum)) {
      image.end = std::max(image.end, image.base + segment.p_vaddr + segment.p_memsz);
    }
    return 1;
  };
  dl_iterate_phdr(first_is_it, &program);
  return program;
}

// " 1a2b 3c4d ", innermost first.
std::string stack() {
  static const Image program = find_program();
  std::array<void*, 12> frames{};
  std::string text = " ";
  for (void* frame : std::span(frames).first(backtrace(frames.data(), frames.size()))) {
    const auto address = reinterpret_cast<std::uintptr_t>(frame);
    if (address < program.base || address >= program.end) continue;
    std::array<char, 24> word{};
    std::snprintf(word.data(), word.size(), "%zx ", address - 1 - program.base);
    text += word.data();
  }
  return text;
}

}  // namespace

bool wait_is_dropped() {
  // These are never destroyed, because a process still waits for its GPU as it exits.
  static const auto& path = *new std::string(variable("SHARDWIRE_SIM_SITES"));
  static const auto& dropped = *new std::string(" " + variable("SHARDWIRE_SIM_DROP") + " ");
  if (path.empty() && dropped.size() == 2) return false;

  const std::string frames = stack();
  static auto& written = *new std::set<std::string>;
  if (!path.empty() && written.insert(frames).second) {
    if (std::FILE* file = std::fopen(path.c_str(), "ae")) {
      std::fprintf(file, "%s\n", frames.c_str());
      std::fclose(file);
    }
  }
  for (std::size_t begin = 0; begin + 1 < frames.size();) {
    const std::size_t end = frames.find(' ', begin + 1);
    if (dropped.find(frames.substr(begin, end - begin + 1)) != std::string::npos) return true;
    begin = end;
  }
  return false;
}

std::string stack_if_wanted() {
  static const bool wanted = !variable("SHARDWIRE_SIM_STACKS").empty();
  return wanted ? " (from" + stack() + ")" : "";
}

}  // namespace sw::sim
