#include <unistd.h>

#include <nlohmann/json.hpp>
#include <regex>

#include "perf/collectives/values.hpp"
#include "programs/launchers.hpp"
#include "support/status.hpp"

namespace sw::test {
namespace {

using Rows = std::vector<std::vector<std::string>>;
enum Column { kSize, kCount, kType, kOp, kRoot, kTime, kAlgbw, kBusbw, kWrong, kWrongInPlace = 12 };

// What nccl-tests does for each, at 4 ranks where that matters.
struct Program {
  std::string name;
  bool reduces;
  bool has_root;
  bool in_place;
  int parts;
  double bus_factor;
};
const Program kPrograms[] = {
    {"all_gather", false, false, true, 4, 0.75}, {"reduce_scatter", true, false, true, 4, 0.75},
    {"all_reduce", true, false, true, 1, 1.5},   {"broadcast", false, true, true, 1, 1},
    {"reduce", true, true, true, 1, 1},          {"gather", false, true, true, 4, 0.75},
    {"scatter", false, true, true, 4, 0.75},     {"alltoall", false, false, false, 4, 0.75},
    {"alltoallv", false, false, false, 4, 0.75}, {"sendrecv", false, false, false, 1, 1}};

// The rows of a run that found no wrong value.
Rows rows_of(const Output& output) {
  EXPECT_EQ(output.code, 0) << output.err;
  EXPECT_CONTAINS(output.out, "# Out of bounds values : 0 OK\n# Avg bus bandwidth    : ");
  const bool in_place = output.out.find("# Never in place") == std::string::npos;
  Rows rows;
  std::istringstream lines(output.out);
  for (std::string line; std::getline(lines, line);) {
    if (line.starts_with('#')) continue;
    rows.push_back(words_of(line));
    EXPECT_EQ(rows.back().size(), 13) << line;
    EXPECT_EQ(rows.back().at(kWrong), "0") << line;
    EXPECT_EQ(rows.back().at(kWrongInPlace), in_place ? "0" : "N/A") << line;
  }
  return rows;
}

Rows table(const std::string& collective, const std::string& flags,
           const std::string& launcher = "") {
  SCOPED_TRACE(collective + ' ' + flags);
  return rows_of(run_built(launcher, collective + "_perf", "-n 1 -w 0 " + flags));
}

struct Reported {
  Output output;
  nlohmann::json json;
};

// `variables` are "NAME=value".
Reported run_with_json(const std::string& collective, const std::string& flags,
                       const std::vector<std::string>& variables = {}) {
  const TemporaryFolder folder;
  std::vector<std::string> command = words_of("-n 1 -w 0 " + flags + " -J");
  command.insert(command.begin(), BUILD_FOLDER "/bin/" + collective + "_perf");
  command.push_back(folder / "out.json");
  const Output output = run_program(command, variables);
  return {output, nlohmann::json::parse(read_file(folder / "out.json"))};
}

TEST(Perf, ChecksEveryTypeReductionAndRootInBothKindsOfBuffer) {
  for (const std::string buffers : {"-R 0 --ranks 3", "-R 1 -m 3 -y 0 -z 2 --ranks 2"}) {
    for (const Program& program : kPrograms) {
      // Ten types have four reductions, and four of them an average. Two more only move.
      const int kinds = program.reduces ? 10 * 4 + 4 : 12;
      const int roots = program.has_root ? buffers.back() - '0' : 1;
      const Rows rows =
          table(program.name, buffers + " -b 100 -e 100K -f 1000 -d all -o all -r all");
      EXPECT_EQ(rows.size(), 2 * kinds * roots) << program.name;
    }
  }
}

TEST(Perf, RunsOnOneRankAndWithEmptyBuffers) {
  for (const Program& program : kPrograms) {
    EXPECT_EQ(table(program.name, "--ranks 1 -b 0 -e 8 -i 8").size(), 2);
    EXPECT_EQ(table(program.name, "--ranks 5 -b 0 -e 40 -i 20 -R 1 -z 1 -a 3").size(), 3);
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

TEST(Perf, EveryProgramRunsUnderAScriptForNcclTests) {
  const std::string harmless =
      "-g 1 -t 1 -T 0 -o prod -r 3 -p 1 -G 0 -C 0 -S 0 -M 0 --memory 0 -x 0 -D 0 -V 16 -u 0 -I 0";
  for (const Program& program : kPrograms) {
    SCOPED_TRACE(program.name);
    const auto [output, json] = run_with_json(program.name, harmless + " --ranks 4 -e 64K");
    const auto row = rows_of(output).at(0);
    EXPECT_EQ(std::vector(row.begin(), row.begin() + kTime),
              (std::vector<std::string>{"65536", std::to_string(16384 / program.parts), "float",
                                        program.reduces ? "prod" : "none",
                                        program.has_root ? "3" : "-1"}));
    EXPECT_CONTAINS(output.out, "# Collective test concluded: " + program.name + "_perf\n");
    const auto& result = json.at("results").at(0).at("in_place");
    EXPECT_EQ(result.at("nwrong").is_null(), !program.in_place);
    EXPECT_NEAR(result.at("bus_bw").get<double>() * 1e3 * result.at("time").get<double>() / 65536,
                program.bus_factor, 1e-3);
  }
  EXPECT_EQ(table("all_gather", "-e 1K -o avg -d int32 -r 9").size(), 1);
  EXPECT_EQ(table("gather", "-e 1K -o mulsum -d f8e5m2 -r -1").size(), 2);
}

TEST(Perf, HeaderAndJsonHaveTheShapeOfNcclTests) {
  const auto [output, json] =
      run_with_json("all_reduce", "-b 8 -e 20 -f 2 -c 0",
                    {"NCCL_QUOTED=\"\n\xff", "SHARDWIRE_TOKEN=not-for-others"});
  EXPECT_CONTAINS(output.out,
                  "\n# nThread 1 nGpus 1 minBytes 8 maxBytes 20 step: 2(factor) warmup iters: 0 "
                  "iters: 1 agg iters: 1 validation: 0 graph: 0\n#\n# Using devices\n#  Rank  0 ");
  EXPECT_TRUE(std::regex_search(
      output.out,
      std::regex(R"(\n#  Rank  1 Group  0 Pid +\d+ on +\S+ device  0 \[\S+\] host\n)")));
  EXPECT_CONTAINS(output.out, "N/A");

  using Json = nlohmann::json;
  EXPECT_EQ(json.at("out_of_bounds"), Json({{"count", 0}, {"okay", "true"}}));
  EXPECT_EQ(json.at("average_bus_bandwidth").at("okay"), "unchecked");
  EXPECT_GT(json.at("average_bus_bandwidth").at("bandwidth"), 0);
  EXPECT_EQ(json.at("args").at(1), "-n");
  EXPECT_CONTAINS(json.at("env").dump(), "NCCL_QUOTED=");
  EXPECT_EQ(json.dump().find("not-for-others"), std::string::npos);
  EXPECT_EQ(json.at("config").at("maximum_bytes"), 20);
  EXPECT_EQ(json.at("config").at("step_factor"), 2);
  EXPECT_EQ(json.at("config").at("devices").at(1).at("rank"), 1);
  EXPECT_EQ(json.at("results").at(1).at("size"), 16);
  EXPECT_EQ(json.at("results").at(1).at("backend"), "shardwire");
  for (const char* key : {"collective", "version", "ranks", "transport", "library_buffers",
                          "start_time", "end_time", "errors"}) {
    EXPECT_TRUE(json.contains(key)) << key;
  }
}

TEST(Perf, TooLittleBandwidthFailsTheRun) {
  for (const bool enough : {true, false}) {
    const auto [output, json] = run_with_json(
        "all_gather", "-e 1K", {enough ? "NCCL_TESTS_MIN_BW=1e-12" : "NCCL_TESTS_MIN_BW=1e12"});
    EXPECT_EQ(output.code, enough ? 0 : 1);
    EXPECT_CONTAINS(output.out, enough ? " OK\n#\n" : " FAILED\n#\n");
    EXPECT_EQ(json.at("average_bus_bandwidth").at("okay"), enough ? "true" : "false");
  }
}

TEST(Perf, SplitsTheRanksIntoGroups) {
  const std::pair<std::vector<std::string>, std::vector<int>> splits[] = {
      {{"NCCL_TESTS_SPLIT_MASK=0x0"}, {0, 0, 0, 0, 0}},
      {{"NCCL_TESTS_SPLIT_MASK=a", "NCCL_TESTS_SPLIT=MOD 2"}, {0, 0, 2, 2, 0}},
      {{"NCCL_TESTS_SPLIT_MASK=", "NCCL_TESTS_SPLIT=mod 2"}, {0, 1, 0, 1, 0}},
      {{"NCCL_TESTS_SPLIT=/3"}, {0, 0, 0, 1, 1}},
      {{"NCCL_TESTS_SPLIT=AND 0x4"}, {0, 0, 0, 0, 4}},
      {{"NCCL_TESTS_SPLIT=| 0b1"}, {1, 1, 3, 3, 5}}};
  for (const auto& [variables, groups] : splits) {
    SCOPED_TRACE(variables.back());
    const auto [output, json] = run_with_json("gather", "--ranks 5 -e 240 -r all", variables);
    std::vector<int> found;
    for (const auto& device : json.at("config").at("devices")) found.push_back(device.at("group"));
    EXPECT_EQ(found, groups);
    const auto ranks = std::count(groups.begin(), groups.end(), groups[0]);
    EXPECT_EQ(rows_of(output).at(0).at(kCount), std::to_string(60 / ranks));
  }
}

TEST(Perf, RefusesByNameAVariableThatMakesNoSense) {
  for (const std::string variable :
       {"NCCL_TESTS_SPLIT=MOD 0", "NCCL_TESTS_SPLIT=XOR 1", "NCCL_TESTS_SPLIT=DIV",
        "NCCL_TESTS_SPLIT_MASK=0xZ", "NCCL_TESTS_MIN_BW=fast", "NCCL_TESTS_DEVICE=-1"}) {
    const Output output = run_program({BUILD_FOLDER "/bin/reduce_perf"}, {variable});
    EXPECT_EQ(output.code, 2) << variable;
    EXPECT_CONTAINS(output.err, variable.substr(0, variable.find('=')) + ": ");
  }
}

TEST(Perf, RefusesByNameAFlagThatDoesNotApply) {
  for (const char* flags : {"--ngpus 2",
                            "--nthreads 2",
                            "--cudagraph 1",
                            "--op mulsum",
                            "--datatype f8e4m3",
                            "--unalign 1",
                            "--cta_policy 1",
                            "--device_implementation 1",
                            "--per_iter_timing 1",
                            "--report_cputime 1",
                            "--timeout -1",
                            "--op avg -d int32",
                            "--datatype fp8",
                            "--minbytes 1X",
                            "--minbytes 2M -e 1M",
                            "--maxbytes -1",
                            "--iters 0",
                            "--stepbytes 0",
                            "--local_register 2",
                            "--ranks 0",
                            "--nccl",
                            "--unknown"}) {
    const Output output = run_built("", "all_reduce_perf", flags);
    EXPECT_EQ(output.code, 2) << flags;
    EXPECT_CONTAINS(output.err, words_of(flags)[0]);
  }
  EXPECT_CONTAINS(run_built("", "broadcast_perf", "-e 1K -r 2").err, "--root");
}

TEST(Perf, RunsUnderMpirun) {
  if (!is_installed(kOpenMpi)) GTEST_SKIP() << "Open MPI is not installed";
  EXPECT_EQ(table("all_gather", "-e 1K", kOpenMpi).at(0).at(kCount), "128");
}

TEST(Perf, ValueCheckFindsOneWrongByteAndStaleValues) {
  for (sw_dtype dtype = SW_FLOAT32; dtype <= SW_UINT64; ++dtype) {
    for (const sw_op op : {SW_SUM, SW_AVG, SW_PROD}) {
      const bool reduces = perf::can_reduce(op, dtype);
      // One rank's output is its input.
      const perf::Case c{reduces ? perf::Collective::reduce : perf::Collective::alltoallv, 1,
                         20'000 * perf::kTypeBytes[dtype], dtype, op};
      const auto pattern = perf::input_pattern(c, 0, 1);
      std::vector<std::byte> output(c.bytes());
      for (std::size_t i = 0; i < output.size(); ++i) output[i] = pattern[i % pattern.size()];
      EXPECT_EQ(perf::count_wrong(c, output, 0, 1), 0);
      EXPECT_GT(perf::count_wrong(c, output, 0, 2), c.count() / 2);
      output.back() ^= std::byte{0x40};
      EXPECT_EQ(perf::count_wrong(c, output, 0, 1), 1);
    }
  }
}

TEST(Perf, UnevenPartsHaveAnEmptyOneAndFitTheirBuffers) {
  constexpr auto kUneven = perf::Collective::alltoallv;
  for (int ranks = 2; ranks <= 17; ++ranks) {
    for (const sw_dtype dtype : {SW_UINT8, SW_FLOAT64}) {
      const perf::Case c{kUneven, ranks, 100'003, dtype};
      const perf::Call call = c.call(1, nullptr, nullptr);
      EXPECT_EQ(call.send_counts.at(1), 0);
      EXPECT_NE(call.send_counts, call.recv_counts);
      for (int rank = 0; rank < ranks; ++rank) {
        EXPECT_EQ(c.send_bytes(rank), c.bytes());
        EXPECT_LE(c.recv_bytes(rank), perf::room_for(kUneven, ranks, c.wanted_bytes));
      }
    }
  }
}

// Each contender's values are checked, so MPI is also a reference for what the binaries expect.
TEST(Perf, ComparesEveryCallWithTheMpisAndTheBareLoop) {
  if (access(BUILD_FOLDER "/bin/openmpi_round", X_OK) != 0 ||
      access(BUILD_FOLDER "/bin/mpich_round", X_OK) != 0) {
    GTEST_SKIP() << "the build lacks Open MPI or MPICH";
  }
  const auto compare = [](const std::string& flags) {
    std::vector<std::string> command = words_of("--sizes 9004 --rounds 1 --seconds 1e-4 " + flags);
    command.insert(command.begin(),
                   {PROJECT_FOLDER "/perf/peers/compare.py", "--build", BUILD_FOLDER});
    const Output output = run_program(command);
    EXPECT_EQ(output.code, 0) << output.err;
    return output.out;
  };
  const std::string all = compare("--mpi openmpi --ranks 3 --fresh");
  for (const Program& program : kPrograms) EXPECT_CONTAINS(all, ' ' + program.name + " | 9004 B");
  for (const char* text : {" send | 9004 B", "best MPI / -R 0", "-R 1 / bare"}) {
    EXPECT_CONTAINS(all, text);
  }
  const std::string some = compare("--collectives all_to_all_v -R 1");
  for (const char* text : {"Open MPI / -R 1", "MPICH / -R 1"}) EXPECT_CONTAINS(some, text);
}

TEST(OffloadPerf, PrintsARowForEachSizeDirectionAndRatio) {
  const Output output = run_built("", "offload_perf", "--elements 2e5 --rounds 1 --ratios 0,0.3,1");
  EXPECT_EQ(output.code, 0) << output.err;
  for (const char* row : {" 20000 ", " 200000 ", "round trip", "\n  0.30 ", "resident bytes"}) {
    EXPECT_CONTAINS(output.out, row);
  }
  EXPECT_CONTAINS(run_built("", "offload_perf", "--elements 2e5 --rounds 1 --tables disk").out,
                  "step/slower");
  EXPECT_CONTAINS(run_built("", "offload_perf", "--ratios 2").err, "--ratios");
}

}  // namespace
}  // namespace sw::test
