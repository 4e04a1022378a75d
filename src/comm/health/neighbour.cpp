#include "comm/health/neighbour.hpp"

#include <dirent.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <charconv>
#include <fstream>
#include <memory>

#include "base/error.hpp"

namespace sw::net {

ProcEntry ProcEntry::self() {
  std::array<char, 32> number{};
  const ssize_t length = readlink("/proc/self", number.data(), number.size());
  struct stat folder {};
  if (length <= 0 || stat("/proc/self", &folder) != 0) return {};
  ProcEntry entry{.mount = folder.st_dev};
  std::from_chars(number.data(), number.data() + length, entry.pid);
  return entry;
}

// Every thread is checked, because the main thread may end while the others run on.
bool Neighbour::exiting() const {
  const std::string folder = cat("/proc/", pid, "/task/");
  const std::unique_ptr<DIR, int (*)(DIR*)> threads(opendir(folder.c_str()), closedir);
  if (!threads) return false;
  // NOLINTNEXTLINE(concurrency-mt-unsafe): no other thread has this stream.
  while (const dirent* thread = readdir(threads.get())) {
    const std::string_view name = &thread->d_name[0];
    if (name.starts_with('.')) continue;
    std::ifstream sizes(cat(folder, name, "/statm"));
    std::uint64_t pages = 0;
    if (!(sizes >> pages) || pages > 0) return false;
  }
  return true;
}

std::optional<Neighbour> choose_neighbour(const Roster& roster,
                                          std::span<const ProcEntry> entries) {
  for (int distance = 1; distance < roster.size(); ++distance) {
    const int rank = (roster.rank + distance) % roster.size();
    if (rank == 0 || roster.members[rank].machine != roster.members[roster.rank].machine ||
        entries[rank].pid == 0 || entries[rank].mount != entries[roster.rank].mount) {
      continue;
    }
    // Some sandboxes show no memory for any process.
    const Neighbour neighbour{rank, entries[rank].pid};
    if (!neighbour.exiting()) return neighbour;
  }
  return std::nullopt;
}

}  // namespace sw::net
