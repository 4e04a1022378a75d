#include <dlfcn.h>

#include <algorithm>
#include <atomic>
#include <filesystem>
#include <numeric>
#include <set>

#include "base/config.hpp"
#include "base/error.hpp"
#include "base/thread.hpp"
#include "device/host_memory.hpp"
#include "device/share.hpp"
#include "device/workers.hpp"
#include "support/property.hpp"
#include "support/ranks.hpp"

namespace sw {
namespace {

using test::Process;
using test::ScopedVariable;
using test::TemporaryFolder;

constexpr std::size_t kMiB = 1 << 20;

CpuSet cpus(int begin, int end) {
  CpuSet set(static_cast<std::size_t>(end - begin));
  std::iota(set.begin(), set.end(), begin);
  return set;
}

MachineShare share_among(const std::vector<Claim>& claims, int rank) {
  std::vector<std::string> encoded;
  for (const Claim& claim : claims) encoded.push_back(claim.encode());
  return {encoded, rank};
}

// Two sockets of four cores with two CPUs each, and a GPU on the second.
class TwoSockets : public testing::Test {
 protected:
  void SetUp() override {
#ifndef SHARDWIRE_WITH_HWLOC
    GTEST_SKIP() << "built without hwloc";
#endif
    // Linux numbers the first CPU of every core before any second one.
    const ScopedVariable synthetic("HWLOC_SYNTHETIC", "pack:2 [numa] core:4 pu:2(indexes=2*8:1*2)");
    machine = Machine::discover();
  }

  // A synthetic machine can't have PCI devices, but an XML one can.
  static std::string xml_with_gpu() {
    const auto object = [](const char* type, int index, const char* cpuset, const char* nodeset) {
      return cat("<object type='", type, "' os_index='", index, "' cpuset='", cpuset,
                 "' complete_cpuset='", cpuset, "' nodeset='", nodeset, "' complete_nodeset='",
                 nodeset, "'>\n");
    };
    const auto gpu = [](const char* bus) {
      return cat("<object type='PCIDev' pci_busid='0000:", bus,
                 ":00.0' pci_type='0302 [10de:2330] [10de:16c1] a1'/>\n");
    };
    const auto socket = [&](int index, const char* set, const std::string& devices) {
      return object("Package", index, set, set) + object("NUMANode", index, set, set) +
             "</object>\n" + object("PU", index, set, set) + "</object>\n" + devices +
             "</object>\n";
    };
    std::string xml = "<?xml version='1.0' encoding='UTF-8'?>\n<topology version='2.0'>\n" +
                      object("Machine", 0, "0x3", "0x3") + socket(0, "0x1", gpu("1a")) +
                      socket(1, "0x2", gpu("b3")) + gpu("ee") + "</object>\n</topology>\n";
    std::replace(xml.begin(), xml.end(), '\'', '"');
    return xml;
  }

  // For ranks of one kernel, each with its affinity.
  [[nodiscard]] CoreShare share_of(int rank, const std::vector<CpuSet>& affinities) const {
    std::vector<Claim> claims;
    for (const CpuSet& affinity : affinities) claims.push_back({1, affinity});
    return share_among(claims, rank).cores(machine);
  }

