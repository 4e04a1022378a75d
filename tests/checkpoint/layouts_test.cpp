// Checkpoints that the format allows, made by editing those that a plain save writes.
#include "checkpoint/commit.hpp"
#include "checkpoint/rank_file.hpp"
#include "checkpoint/trainee.hpp"

namespace sw::test::checkpoints {
namespace {

using checkpoint::Manifest;

Manifest read_manifest(const std::string& folder) {
  return Manifest::decode(read_file(folder + "/manifest.json"), folder);
}

// The second replica has other values here, which shows whose file a reader took each from.
TEST(CheckpointLayouts, StateOnDiskIsWrittenFirstAndKeepsTheRestAligned) {
  namespace cp = checkpoint;
  const TemporaryFolder folder;
  std::string values = "abcdefgh";
  const auto source = [&](const char* key, DType type, size_t count, cp::Source::Home home) {
    const auto read = [&values, width = size_of(type)](size_t begin, size_t some, void* out) {
      memcpy(out, values.data() + begin * width, some * width);
    };
    return cp::Source{key, {cp::element_type(type), {count}}, read, home};
  };
  const std::array sources{source("memory", DType::float64, 1, cp::Source::Home::shards),
                           source("odd", DType::bfloat16, 3, cp::Source::Home::disk),
                           source("wide", DType::float32, 1, cp::Source::Home::disk)};
  cp::RankFileWriter writer(folder.path(), "file", sources);
  writer.write_sources_on_disk();
  values = "ABCDEFGH";
  const cp::RankFile file(folder.path(), writer.finish(false), cp::kChunkBytes);
  for (const auto& [key, expected] :
       {std::pair{"memory", "ABCDEFGH"}, {"odd", "abcdef"}, {"wide", "abcd"}}) {
    const cp::Entry& entry = *file.find(key);
    EXPECT_EQ(entry.offset % entry.type.element.bytes, 0U) << key;
    std::string found;
    file.read(entry, 0, entry.type.count(), [&](size_t, size_t, const void* data) {
      found.assign(static_cast<const char*>(data), entry.type.bytes());
    });
    EXPECT_EQ(found, expected);
  }
}

TEST(CheckpointLayouts, ReplicasMayShareTheWorkOrWriteOnlyTheirExtras) {
  const TemporaryFolder folder;
  const Recipe recipe{.rule_flags = SW_RULE_WHOLE};
  const std::vector<std::string> replicas = {folder / "first", folder / "second"};
  run_ranks(2, [&](const Rank& rank) {
    for (const int replica : {0, 1}) {
      Extras extras("rank " + std::to_string(2 * replica + rank.rank));
      for (const int32_t id : {0, 1}) extras.set_tensor_data(id, std::to_string(replica));
      Trainee job(rank, recipe, replica + 1);
      ASSERT_OK(job.save(replicas[static_cast<size_t>(replica)], 0, extras.get()));
    }
  });
  const std::string& path = replicas[0];
  Manifest manifest = read_manifest(path);
  for (const checkpoint::FileRecord& file : read_manifest(replicas[1]).files) {
    write_file(path + "/" + file.name, read_file(replicas[1] + "/" + file.name));
    manifest.files.push_back(file);
  }
  checkpoint::TensorRecord& moved = manifest.tensors[1];
  ASSERT_FALSE(moved.state_ranges.empty());
  for (checkpoint::RangeRecord& range : moved.ranges) range.rank += 2;
  for (checkpoint::RangeRecord& range : moved.state_ranges) range.rank += 2;
  moved.data_rank = moved.data_rank.value_or(0) + 2;
  const checkpoint::Source extra{
      checkpoint::kExtraKey, {{}, {6}}, [](size_t, size_t, void* to) { memcpy(to, "rank 4", 6); }};
  manifest.files.push_back(
      checkpoint::RankFileWriter(path, "only extras", {&extra, 1}).finish(false));
  manifest.files.push_back(checkpoint::RankFileWriter(path, "nothing", {}).finish(false));
  write_file(path + "/manifest.json", manifest.encode());

  run_ranks(3, [&](const Rank& rank) {
    Trainee job(rank, {.rule_flags = 0}, 3);
    Extras extras;
    ASSERT_OK(job.load(path, 0, extras.get()));
    EXPECT_EQ(extras.data(), "rank " + std::to_string(rank.rank));
    for (const int32_t id : {0, 1}) {
      const Trainee source(rank, recipe, id + 1);
      EXPECT_TRUE(job.weights(id) == source.weights(id));
      EXPECT_TRUE(job.rule_state(id) == source.rule_state(id));
      EXPECT_EQ(extras.tensor_data(id), job.rule_shards(id).empty() ? "" : std::to_string(id));
    }
  });
  Extras extras;
  for (const int32_t rank : {3, 4, 5, 6}) {
    ASSERT_OK(sw_checkpoint_read_data(path.c_str(), rank, extras.get()));
    EXPECT_EQ(extras.data(), "rank " + std::to_string(rank < 5 ? rank : 0));
  }
}

TEST(CheckpointLayouts, ASliceIsNeitherLoadedAsAWholeModelNorReplaced) {
  const TemporaryFolder folder;
  const std::vector<std::string> slices = {folder / "shardwire-slice-0-of-2",
                                           folder / "shardwire-slice-1-of-2"};
  run_ranks(1, [&](const Rank& rank) {
    Trainee job(rank, {}, 1);
    for (size_t index = 0; index < slices.size(); ++index) {
      ASSERT_OK(job.save(slices[index]));
      Manifest manifest = read_manifest(slices[index]);
      manifest.slice = {index, slices.size()};
      write_file(slices[index] + "/manifest.json", manifest.encode());
    }
    const std::vector<std::string> before = listing(slices[1]);
    const std::string out = folder / "out.safetensors";
    Extras extras;
    for (const auto& [path, message] :
         {std::pair{folder.path(), "holds slices of a tensor-parallel model"},
          std::pair{slices[1], "slice 1 of a tensor-parallel model in 2 slices"}}) {
      EXPECT_FAILS(job.load(path), SW_ERROR_CHECKPOINT, message);
      EXPECT_FAILS(sw_checkpoint_read_data(path.c_str(), 0, extras.get()), SW_ERROR_CHECKPOINT,
                   message);
      EXPECT_FAILS(sw_checkpoint_export(path.c_str(), out.c_str(), SW_AUTO, nullptr, nullptr),
                   SW_ERROR_CHECKPOINT, message);
      EXPECT_FAILS(job.save(path), SW_ERROR_ARGUMENT, message);
    }
    EXPECT_EQ(listing(slices[1]), before);
    EXPECT_EQ(listing(folder.path()).size(), 2U);
  });
}

TEST(CheckpointLayouts, TheFilesOfASaveUnderWayMeanNothingToAReader) {
  const TemporaryFolder folder;
  const std::string saved = train_and_save(1, {}, folder.path());
  run_ranks(1, [&](const Rank& rank) {
    const checkpoint::Transaction under_way(folder.path());
    const std::string begun = folder / checkpoint::rank_file_name(under_way.save_id(), 0);
    write_file(begun, "half a header");
    Trainee job(rank, {}, 2);
    ASSERT_OK(job.load(folder.path()));
    EXPECT_EQ(job.snapshot(), saved);
    EXPECT_EQ(read_file(begun), "half a header");
  });
}

}  // namespace
}  // namespace sw::test::checkpoints
