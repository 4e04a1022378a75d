// Checkpoints of tensor-parallel slices, and of groups that may be undeclared ones.
#include <atomic>
#include <csignal>
#include <filesystem>
#include <set>

#include "checkpoint/file_calls.hpp"
#include "checkpoint/manifest.hpp"
#include "checkpoint/trainee.hpp"

namespace sw::test::checkpoints {
namespace {

namespace fs = std::filesystem;

const Recipe kOneTensor{.units = 1, .tensors = {{"weight", {100}, SW_FLOAT32, 0}}};

// The ranks whose number leaves the same remainder, with weights of their own.
class Group {
 public:
  Group(const Rank& rank, int count, bool declared = true, int seed = 1, Recipe recipe = kOneTensor)
      : index(rank.rank % count) {
    ok(sw_comm_split(rank.comm, index, 0, &comm_));
    if (declared) recipe.slice = {rank.comm, index};
    job.emplace(Rank{comm_, rank.rank / count, rank.size / count}, recipe, seed + 10 * index);
    job->set_rate(0.01);
  }
  Group(const Group&) = delete;
  Group& operator=(const Group&) = delete;
  ~Group() {
    job.reset();
    sw_comm_destroy(comm_);
  }
  Trainee* operator->() { return &job.value(); }

  int index;
  std::optional<Trainee> job;

