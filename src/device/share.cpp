#include "device/share.hpp"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <iterator>
#include <sstream>

#include "base/hash.hpp"

namespace sw {
namespace {

CpuSet common_cpus(const CpuSet& one, const CpuSet& other) {
  CpuSet both;
  std::ranges::set_intersection(one, other, std::back_inserter(both));
  return both;
}

// The parts of the machine's cores that lie within `allowed`.
std::vector<CpuSet> cores_within(const Machine& machine, const CpuSet& allowed) {
  std::vector<CpuSet> cores;
  for (const CpuSet& core : machine.cores) {
    if (CpuSet part = common_cpus(core, allowed); !part.empty()) cores.push_back(std::move(part));
  }
  return cores;
}

}  // namespace

std::uint64_t kernel_id() {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  std::array<char, 256> host{};
  if (boot.empty()) gethostname(host.data(), host.size() - 1);
  return hash_text(boot + host.data());
}

Claim Claim::self() { return {kernel_id(), process_cpus(), own_cgroups()}; }

// Numbers with spaces between them: the kernel, the cgroups after their count, and then the first
// and the last CPU of each run.
std::string Claim::encode() const {
  std::ostringstream text;
  text.imbue(std::locale::classic());
  text << std::hex << kernel << ' ' << cgroups.size();
  for (const CgroupId id : cgroups) text << ' ' << id;
  for (std::size_t i = 0; i < cpus.size(); ++i) {
    if (i == 0 || cpus[i - 1] + 1 != cpus[i]) text << ' ' << cpus[i];
    if (i + 1 == cpus.size() || cpus[i] + 1 != cpus[i + 1]) text << ' ' << cpus[i];
  }
  return text.str();
}

Claim Claim::decode(std::string_view bytes) {
  std::istringstream text{std::string(bytes)};
  text.imbue(std::locale::classic());
  Claim claim;
  std::size_t count = 0;
  text >> std::hex >> claim.kernel >> count;
  for (CgroupId id = 0; claim.cgroups.size() < count && text >> id;) claim.cgroups.push_back(id);
  for (std::uint16_t first = 0, last = 0; text >> first >> last;) {
    for (int cpu = first; cpu <= last; ++cpu) claim.cpus.push_back(cpu);
  }
  return claim;
}

MachineShare::MachineShare() : allowed_(process_cpus()), rivals_{allowed_} {}

MachineShare::MachineShare(std::span<const std::string> claims, int rank) : sharers_{.machine = 0} {
  const std::string& mine = claims[static_cast<std::size_t>(rank)];
  const Claim own = Claim::decode(mine);
  allowed_ = own.cpus;
  for (const std::string& bytes : claims) {
    Claim other = Claim::decode(bytes);
    if (other.kernel != own.kernel) continue;
    ++sharers_.machine;
    for (const CgroupId id : other.cgroups) ++sharers_.cgroups[id];
    if (&bytes == &mine) place_ = rivals_.size();
    if (!common_cpus(other.cpus, allowed_).empty()) rivals_.push_back(std::move(other.cpus));
  }
}

CoreShare MachineShare::cores(const Machine& machine) const {
  const std::vector<CpuSet> cores = cores_within(machine, allowed_);
  const std::size_t ranks = rivals_.size();
  if (cores.size() <= 1) return {1, allowed_};

  if (std::ranges::any_of(rivals_, [&](const CpuSet& other) { return other != allowed_; })) {
    double count = 1e-6;  // Thirds must add up to a whole.
    for (const CpuSet& core : cores) {
      const auto has_core = [&](const CpuSet& other) { return !common_cpus(core, other).empty(); };
      count += 1 / static_cast<double>(std::ranges::count_if(rivals_, has_core));
    }
    return {std::max(static_cast<int>(count), 1), allowed_};
  }
  if (cores.size() < ranks) return {1, allowed_};

  const std::size_t begin = cores.size() * place_ / ranks;
  const std::size_t end = cores.size() * (place_ + 1) / ranks;
  CoreShare share{static_cast<int>(end - begin), {}};
  for (std::size_t core = begin; core < end; ++core) {
    share.cpus.insert(share.cpus.end(), cores[core].begin(), cores[core].end());
  }
  std::ranges::sort(share.cpus);
  return share;
}

}  // namespace sw
