#include <sys/resource.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <barrier>
#include <cstring>
#include <thread>

#include "api/boundary.hpp"
#include "comm/meeting/star_bootstrap.hpp"
#include "support/ranks.hpp"

namespace sw::test {
namespace {

void expect_sum_of_ones(sw_comm* comm, int size) {
  int32_t value = 1;
  EXPECT_OK(sw_all_reduce(&value, &value, 1, SW_INT32, SW_SUM, comm, nullptr));
  EXPECT_EQ(value, size);
}

TEST(Rendezvous, WorksFromTheEnvironmentForSeveralCommunicatorsAndTwoJobsAtOnce) {
  const Job names(1);
  std::vector<Process> ranks;
  for (const int size : {2, 3}) {
    for (int rank = 0; rank < size; ++rank) {
      const ScopedVariable run("TORCHELASTIC_RUN_ID", cat(names.name(), "-", size).c_str());
      const ScopedVariable rank_variable("RANK", cat(rank).c_str());
      const ScopedVariable size_variable("WORLD_SIZE", cat(size).c_str());
      ranks.emplace_back([size] {
        std::array<sw_comm*, 4> comms{};
        for (sw_comm*& comm : comms) ASSERT_OK(sw_comm_create(nullptr, &comm));
        for (sw_comm* comm : comms) expect_sum_of_ones(comm, size);
        for (sw_comm* comm : comms) sw_comm_destroy(comm);
      });
    }
  }
  for (Process& rank : ranks) rank.finish();
}

// The outcome of joining, as text.
Process try_joining(const Job& job, int rank, const Configure& configure = {}) {
  return Process([&] {
    try {
      job.run(
          rank, [](const Rank& self) { expect_sum_of_ones(self.comm, self.size); }, configure);
      Process::reply("joined");
    } catch (const std::exception& error) {
      Process::reply(error.what());
    }
  });
}

// As a rank that another process has started.
Process try_joining_from_elsewhere(const Job& job, int rank) {
  return Process([&] { Process::reply(try_joining(job, rank).finish()); });
}

// Returns once rank 0 listens.
void expect_other_token_is_refused(const Job& job) {
  EXPECT_CONTAINS(try_joining(job, 1, [](auto& config) { config.token = "other"; }).finish(),
                  "its token differs");
}

TEST(Rendezvous, TurnsAwayAnotherJobOfTheSameNameAndGoesOn) {
  const Job job(2);
  Process first = try_joining(job, 0);
  expect_other_token_is_refused(job);
  EXPECT_CONTAINS(try_joining(job, 1, [](auto& config) { config.world_size = 3; }).finish(),
                  "its world size is 3, but rank 0's is 2");
  EXPECT_CONTAINS(try_joining_from_elsewhere(job, 0).finish(), "another rank 0 is starting");
  EXPECT_CONTAINS(try_joining_from_elsewhere(job, 1).finish(), "two jobs have this name");

  const net::Address address = net::local_address_of(job.name());
  net::Introduction newer = net::introduce(1, 2, job.name());
  newer.version = "9.0.0";
  EXPECT_FAILS(api::guard([&] {
                 net::connect_to_leader({{address}, {deadline()}}, newer, net::key_from_token(""));
               }),
               SW_ERROR_MISMATCH, "it runs Shardwire 9.0.0");

  const net::Link silent = net::Link::to(address);
  const net::Link noisy = net::Link::to(address);
  ASSERT_TRUE(silent.open() && noisy.open());
  const std::string garbage(100, 'x');
  send(noisy.interest().fd, garbage.data(), garbage.size(), MSG_NOSIGNAL);

  EXPECT_EQ(try_joining(job, 1).finish(), "joined");
  EXPECT_EQ(first.finish(), "joined");
}

TEST(Rendezvous, PrefersTheSiblingOfRankZeroWhenARankComesTwice) {
  const Job job(3);
  Process stranger = try_joining_from_elsewhere(job, 1);
  Process first = try_joining(job, 0);
  Process second = try_joining(job, 1);
  EXPECT_CONTAINS(stranger.finish(), "two jobs have this name");
  EXPECT_EQ(try_joining(job, 2).finish(), "joined");
  EXPECT_EQ(first.finish(), "joined");
  EXPECT_EQ(second.finish(), "joined");
}

TEST(Rendezvous, NeedsNoCommonParentWhenNothingCompetes) {
  const Job job(2);
  Process first = try_joining(job, 0);
  EXPECT_EQ(try_joining_from_elsewhere(job, 1).finish(), "joined");
  EXPECT_EQ(first.finish(), "joined");
}

TEST(Rendezvous, StopsWhenOneProcessStartsRankZeroTwice) {
  const Job job(2);
  Process first = try_joining(job, 0);
  expect_other_token_is_refused(job);
  EXPECT_CONTAINS(try_joining(job, 0).finish(), "another rank 0 is starting");
  EXPECT_CONTAINS(first.finish(), "rank 0 joined the job");
}

TEST(Rendezvous, StopsWhenARankComesTwice) {
  const Job job(3);
  std::array ranks{try_joining(job, 0), try_joining(job, 1), try_joining(job, 1)};
  for (Process& rank : ranks) EXPECT_CONTAINS(rank.finish(), "rank 1 joined the job");
}

TEST(Rendezvous, NamesTheRanksThatNeverCame) {
  const Job job(4);
  Process second = try_joining(job, 2);
  Process first = try_joining(job, 0, [](auto& config) { config.timeout = 1.5; });
  const Job other(2);
  EXPECT_CONTAINS(try_joining(other, 1, [](auto& config) { config.timeout = 0.1; }).finish(),
                  "could not reach rank 0 within 0.1 s (the socket of the job \"" + other.name());
  const std::string text = "rank 1, rank 3 did not join at the socket of the job \"" + job.name();
  EXPECT_CONTAINS(first.finish(), text);
  EXPECT_CONTAINS(second.finish(), text);
}

TEST(Rendezvous, EndsAtTheShortestTimeout) {
  const Job job(3);
  Process first = try_joining(job, 0);
  expect_other_token_is_refused(job);
  const std::string text =
      cat("rank 2 did not join at the socket of the job \"", job.name(), "\" within 0.5 s");
  EXPECT_CONTAINS(try_joining(job, 1, [](auto& config) { config.timeout = 0.5; }).finish(), text);
  EXPECT_CONTAINS(first.finish(), text);
}

bool has_caller(const net::Socket& listener) {
  pollfd caller{listener.get(), POLLIN, 0};
  return poll(&caller, 1, static_cast<int>(deadline() * 1000)) == 1;
}

TEST(Rendezvous, NamesARankZeroThatGoesBeforeItHasAnswered) {
  const Job job(2);
  Process second = try_joining(job, 1);
  EXPECT_TRUE(has_caller(net::listen_at(net::local_address_of(job.name()))));
  EXPECT_CONTAINS(second.finish(), "rank 0 exited or gave up");
}

TEST(Rendezvous, SaysWhenRankZeroHasTooFewDescriptors) {
#ifdef __SANITIZE_ADDRESS__
  GTEST_SKIP() << "the sanitizer's check of a virtual call needs descriptors of its own";
#endif
  const Job job(64);
  Process first = try_joining(job, 0, [](auto&) {
    const auto few = static_cast<rlim_t>(descriptor_count()) + 8;
    const rlimit limit{few, few};
    ASSERT_EQ(setrlimit(RLIMIT_NOFILE, &limit), 0);
  });
  expect_other_token_is_refused(job);
  std::vector<net::Link> links(32);
  for (net::Link& link : links) link = net::Link::to(net::local_address_of(job.name()));
  EXPECT_CONTAINS(first.finish(), "no file descriptors left for 64 ranks");
}

// Runs `work` as the user nobody.
template <class Work>
auto as_another_user(const Work& work) {
  EXPECT_EQ(seteuid(65534), 0);
  auto result = work();
  EXPECT_EQ(seteuid(0), 0);
  return result;
}

TEST(Rendezvous, JoinsNoOtherUser) {
  if (geteuid() != 0 || seteuid(65534) != 0) GTEST_SKIP() << "this test can't change its user";
  ASSERT_EQ(seteuid(0), 0);
  const Job job(2);
  const net::Address address = net::local_address_of(job.name());
  {
    const net::Socket listener = as_another_user([&] { return net::listen_at(address); });
    for (const int rank : {0, 1}) {
      EXPECT_CONTAINS(try_joining(job, rank).finish(), "another user holds this job's socket");
    }
  }
  Process first = try_joining(job, 0);
  expect_other_token_is_refused(job);
  net::Socket caller(socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0));
  ASSERT_EQ(as_another_user([&] { return connect(caller.get(), address.data(), address.size()); }),
            0);
  net::Link link(std::move(caller));
  EXPECT_TRUE(eventually([&] { return link.receive() || !link.open(); }));
  EXPECT_FALSE(link.open()) << "rank 0 should hang up without a challenge";
  EXPECT_EQ(try_joining(job, 1).finish(), "joined");
  EXPECT_EQ(first.finish(), "joined");
}

// The error, as text, of a rank of two that meets the other and then runs `body`.
Process meet_and(const Job& job, int rank, const std::function<void(Bootstrap&)>& body,
                 const WaitLimits& limits = {deadline() / 2}) {
  return Process([&] {
    const JobOptions options{rank, 2, job.name(), "", "", limits};
    EXPECT_NE(api::guard([&] { body(*meet_on_this_machine(options)); }), SW_OK);
    Process::reply(sw_last_error());
  });
}

void gather_bytes(Bootstrap& bootstrap, std::size_t bytes) {
  std::string all(2 * bytes, '\0');
  bootstrap.all_gather(std::string(bytes, 'x').data(), all.data(), bytes);
}

TEST(Rendezvous, NamesARankThatIsAtAnotherStep) {
  const Job job(2);
  std::array ranks{meet_and(job, 0, [](Bootstrap& bootstrap) { gather_bytes(bootstrap, 4); }),
                   meet_and(job, 1, [](Bootstrap& bootstrap) { gather_bytes(bootstrap, 8); })};
  for (Process& rank : ranks) EXPECT_CONTAINS(rank.finish(), "rank 1 is at another step");
}

TEST(Rendezvous, TellsRankZeroWhyARankGaveUp) {
  const Job job(2);
  std::int32_t cancel = 0;
  const Shared<std::atomic<bool>> proceed;
  Process first = meet_and(job, 0, [&](Bootstrap& bootstrap) {
    ASSERT_TRUE(eventually([&] { return proceed->load(); }));
    gather_bytes(bootstrap, 4);
  });
  const auto give_up = [&](Bootstrap& bootstrap) {
    cancel = 1;
    gather_bytes(bootstrap, 4);
  };
  EXPECT_CONTAINS(meet_and(job, 1, give_up, {deadline(), &cancel}).finish(), "cancelled");
  *proceed = true;
  EXPECT_CONTAINS(first.finish(), "rank 1: cancelled by the caller");
}

TEST(Rendezvous, NamesARankThatDoesNotTakeALargeAnswer) {
  constexpr std::size_t kBytes = std::size_t{4} << 20;
  const Job job(2);
  Process first =
      meet_and(job, 0, [](Bootstrap& bootstrap) { gather_bytes(bootstrap, kBytes); }, {1.5});
  net::Link link = net::connect_to_leader({{net::local_address_of(job.name())}, {deadline()}},
                                          net::introduce(1, 2, job.name()), net::key_from_token(""))
                       .link;
  link.send(net::FrameType::gather, std::string(kBytes, 'x'));
  while (!link.flush()) std::this_thread::yield();  // Rank 0's timeout ends this at the latest.
  const std::string error = first.finish();
  EXPECT_CONTAINS(error, cat("rank 1 (pid ", getpid()));
  EXPECT_CONTAINS(error, "did not answer within 1.5 s");
}

TEST(Rendezvous, GivesEveryRankTheErrorOfOneThatCannotStart) {
  const Job job(2);
  Process first = try_joining(job, 0);
  const ScopedVariable transport("SHARDWIRE_TRANSPORT", "nccl");
  EXPECT_CONTAINS(try_joining(job, 1).finish(), "rank 1: SHARDWIRE_TRANSPORT is nccl");
  EXPECT_CONTAINS(first.finish(), "rank 1: SHARDWIRE_TRANSPORT is nccl");
}

// An allgather among three threads.
struct ThreadRank {
  int rank;
  std::array<const void*, 3>* parts;
  std::barrier<>* barrier;