  Machine machine;
  const CpuSet all = cpus(0, 16);
};

TEST_F(TwoSockets, RanksDivideWholeCoresAndStayOnOneSocket) {
  EXPECT_EQ(machine.packages, 2);
  ASSERT_EQ(machine.nodes.size(), 2U);
  EXPECT_EQ(share_of(1, {all, all}).cpus, machine.nodes[1].cpus);
  EXPECT_EQ(share_of(2, std::vector(4, all)).cpus, (CpuSet{4, 5, 12, 13}));
  for (int ranks = 1; ranks <= 8; ++ranks) {
    CpuSet used;
    for (int rank = 0; rank < ranks; ++rank) {
      const CoreShare share = share_of(rank, std::vector(ranks, all));
      EXPECT_NEAR(share.count, 8.0 / ranks, 0.99);
      used.insert(used.end(), share.cpus.begin(), share.cpus.end());
    }
    std::sort(used.begin(), used.end());
    EXPECT_EQ(used, all) << ranks << " ranks";
  }
  EXPECT_EQ(share_of(8, std::vector(9, all)).count, 1);
}

TEST_F(TwoSockets, RanksDivideOnlyTheCpusetThatTheyInherited) {
  const CpuSet allowed{2, 3, 4, 5, 13};
  EXPECT_EQ(share_of(0, {allowed, allowed}).cpus, (CpuSet{2, 3}));
  EXPECT_EQ(share_of(1, {allowed, allowed}).cpus, (CpuSet{4, 5, 13}));
}

TEST_F(TwoSockets, ARankDividesItsBindingOnlyWithRanksThatHaveItToo) {
  const CpuSet& first = machine.nodes.at(0).cpus;
  const CpuSet& second = machine.nodes.at(1).cpus;
  EXPECT_EQ(share_of(1, {first, second}).count, 4);
  EXPECT_EQ(share_of(1, {first, second}).cpus, second);
  EXPECT_EQ(share_of(3, {first, second, first, second}).cpus, (CpuSet{6, 7, 14, 15}));
  EXPECT_EQ(share_of(1, {{0, 8}, {1, 9}}).count, 1);
  EXPECT_EQ(share_of(0, {all, second}).count, 6);
  EXPECT_EQ(share_of(0, {all, second}).cpus, all);
  EXPECT_EQ(share_of(1, {all, second}).count, 2);
  EXPECT_EQ(share_among({{1, all}, {2, all}}, 1).cores(machine).count, 8) << "another machine";
}

RC_GTEST_PROP(MachineShare, GivesOutEveryClaimedCoreAndNoMore, ()) {
  Machine machine;
  for (int cpu = 0; cpu < 40; ++cpu) machine.cores.push_back({cpu});
  const auto any_cpus = [] {
    std::set<int> set;
    for (int count = test::pick(1, 30); count > 0; --count) set.insert(test::pick(0, 39));
    return CpuSet(set.begin(), set.end());
  };
  std::vector<Claim> claims;
  std::set<int> claimed;
  for (int ranks = test::pick(1, 6); ranks > 0; --ranks) {
    const bool again = !claims.empty() && test::pick(0, 1) == 1;
    claims.push_back({~0ULL, again ? claims.back().cpus : any_cpus(), {~0ULL, 7}});
    claimed.insert(claims.back().cpus.begin(), claims.back().cpus.end());
  }
  int threads = 0;
  for (int rank = 0; rank < std::ssize(claims); ++rank) {
    const MachineShare share = share_among(claims, rank);
    const CoreShare cores = share.cores(machine);
    RC_ASSERT(share.allowed() == claims[rank].cpus);
    RC_ASSERT(std::ranges::includes(claims[rank].cpus, cores.cpus));
    RC_ASSERT(cores.count >= 1 && cores.count <= std::ssize(cores.cpus));
    threads += cores.count;
  }
  // Each rank rounds down, but to one thread at least.
  RC_ASSERT(std::abs(threads - std::ssize(claimed)) < std::ssize(claims));
}

TEST_F(TwoSockets, PinnedMemoryGoesToTheNodeNearestTheGpu) {
  const TemporaryFolder folder;
  test::write_file(folder / "machine.xml", xml_with_gpu());
  const ScopedVariable file("HWLOC_XMLFILE", (folder / "machine.xml").c_str());
  EXPECT_EQ(node_near("0000:1a:00.0").value().index, 0);
  EXPECT_EQ(node_near("0000:B3:00.0").value().index, 1);
  EXPECT_EQ(node_near("0000:b3:00.0").value().cpus, CpuSet{1});
  for (const char* unknown : {"0000:ee:00.0", "0000:77:00.0", "nonsense"}) {
    EXPECT_FALSE(node_near(unknown)) << unknown;
  }

  // Before they are pinned, pages have the node as their policy or, where the kernel refuses that
  // (as it does for a node that this machine lacks), have all been touched.
  for (const int node : {0, 1}) {
    std::string pages;
    const auto look = [&](void* data, std::size_t) {
      std::ostringstream address;
      address << '\n' << std::hex << reinterpret_cast<std::uintptr_t>(data) << ' ';
      const std::string maps = test::read_file("/proc/self/numa_maps");
      const std::size_t at = maps.find(address.str());
      if (at != std::string::npos) pages = maps.substr(at, maps.find('\n', at + 1) - at);
      return std::string();
    };
    allocate_pinned(3 * kMiB, std::make_shared<Ledger>(),
                    node == 0 ? "0000:1a:00.0" : "0000:b3:00.0", {look, nullptr});
    if (pages.empty()) GTEST_SKIP() << "this kernel does not show where pages lie";
    EXPECT_TRUE(pages.find(cat("prefer:", node)) != std::string::npos ||
                pages.find(cat("anon=", 3 * kMiB / page_bytes())) != std::string::npos)
        << pages;
  }
}

TEST(Placement, ThreadsStayWithinTheCpusThatTheRankWasGiven) {
  const CpuSet one{thread_cpus().back()};
  Process([&] {
    bind_this_thread(one);
    EXPECT_EQ(Workers(-1).threads(), 1);
    std::atomic<int> inside = 0;
    Workers(3).for_ranges(3, 1, [&](std::size_t, std::size_t) {
      EXPECT_EQ(thread_cpus(), one);
      ++inside;
      EXPECT_TRUE(test::eventually([&] { return inside == 3; }));
    });
  }).finish();
}

int threads_of(const test::Rank& self) {
  sw_comm_info info;
  test::ok(sw_comm_get_info(self.comm, &info, sizeof info));
  return info.threads;
}

void leave_threads_open(sw_comm_config& config) { config.threads = SW_AUTO; }

TEST(Placement, OpenMpsPinningCostsARankNoneOfItsCpus) {
  const CpuSet given = thread_cpus();
  if (given.size() < 2) GTEST_SKIP() << "needs two CPUs";
  const int threads = Workers(SW_AUTO).threads();
  for (const CpuSet& bound : {given, CpuSet{given.back()}}) {
    Process([&] {
      bind_this_thread(bound);
      const ScopedVariable pinning("OMP_PROC_BIND", "true");
      if (dlopen("libgomp.so.1", RTLD_NOW) == nullptr) GTEST_SKIP() << "needs libgomp";
      const CpuSet pinned = thread_cpus();
      ASSERT_LT(pinned.size(), given.size());
      test::Job(1).run(
          0,
          [&](const test::Rank& self) {
            EXPECT_EQ(threads_of(self), bound == given ? threads : 1);
            start_thread("test", [&] { EXPECT_EQ(thread_cpus(), bound); }).join();
          },
          leave_threads_open);
      EXPECT_EQ(thread_cpus(), pinned);
    }).finish();
  }
}

// Each rank's parent has the rank's own binding, as a wrapper script or a container's runtime does.
TEST(Placement, RanksTellEachOtherTheirBindings) {
  const CpuSet given = thread_cpus();
  if (given.size() < 2) GTEST_SKIP() << "needs two CPUs";
  const CpuSet first{given.front()};
  const CpuSet rest(given.begin() + 1, given.end());
  const test::Job job(2);
  std::vector<Process> wrappers;
  for (const int rank : {0, 1}) {
    wrappers.emplace_back([&] {
      bind_this_thread(rank == 0 ? first : rest);
      const int alone = Workers(SW_AUTO).threads();
      const auto body = [&](const test::Rank& self) { EXPECT_EQ(threads_of(self), alone); };
      Process([&] { job.run(rank, body, leave_threads_open); }).finish();
    });
  }
  for (Process& wrapper : wrappers) wrapper.finish();
}

TEST(Placement, RanksOfOneKernelDivideItEvenIfTheyCountAsTwoMachines) {
  const int alone = Workers(SW_AUTO).threads();
  if (alone < 2) GTEST_SKIP() << "needs two cores";
  const ScopedVariable interface("SHARDWIRE_INTERFACE", "lo");
  const ScopedVariable transport("SHARDWIRE_TRANSPORT", "tcp");
  const test::Job job(2);
  std::vector<Process> ranks;
  for (const int rank : {0, 1}) {
    const ScopedVariable container("SHARDWIRE_MACHINE", cat(rank).c_str());
    const auto body = [&](const test::Rank& self) {
      EXPECT_NEAR(threads_of(self), alone / 2.0, 0.5);
    };
    ranks.emplace_back([&] { job.run(rank, body, leave_threads_open); });
  }
  for (Process& rank : ranks) rank.finish();
}

TEST(Placement, ThreadsFollowTheConfigAndThenTheVariable) {
  const ScopedVariable variable("SHARDWIRE_THREADS", "5");
  const test::Job job(1);
  job.run(
      0, [](const test::Rank& self) { EXPECT_EQ(threads_of(self), 5); }, leave_threads_open);
  job.run(
      0, [](const test::Rank& self) { EXPECT_EQ(threads_of(self), 3); },
      [](sw_comm_config& config) { config.threads = 3; });
}

TEST(PinnedMemory, IsUnpinnedOnceAndOnlyIfPinningSucceeded) {
  const auto ledger = std::make_shared<Ledger>();
  std::vector<std::size_t> unpinned;
  const Pinner pinner{
      [](void*, std::size_t bytes) { return std::string(bytes > kMiB ? "no" : ""); },
      [&](void*, std::size_t bytes) { unpinned.push_back(bytes); }};
  {
    const Buffer pinned = allocate_pinned(1, ledger, "", pinner);
    const Buffer pageable = allocate_pinned(3 * kMiB + 1, ledger, "", pinner);
    pageable.data()[3 * kMiB] = std::byte{1};
    EXPECT_EQ(reinterpret_cast<std::uintptr_t>(pageable.data()) % (2 * kMiB), 0U);
    EXPECT_EQ(ledger->pinned().in_use(), page_bytes());
    EXPECT_EQ(ledger->pageable().in_use(), 3 * kMiB + page_bytes());
  }
  EXPECT_EQ(unpinned, std::vector{page_bytes()});
  EXPECT_EQ(ledger->pinned().in_use() + ledger->pageable().in_use(), 0U);
  EXPECT_EQ((*ledger)[Tier::host].in_use(), 0U);
}

class Limits : public testing::Test {
 protected:
  Limits() { put("proc/meminfo", "MemTotal: 9000000 kB\nMemFree: 5 kB\nMemAvailable: 8000 kB\n"); }
  void put(const std::string& name, const std::string& content) {
    std::filesystem::create_directories(std::filesystem::path(root / name).parent_path());
    test::write_file(root / name, content);
  }
  TemporaryFolder root;
};

TEST_F(Limits, AreTheMachinesWithoutACgroup) {
  EXPECT_EQ(free_memory_bytes(root.path()), 8000U * 1024);
  EXPECT_FALSE(cpu_quota(root.path()));
}

TEST_F(Limits, AreTheTightestOfACgroupAndItsAncestors) {
  put("proc/self/cgroup", "0::/job/step\n");
  put("sys/fs/cgroup/job/step/memory.max", "max\n");
  put("sys/fs/cgroup/job/step/cpu.max", "max 100000\n");
  put("sys/fs/cgroup/job/memory.max", "5000\n");
  put("sys/fs/cgroup/job/memory.current", "4000\n");
  put("sys/fs/cgroup/job/memory.stat", "anon 3700\ninactive_file 200\nactive_file 100\n");
  put("sys/fs/cgroup/job/cpu.max", "250000 100000\n");
  put("sys/fs/cgroup/cpu.max", "800000 100000\n");
  EXPECT_EQ(free_memory_bytes(root.path()), 1300U);
  EXPECT_EQ(cpu_quota(root.path()), 2.5);
  put("sys/fs/cgroup/job/memory.current", "9000\n");
  EXPECT_EQ(free_memory_bytes(root.path()), 0U);
}

TEST_F(Limits, IncludeTheOneAtWhichTheKernelThrottles) {
  put("proc/self/cgroup", "0::/\n");
  put("sys/fs/cgroup/memory.max", "5000\n");
  put("sys/fs/cgroup/memory.high", "3000\n");
  put("sys/fs/cgroup/memory.current", "1000\n");
  EXPECT_EQ(free_memory_bytes(root.path()), 2000U);
}

// Ranks 0 and 1 share a container, and rank 2 has its own. Each sees its cgroup as the root.
TEST_F(Limits, AreDividedOnlyAmongTheRanksOfTheirCgroup) {
  std::vector<Claim> claims;
  for (const std::string container : {"a", "a", "b"}) {
    put(container + "/proc/meminfo", "MemAvailable: 9 kB\n");
    put(container + "/proc/self/cgroup", "0::/\n");
    put(container + "/sys/fs/cgroup/memory.max", "2000\n");
    put(container + "/sys/fs/cgroup/cpu.max", "600000 100000\n");
    claims.push_back({1, {0}, own_cgroups(root / container)});
  }
  claims.push_back({2, {0}, claims.back().cgroups});  // Another machine may have the same inodes.
  const Sharers paired = share_among(claims, 1).sharers();
  const Sharers single = share_among(claims, 2).sharers();
  EXPECT_EQ(free_memory_bytes(root / "a", paired), 1000U);
  EXPECT_EQ(free_memory_bytes(root / "b", single), 2000U);
  EXPECT_EQ(cpu_quota(root / "a", paired), 3);
  EXPECT_EQ(cpu_quota(root / "b", single), 6);
  put("b/sys/fs/cgroup/memory.max", "max\n");
  EXPECT_EQ(free_memory_bytes(root / "b", single), 3U * 1024);
}

TEST_F(Limits, AreFoundInAContainerWithVersion1) {
  put("proc/self/cgroup", "5:cpuset:/a\n4:memory:/docker/a\n3:cpu,cpuacct:/docker/a\n");
  put("sys/fs/cgroup/memory/memory.limit_in_bytes", "6000\n");
  put("sys/fs/cgroup/memory/memory.usage_in_bytes", "2000\n");
  put("sys/fs/cgroup/memory/memory.stat", "inactive_file 1\ntotal_inactive_file 500\n");
  put("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "50000\n");
  put("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
  EXPECT_EQ(free_memory_bytes(root.path()), 4500U);
  EXPECT_EQ(cpu_quota(root.path()), 0.5);
}

}  // namespace
}  // namespace sw
