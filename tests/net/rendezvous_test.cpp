// Jobs that meet at an address on loopback.
#include <unistd.h>

#include <array>
#include <atomic>

#include "comm/meeting/star_bootstrap.hpp"
#include "support/ranks.hpp"

namespace sw::test {
namespace {

using net::FrameType;
using net::Link;

void sum_ranks(const Rank& self) {
  DeviceArray<int> value(self.comm, {self.rank + 1});
  ASSERT_OK(sw_all_reduce(value.data(), value.data(), 1, SW_INT32, SW_SUM, self.comm, nullptr));
  EXPECT_EQ(value.read()[0], self.size * (self.size + 1) / 2);
}

std::optional<net::Frame> next_frame(Link& link) {
  std::optional<net::Frame> frame;
  EXPECT_TRUE(eventually([&] { return (frame = link.receive()) || !link.open(); }));
  return frame;
}

class Rendezvous : public testing::Test {
 protected:
  // A socket that is bound and not listening keeps the port from others, but not from rank 0.
  void SetUp() override {
    const int yes = 1;
    setsockopt(reservation_.get(), SOL_SOCKET, SO_REUSEADDR, &yes, sizeof yes);
    const net::Address any_port = net::resolve({"127.0.0.1", 0}).front();
    ASSERT_EQ(bind(reservation_.get(), any_port.data(), any_port.size()), 0);
    place_ = net::Address::of(reservation_.get());
    address_ = place_.text();
  }

  Configure at_address(const Configure& more = {}) const {
    return [this, more](sw_comm_config& config) {
      config.address = address_.c_str();
      config.token = "the right token";
      if (more) more(config);
    };
  }

  Process join(int rank, const std::function<void(const Rank&)>& body = sum_ranks) const {
    return Process([&] { job_.run(rank, body, at_address()); });
  }

  Process fail_to_join(int rank, const Configure& change, sw_status status,
                       const std::string& text) const {
    return Process([&] {
      sw_comm_config config = job_.config(rank);
      at_address(change)(config);
      sw_comm* comm = nullptr;
      EXPECT_FAILS(sw_comm_create(&config, &comm), status, text);
      EXPECT_EQ(std::string(sw_last_error()).find("right token"), std::string::npos);
    });
  }

  // A connection that rank 0 has challenged.
  Link visit() const {
    Link link;
    EXPECT_TRUE(eventually([&] {
      link = Link::to(place_);
      return next_frame(link).has_value();
    }));
    return link;
  }

  // Joins by hand, and returns rank 0's verdict.
  net::Frame claim(Link& link, const net::Introduction& self) const {
    visit();
    link = Link::to(place_);
    const net::Responder responder(next_frame(link).value().payload, self,
                                   net::key_from_token("the right token"));
    link.send(FrameType::join, responder.join());
    return next_frame(link).value();
  }

