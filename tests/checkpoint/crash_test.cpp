// The linker routes the library's file calls through this file, which can fail, record or die in
// any one of them.
#include <fcntl.h>
#include <sched.h>
#include <sys/file.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <csignal>
#include <filesystem>

#include "checkpoint/file_calls.hpp"
#include "checkpoint/trainee.hpp"

namespace {

std::atomic<int64_t> bytes_read{0};
std::atomic<int64_t> read_limit{INT64_MAX};
bool appends_only = false;

bool fails(char call) {
  const int error = on_change ? on_change(call) : 0;
  if (error != 0) errno = error;
  return error != 0;
}

bool is_folder(int file) {
  struct stat status {};
  return fstat(file, &status) == 0 && S_ISDIR(status.st_mode);
}

}  // namespace

extern "C" {
decltype(pread) __real_pread;
decltype(pwrite) __real_pwrite;
decltype(fsync) __real_fsync;
decltype(close) __real_close;
decltype(linkat) __real_linkat;
decltype(rename) __real_rename;
decltype(unlink) __real_unlink;

ssize_t __wrap_pread(int file, void* data, size_t bytes, off_t offset) {
  if (refuses_direct_io && (fcntl(file, F_GETFL) & O_DIRECT) != 0) return -1;
  if ((bytes_read += static_cast<int64_t>(bytes)) > read_limit) {
    errno = EIO;
    return -1;
  }
  return __real_pread(file, data, bytes, offset);
}
ssize_t __wrap_pwrite(int file, const void* data, size_t bytes, off_t offset) {
  struct stat status {};
  if (appends_only && fstat(file, &status) == 0 && offset != status.st_size) {
    errno = EINVAL;
    return -1;
  }
  return fails('w') ? -1 : __real_pwrite(file, data, bytes, offset);
}
int __wrap_fsync(int file) { return fails(is_folder(file) ? 'F' : 's') ? -1 : __real_fsync(file); }
int __wrap_close(int file) {
  struct stat status {};
  const bool written = (fcntl(file, F_GETFL) & O_ACCMODE) == O_WRONLY &&
                       fstat(file, &status) == 0 && S_ISREG(status.st_mode);
  const bool failed = written && fails('c');
  const int error = errno;
  const int result = __real_close(file);
  if (failed) errno = error;
  return failed ? -1 : result;
}
int __wrap_linkat(int from_folder, const char* from, int to_folder, const char* to, int flags) {
  return fails('l') ? -1 : __real_linkat(from_folder, from, to_folder, to, flags);
}
int __wrap_rename(const char* from, const char* to) {
  return fails('r') ? -1 : __real_rename(from, to);
}
int __wrap_unlink(const char* path) { return fails('u') ? -1 : __real_unlink(path); }
}

