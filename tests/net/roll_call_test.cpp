// Whom a timeout names, with each rank held at a chosen point around call 3.
#include <sys/socket.h>

#include <array>
#include <deque>

#include "comm/health/liveness.hpp"
#include "support/process.hpp"
#include "support/status.hpp"

namespace sw::test {
namespace {

enum class At { second_call, between_calls, third_call, stopped, dead, left_after_third };

// The ranks that the error names once rank 0 finds call 3 overdue, as "1 3". It must have `words`.
std::string named(const std::vector<At>& places, const char* words = "not arrived at call 3") {
  const int size = static_cast<int>(places.size());
  std::vector<std::vector<net::Link>> links(size);
  links[0].resize(size);
  for (int rank = 1; rank < size; ++rank) {
    std::array<int, 2> ends{};
    require(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends.data()) == 0, "socketpair");
    links[0][rank] = net::Link(net::Socket(ends[0]));
    links[rank].emplace_back(net::Socket(ends[1]));
  }

  std::deque<Health> healths;
  std::deque<std::optional<net::Liveness>> ranks(size);
  for (int rank = 0; rank < size; ++rank) {
    const At place = places[rank];
    healths.emplace_back(Roster{rank, std::vector(size, Member::self())}, WaitLimits{.timeout = 1});
    if (place == At::dead) links[rank].clear();
    if (place == At::stopped || place == At::dead) continue;
    net::Liveness& liveness =
        ranks[rank].emplace(healths.back(), std::move(links[rank]), nullptr, std::nullopt);
    liveness.enter_call(place == At::second_call || place == At::between_calls ? 2 : 3);
    if (place == At::between_calls || place == At::left_after_third) liveness.end_call();
    if (place == At::left_after_third) ranks[rank].reset();
  }

  Signature call{};
  call.number = 3;
  std::string error;
  EXPECT_TRUE(ranks[0] && ranks[0]->report_overdue(call));
  EXPECT_TRUE(eventually([&] { return healths[0].poisoned(); }));
  try {
    healths[0].check();
  } catch (const Error& failure) {
    EXPECT_EQ(failure.status(), SW_ERROR_TIMEOUT);
    error = failure.what();
  }
  EXPECT_CONTAINS(error, words);
  std::string list;
  for (int rank = 0; rank < size; ++rank) {
    if (error.find(cat("rank ", rank, " (")) == std::string::npos) continue;
    list += cat(list.empty() ? "" : " ", rank);
  }
  return list;
}

TEST(RollCall, NamesStoppedAndBusyRanksButNotOneThatWaitsInTheCallBefore) {
  EXPECT_EQ(named({At::third_call, At::second_call, At::between_calls, At::stopped}), "2 3");
  EXPECT_EQ(named({At::second_call, At::third_call, At::third_call, At::stopped}), "3");
}

TEST(RollCall, DoesNotNameARankThatDidItsPartAndLeft) {
  EXPECT_EQ(named({At::third_call, At::left_after_third, At::stopped}), "2");
}

TEST(RollCall, DoesNotTakeADeadRankForOneThatLeft) {
  EXPECT_EQ(named({At::third_call, At::left_after_third, At::dead}), "2");
}

TEST(RollCall, BlamesTheNetworkIfEveryRankIsInACall) {
  EXPECT_EQ(named({At::third_call, At::third_call}, "moved no data"), "");
  EXPECT_EQ(named({At::third_call, At::second_call, At::second_call}, "moved no data"), "1 2");
}

}  // namespace
}  // namespace sw::test
