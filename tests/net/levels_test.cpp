// Jobs with several ranks on each of several machines. Most of these ranks only pose as machines.
#include <bit>
#include <csignal>
#include <map>
#include <numeric>

#include "api/boundary.hpp"
#include "comm/transports/shm/links.hpp"
#include "net/fixtures.hpp"
#include "support/ranks.hpp"

namespace sw::test {
namespace {

class Levels : public OnHost {
  const ScopedVariable transport_{"SHARDWIRE_TRANSPORT", "tcp"};
};

// A rank for each letter, which names its machine.
void run_on_machines(const std::string& letters, const std::function<void(const Rank&)>& body) {
  SCOPED_TRACE(letters);
  const ScopedVariable machines("SHARDWIRE_TEST_MACHINES", letters.c_str());
  run_ranks(static_cast<int>(letters.size()), body);
}

void submit(const Rank& self, const Collective& collective) {
  Communicator& comm = *self.comm->comm;
  comm.submit({&collective, 1}, comm.device().default_stream());
}

std::int64_t crossed(const Rank& self) { return counter_of(self.comm, "bytes_between_machines"); }

// A bfloat16 of either sign, from so wide a range that even fp64 sums depend on their order.
std::uint16_t term_bits(int rank, std::size_t index) {
  const std::uint64_t mixed = (index * 16 + rank + 1) * 0x9E3779B97F4A7C15;
  const std::uint64_t bits = (mixed ^ mixed >> 29U) * 0xBF58476D1CE4E5B9 >> 48U;
  const std::uint64_t exponents = index % 2 == 0 ? 0x0FFF : 0x1FFF;
  return static_cast<std::uint16_t>((bits & (0x8000 | exponents)) + 0x3000);
}

float widened(std::uint16_t bits) { return std::bit_cast<float>(std::uint32_t{bits} << 16U); }

std::uint16_t rounded(float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  return static_cast<std::uint16_t>((bits + 0x7FFF + (bits >> 16U & 1U)) >> 16U);
}

// Ranks whose terms are summed first, and then the next such ranks.
using Brackets = std::vector<std::vector<int>>;

template <class Float>
Float bracketed_sum(const Brackets& brackets, std::size_t index) {
  Float total = 0;
  for (const std::vector<int>& ranks : brackets) {
    Float partial = 0;
    for (const int rank : ranks) partial += widened(term_bits(rank, index));
    total += partial;
  }
  return total;
}

template <class T, class Make>
std::vector<T> tabulate(std::size_t count, const Make& make) {
  std::vector<T> values(count);
  for (std::size_t i = 0; i < count; ++i) values[i] = make(i);
  return values;
}

// Every reduction of `count` elements in the team of these ranks, which include this one.
void expect_sums(const Rank& self, const Brackets& brackets, std::size_t count,
                 const TeamsPtr& teams = {}) {
  SCOPED_TRACE(cat(count, " elements"));
  using Kind = CollectiveKind;
  const int size = teams ? teams->size() : self.size;
  const int place = teams ? teams->place_of(self.rank) : self.rank;
  const auto ranks = static_cast<float>(size);
  const auto run = [&](Collective collective) {
    collective.teams = teams;
    submit(self, collective);
  };
  const auto mine = tabulate<std::uint16_t>(count, [&](auto i) { return term_bits(self.rank, i); });
  const auto sums =
      tabulate<float>(count, [&](auto i) { return bracketed_sum<float>(brackets, i); });

  const auto floats = tabulate<float>(count, [&](auto i) { return widened(mine[i]); });
  const DeviceArray<float> shared(self.comm, floats);
  run({Kind::all_reduce, shared.data(), shared.data(), count, DType::float32});
  EXPECT_TRUE(shared.read() == sums);

  std::vector<std::uint16_t> halves(count);
  run({Kind::reduce, mine.data(), halves.data(), count, DType::bfloat16, ReduceOp::avg, size - 1});
  const auto mean = [&](auto i) { return place == size - 1 ? rounded(sums[i] / ranks) : 0; };
  EXPECT_TRUE(halves == tabulate<std::uint16_t>(count, mean));

  const std::size_t each = count / size;
  std::vector<float> shard(each, 3);
  run({Kind::reduce_scatter, mine.data(), shard.data(), each, DType::bfloat16, ReduceOp::avg, 0,
       true, true});
  EXPECT_TRUE(shard ==
              tabulate<float>(each, [&](auto i) { return 3 + sums[place * each + i] / ranks; }));

  std::vector<double> doubles(floats.begin(), floats.end());
  run({Kind::all_reduce, doubles.data(), doubles.data(), count, DType::float64, ReduceOp::avg});
  EXPECT_TRUE(doubles == tabulate<double>(count, [&](auto i) {
                return bracketed_sum<double>(brackets, i) / size;
              }));
}

// Few enough elements to travel with the signatures, and enough to use every slot more than once.
constexpr std::size_t kFewTerms = 1001;
constexpr std::size_t kManyTerms = 1'060'007;

// To save time, larger jobs get less than a chunk.
std::array<std::size_t, 2> counts_for(const Rank& self) {
  return {kFewTerms, self.size <= 4 ? kManyTerms : 50 * kFewTerms};
}

TEST_F(Levels, SumInRankOrderOnAnyMachines) {
  for (const std::string letters : {"abab", "aabcc"}) {
    run_on_machines(letters, [](const Rank& self) {
      Brackets all{std::vector<int>(self.size)};
      std::iota(all[0].begin(), all[0].end(), 0);
      for (const std::size_t count : counts_for(self)) expect_sums(self, all, count);
    });
  }
}

TEST_F(Levels, SumEachMachineFirstIfAskedAndRoundOnce) {
  const ScopedVariable order("SHARDWIRE_SUM_ORDER", "machine");
  const std::map<std::string, Brackets> layouts{
      {"aba", {{0, 2}, {1}}}, {"aabb", {{0, 1}, {2, 3}}}, {"cabbab", {{0}, {1, 4}, {2, 3, 5}}}};
  for (const auto& layout : layouts) {
    run_on_machines(layout.first, [&](const Rank& self) {
      for (const auto count : counts_for(self)) expect_sums(self, layout.second, count);
    });
  }
}

TEST_F(Levels, TeamsMayLieOnOneMachineOrSeveral) {
  const ScopedVariable order("SHARDWIRE_SUM_ORDER", "machine");
  run_on_machines("aaaabb", [](const Rank& self) {
    const auto teams = std::make_shared<const Teams>(std::vector{2, 0, 1, 5, 3, 4}, 3);
    const Brackets brackets = self.rank < 3 ? Brackets{{2, 0, 1}} : Brackets{{5, 4}, {3}};
    for (const std::size_t count : {kFewTerms, 50 * kFewTerms}) {
      const std::int64_t before = crossed(self);
      expect_sums(self, brackets, count, teams);
      // Only signatures leave a team's machine.
      EXPECT_LT(self.rank < 3 ? crossed(self) - before : 0, 4096);
    }
  });
}

TEST_F(Levels, RanksMustAgreeOnTheOrderOfSums) {
  const Job job(2);
  const auto join = [&](int rank) {
    return Process([&] {
      const ScopedVariable order("SHARDWIRE_SUM_ORDER", rank == 1 ? "machine" : "rank");
      const sw_comm_config config = job.config(rank);
      sw_comm* comm = nullptr;
      EXPECT_FAILS(sw_comm_create(&config, &comm), SW_ERROR_MISMATCH,
                   "SHARDWIRE_SUM_ORDER=machine");
    });
  };
  for (Process& rank : std::array{join(0), join(1)}) rank.finish();
}

TEST_F(Levels, AMessageWithinAMachineUsesNoNetwork) {
  run_on_machines("aab", [](const Rank& self) {
    if (self.rank == 2) return;
    const auto numbers = tabulate<int>(kManyTerms, [](auto i) { return static_cast<int>(i); });
    const DeviceArray<int> shared(self.comm, numbers);
    for (const int* source : {numbers.data(), static_cast<const int*>(shared.data())}) {
      std::vector<int> got(kManyTerms);
      ok(self.rank == 0 ? sw_send(source, kManyTerms, SW_INT32, 1, self.comm, nullptr)
                        : sw_recv(got.data(), kManyTerms, SW_INT32, 0, self.comm, nullptr));
      EXPECT_TRUE(self.rank == 0 || got == numbers);
    }
    EXPECT_EQ(counter_of(self.comm, "connections"), 0);
  });
}

TEST_F(Levels, ANeighbourThatDiesIsNamedAfterRankZeroHasLeft) {
  const ScopedVariable machines("SHARDWIRE_TEST_MACHINES", "abb");
  std::vector<Process> ranks = Job(3).start([](const Rank& self) {
    ASSERT_OK(sw_barrier(self.comm, nullptr));
    if (self.rank == 2) pause();
    if (self.rank == 0) return;
    float value = 0;
    EXPECT_FAILS(sw_recv(&value, 1, SW_FLOAT32, 2, self.comm, nullptr), SW_ERROR_PEER,
                 "rank 2 (pid");
  });
  ranks[0].finish();
  ranks[2].signal(SIGKILL);
  ranks[1].finish();
}

// Links between the ranks of a communicator, which also lets them meet.
struct LinkedRank final : Bootstrap {
  explicit LinkedRank(const Rank& self)
      : comm(*self.comm->comm),
        health({self.rank, std::vector(self.size, Member::self())}, {.timeout = deadline()}),
        links({settings, health, comm.device()}, *this) {}

