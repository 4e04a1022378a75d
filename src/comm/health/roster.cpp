#include "comm/health/roster.hpp"

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <map>

#include "base/error.hpp"
#include "base/hash.hpp"
#include "device/share.hpp"

namespace sw {
namespace {

constexpr std::size_t kRanksShown = 8;

int count_neighbours(const Roster& roster, int below) {
  const std::uint64_t machine = roster.members[static_cast<std::size_t>(roster.rank)].machine;
  return static_cast<int>(
      std::count_if(roster.members.begin(), roster.members.begin() + below,
                    [machine](const Member& member) { return member.machine == machine; }));
}

}  // namespace

Member Member::self(const std::string& machine_name) {
  Member member;
  member.pid = getpid();
  gethostname(member.host.data(), member.host.size() - 1);
  struct stat network {};
  stat("/proc/thread-self/ns/net", &network);
  member.machine = hash_text(cat(kernel_id(), " ", network.st_ino, " ", machine_name));
  return member;
}

int Roster::local_rank() const { return count_neighbours(*this, rank); }
int Roster::local_size() const { return count_neighbours(*this, size()); }

std::vector<int> Roster::machine_numbers() const {
  std::map<std::uint64_t, int> known;
  std::vector<int> numbers;
  for (const Member& member : members) {
    numbers.push_back(known.try_emplace(member.machine, std::ssize(known)).first->second);
  }
  return numbers;
}

std::string Roster::describe(int other) const {
  const Member& member = members.at(static_cast<std::size_t>(other));
  const std::string_view host(member.host.data(), strnlen(member.host.data(), member.host.size()));
  return cat("rank ", other, " (pid ", member.pid, " on ", host, ")");
}

std::string Roster::describe(std::span<const int> ranks) const {
  std::string text;
  for (const int other : ranks.first(std::min(ranks.size(), kRanksShown))) {
    text += cat(text.empty() ? "" : ", ", describe(other));
  }
  if (ranks.size() > kRanksShown) text += cat(" and ", ranks.size() - kRanksShown, " more");
  return text;
}

}  // namespace sw
