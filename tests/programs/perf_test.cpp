#include <unistd.h>

#include <nlohmann/json.hpp>

#include "perf/collectives/case.hpp"
#include "programs/launchers.hpp"
#include "support/status.hpp"

namespace sw::test {
namespace {

using Rows = std::vector<std::vector<std::string>>;
enum Column { kSize, kCount, kType, kOp, kRoot, kTime, kAlgbw, kBusbw, kWrong, kWrongInPlace = 12 };

// The rows of a run that found no wrong value.
Rows table(const std::string& collective, const std::string& flags,
           const std::string& launcher = "") {
  const Output output = run_built(launcher, collective + "_perf", "-n 1 -w 0 " + flags);
  EXPECT_EQ(output.code, 0) << collective << ' ' << flags << ": " << output.err;
  EXPECT_CONTAINS(output.out, "# Out of bounds values : 0 OK\n# Avg bus bandwidth    : ");
  Rows rows;
  std::istringstream lines(output.out);
  for (std::string line; std::getline(lines, line);) {
    if (line.starts_with('#')) continue;
    rows.push_back(words_of(line));
    EXPECT_EQ(rows.back().size(), 13) << line;
    EXPECT_EQ(rows.back().at(kWrong) + rows.back().at(kWrongInPlace), "00") << line;
  }
  return rows;
}

TEST(Perf, ChecksEveryTypeAndReductionInBothKindsOfBuffer) {
  for (const std::string buffers : {"-R 0", "-R 1 -m 3 -y 0", "-R 1 -z 1 -a 3"}) {
    const std::string flags = buffers + " --ranks 3 -b 100 -e 100K -f 1000 -d all";
    EXPECT_EQ(table("all_gather", flags).size(), 2 * 7);
    EXPECT_EQ(table("broadcast", flags + " -r all").size(), 2 * 7 * 3);
    EXPECT_EQ(table("all_reduce", flags + " -o all").size(), 2 * (7 * 3 + 4));
    EXPECT_EQ(table("reduce_scatter", flags + " -o all").size(), 2 * (7 * 3 + 4));
  }
}

TEST(Perf, SizeIsTheWholeBufferAndCountIsOneRanks) {
  const Rows rows = table("reduce_scatter", "--ranks 3 --minbytes 0 --maxbytes 2k --stepbytes 1K");
  ASSERT_EQ(rows.size(), 3);
  const auto shape = [&](int row) {
    return std::vector(rows[row].begin(), rows[row].begin() + kTime);
  };
  EXPECT_EQ(shape(0), words_of("0 0 float sum -1"));
  EXPECT_EQ(shape(1), words_of("1020 85 float sum -1"));
  EXPECT_EQ(table("broadcast", "-b 1K -e 1K -d half -r 1 -N 2 -g 1 -t 1").at(1).at(kCount), "512");
}

TEST(Perf, BusBandwidthFollowsNcclTests) {
  const TemporaryFolder folder;
  const std::pair<std::string, double> factors[] = {
      {"all_gather", 0.75}, {"reduce_scatter", 0.75}, {"all_reduce", 1.5}, {"broadcast", 1}};
  for (const auto& [name, factor] : factors) {
    const Output output =
        run_built("", name + "_perf", "--ranks 4 -e 64K -n 1 -c 0 -J", {folder / "out.json"});
    EXPECT_CONTAINS(output.out, "N/A");
    const auto result = nlohmann::json::parse(read_file(folder / "out.json"))["results"][0];
    const double time = result["in_place"]["time"];
    const double bus = result["in_place"]["bus_bw"];
    EXPECT_NEAR(bus * 1e3 * time / 65536, factor, 1e-3) << name;
  }
}

TEST(Perf, RefusesByNameAFlagThatDoesNotApply) {
  for (const char* flags :
       {"--ngpus 2", "--nthreads 2", "--cudagraph 1", "--root 0", "--op prod", "--op avg -d int32",
        "--datatype fp8", "--minbytes 1X", "--minbytes 2M -e 1M", "--maxbytes -1", "--iters 0",
        "--stepbytes 0", "--local_register 2", "--ranks 0", "--nccl", "--unknown"}) {
    const Output output = run_built("", "all_reduce_perf", flags);
    EXPECT_EQ(output.code, 2) << flags;
    EXPECT_CONTAINS(output.err, words_of(flags)[0]);
  }
  EXPECT_CONTAINS(run_built("", "all_gather_perf", "-o sum").err, "--op");
  EXPECT_CONTAINS(run_built("", "broadcast_perf", "-e 1K -r 2").err, "--root");
}

TEST(Perf, RunsUnderMpirun) {
  if (!is_installed(kOpenMpi)) GTEST_SKIP() << "Open MPI is not installed";
  EXPECT_EQ(table("all_gather", "-e 1K", kOpenMpi).at(0).at(kCount), "128");
}

TEST(Perf, ValueCheckFindsOneWrongByteAndStaleValues) {
  for (sw_dtype dtype = SW_FLOAT32; dtype <= SW_UINT8; ++dtype) {
    for (const auto collective : {perf::Collective::all_gather, perf::Collective::all_reduce}) {
      // One rank's output is its input.
      const perf::Case c{collective, 1, 100'000, dtype, dtype <= SW_FLOAT64 ? SW_AVG : SW_SUM};
      auto output = c.input(0, 1);
      EXPECT_EQ(c.count_wrong(output, 0, 1), 0);
      EXPECT_GT(c.count_wrong(output, 0, 2), c.count() / 2);
      output.back() ^= std::byte{0x40};
      EXPECT_EQ(c.count_wrong(output, 0, 1), 1);
    }
  }
}

TEST(Perf, ComparesWithBothMpisAndTheBareLoop) {
  if (access(BUILD_FOLDER "/bin/openmpi_round", X_OK) != 0 ||
      access(BUILD_FOLDER "/bin/mpich_round", X_OK) != 0) {
    GTEST_SKIP() << "the build lacks Open MPI or MPICH";
  }
  const std::string script = PROJECT_FOLDER "/perf/peers/compare.py";
  const Output output = run_program(
      {script, "--build", BUILD_FOLDER, "--sizes", "64K", "--rounds", "1", "--seconds", "0.001"});
  EXPECT_EQ(output.code, 0) << output.err;
  for (const char* text : {"Open MPI", "MPICH", "-R 1 / bare", "reduce_scatter | 64 KiB"}) {
    EXPECT_CONTAINS(output.out, text);
  }
}

TEST(OffloadPerf, PrintsARowForEachSizeDirectionAndRatio) {
  const Output output = run_built("", "offload_perf", "--elements 2e5 --rounds 1 --ratios 0,0.3,1");
  EXPECT_EQ(output.code, 0) << output.err;
  for (const char* row : {" 20000 ", " 200000 ", "round trip", "\n  0.30 ", "resident bytes"}) {
    EXPECT_CONTAINS(output.out, row);
  }
  EXPECT_CONTAINS(run_built("", "offload_perf", "--ratios 2").err, "--ratios");
}

}  // namespace
}  // namespace sw::test
