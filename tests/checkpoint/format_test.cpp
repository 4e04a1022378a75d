#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "checkpoint/manifest.hpp"
#include "checkpoint/rank_file.hpp"
#include "checkpoint/trainee.hpp"

namespace sw::test::checkpoints {
namespace {

const std::string kFixture = FIXTURES "/version1";
const std::string kFixture2 = FIXTURES "/version2";

template <class T>
std::string bytes_of(const std::vector<T>& values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T)};
}

std::vector<float> ramp(float first, float step, size_t count) {
  std::vector<float> values(count);
  for (size_t i = 0; i < count; ++i) values[i] = first + step * static_cast<float>(i);
  return values;
}

// The fixture was saved by two ranks after two steps of AdamW at rate 0, with betas 0.5 and 0.75
// and gradients of 2 for "embed", which has the alias "head". The other trained tensor had one
// step.
TEST(CheckpointFormat, Version1Loads) {
  const Recipe recipe{.tensors = {{"head", {10, 7}, SW_BFLOAT16, 0},
                                  {kOddName, {3}, SW_FLOAT32, 1},
                                  {"half", {}, SW_FLOAT16, 0},
                                  {"empty", {0, 4}, SW_FLOAT32, 0},
                                  {"frozen", {2}, SW_INT64, SW_FROZEN}}};
  run_ranks(3, [&](const Rank& rank) {
    Trainee job(rank, recipe, 1);
    std::vector<float> mean(2);
    std::vector<uint8_t> mask(3);
    Extras extras;
    extras.add("mean", "F32", 2, mean.data());
    extras.add("mask", "BOOL", 3, mask.data());
    ASSERT_OK(job.load(kFixture, 0, extras.get()));

    EXPECT_EQ(job.state(0, SW_STATE_MASTER), bytes_of(ramp(1, 1.0F / 1024, 70)));
    EXPECT_EQ(job.weights(0).substr(0, 2), "\x80\x3F");
    EXPECT_EQ(job.weights(0).substr(138), "\x89\x3F");
    EXPECT_EQ(job.state(0, SW_STATE_MOMENT1), bytes_of(ramp(1.5F, 0, 70)));
    EXPECT_EQ(job.state(0, SW_STATE_MOMENT2), bytes_of(ramp(1.75F, 0, 70)));
    EXPECT_EQ(job.weights(1), bytes_of(ramp(-1, 0.5F, 3)));
    EXPECT_EQ(job.weights(2), bytes_of<uint16_t>({0x4200}));
    EXPECT_EQ(job.weights(4), bytes_of<int64_t>({-1, int64_t{1} << 40}));
    EXPECT_EQ(job.steps(0), 2);
    EXPECT_EQ(job.steps(1), 1);
    sw_group_settings group;
    ASSERT_OK(sw_optimizer_get_group(job.optimizer(), 1, &group, sizeof group));
    EXPECT_EQ(group.lr, 0.1);
    EXPECT_EQ(group.beta2, 0.75);
    EXPECT_CONTAINS(job.snapshot(), "loss scale 1024");
    EXPECT_EQ(mean, ramp(rank.rank == 1 ? 1 : 0, 0.25F, 2));
    EXPECT_EQ(mask, (std::vector<uint8_t>{1, 0, 1}));
    EXPECT_CONTAINS(extras.data(), rank.rank == 1 ? R"(["rank", 1])" : R"(["rank", 0])");
  });
}

TEST(CheckpointFormat, AManifestIsWrittenWithTheMembersOfVersion2) {
  const std::string original = read_file(kFixture2 + "/manifest.json");
  const std::string written = checkpoint::Manifest::decode(original, "").encode();
  EXPECT_TRUE(checkpoint::is_sealed(written));
  // Comparing the dumps also compares the members' order, and tells 1 from 1.0.
  const auto members = [](const std::string& text) {
    auto root = nlohmann::ordered_json::parse(text);
    root.erase("checksum");
    return root.dump();
  };
  EXPECT_EQ(members(written), members(original));
}

TEST(CheckpointFormat, AManifestHasAShortLineForEachTensor) {
  auto manifest = checkpoint::Manifest::decode(read_file(kFixture + "/manifest.json"), "");
  const std::string before = manifest.encode();
  manifest.tensors.push_back(manifest.tensors.front());
  const std::string after = manifest.encode();
  EXPECT_EQ(std::ranges::count(after, '\n'), std::ranges::count(before, '\n') + 1);
  EXPECT_LT(after.size() - before.size(), 180U);
}