 private:
  sw_comm* comm_ = nullptr;
};

std::string slice_folder(const std::string& folder, int index, int count = 2) {
  return folder + "/shardwire-slice-" + std::to_string(index) + "-of-" + std::to_string(count);
}

void save_slices(const std::string& path, int ranks = 2) {
  run_ranks(ranks, [&](const Rank& rank) { ok(Group(rank, 2)->save(path)); });
}

// Two ranks saved each slice after one step, and only slice 0 also has the save after the next.
// Weights began as 100 times the slice plus their index, and each step of SGD took 1 off.
TEST(CheckpointSlices, TheFixtureLoadsTheSaveThatBothSlicesHave) {
  run_ranks(2, [](const Rank& rank) {
    Group group(rank, 2, true, 1,
                {.algorithm = SW_SGD, .tensors = {{"weight", {2, 3}, SW_FLOAT32, 0}}});
    Extras extras;
    ASSERT_OK(group->load(FIXTURES "/slices", 0, extras.get()));
    std::array<float, 6> weights{};
    memcpy(weights.data(), group->weights(0).data(), sizeof weights);
    for (int i = 0; i < 6; ++i) EXPECT_EQ(weights[i], 100 * group.index + i - 1);
    EXPECT_EQ(group->steps(0), 1);
    EXPECT_EQ(extras.data(), "step 1 of slice " + std::to_string(group.index));
  });
}

TEST(CheckpointSlices, HaveTheFoldersAndMembersOfTheFormat) {
  const TemporaryFolder folder;
  for (int round = 0; round < 2; ++round) save_slices(folder.path(), 4);
  EXPECT_EQ(listing(folder.path()),
            (std::vector<std::string>{"shardwire-slice-0-of-2", "shardwire-slice-1-of-2"}));
  const std::string first = read_file(slice_folder(folder.path(), 0) + "/manifest.json");
  const std::string save = checkpoint::Manifest::decode(first, "").slice.value().save;
  EXPECT_EQ(save.size(), 16U);
  for (const int index : {0, 1}) {
    const std::string own = slice_folder(folder.path(), index);
    EXPECT_EQ(listing(own).size(), 3U);
    const auto manifest = checkpoint::Manifest::decode(read_file(own + "/manifest.json"), "");
    EXPECT_EQ(manifest.slice.value().index, static_cast<size_t>(index));
    EXPECT_EQ(manifest.slice.value().save, save);
    EXPECT_EQ(manifest.files.size(), 2U);
  }
}

TEST(CheckpointSlices, SaveInTheBackgroundAndFailTogether) {
  const TemporaryFolder folder;
  run_ranks(4, [&](const Rank& rank) {
    Group group(rank, 2);
    ASSERT_OK(group->save(folder.path()));
    group->train(0, 1);
    const std::string saved = group->snapshot();
    ASSERT_OK(group->save(folder.path(), SW_CHECKPOINT_BACKGROUND));
    group->train(1, 9);
    ASSERT_OK(group->wait());
    on_change = [&](char call) { return rank.rank == 1 && call == 'r' ? EIO : 0; };
    ASSERT_OK(group->save(folder.path(), SW_CHECKPOINT_BACKGROUND));
    group->train(1, 9);
    EXPECT_FAILS(group->wait(), SW_ERROR_SYSTEM, "slice-1-of-2");
    on_change = {};
    ASSERT_OK(group->load(folder.path()));
    EXPECT_EQ(group->snapshot(), saved);
  });
}

TEST(CheckpointSlices, NeverMixWithAnotherCountOrAWholeModel) {
  const TemporaryFolder folder;
  const std::string whole = folder / "whole";
  const std::string halves = folder / "halves";
  train_and_save(1, kOneTensor, whole);
  save_slices(halves);
  run_ranks(3, [&](const Rank& rank) {
    Group third(rank, 3);
    for (const auto& [path, text] : {std::pair{whole, "of a whole model"}, {halves, "-of-2"}}) {
      EXPECT_FAILS(third->load(path), SW_ERROR_CHECKPOINT, text);
      EXPECT_FAILS(third->save(path), SW_ERROR_ARGUMENT, text);
    }
    EXPECT_FAILS(third->load(folder / "absent"), SW_ERROR_CHECKPOINT, "there is no checkpoint");
    EXPECT_FAILS(third->save(folder / "thirds", rank.rank == 2 ? SW_CHECKPOINT_WEIGHTS_ONLY : 0),
                 SW_ERROR_MISMATCH, "weights only");
    EXPECT_FAILS(third->save(rank.rank == 1 ? "" : folder / "thirds"), SW_ERROR_ARGUMENT, "path");
    EXPECT_OK(third->save(folder / "thirds"));
  });
  EXPECT_EQ(listing(whole).size(), 2U);
  EXPECT_EQ(listing(halves).size(), 2U);
}

TEST(CheckpointSlices, OneThatIsSwappedForeignOrDamagedChangesNoSlice) {
  const TemporaryFolder folder;
  for (const char* name : {"swapped", "mixed", "damaged", "other"}) save_slices(folder / name);
  fs::rename(slice_folder(folder / "swapped", 0), folder / "aside");
  fs::rename(slice_folder(folder / "swapped", 1), slice_folder(folder / "swapped", 0));
  fs::rename(folder / "aside", slice_folder(folder / "swapped", 1));
  fs::remove_all(slice_folder(folder / "mixed", 1));
  fs::rename(slice_folder(folder / "other", 1), slice_folder(folder / "mixed", 1));
  const std::string damaged = slice_folder(folder / "damaged", 1);
  fs::resize_file(damaged + "/" + listing(damaged)[1], 100);
  run_ranks(4, [&](const Rank& rank) {
    Group group(rank, 2, true, 5);
    const std::string before = group->snapshot();
    EXPECT_FAILS(group->load(folder / "swapped"), SW_ERROR_CHECKPOINT, "holds slice 1 of");
    EXPECT_FAILS(group->save(folder / "swapped"), SW_ERROR_ARGUMENT, "would replace slice 1 of");
    EXPECT_FAILS(group->load(folder / "mixed"), SW_ERROR_CHECKPOINT, "from different saves");
    EXPECT_FAILS(group->load(folder / "other"), SW_ERROR_CHECKPOINT, "there is no checkpoint");
    EXPECT_FAILS(group->load(folder / "damaged"), SW_ERROR_CHECKPOINT, "slice-1-of-2");
    EXPECT_EQ(group->snapshot(), before);
    for (const char* name : {"mixed", "other", "damaged"}) {
      EXPECT_OK(group->save(folder / name));
      EXPECT_OK(group->load(folder / name));
    }
  });
}

// One rank for each slice resumes, takes a step and saves. The victim dies before its `fatal`th
// call that changes the disk, or with kAtCommit at its commit, once the other slice has made its.
constexpr size_t kAtCommit = 1000;
struct Attempt {
  int resumed_at;
  bool killed;
};

Attempt resume_and_die(const std::string& path, int victim, size_t fatal) {
  const Shared<std::atomic<int>> resumed_at;
  const Shared<std::atomic<bool>> other_committed;
  const Job launch(2);
  std::vector<Process> ranks = launch.start([&](const Rank& rank) {
    Group group(rank, 2, true, 7);
    ASSERT_OK(group->load(path));
    const auto steps = static_cast<int>(group->steps(0));
    Group unbroken(rank, 2);
    unbroken->train(0, steps);
    EXPECT_EQ(group->snapshot(), unbroken->snapshot());
    *resumed_at = steps;
    group->train(steps, steps + 1);
    // Of the renames after the rank file's write, the second is the commit.
    on_change = [&, made = size_t{0}, renames = -1](char call) mutable {
      if (renames == 2) *other_committed = true;
      if (call == 'w' && renames < 0) renames = 0;
      if (call == 'r' && renames >= 0) ++renames;
      if (rank.rank != victim) return 0;
      if (fatal == kAtCommit && renames == 2) {
        EXPECT_TRUE(eventually([&] { return other_committed->load(); }));
        raise(SIGKILL);
      }
      if (made++ == fatal) raise(SIGKILL);
      return 0;
    };
    const sw_status status = group->save(path);
    on_change = {};
    EXPECT_TRUE(status == SW_OK || failed_with(status, SW_ERROR_PEER, "exited")) << sw_last_error();
  });
  const bool killed = ranks[static_cast<size_t>(victim)].wait().signal == SIGKILL;
  ranks[static_cast<size_t>(1 - victim)].finish();
  return {*resumed_at, killed};
}

TEST(CheckpointSlices, KillsBetweenTheCommitsLeaveTheLastSaveOfAll) {
  const TemporaryFolder folder;
  save_slices(folder.path());
  for (const int victim : {0, 0, 1, 1, 0}) {
    const Attempt attempt = resume_and_die(folder.path(), victim, kAtCommit);
    EXPECT_TRUE(attempt.killed);
    EXPECT_EQ(attempt.resumed_at, 0);
    const std::string ahead = slice_folder(folder.path(), 1 - victim);
    EXPECT_NE(read_file(ahead + "/manifest.json"), read_file(ahead + "/manifest.previous.json"));
    EXPECT_EQ(listing(ahead).size(), 4U);
  }
  EXPECT_FALSE(resume_and_die(folder.path(), 0, kAtCommit + 1).killed);
  EXPECT_EQ(resume_and_die(folder.path(), 0, kAtCommit + 1).resumed_at, 1);
  for (const int index : {0, 1}) EXPECT_EQ(listing(slice_folder(folder.path(), index)).size(), 2U);
}

// Each save starts from what a kill between the commits has left, so it also undoes a commit.
TEST(CheckpointSlices, AKillAtAnyCallLeavesOneSaveOfAll) {
  const TemporaryFolder folder;
  const std::string torn = folder / "torn";
  const std::string path = folder / "attempt";
  save_slices(torn);
  resume_and_die(torn, 1, kAtCommit);
  std::set<int64_t> outcomes;
  bool killed = true;
  for (size_t fatal = 0; killed && !HasFailure(); ++fatal) {
    SCOPED_TRACE(fatal);
    fs::remove_all(path);
    fs::copy(torn, path, fs::copy_options::recursive);
    killed = resume_and_die(path, 0, fatal).killed;
    outcomes.insert(resume_and_die(path, 0, kAtCommit + 1).resumed_at);
    for (const int index : {0, 1}) EXPECT_EQ(listing(slice_folder(path, index)).size(), 2U);
  }
  EXPECT_EQ(outcomes, (std::set<int64_t>{0, 1}));
}

TEST(CheckpointSlices, NoSpaceInOneFailsAllAndLeavesOneSave) {
  const TemporaryFolder folder;
  run_ranks(2, [&](const Rank& rank) {
    Group group(rank, 2);
    ASSERT_OK(group->save(folder.path()));
    sw_status status = SW_ERROR_SYSTEM;
    for (size_t fatal = 0; status != SW_OK; ++fatal) {
      const std::string before = group->snapshot();
      const int64_t steps = group->steps(0);
      group->train(0, 1);
      const std::string after = group->snapshot();
      on_change = [&, made = size_t{0}](char call) mutable {
        return rank.rank == 1 && call != 'u' && made++ == fatal ? ENOSPC : 0;
      };
      status = group->save(folder.path());
      on_change = {};
      ASSERT_TRUE(status == SW_OK || failed_with(status, SW_ERROR_SYSTEM, "No space left"));
      ASSERT_OK(group->load(folder.path()));
      EXPECT_EQ(group->snapshot(), status == SW_OK || group->steps(0) > steps ? after : before);
      const DeviceArray<int64_t> sum(rank.comm, {group->steps(0)});
      ASSERT_OK(sw_all_reduce(sum.data(), sum.data(), 1, SW_INT64, SW_SUM, rank.comm, nullptr));
      ASSERT_EQ(sum.read()[0], 2 * group->steps(0));
    }
  });
}

TEST(CheckpointGroups, OneDoesNotReplaceWhatAnotherOfItsJobHasSaved) {
  const TemporaryFolder folder;
  // The second job resumes from the first one's folder, and its other group comes first.
  for (const int first : {0, 1}) {
    run_ranks(4, [&](const Rank& rank) {
      Group group(rank, 2, false, 1 + first);
      if (first == 1) ok(group->load(folder.path()));
      group->train(group.index, 2);
      const std::string saved = group->snapshot();
      const auto in_turn = [&](int index, const std::function<void()>& work) {
        ok(sw_barrier(rank.comm, nullptr));
        if (group.index == index) work();
      };
      in_turn(first, [&] { EXPECT_OK(group->save(folder.path())); });
      in_turn(1 - first, [&] {
        EXPECT_FAILS(group->save(folder.path()), SW_ERROR_ARGUMENT, "another group of this job");
      });
      in_turn(first, [&] {
        EXPECT_OK(group->load(folder.path()));
        EXPECT_EQ(group->snapshot(), saved);
        EXPECT_OK(group->save(folder.path()));
        EXPECT_OK(group->save(folder.path()));
      });
      // A group that loads the checkpoint takes it over.
      in_turn(1 - first, [&] {
        EXPECT_OK(group->load(folder.path()));
        EXPECT_OK(group->save(folder.path()));
      });
      ok(sw_barrier(rank.comm, nullptr));
    });
  }
  run_ranks(2, [&](const Rank& rank) {
    Group group(rank, 2, false);
    if (group.index == 1) {
      EXPECT_OK(group->save(folder.path()));
    }
    EXPECT_OK(Trainee(rank, kOneTensor, 1).save(folder.path()));
  });
}

}  // namespace
}  // namespace sw::test::checkpoints
