#include <sched.h>

#include <atomic>
#include <filesystem>
#include <numeric>

#include "base/config.hpp"
#include "base/error.hpp"
#include "device/host_memory.hpp"
#include "device/limits.hpp"
#include "device/topology.hpp"
#include "device/workers.hpp"
#include "support/process.hpp"
#include "support/status.hpp"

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

  Machine machine;
  const CpuSet all = cpus(0, 16);
};

TEST_F(TwoSockets, RanksDivideWholeCoresAndStayOnOneSocket) {
  EXPECT_EQ(machine.packages, 2);
  ASSERT_EQ(machine.nodes.size(), 2U);
  EXPECT_EQ(share_of_cores(machine, all, all, 1, 2).cpus, machine.nodes[1].cpus);
  EXPECT_EQ(share_of_cores(machine, all, all, 2, 4).cpus, (CpuSet{4, 5, 12, 13}));
  for (int ranks = 1; ranks <= 8; ++ranks) {
    CpuSet used;
    for (int rank = 0; rank < ranks; ++rank) {
      const CoreShare share = share_of_cores(machine, all, all, rank, ranks);
      EXPECT_NEAR(share.cores, 8.0 / ranks, 0.99);
      used.insert(used.end(), share.cpus.begin(), share.cpus.end());
    }
    std::sort(used.begin(), used.end());
    EXPECT_EQ(used, all) << ranks << " ranks";
  }
  EXPECT_EQ(share_of_cores(machine, all, all, 8, 9).cores, 1);
}

TEST_F(TwoSockets, RanksDivideOnlyTheCpusetThatTheyInherited) {
  const CpuSet allowed{2, 3, 4, 5, 13};
  EXPECT_EQ(share_of_cores(machine, allowed, allowed, 0, 2).cpus, (CpuSet{2, 3}));
  EXPECT_EQ(share_of_cores(machine, allowed, allowed, 1, 2).cpus, (CpuSet{4, 5, 13}));
  EXPECT_EQ(share_of_cores(machine, allowed, {}, 1, 2).cores, 2);
}

TEST_F(TwoSockets, ARankThatItsLauncherBoundKeepsItsBinding) {
  const CpuSet& socket = machine.nodes.at(1).cpus;
  EXPECT_EQ(share_of_cores(machine, socket, all, 1, 2).cores, 4);
  EXPECT_EQ(share_of_cores(machine, socket, all, 1, 4).cores, 2);
  EXPECT_EQ(share_of_cores(machine, socket, all, 1, 4).cpus, socket);
  EXPECT_EQ(share_of_cores(machine, {1, 9}, all, 1, 2).cores, 1);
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
  const CpuSet one{affinity_of(0).back()};
  Process([&] {
    bind_this_thread(one);
    EXPECT_EQ(Workers(-1, 0, 1).threads(), 1);
    std::atomic<int> inside = 0;
    Workers(3, 0, 1).for_ranges(3, 1, [&](std::size_t, std::size_t) {
      EXPECT_EQ(affinity_of(0), one);
      ++inside;
      EXPECT_TRUE(test::eventually([&] { return inside == 3; }));
    });
  }).finish();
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