TEST(CheckpointFormat, AFileThatWasClosedIsStillRead) {
  const auto manifest = checkpoint::Manifest::decode(read_file(kFixture + "/manifest.json"), "");
  checkpoint::RankFile file(kFixture, manifest.files[1], manifest.chunk_bytes);
  const int open_files = descriptor_count();
  file.close();
  std::string bytes;
  file.read(*file.find("master/embed"), 1, 34, [&](size_t, size_t count, const void* values) {
    bytes.append(static_cast<const char*>(values), count * sizeof(float));
  });
  EXPECT_EQ(bytes, bytes_of(ramp(1 + 36.0F / 1024, 1.0F / 1024, 34)));
  EXPECT_EQ(descriptor_count(), open_files - 1);
}

TEST(CheckpointFormat, AnyRangeIsReadThroughABlockOfAnySize) {
  const auto manifest = checkpoint::Manifest::decode(read_file(kFixture + "/manifest.json"), "");
  const checkpoint::RankFile file(kFixture, manifest.files[0], manifest.chunk_bytes);
  for (const size_t block_bytes : {0U, 63U, 64U, 130U, 4096U}) {  // It has chunks of 64 bytes.
    std::vector<std::byte> block(block_bytes);
    for (size_t begin = 0; begin < 35; ++begin) {
      for (size_t count = 1; begin + count <= 35; ++count) {
        std::string bytes;
        const auto append = [&](size_t, size_t length, const void* values) {
          bytes.append(static_cast<const char*>(values), length * sizeof(float));
        };
        file.read(*file.find("master/embed"), begin, count, append, block);
        ASSERT_EQ(bytes, bytes_of(ramp(1 + static_cast<float>(begin) / 1024, 1.0F / 1024, count)));
      }
    }
  }
}

// A copy of the fixture to damage.
class FixtureCopy : public testing::Test {
 protected:
  explicit FixtureCopy(const std::string& fixture = kFixture)
      : original(read_file(fixture + "/manifest.json")) {
    for (const std::string& name : listing(fixture)) {
      write_file(folder / name, read_file(fixture + "/" + name));
    }
  }
  sw_status run_export(sw_dtype dtype = SW_AUTO, sw_progress_fn progress = nullptr) const {
    return sw_checkpoint_export(folder.path().c_str(), out.c_str(), dtype, progress, nullptr);
  }
  // Edits the manifest, and gives it the checksum that it would then have.
  void edit(const std::string& from, const std::string& to) const {
    std::string text = original.substr(0, original.rfind("\"checksum\""));
    ASSERT_NE(text.find(from), std::string::npos) << from;
    write_file(manifest, checkpoint::seal(text.replace(text.find(from), from.size(), to)));
  }

  const TemporaryFolder folder;
  const TemporaryFolder output;
  const std::string manifest = folder / "manifest.json";
  const std::string out = output / "model.safetensors";
  const std::string original;
};

class Fixture2Copy : public FixtureCopy {
 protected:
  Fixture2Copy() : FixtureCopy(kFixture2) {}
};

TEST_F(FixtureCopy, AManifestThatBreaksTheRulesIsRefusedWithTheCause) {
  const std::vector<std::array<std::string, 3>> cases = {
      {R"("version": 1)", R"("version": 3)", "needs a newer Shardwire"},
      {R"("version": 1)", R"("version": 0)", "reads versions 1 to 2"},
      {"adamw", "lion", "unknown algorithm \"lion\""},
      {R"("begin": 35)", R"("begin": 34)", "overlaps the range before it, in \"embed\""},
      {R"("begin": 35)", R"("begin": 36)", "leaves a gap"},
      {R"("begin": 35, "count": 35)", R"("begin": 35, "count": 34)", "cover 69 of the 70"},
      {R"("begin": 35, "count": 35)", R"("begin": 35, "count": 36)", "passes the end"},
      {R"("begin": 35)", R"("begin": -35)", "tensors[0].ranges[1].begin is not an integer"},
      {R"("rank": 1)", R"("rank": 2)", "rank is not an integer from 0 to 1"},
      {R"("rank": 1)", R"("rank": 0)", "repeats a rank"},
      {R"("name": "shardwire)", R"("name": "../shardwire)", "outside the checkpoint's folder"},
      {R"("name": "shardwire)", R"("name": "/shardwire)", "outside the checkpoint's folder"},
      {R"("name": "shardwire)", R"("name": "\u0000shardwire)", "outside the checkpoint's folder"},
      {"rank00001", "rank00000", "a second time"},
      {"[10, 7]", "[4294967296, 4294967296]", "more than 2^48 elements"},
      {"BF16", "F16", "but the manifest calls for F16 [35]"},
      {"BF16", "F4", "unknown type"},
      {R"(["head"])", R"(["mask"])", "lists \"mask\" twice"},
      {R"("group": 0)", R"("group": 3)", "a group that does not exist"},
      {R"("chunk_bytes": 64)", R"("chunk_bytes": 0)", "chunk_bytes"},
      {R"("chunk_bytes": 64)", R"("chunk_bytes": 128)", "lacks the checksums"},
      {R"("lr": 0.1)", R"("lr": 1e999)", "out of range"},
      {R"("buffers")", R"("bluffers")", "has no \"buffers\""}};
  for (const auto& [from, to, message] : cases) {
    edit(from, to);
    EXPECT_FAILS(run_export(), SW_ERROR_CHECKPOINT, message);
  }
  EXPECT_TRUE(listing(output.path()).empty());
  edit(R"("buffers")", R"("later": {"member": []}, "buffers")");
  EXPECT_OK(run_export());
}