namespace sw::test::checkpoints {
namespace {

const Recipe kRecipe{.units = 1, .tensors = {{"weight", {1000}, SW_FLOAT32, 0}}};

// The calls of a rank that saves over a checkpoint of two ranks, when nothing goes wrong.
std::vector<std::string> record_calls(const std::string& path) {
  train_and_save(2, kRecipe, path);
  return collect_ranks(2, [&](const Rank& rank) {
    Trainee job(rank, kRecipe, 1);
    std::string calls;
    on_change = [&](char call) {
      calls += call;
      return 0;
    };
    ok(job.save(path));
    on_change = {};
    return calls;
  });
}

TEST(CheckpointCrash, EverythingIsSyncedBeforeItIsReliedOn) {
  const TemporaryFolder folder;
  const std::vector<std::string> calls = record_calls(folder.path());
  // Rank 0 syncs the folder before it removes what an unfinished save left. A header, three
  // entries and their checksums are written, synced and closed. Then rank 0 writes the manifest,
  // syncs the folder and the manifest, closes and renames it, syncs the folder, and only then
  // removes the old files and its lock.
  EXPECT_EQ(calls[1], "wwwwwsc");
  const bool has_unnamed_files = calls[0].find('l') != std::string::npos;
  EXPECT_EQ(calls[0], has_unnamed_files ? "FwwwwwscwFslscrFuuu" : "FwwwwwscwFscrFuuu");
}

// Training goes on between the start of a background save and its end.
sw_status save_and_train(Trainee& job, const std::string& path, int32_t flags) {
  const sw_status begun = job.save(path, flags);
  if (begun != SW_OK || flags == 0) return begun;
  try {
    job.train(0, 2);
  } catch (const std::exception&) {
    // A rank has died, which the wait reports too.
  }
  return job.wait();
}

// Each round resumes from what the last one left, takes a step, and is killed while it saves.
void kill_at_every_call(int32_t flags) {
  const TemporaryFolder folder;
  const std::vector<std::string> calls = record_calls(folder.path());
  int steps = 0;
  const auto resume = [&](Trainee& job) {
    ASSERT_OK(job.load(folder.path()));
    ASSERT_EQ(job.steps(0), steps);
  };
  for (const int victim : {0, 1}) {
    const std::string& sequence = calls[static_cast<size_t>(victim)];
    for (size_t fatal = 0; fatal < sequence.size(); ++fatal) {
      SCOPED_TRACE("rank " + std::to_string(victim) + " after " + sequence.substr(0, fatal));
      const Job launch(2);
      std::vector<Process> ranks = launch.start([&](const Rank& rank) {
        Trainee job(rank, kRecipe, 2);
        resume(job);
        job.train(steps, steps + 1);
        on_change = [&, made = size_t{0}](char call) mutable {
          if (made == 1 && call == 'u') return 0;  // It removes what the last round left.
          if (rank.rank == victim && made == fatal) raise(SIGKILL);
          ++made;
          return 0;
        };
        EXPECT_FAILS(save_and_train(job, folder.path(), flags), SW_ERROR_PEER,
                     "rank " + std::to_string(victim));
        on_change = {};
      });
      ASSERT_EQ(ranks[static_cast<size_t>(victim)].wait().signal, SIGKILL);
      ranks[static_cast<size_t>(1 - victim)].finish();
      if (fatal > sequence.find('r')) ++steps;
      EXPECT_LE(listing(folder.path()).size(), 7U) << "unfinished saves pile up";
    }
  }
  ASSERT_GT(steps, 1);
  run_ranks(2, [&](const Rank& rank) {
    Trainee resumed(rank, kRecipe, 2);
    resume(resumed);
    Trainee unbroken(rank, kRecipe, 1);
    unbroken.train(0, steps);
    EXPECT_EQ(resumed.snapshot(), unbroken.snapshot());
    EXPECT_OK(resumed.save(folder.path()));
  });
  EXPECT_EQ(listing(folder.path()).size(), 3U);
}

TEST(CheckpointCrash, AKillAtAnyCallLeavesTheLastWholeSave) { kill_at_every_call(0); }

TEST(CheckpointCrash, AKillAtAnyCallOfABackgroundSaveLeavesTheLastWholeSave) {
  kill_at_every_call(SW_CHECKPOINT_BACKGROUND);
}

void fail_at_every_call(int32_t flags) {
  const TemporaryFolder folder;
  const std::vector<std::string> calls = record_calls(folder.path());
  run_ranks(2, [&](const Rank& rank) {
    Trainee job(rank, kRecipe, 1);
    for (const int victim : {1, 0}) {
      const std::string& sequence = calls[static_cast<size_t>(victim)];
      for (size_t fatal = 0; fatal < std::min(sequence.size(), sequence.find('u')); ++fatal) {
        const std::string before = job.snapshot();
        job.train(0, 1);
        const std::string after = job.snapshot();
        on_change = [&, made = size_t{0}](char) mutable {
          return rank.rank == victim && made++ == fatal ? ENOSPC : 0;
        };
        EXPECT_FAILS(save_and_train(job, folder.path(), flags), SW_ERROR_SYSTEM,
                     "No space left on device");
        on_change = {};
        const bool renamed = fatal > sequence.find('r');
        ASSERT_OK(job.load(folder.path()));
        EXPECT_EQ(job.snapshot(), renamed ? after : before);
        EXPECT_EQ(listing(folder.path()).size(), renamed ? 5U : 3U);
      }
    }
  });
}

TEST(CheckpointCrash, NoSpaceAtAnyCallFailsEveryRankAndLeavesTheLastWholeSave) {
  fail_at_every_call(0);
}

TEST(CheckpointCrash, NoSpaceAtAnyCallOfABackgroundSaveLeavesTheLastWholeSave) {
  fail_at_every_call(SW_CHECKPOINT_BACKGROUND);
}

TEST(CheckpointCrash, AFailureThatNobodyWaitsForSparesTheStepsAndStopsTheNextSave) {
  const TemporaryFolder folder;
  run_ranks(2, [&](const Rank& rank) {
    Trainee job(rank, kRecipe, 1);
    on_change = [&](char call) { return rank.rank == 1 && call == 'c' ? EDQUOT : 0; };
    ASSERT_OK(job.save(folder.path(), SW_CHECKPOINT_BACKGROUND));
    job.train(0, 5);
    EXPECT_FAILS(job.save(folder.path()), SW_ERROR_SYSTEM, "the background save to");
    on_change = {};
    EXPECT_TRUE(listing(folder.path()).empty());
    Trainee unbroken(rank, kRecipe, 1);
    unbroken.train(0, 5);
    EXPECT_EQ(job.snapshot(), unbroken.snapshot());
    EXPECT_OK(job.wait());
  });
}

TEST(CheckpointCrash, StepsAndForksGoOnWhileTheDiskStalls) {
  const TemporaryFolder folder;
  run_ranks(2, [&](const Rank& rank) {
    Trainee job(rank, kRecipe, 1);
    const std::string saved = job.snapshot();
    std::atomic<bool> stalled{false};
    std::atomic<bool> released{false};
    on_change = [&](char call) {
      if (call != 'w') return 0;
      stalled = true;
      EXPECT_TRUE(eventually([&] { return released.load(); }));
      return 0;
    };
    ASSERT_OK(job.save(folder.path(), SW_CHECKPOINT_BACKGROUND));
    job.train(0, 3);
    ASSERT_TRUE(eventually([&] { return stalled.load(); }));
    Process child([&] {
      for (const auto& open : std::filesystem::directory_iterator("/proc/self/fd")) {
        std::error_code closed;
        if (read_symlink(open, closed).string().starts_with(folder.path())) _exit(1);
      }
      _exit(0);
    });
    EXPECT_EQ(child.wait().code, 0) << "a child has the save's files open";
    if (rank.rank == 0) released = true;
    EXPECT_FALSE(job.saved());
    released = true;
    ASSERT_OK(job.load(folder.path()));
    on_change = {};
    EXPECT_EQ(job.snapshot(), saved);
  });
}

TEST(CheckpointCrash, ARankThatIsStillWritingHearsOfADeath) {
  const TemporaryFolder folder;
  const Job launch(2);
  std::vector<Process> ranks = launch.start([&](const Rank& rank) {
    Trainee job(rank, {.units = 1, .tensors = {{"weight", {2'000'000}, SW_FLOAT32, 0}}}, 1);
    int writes = 0;
    on_change = [&](char call) {
      if (rank.rank == 1) raise(SIGKILL);
      if (call != 'w') return 0;
      ++writes;
      usleep(200'000);  // A slow disk, with 49 writes to go.
      return 0;
    };
    EXPECT_FAILS(job.save(folder.path()), SW_ERROR_PEER, "rank 1");
    on_change = {};
    EXPECT_LT(writes, 40);
  });
  EXPECT_EQ(ranks[1].wait().signal, SIGKILL);
  ranks[0].finish();
}

TEST(CheckpointCrash, ARealFileSystemFills) {
  const TemporaryFolder folder;
  Process([&] {
    if (unshare(CLONE_NEWNS) != 0 || mount("", "/", nullptr, MS_REC | MS_PRIVATE, nullptr) != 0 ||
        mount("tmpfs", folder.path().c_str(), "tmpfs", 0, "size=1m") != 0) {
      GTEST_SKIP() << "mounting a small file system of its own needs CAP_SYS_ADMIN";
    }
    const Recipe recipe{.units = 1, .tensors = {{"weight", {50'000}, SW_FLOAT32, 0}}};
    const std::string saved = train_and_save(2, recipe, folder.path());
    run_ranks(2, [&](const Rank& rank) {
      Trainee job(rank, recipe, 2);
      EXPECT_FAILS(job.save(folder.path()), SW_ERROR_SYSTEM, "No space left on device");
      EXPECT_FAILS(save_and_train(job, folder.path(), SW_CHECKPOINT_BACKGROUND), SW_ERROR_SYSTEM,
                   "No space left on device");
      ASSERT_OK(job.load(folder.path()));
      EXPECT_EQ(job.snapshot(), saved);
      EXPECT_OK(job.save(folder.path(), SW_CHECKPOINT_WEIGHTS_ONLY));  // The space is back.
    });
  }).finish();
}

TEST(CheckpointCrash, ASecondJobCantSaveToAFolderInUse) {
  const TemporaryFolder folder;
  // Of a job on another machine, only the lock of the file may show.
  write_file(folder / ".shardwire-lock", "");
  for (const std::string& locked : {folder.path(), folder / ".shardwire-lock"}) {
    const int other_job = open(locked.c_str(), O_RDONLY);
    ASSERT_EQ(flock(other_job, LOCK_EX), 0);
    run_ranks(2, [&](const Rank& rank) {
      EXPECT_FAILS(Trainee(rank, kRecipe, 1).save(folder.path()), SW_ERROR_STATE, "another job");
    });
    close(other_job);
    EXPECT_EQ(listing(folder.path()).size(), 1U);
  }
}

TEST(CheckpointWrites, AMountMayLackFolderSyncsButMustRename) {
  const TemporaryFolder folder;
  run_ranks(1, [&](const Rank& rank) {
    Trainee job(rank, kRecipe, 1);
    on_change = [](char call) { return call == 'F' ? EINVAL : 0; };
    EXPECT_OK(job.save(folder.path()));
    on_change = [](char call) { return call == 'r' ? ENOSYS : 0; };
    EXPECT_FAILS(job.save(folder.path()), SW_ERROR_SYSTEM, "can't rename files");
    on_change = {};
    EXPECT_OK(job.load(folder.path()));
  });
}

TEST(CheckpointWrites, AnExportThatFailsAtItsCloseLeavesTheOldFile) {
  const TemporaryFolder folder;
  train_and_save(1, kRecipe, folder / "saved");
  const std::string file = folder / "model.safetensors";
  write_file(file, "old");
  on_change = [](char call) { return call == 'c' ? EIO : 0; };
  EXPECT_FAILS(
      sw_checkpoint_export((folder / "saved").c_str(), file.c_str(), SW_AUTO, nullptr, nullptr),
      SW_ERROR_SYSTEM, "can't close");
  on_change = {};
  EXPECT_EQ(read_file(file), "old");
  EXPECT_EQ(listing(folder.path()).size(), 2U);
}

TEST(CheckpointWrites, AProgramThatExitsOrDestroysItsHandlesFinishesItsSave) {
  for (const std::string ending : {"exit", "optimizer", "communicator"}) {
    const TemporaryFolder folder;
    const Job launch(2);
    std::vector<Process> ranks = launch.start([&](const Rank& rank) {
      Rank own = rank;
      ok(sw_comm_split(rank.comm, 0, 0, &own.comm));
      std::optional<Trainee> job(std::in_place, own, kRecipe, 1);
      ok(job->save(folder.path(), SW_CHECKPOINT_BACKGROUND));
      if (ending == "exit") std::exit(0);  // NOLINT(concurrency-mt-unsafe): that is the test.
      if (ending == "optimizer") job.reset();
      if (ending == "communicator") ok(sw_comm_destroy(own.comm));
      _exit(0);
    });
    for (Process& rank : ranks) EXPECT_EQ(rank.wait().code, 0) << ending;
    run_ranks(1,
              [&](const Rank& rank) { EXPECT_OK(Trainee(rank, kRecipe, 2).load(folder.path())); });
    EXPECT_EQ(listing(folder.path()).size(), 3U) << ending;
  }
}

TEST(CheckpointWrites, AMountThatTakesOnlySequentialWritesWillDo) {
  const TemporaryFolder folder;
  run_ranks(2, [&](const Rank& rank) {
    appends_only = true;
    Trainee source(rank, {.tensors = tensors(SW_BFLOAT16, 9001)}, 1);
    ASSERT_OK(source.save(folder.path()));
    Trainee job(rank, {.tensors = tensors(SW_BFLOAT16, 9001)}, 2);
    ASSERT_OK(job.load(folder.path()));
    EXPECT_EQ(job.snapshot(), source.snapshot());
  });
}

TEST(CheckpointReads, ARankReadsItsShareAndSaysIfItFailsAfterVerifying) {
  constexpr int64_t kCount = 2'000'000;
  const Recipe recipe{.units = 1, .algorithm = SW_SGD, .tensors = {{"w", {kCount}, SW_FLOAT32, 0}}};
  const TemporaryFolder folder;
  run_ranks(3, [&](const Rank& rank) { ASSERT_OK(Trainee(rank, recipe, 1).save(folder.path())); });
  run_ranks(4, [&](const Rank& rank) {
    Trainee job(rank, recipe, 2);
    bytes_read = 0;
    ASSERT_OK(job.load(folder.path()));
    // Twice its quarter, to verify and to load, and the rest of the chunks at both ends.
    const int64_t needed = bytes_read.exchange(0);
    EXPECT_LT(needed, 2 * (kCount + (512 << 10)) + 4096);
    if (rank.rank == 3) read_limit = needed - 1;
    EXPECT_FAILS(job.load(folder.path()), SW_ERROR_SYSTEM, "partly loaded");
  });
}

}  // namespace
}  // namespace sw::test::checkpoints