  void all_gather(const void* mine, void* all, std::size_t bytes) override {
    comm.host_all_gather(mine, all, bytes, {"links"});
  }

  Communicator& comm;
  Settings settings;
  Health health;
  shm::Links links;
};

TEST_F(Levels, ALinkDeliversNeitherTooMuchNorWhatAFailedSenderMayHaveOverwritten) {
  static constexpr std::size_t kLent = 100'000;
  run_ranks(2, [](const Rank& self) {
    LinkedRank rank(self);
    const Buffer memory = rank.links.allocate(kLent);
    std::fill_n(memory.data(), kLent, std::byte(self.rank));
    net::Transfer copied{1 - self.rank, net::Phase::message, self.rank == 1};
    net::Transfer lent{1 - self.rank, net::Phase::chunk, self.rank == 1};
    rank.links.start(copied, memory.data(), self.rank == 0 ? 101 : 100);
    rank.links.start(lent, memory.data(), kLent);
    if (self.rank == 0) {
      EXPECT_TRUE(rank.links.progress());
      EXPECT_TRUE(rank.links.ended(copied));
      EXPECT_FALSE(rank.links.ended(lent));
      EXPECT_FALSE(rank.links.gone(1));
      rank.links.close();
    }
    ASSERT_OK(sw_barrier(self.comm, nullptr));
    if (self.rank == 0) return;
    EXPECT_FALSE(rank.links.progress());
    EXPECT_TRUE(rank.links.gone(0));
    EXPECT_EQ(std::count(memory.data(), memory.data() + kLent, std::byte{1}), kLent);
  });
}

// What the two hosts send in one call, in quarters of its whole buffer.
struct Crossing {
  CollectiveKind kind;
  std::array<int, 2> quarters;
};

void expect_crossings(const std::array<int, 4>& host_of, const std::vector<Crossing>& crossings) {
  constexpr std::size_t kQuarter = std::size_t{1} << 20U;
  constexpr double kSmall = 0.02 * kQuarter;  // Signatures and acknowledgements.
  const TwoHosts hosts;
  const Job job(4);
  const auto body = [&](const Rank& self) {
    const std::vector<std::byte> send(4 * kQuarter);
    std::vector<std::byte> recv(send.size());
    const int host = host_of.at(self.rank);
    // What this rank's host has sent, by its cable's count and by its ranks' counters.
    const auto sent_so_far = [&] {
      ok(sw_barrier(self.comm, nullptr));
      std::array<std::int64_t, 2> counted{};
      counted.at(host) = crossed(self);
      const std::int64_t on_cable = hosts.bytes_sent(host);
      ok(sw_all_reduce(&counted, &counted, 2, SW_INT64, SW_SUM, self.comm, nullptr));
      return std::pair<double, double>(on_cable, counted.at(host));
    };
    for (const auto& [kind, quarters] : crossings) {
      SCOPED_TRACE(pattern_of(kind).name);
      const bool parts = pattern_of(kind).has(Pattern::kGathers | Pattern::kScatters);
      const auto before = sent_so_far();
      submit(self, {kind, send.data(), recv.data(), (parts ? 1 : 4) * kQuarter / sizeof(float)});
      const auto after = sent_so_far();
      const double least = 1.0 * kQuarter * quarters.at(host);
      EXPECT_GE(after.first - before.first, least);
      EXPECT_LE(after.first - before.first, std::max(1.1 * least, 5 * kSmall));
      EXPECT_NEAR(after.second - before.second, least, kSmall);
    }
  };
  std::vector<Process> ranks;
  for (int rank = 0; rank < 4; ++rank) {
    ranks.emplace_back([&] {
      hosts.connect_to_leader(host_of.at(rank));
      job.run(rank, body, [](sw_comm_config& config) {
        config.address = "10.77.0.1:29400";
        config.token = "token";
      });
    });
  }
  for (Process& rank : ranks) rank.finish();
}

TEST_F(Levels, TheCableCarriesEachByteOnce) {
  if (const std::string why = TwoHosts::obstacle(); !why.empty()) GTEST_SKIP() << why;
  using Kind = CollectiveKind;
  expect_crossings({0, 0, 1, 1}, {{Kind::all_gather, {2, 2}},
                                  {Kind::gather, {0, 2}},
                                  {Kind::scatter, {2, 0}},
                                  {Kind::broadcast, {4, 0}},
                                  {Kind::all_to_all, {4, 4}},
                                  {Kind::reduce_scatter, {4, 4}},
                                  {Kind::all_reduce, {6, 6}},
                                  {Kind::reduce, {4, 6}}});
  const ScopedVariable order("SHARDWIRE_SUM_ORDER", "machine");
  expect_crossings({0, 1, 0, 1}, {{Kind::all_gather, {2, 2}},
                                  {Kind::broadcast, {4, 0}},
                                  {Kind::reduce_scatter, {2, 2}},
                                  {Kind::all_reduce, {4, 4}},
                                  {Kind::reduce, {0, 4}}});
}

}  // namespace
}  // namespace sw::test