TEST_F(Fixture2Copy, AManifestThatBreaksTheRulesIsRefusedWithTheCause) {
  std::string many = R"("states":[)";
  for (int i = 0; i < 64; ++i) many += R"({"dtype":"U8","name":")" + std::to_string(i) + "\"},";
  const std::vector<std::array<std::string, 3>> cases = {
      {R"("rule":2)", R"("rule":3)", "groups[2] has a rule that does not exist"},
      {R"("moment2")", R"("moment1")", "names \"moment1\" a second time"},
      {R"("dtype":"U8")", R"("dtype":"F4")", "states[1] has the unknown type"},
      {R"("states":[)", many, "passes the limit of 64 states"},
      {R"("begin":0,"count":45})", R"("begin":0,"count":44})", "state_ranges cover 44 of the 45"},
      {R"("data_rank":0)", R"("data_rank":2)", "data_rank is not an integer from 0 to 1"},
      {R"("table_checksum")", R"("other")", "has no \"table_checksum\""},
      {R"("table_checksum":")", R"("table_checksum":"0)", "its table of checksums fails"},
      {R"("chunk_bytes": 64)", R"("chunk_bytes": 128)", "holds \"checksums\" as U8"},
      {R"("files")", R"("slice": {"index": 2, "count": 2}, "files")", "an index past its count"}};
  for (const auto& [from, to, message] : cases) {
    edit(from, to);
    EXPECT_FAILS(run_export(), SW_ERROR_CHECKPOINT, message);
  }
  edit(R"("adamw")", R"("a later one")");
  EXPECT_OK(run_export());
}

TEST_F(FixtureCopy, ASaveReplacesAnEarlierVersion) {
  train_and_save(1, {}, folder.path());
  EXPECT_EQ(listing(folder.path()).size(), 2U);
  EXPECT_CONTAINS(read_file(manifest), R"("version": 2)");
}

TEST_F(FixtureCopy, SettingsThatTheOptimizerWouldRefuseChangeNothing) {
  run_ranks(1, [&](const Rank& rank) {
    Trainee source(rank, {}, 1);
    ASSERT_OK(source.save(folder.path()));
    std::string text = read_file(manifest);
    text.insert(text.rfind("\"lr\":") + 5, "-");
    write_file(manifest, checkpoint::seal(text.substr(0, text.rfind("\"checksum\""))));
    Trainee job(rank, {}, 2);
    const std::string before = job.snapshot();
    EXPECT_FAILS(job.load(folder.path()), SW_ERROR_CHECKPOINT, "lr");
    EXPECT_EQ(job.snapshot(), before);
  });
}

TEST_F(FixtureCopy, ASaveDoesNotReplaceANewerVersion) {
  edit(R"("version": 1)", R"("version": 3)");
  run_ranks(1, [&](const Rank& rank) {
    EXPECT_FAILS(Trainee(rank, {}, 1).save(folder.path()), SW_ERROR_ARGUMENT, "newer");
  });
  EXPECT_EQ(listing(folder.path()), listing(kFixture));
}

