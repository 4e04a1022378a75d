// Ranks that must wait at the start: for each other, or for rank 0's name.
#include <fcntl.h>
#include <sched.h>
#include <sys/mount.h>
#include <unistd.h>

#include <algorithm>
#include <array>

#include "comm/meeting/star_bootstrap.hpp"
#include "support/ranks.hpp"

namespace sw::test {
namespace {

// Each test has a network of its own, with only loopback, and each rank its own /etc/hosts.
class Waiting : public testing::Test {
 protected:
  void in_own_network(const std::function<void()>& body) {
    write_file(folder_ / "nsswitch.conf", "hosts: files\n");
    Process([&] {
      if (unshare(CLONE_NEWNET | CLONE_NEWNS) != 0 ||
          mount(nullptr, "/", nullptr, MS_REC | MS_PRIVATE, nullptr) != 0 ||
          !cover("/etc/nsswitch.conf", folder_ / "nsswitch.conf") ||
          run_program({"sh", "-c", "ip link set lo up"}).code != 0) {
        GTEST_SKIP() << "needs iproute2, and the right to make namespaces";
      }
      body();
    }).finish();
  }

  static bool cover(const char* path, const std::string& with) {
    return mount(with.c_str(), path, nullptr, MS_BIND, nullptr) == 0;
  }

  // What the name "leader" is for a rank. With no address it is unknown.
  void name_leader(int rank, const std::string& address) const {
    write_file(folder_ / cat("hosts", rank), address.empty() ? "" : address + " leader\n");
  }

  // Meets at `address`, or with none on this machine. Replies with the gathered bytes or the error.
  Process meet_as(int rank, int size, const std::string& address, double timeout = deadline()) {
    write_file(folder_ / cat("log", rank), "");
    return Process([&] {
      dup2(open((folder_ / cat("log", rank)).c_str(), O_WRONLY), STDERR_FILENO);
      set_log_level(LogLevel::notice);
      if (address.starts_with("leader")) {
        ASSERT_EQ(unshare(CLONE_NEWNS), 0);
        ASSERT_TRUE(cover("/etc/hosts", folder_ / cat("hosts", rank)));
      }
      const JobOptions job{rank,    size,    job_.name(),
                           address, "token", {.timeout = timeout, .notice = 0.2}};
      try {
        const auto bootstrap = address.empty() ? meet_on_this_machine(job) : meet_at_address(job);
        for (const int other : gather_values(*bootstrap, size, rank)) Process::reply(cat(other));
      } catch (const Error& error) {
        Process::reply(error.what());
      }
    });
  }

  [[nodiscard]] std::string notice_of(int rank) const {
    std::string text;
    EXPECT_TRUE(
        eventually([&] { return !(text = read_file(folder_ / cat("log", rank))).empty(); }));
    return text;
  }

  void expect_notices(const std::string& address) {
    Process early = meet_as(1, 5, address);
    EXPECT_CONTAINS(notice_of(1), "notice: rank 1 has waited 0.2 s for rank 0 (");
    Process leader = meet_as(0, 5, address);
    EXPECT_CONTAINS(notice_of(0), "rank 2, rank 3, rank 4 to join at ");
    Process late = meet_as(3, 5, address);
    // Under load, its notice may be due before rank 0 has named the others.
    const std::string notice = notice_of(3);
    EXPECT_TRUE(notice.find("rank 2, rank 4 to join at ") != std::string::npos ||
                notice.find("for rank 0 (") != std::string::npos)
        << notice;
    std::array others{meet_as(2, 5, address), meet_as(4, 5, address)};
    for (Process* rank : {&early, &leader, &late, &others[0], &others[1]}) {
      EXPECT_EQ(rank->finish(), "01234");
    }
    EXPECT_EQ(std::ranges::count(notice_of(0), '\n'), 1);
  }

  const TemporaryFolder folder_;
  const Job job_{1};
};

TEST_F(Waiting, RanksOnOneMachineSayWhomTheyWaitFor) { expect_notices(""); }

TEST_F(Waiting, RanksAtAnAddressSayWhomTheyWaitFor) {
  in_own_network([&] { expect_notices("127.0.0.1:29400"); });
}

TEST_F(Waiting, RankZeroTellsThoseThatCameWhoIsAbsent) {
  const Process leader = meet_as(0, 4, "");
  net::Link link =
      net::connect_to_leader({{net::local_address_of(job_.name())}, {deadline()}},
                             net::introduce(2, 4, job_.name()), net::key_from_token("token"))
          .link;
  std::optional<net::Frame> frame;
  ASSERT_TRUE(eventually([&] { return (frame = link.receive()).has_value(); }));
  EXPECT_EQ(frame->type, net::FrameType::awaited);
  EXPECT_CONTAINS(frame->payload, "rank 1, rank 3 to join at the socket of the job");
}

TEST_F(Waiting, ANameMayResolveLateOrFirstToAnOldAddress) {
  in_own_network([&] {
    for (const int rank : {0, 1}) name_leader(rank, "");
    name_leader(2, "192.0.2.1");
    std::vector<Process> ranks;
    for (const int rank : {0, 1, 2}) ranks.push_back(meet_as(rank, 3, "leader:29400"));
    for (const int rank : {0, 1}) EXPECT_CONTAINS(notice_of(rank), "name \"leader\" to resolve");
    EXPECT_CONTAINS(notice_of(2), "for rank 0 (192.0.2.1:29400");
    for (const int rank : {0, 1, 2}) name_leader(rank, "127.0.0.1");
    for (Process& rank : ranks) EXPECT_EQ(rank.finish(), "012");
  });
}

TEST_F(Waiting, ANameThatNeverResolvesIsReportedAtTheTimeout) {
  in_own_network([&] {
    name_leader(1, "");
    EXPECT_CONTAINS(meet_as(1, 2, "leader:29400", 0.1).finish(),
                    "rank 1 can't resolve the host \"leader\" within 0.1 s");
  });
}

TEST_F(Waiting, RankZeroListensEverywhereForAnAddressThatIsNotItsOwn) {
  in_own_network([&] {
    name_leader(0, "192.0.2.1");
    for (const char* address : {"leader:29400", "192.0.2.1:29400"}) {
      Process leader = meet_as(0, 2, address);
      EXPECT_CONTAINS(notice_of(0), "check that SHARDWIRE_ADDR leads to rank 0 (pid");
      EXPECT_EQ(meet_as(1, 2, "127.0.0.1:29400").finish(), "01");
      EXPECT_EQ(leader.finish(), "01");
    }
  });
}

}  // namespace
}  // namespace sw::test