  const Job job_{3};
  const net::Socket reservation_{socket(AF_INET, SOCK_STREAM, 0)};
  net::Address place_;
  std::string address_;
};

TEST_F(Rendezvous, RanksMayComeBeforeRankZero) {
  std::array ranks{join(2), join(1), join(0)};
  for (Process& rank : ranks) rank.finish();
}

TEST_F(Rendezvous, RefusalsLeaveTheRealJobUnharmed) {
  Process host = join(0);
  const auto refused = [&](const Configure& change, const std::string& text) {
    fail_to_join(1, change, SW_ERROR_MISMATCH, text).finish();
  };
  refused([](auto& config) { config.token = "a wrong one"; }, "token differs from rank 0's");
  refused([](auto& config) { config.job = "intruder"; }, "belongs to the job \"intruder\"");
  refused([](auto& config) { config.world_size = 2; }, "world size is 2, but rank 0's is 3");
  net::Introduction newer = net::introduce(1, 3, job_.name());
  newer.version = "9.0.0";
  Link link;
  EXPECT_CONTAINS(claim(link, newer).payload, "it runs Shardwire 9.0.0");
  fail_to_join(0, {}, SW_ERROR_SYSTEM, "choose another port").finish();

  std::array others{join(1), join(2)};
  for (Process& rank : others) rank.finish();
  host.finish();
}

TEST_F(Rendezvous, ADuplicateIsRefusedAndARankThatGoesIsNamed) {
  Process host = fail_to_join(0, {}, SW_ERROR_PEER, "rank 1 (pid " + std::to_string(getpid()));
  Link first;
  ASSERT_EQ(claim(first, net::introduce(1, 3, job_.name())).type, FrameType::welcome);
  fail_to_join(1, {}, SW_ERROR_MISMATCH, "rank 1 has already joined (pid").finish();
  first.close();
  host.finish();
}

TEST_F(Rendezvous, StrayBytesAndSilenceNeitherStopNorStallTheJob) {
  Process host = join(0);
  const std::vector<std::string> junk{
      "GET / HTTP/1.1\r\n\r\n", std::string(100000, '\xff'), "SWR\x02\xff\xff\xff\x7f",
      net::encode(FrameType::join, "too short"), net::encode(FrameType::failure, "out of turn")};
  for (const std::string& bytes : junk) {
    Link link = visit();
    send(link.interest().fd, bytes.data(), bytes.size(), MSG_NOSIGNAL);
    EXPECT_FALSE(next_frame(link)) << "rank 0 should hang up";
  }
  // More than rank 0 keeps, one of them with half a frame.
  std::vector<Link> silent(200);
  for (Link& link : silent) link = Link::to(place_);
  Link last = visit();
  send(last.interest().fd, "SWR\x02\x10", 5, MSG_NOSIGNAL);
  std::array others{join(1), join(2)};
  for (Process& rank : others) rank.finish();
  host.finish();
}

TEST_F(Rendezvous, EveryRankThatCameNamesTheOneThatDidNot) {
  const std::string text = "rank 2 did not join at " + address_;
  Process host = fail_to_join(0, {}, SW_ERROR_TIMEOUT, text);
  visit();
  const Configure hasty = [](auto& config) { config.timeout = 1; };
  fail_to_join(1, hasty, SW_ERROR_TIMEOUT, text).finish();
  host.finish();
}

TEST_F(Rendezvous, BadSettingsAndAnAbsentHostAreExplained) {
  const auto fails = [&](const Configure& change, sw_status status, const std::string& text) {
    fail_to_join(1, change, status, text).finish();
  };
  const volatile std::int32_t cancelled = 1;
  fails([](auto& config) { config.token = nullptr; }, SW_ERROR_ARGUMENT, "set SHARDWIRE_TOKEN");
  fails([](auto& config) { config.address = "no-port"; }, SW_ERROR_ARGUMENT, "must be host:port");
  fails([](auto& config) { config.timeout = 0.2; }, SW_ERROR_TIMEOUT, "could not reach rank 0");
  fails([&](auto& config) { config.cancel = &cancelled; }, SW_ERROR_ABORTED, "cancel");
}

TEST_F(Rendezvous, AnotherServiceAtTheAddressIsReported) {
  ASSERT_EQ(listen(reservation_.get(), 1), 0);
  Process rank = fail_to_join(1, {}, SW_ERROR_PEER, "is not Shardwire");
  pollfd caller{reservation_.get(), POLLIN, 0};
  ASSERT_EQ(poll(&caller, 1, static_cast<int>(deadline() * 1000)), 1);
  const net::Socket client(accept(reservation_.get(), nullptr, nullptr));
  send(client.get(), "SSH-2.0\r\n", 9, MSG_NOSIGNAL);
  rank.finish();
}

TEST_F(Rendezvous, ARunningJobRefusesLatecomersAndMakesMoreCommunicators) {
  const ScopedVariable transport("SHARDWIRE_TRANSPORT", "tcp");
  const Shared<std::atomic<int>> running;
  const Shared<std::atomic<bool>> proceed;
  const auto body = [&](const Rank& self) {
    ++*running;
    ASSERT_TRUE(eventually([&] { return proceed->load(); }));
    if (self.rank == 0) usleep(100'000);  // The others find the first communicator's port open.
    job_.run(self.rank, sum_ranks, at_address());
    sum_ranks(self);
  };
  std::vector<Process> ranks = job_.start(body, at_address());
  ASSERT_TRUE(eventually([&] { return *running == 3; }));
  fail_to_join(2, {}, SW_ERROR_MISMATCH, "rank 2 has already joined").finish();
  fail_to_join(0, {}, SW_ERROR_SYSTEM, "another job or another rank 0 has it").finish();
  *proceed = true;
  for (Process& rank : ranks) rank.finish();
}

}  // namespace
}  // namespace sw::test