TEST_F(FixtureCopy, EveryTruncationAndFlippedByteOfAManifestIsRefused) {
  for (size_t at = 0; at < original.size(); ++at) {
    std::string flipped = original;
    flipped[at] = static_cast<char>(flipped[at] ^ (1 << (at % 8)));
    EXPECT_THROW(checkpoint::Manifest::decode(flipped, "flipped"), std::runtime_error) << at;
    EXPECT_THROW(checkpoint::Manifest::decode(original.substr(0, at), "cut"), std::runtime_error);
  }
  write_file(manifest, original.substr(0, original.size() / 2));
  EXPECT_FAILS(run_export(), SW_ERROR_CHECKPOINT, "manifest.json\" is truncated");
}

TEST_F(FixtureCopy, AHugeOrDeepManifestIsRefusedInBoundedMemory) {
  const auto peak_mib = [] {
    rusage usage{};
    getrusage(RUSAGE_SELF, &usage);
    return usage.ru_maxrss >> 10;
  };
  const auto before = peak_mib();
  ASSERT_EQ(truncate(manifest.c_str(), int64_t{1} << 36), 0);
  EXPECT_FAILS(run_export(), SW_ERROR_CHECKPOINT, "above the limit of 64");
  write_file(manifest, std::string(1'000'000, '['));
  EXPECT_FAILS(run_export(), SW_ERROR_CHECKPOINT, "nested deeper than the limit");
  std::string wide = "{},";
  while (wide.size() < 8'000'000) wide += wide;
  write_file(manifest, checkpoint::seal("{\"tensors\": [" + wide + "{}], "));
  EXPECT_FAILS(run_export(), SW_ERROR_CHECKPOINT, "values");
  EXPECT_LT(peak_mib() - before, 300);  // Its tree alone would take more.

  ASSERT_EQ(unlink(manifest.c_str()), 0);
  ASSERT_EQ(mkfifo(manifest.c_str(), 0600), 0);
  EXPECT_FAILS(run_export(), SW_ERROR_CHECKPOINT, "not a regular file");
}

TEST_F(FixtureCopy, AnExportHasEveryNameAndUsesMasterWeights) {
  ASSERT_OK(run_export(SW_FLOAT32));
  const std::string file = read_file(out);
  uint64_t length = 0;
  std::memcpy(&length, file.data(), sizeof length);
  const auto header = checkpoint::Header::decode(file.substr(0, 8 + length), file.size(), "out");
  std::map<std::string, std::string> values;
  for (const checkpoint::Entry& entry : header.entries) {
    values[entry.key] = file.substr(8 + length + entry.offset, entry.type.bytes());
  }
  const std::string master = bytes_of(ramp(1, 1.0F / 1024, 70));
  const std::map<std::string, std::string> wanted = {
      {"embed", master},
      {"head", master},
      {kOddName, bytes_of(ramp(-1, 0.5F, 3))},
      {"half", bytes_of<float>({3})},
      {"empty", ""},
      {"frozen", bytes_of<int64_t>({-1, int64_t{1} << 40})},
      {"mean", bytes_of<float>({0, 0.25F})},
      {"mask", bytes_of<uint8_t>({1, 0, 1})}};
  EXPECT_EQ(values, wanted);
}

TEST_F(FixtureCopy, AnExportThatFailsLeavesWhatWasThere) {
  write_file(out, "earlier");
  const auto stop_at_the_end = [](void*, int64_t done, int64_t total) -> int32_t {
    return done == total ? 1 : 0;
  };
  EXPECT_FAILS(run_export(SW_AUTO, stop_at_the_end), SW_ERROR_CALLBACK, "progress");
  EXPECT_FAILS(run_export(SW_INT32), SW_ERROR_ARGUMENT, "floating-point");
  for (const std::string& target : {manifest, folder / listing(kFixture)[1], output.path()}) {
    EXPECT_FAILS(
        sw_checkpoint_export(folder.path().c_str(), target.c_str(), SW_AUTO, nullptr, nullptr),
        SW_ERROR_ARGUMENT, "can't export to");
  }
  const std::string victim = folder / listing(kFixture)[2];
  std::string bytes = read_file(victim);
  bytes[bytes.find("\x89\x3F")] ^= 1;
  write_file(victim, bytes);
  EXPECT_FAILS(run_export(), SW_ERROR_CHECKPOINT, "\"weights/embed\" fails its checksum");
  EXPECT_EQ(read_file(out), "earlier");
  EXPECT_EQ(listing(output.path()).size(), 1U);
}

}  // namespace
}  // namespace sw::test::checkpoints