  static int32_t all_gather(void* user, const void* mine, void* all, int64_t bytes) {
    const ThreadRank& caller = *static_cast<ThreadRank*>(user);
    caller.parts->at(caller.rank) = mine;
    caller.barrier->arrive_and_wait();
    for (int rank = 0; rank < 3; ++rank) {
      std::memcpy(static_cast<char*>(all) + rank * bytes, caller.parts->at(rank), bytes);
    }
    caller.barrier->arrive_and_wait();
    return 0;
  }
};

TEST(Callback, JoinsRanksThatAreThreadsAndShareNoName) {
  Process([] {
    std::array<const void*, 3> parts{};
    std::barrier<> barrier(3);
    std::array<std::jthread, 3> threads;
    for (int rank = 0; rank < 3; ++rank) {
      threads.at(rank) = std::jthread([&, rank] {
        ThreadRank caller{rank, &parts, &barrier};
        Job(3).run(
            rank, [](const Rank& self) { expect_sum_of_ones(self.comm, 3); },
            [&](sw_comm_config& config) {
              config.allgather = ThreadRank::all_gather;
              config.allgather_user = &caller;
            });
      });
    }
  }).finish();
}

TEST(Callback, ThatFailsIsReported) {
  const Job job(2);
  sw_comm_config config = job.config(0);
  config.allgather = [](void*, const void*, void*, int64_t) { return 42; };
  sw_comm* comm = nullptr;
  EXPECT_FAILS(sw_comm_create(&config, &comm), SW_ERROR_CALLBACK, "returned 42");
}

}  // namespace
}  // namespace sw::test
