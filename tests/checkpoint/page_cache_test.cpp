// State on a disk that has no direct I/O, where only a sync reports a write's error.
#include <unistd.h>

#include <atomic>
#include <cerrno>

#include "checkpoint/file_calls.hpp"
#include "checkpoint/trainee.hpp"

namespace {
std::atomic<bool> write_back_fails{false};
}  // namespace

extern "C" {
decltype(fdatasync) __real_fdatasync;

int __wrap_fdatasync(int file) {
  if (!write_back_fails) return __real_fdatasync(file);
  errno = EIO;
  return -1;
}
}

namespace sw::test::checkpoints {
namespace {

class PageCache : public testing::Test {
 protected:
  [[nodiscard]] Recipe on_disk(double offload_ratio) const {
    return {
        .offload_ratio = offload_ratio, .offload_params = true, .disk_path = disk_.path().c_str()};
  }

  // `call` must find that the writes which `write` makes have failed.
  void expect_found(double offload_ratio, const std::function<void(Trainee&)>& write,
                    const std::function<sw_status(Trainee&)>& call) {
    run_ranks(1, [&](const Rank& rank) {
      refuses_direct_io = true;
      Trainee job(rank, on_disk(offload_ratio), 1);
      job.train(0, 1);
      ok(job.save(saved_.path()));
      write_back_fails = true;
      write(job);
      EXPECT_FAILS(call(job), SW_ERROR_SYSTEM, "can't write the state in");
    });
  }

  const TemporaryFolder disk_;
  const TemporaryFolder saved_;
};

void set_a_weight(Trainee& job) {
  sw_partition* partition = partition_of(job.optimizer());
  const float value = 1;
  ok(sw_partition_write(partition, 0, 0, 1, &value, SW_FLOAT32, nullptr));
}

TEST_F(PageCache, TrainingGivesTheWeightsOfAJobInMemory) {
  run_ranks(2, [&](const Rank& rank) {
    refuses_direct_io = true;
    Trainee job(rank, on_disk(1), 1);
    Trainee in_memory(rank, {.offload_ratio = 1}, 1);
    job.train(0, 3);
    in_memory.train(0, 3);
    EXPECT_EQ(job.all_weights(), in_memory.all_weights());
  });
}

TEST_F(PageCache, AStepFindsItsFailedWritesAlsoOfParametersAlone) {
  for (const double offload_ratio : {0.0, 1.0}) {
    expect_found(
        offload_ratio, [](Trainee& job) { job.backward(1); },
        [](Trainee& job) { return sw_optimizer_step(job.optimizer(), nullptr, 0, nullptr); });
  }
}

TEST_F(PageCache, ALoadFindsItsFailedWrites) {
  expect_found(
      1, [](Trainee&) {}, [&](Trainee& job) { return job.load(saved_.path()); });
}

TEST_F(PageCache, ASaveAndAGatherFindAnEarlierWriteThatFailed) {
  expect_found(1, set_a_weight, [&](Trainee& job) { return job.save(saved_.path()); });
  expect_found(1, set_a_weight, [](Trainee& job) {
    sw_partition* partition = partition_of(job.optimizer());
    const int32_t unit = 0;
    return sw_partition_gather(partition, &unit, 1, nullptr);
  });
}

}  // namespace
}  // namespace sw::test::checkpoints
