#include "base/trace.hpp"

#include <sys/resource.h>

#include <csignal>
#include <nlohmann/json.hpp>

#include "support/ranks.hpp"

namespace sw::test {
namespace {

using nlohmann::json;

class Trace : public testing::Test {
 protected:
  json events(int rank) const { return json::parse(read_file(trace::file_name(path_, rank))); }

  const TemporaryFolder folder_;
  const std::string path_ = folder_ / "run.json";
  const ScopedVariable variable_{"SHARDWIRE_TRACE", path_.c_str()};
};

TEST_F(Trace, FilesAreNamedForTheirRank) {
  EXPECT_EQ(trace::file_name("a/run.json", 3), "a/run.rank3.json");
  EXPECT_EQ(trace::file_name("run", 0), "run.rank0.json");
  EXPECT_EQ(trace::file_name("a/", 12), "a/rank12.json");
  const ScopedVariable off("SHARDWIRE_TRACE", nullptr);
  EXPECT_EQ(trace::open(0), nullptr);
}

TEST_F(Trace, IsWholeAfterAKillWhateverTheNames) {
  Process([] {
    const trace::Track track(trace::open(5), "a \"stream\"");
    track.span("copy", "back\\slash\n\xff", 1'000'000, 3'500'007);
    Process([&] { track.begin("copy", "from a forked child"); }).finish();
    track.begin("collective", std::string(100'000, 'x'));
    raise(SIGKILL);
  }).wait();
  const json all = events(5);
  ASSERT_EQ(all.size(), 4);
  EXPECT_EQ(all[1]["args"]["name"], "a \"stream\"");
  EXPECT_EQ(all[2]["name"], "back\\slash\n\uFFFD");
  EXPECT_EQ(all[2]["dur"], 2500.007);
  EXPECT_EQ(all[3]["ph"], "B");
  EXPECT_EQ(all[3]["tid"], all[1]["tid"]);
}

TEST_F(Trace, StaysWholeWhenTheDiskFills) {
  Process([] {
    signal(SIGXFSZ, SIG_IGN);
    rlimit limit{};
    getrlimit(RLIMIT_FSIZE, &limit);
    const rlimit small{4096, limit.rlim_max};
    setrlimit(RLIMIT_FSIZE, &small);
    const auto timeline = trace::open(0);
    for (int i = 0; i < 1000; ++i) const trace::ThreadRange range(timeline.get(), "wait", "stream");
    setrlimit(RLIMIT_FSIZE, &limit);
  }).finish();
  EXPECT_GT(events(0).size(), 10);
}

TEST_F(Trace, EachRankRecordsItsCalls) {
  run_ranks(2, [](const Rank& self) {
    DeviceArray<float> values(self.comm, {1, 2, 3});
    ASSERT_OK(
        sw_all_reduce(values.data(), values.data(), 3, SW_FLOAT32, SW_SUM, self.comm, nullptr));
    EXPECT_EQ(values.read()[2], 6);
  });
  for (int rank = 0; rank < 2; ++rank) {
    std::string names;
    for (const json& event : events(rank)) {
      EXPECT_EQ(event["pid"], rank);
      names += event.value("name", "") + "\n";
    }
    EXPECT_CONTAINS(names, "all_reduce(3 x float32");
  }
}

TEST_F(Trace, APathThatCannotBeWrittenFailsCreation) {
  const ScopedVariable path("SHARDWIRE_TRACE", (folder_ / "absent/run").c_str());
  Process([] {
    const Job job(1);
    const sw_comm_config config = job.config(0);
    sw_comm* comm = nullptr;
    EXPECT_FAILS(sw_comm_create(&config, &comm), SW_ERROR_SYSTEM, "absent/run.rank0.json");
  }).finish();
}

}  // namespace
}  // namespace sw::test
