// How UCX is set up beside the site's settings and the process's other users of it.
#include <dlfcn.h>
#include <sched.h>
#include <sys/mount.h>
#include <ucm/api/ucm.h>

#include <filesystem>

#include "base/error.hpp"
#include "comm/transports/ucx/site.hpp"
#include "net/fixtures.hpp"
#include "support/ranks.hpp"

namespace sw::test {
namespace {

class Ucx : public OnHost {
 protected:
  // The error of a job of one rank, which must print nothing.
  static std::string error_of_creation() {
    return Process([] {
             const Job job(1);
             const sw_comm_config config = job.config(0);
             sw_comm* comm = nullptr;
             testing::internal::CaptureStdout();
             testing::internal::CaptureStderr();
             if (sw_comm_create(&config, &comm) != SW_OK) Process::reply(sw_last_error());
             sw_comm_destroy(comm);
             const std::string printed = testing::internal::GetCapturedStdout();
             EXPECT_EQ(printed + testing::internal::GetCapturedStderr(), "");
           })
        .finish();
  }

 private:
  const ScopedVariable transport_{"SHARDWIRE_TRANSPORT", "ucx"};
};

TEST_F(Ucx, AFailureNamesTheDevicesInUseAndWhatUcxLogged) {
  EXPECT_EQ(error_of_creation(), "");
  const ScopedVariable devices("UCX_NET_DEVICES", "absent0:1");
  const std::string error = error_of_creation();
  EXPECT_CONTAINS(error, "UCX could not start on UCX_NET_DEVICES=absent0:1");
  EXPECT_CONTAINS(error, "'absent0:1' is not available");
}

TEST_F(Ucx, ObeysTheSitesFile) {
  const TemporaryFolder site;
  const ScopedVariable folder("UCX_CONFIG_DIR", site.path().c_str());
  const ScopedVariable devices("UCX_NET_DEVICES", nullptr);
  write_file(site / "ucx.conf", "# UCX_NET_DEVICES=site0:1\n");
  EXPECT_EQ(error_of_creation(), "");
  write_file(site / "ucx.conf", "# The site's fabric.\nUCX_NET_DEVICES = site0:1\n");
  EXPECT_CONTAINS(error_of_creation(), "'site0:1' is not available");
  write_file(site / "ucx.conf", "UCX_TCP_TX_SEG_SIZE=1m\n");  // More than a receiver's segment.
  EXPECT_CONTAINS(error_of_creation(), "segment size");
}

// A registration cache, be it this library's or an MPI's, can be made only while they are on.
bool memory_events_are_on() {
  void* library = dlopen("libucm.so.0", RTLD_NOW | RTLD_NOLOAD);
  return static_cast<ucm_global_config_t*>(dlsym(library, "ucm_global_opts"))->enable_events != 0;
}

// The port exists only in sysfs, so UCX still uses TCP, but with the settings that are for RDMA.
TEST_F(Ucx, KeepsMemoryEventsOnlyWhereThereIsRdma) {
  if (const std::string why = TwoHosts::obstacle(); !why.empty()) GTEST_SKIP() << why;
  const ScopedVariable devices("UCX_NET_DEVICES", nullptr);
  for (const bool rdma : {false, true}) {
    Process([&] {
      ASSERT_EQ(unshare(CLONE_NEWNS), 0);
      ASSERT_EQ(mount(nullptr, "/", nullptr, MS_REC | MS_PRIVATE, nullptr), 0);
      ASSERT_EQ(mount("tmpfs", "/sys/class", "tmpfs", 0, nullptr), 0);
      std::filesystem::create_directory("/sys/class/net");
      std::filesystem::create_symlink("../../devices/virtual/net/lo", "/sys/class/net/lo");
      if (rdma) {
        std::filesystem::create_directories("/sys/class/infiniband/absent_0/ports/1");
        write_file("/sys/class/infiniband/absent_0/ports/1/state", "4: ACTIVE\n");
      }
      const Job job(2);
      const auto body = [&](const Rank& self) {
        std::vector<float> values(1'000'003, 1.5F);
        ASSERT_OK(sw_all_reduce(values.data(), values.data(), std::ssize(values), SW_FLOAT32,
                                SW_SUM, self.comm, nullptr));
        EXPECT_TRUE(values == std::vector(values.size(), 3.0F));
        EXPECT_EQ(memory_events_are_on(), rdma);
      };
      for (Process& rank : job.start(body)) rank.finish();
    }).finish();
  }
}

TEST_F(Ucx, AJobUsesTcpIfOneMachineCannotLoadIt) {
  if (const std::string why = TwoHosts::obstacle(); !why.empty()) GTEST_SKIP() << why;
  const std::string library =
      Process([] {
        Dl_info place{};
        dladdr(dlsym(dlopen("libucp.so.0", RTLD_NOW), "ucp_cleanup"), &place);
        Process::reply(place.dli_fname);
      }).finish();
  const TwoHosts hosts;
  const Job job(2);
  const auto body = [](const Rank& self) {
    sw_comm_info info{};
    ASSERT_OK(sw_comm_get_info(self.comm, &info, sizeof info));
    EXPECT_STREQ(info.transport, "tcp");
    ASSERT_OK(sw_barrier(self.comm, nullptr));
  };
  const auto join = [&](int rank) {
    return Process([&] {
      hosts.connect_to_leader(rank);  // From here on, its mounts are its own.
      if (rank == 1) {
        ASSERT_EQ(mount("/dev/null", library.c_str(), nullptr, MS_BIND, nullptr), 0);
      }
      job.run(rank, body, [](sw_comm_config& config) {
        config.address = "10.77.0.1:29400";
        config.token = "token";
      });
    });
  };
  for (Process& rank : std::array{join(0), join(1)}) rank.finish();
}

TEST(UcxDevices, AreTheActivePortsThatHaveEventsAndSuitAChosenInterface) {
  const TemporaryFolder sysfs;
  const auto add = [&](const std::string& device, const char* driver, const char* state,
                       const char* layer, const std::vector<std::string>& interfaces) {
    const std::string port = sysfs / (device + "/ports/1");
    std::filesystem::create_directories(port + "/gid_attrs/ndevs");
    std::filesystem::create_directories(sysfs / (device + "/device"));
    std::filesystem::create_symlink(cat("../drivers/", driver),
                                    sysfs / (device + "/device/driver"));
    write_file(port + "/state", cat(state, "\n"));
    write_file(port + "/link_layer", cat(layer, "\n"));
    for (std::size_t i = 0; i < interfaces.size(); ++i) {
      write_file(cat(port, "/gid_attrs/ndevs/", i), interfaces[i] + "\n");
    }
  };
  add("rdmap16s27", "efa", "4: ACTIVE", "Unknown", {});
  add("mlx5_0", "mlx5_core", "1: DOWN", "InfiniBand", {});
  EXPECT_TRUE(ucx::list_rdma_ports(sysfs.path()).empty());
  EXPECT_TRUE(ucx::list_rdma_ports(sysfs / "absent").empty());

  add("mlx5_1", "mlx5_core", "4: ACTIVE", "InfiniBand", {});
  add("mlx5_2", "mlx5_core", "4: ACTIVE", "Ethernet", {"eth2", "eth2.100"});
  add("mlx5_3", "mlx5_core", "4: ACTIVE", "Ethernet", {"eth3"});
  const std::vector<ucx::RdmaPort> ports = ucx::list_rdma_ports(sysfs.path());
  EXPECT_EQ(ucx::devices_beside("eth0", false, ports), "eth0,mlx5_1:1,mlx5_2:1,mlx5_3:1");
  EXPECT_EQ(ucx::devices_beside("eth0", true, ports), "eth0,mlx5_1:1");
  EXPECT_EQ(ucx::devices_beside("eth2.100", true, ports), "eth2.100,mlx5_1:1,mlx5_2:1");
}

}  // namespace
}  // namespace sw::test
