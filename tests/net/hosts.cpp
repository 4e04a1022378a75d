#include "net/hosts.hpp"

#include <fcntl.h>
#include <sched.h>
#include <sys/mount.h>
#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <fstream>

#include "base/error.hpp"
#include "support/status.hpp"

namespace sw::test {
namespace {

// UCX lists devices through sysfs, which shows the network of whoever mounted it.
void adopt_network() {
  if (unshare(CLONE_NEWNS | CLONE_NEWUTS) != 0) fail_errno("unshare");
  if (mount(nullptr, "/", nullptr, MS_REC | MS_PRIVATE, nullptr) != 0) fail_errno("mount");
  if (mount("sysfs", "/sys", "sysfs", 0, nullptr) != 0) fail_errno("mount sysfs");
}

}  // namespace

std::string TwoHosts::obstacle() {
  return Process([] {
           try {
             if (unshare(CLONE_NEWNET) != 0) fail_errno("unshare");
             adopt_network();
             const Output made = run_program({"sh", "-c", "ip link add type veth"});
             Process::reply(made.code == 0 ? "" : "needs iproute2 and veth: " + made.err);
           } catch (const Error& error) {
             Process::reply(cat("needs the right to make network namespaces: ", error.what()));
           }
         })
      .finish();
}

TwoHosts::TwoHosts() {
  const Shared<std::atomic<int>> ready;
  for (int host = 0; host < 2; ++host) {
    holders_.emplace_back([&] {
      ASSERT_EQ(unshare(CLONE_NEWNET), 0);
      ++*ready;
      pause();
    });
  }
  require(eventually([&] { return *ready == 2; }), "the hosts did not start");
  run(0, cat("ip link add eth0 type veth peer name eth0 netns ", holders_[1].pid()));
  for (int host = 0; host < 2; ++host) {
    run(host,
        cat("ip link add docker0 type veth peer name container;",
            "ip address add 172.17.0.1/16 dev docker0;", "ip address add 10.77.0.", host + 1,
            "/24 dev eth0; for name in lo docker0 container eth0; do ip link set $name up; done"));
  }
  // The kernel takes up to a second to see the carrier.
  for (int host = 0; host < 2; ++host) {
    run(host, "until ip link show eth0 | grep -q 'state UP'; do sleep 0.05; done");
  }
}

void TwoHosts::connect_to_leader(int host) const {
  const int network = open(cat("/proc/", holders_[host].pid(), "/ns/net").c_str(), O_RDONLY);
  if (setns(network, CLONE_NEWNET) != 0) fail_errno("setns");
  close(network);
  adopt_network();
  const std::string name = cat("node-", host);
  if (sethostname(name.data(), name.size()) != 0) fail_errno("sethostname");
  for (const char* variable : {"UCX_NET_DEVICES", "SHARDWIRE_INTERFACE", "SHARDWIRE_TRANSPORT"}) {
    unsetenv(variable);
  }
}

void TwoHosts::cut_cable() const { run(1, "ip link set eth0 down"); }

std::int64_t TwoHosts::bytes_sent(int host) const {
  constexpr int kColumn = 8;
  std::ifstream table(cat("/proc/", holders_[host].pid(), "/net/dev"));
  for (std::string word; table >> word && word != "eth0:";) {
  }
  std::int64_t value = 0;
  for (int column = 0; column <= kColumn; ++column) table >> value;
  require(!table.fail(), "can't read the counters of eth0");
  return value;
}

void TwoHosts::run(int host, const std::string& script) const {
  Process([&] {
    connect_to_leader(host);
    const Output output = run_program({"sh", "-ec", script});
    EXPECT_EQ(output.code, 0) << script << ": " << output.err;
  }).finish();
}

}  // namespace sw::test
