#include "support/ranks.hpp"

#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <random>
#include <stdexcept>
#include <string_view>
#include <thread>

namespace sw::test {
namespace {

std::string_view variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

// Why the device under test can't be had, or nothing. CUDA doesn't survive a fork, so a child asks.
std::string why_device_is_absent() {
  return Process([] {
           const Job job(1);
           const sw_comm_config config = job.config(0);
           sw_comm* comm = nullptr;
           if (sw_comm_create(&config, &comm) == SW_ERROR_UNAVAILABLE) {
             Process::reply(sw_last_error());
           }
           sw_comm_destroy(comm);
         })
      .finish();
}

class SkipWithoutDevice : public testing::EmptyTestEventListener {
  void OnTestStart(const testing::TestInfo& /*test*/) override {
    if (test_device() == SW_DEVICE_HOST || variable("SHARDWIRE_TEST_REQUIRE_DEVICE") == "1") return;
    static const std::string reason = why_device_is_absent();
    if (!reason.empty()) GTEST_SKIP() << reason;
  }
};

const bool registered = [] {
  testing::UnitTest::GetInstance()->listeners().Append(new SkipWithoutDevice);
  return true;
}();

// NCCL refuses two ranks on one GPU of one machine, so ranks past the GPUs pose as other machines.
void share_gpus(int rank) {
  const int gpus = std::atoi(std::string(variable("SHARDWIRE_TEST_GPUS")).c_str());
  if (gpus == 0) return;
  setenv("NCCL_HOSTID", ("machine-" + std::to_string(rank / gpus)).c_str(), 0);
  setenv("NCCL_MNNVL_ENABLE", "0", 0);  // Nor are those machines joined by NVLink.
}

// SHARDWIRE_TEST_MACHINES=aab makes ranks 0 and 1 pose as one machine, rank 2 as another, and so on
// from the first letter again.
void choose_machine(int rank) {
  const std::string_view letters = variable("SHARDWIRE_TEST_MACHINES");
  if (letters.empty()) return;
  setenv("SHARDWIRE_MACHINE", std::string(1, letters[rank % letters.size()]).c_str(), 1);
  setenv("SHARDWIRE_INTERFACE", "lo", 0);
}

void run_threads(int count, const std::function<void(int)>& body) {
  std::atomic<int> ended = 0;
  std::vector<std::jthread> threads(count);
  for (int rank = 0; rank < count; ++rank) {
    threads[rank] = std::jthread([&, rank] {
      SCOPED_TRACE("rank " + std::to_string(rank));
      try {
        body(rank);
      } catch (const std::exception& error) {
        ADD_FAILURE() << "exception: " << error.what();
      }
      ++ended;
    });
  }
  if (!eventually([&] { return ended == count; })) {
    std::fputs("a rank missed its deadline, and a thread can't be killed\n", stderr);
    std::abort();
  }
}

}  // namespace

sw_device_kind test_device() {
  const std::string_view name = variable("SHARDWIRE_TEST_DEVICE");
  if (name == "cuda") return SW_DEVICE_CUDA;
  if (name == "host" || name.empty()) return SW_DEVICE_HOST;
  throw std::invalid_argument("SHARDWIRE_TEST_DEVICE must be host or cuda");
}

bool ranks_are_threads() { return variable("SHARDWIRE_TEST_THREADS") == "1"; }

Job::Job(int world_size)
    : world_size_(world_size),
      name_("test-" + std::to_string(getpid()) + "-" + std::to_string(std::random_device()())) {}

sw_comm_config Job::config(int rank) const {
  sw_comm_config config;
  ok(sw_comm_config_init(&config, sizeof config));
  config.rank = rank;
  config.world_size = world_size_;
  config.device = test_device();
  config.timeout = deadline() / 2;
  config.job = name_.c_str();
  return config;
}

void Job::run(int rank, const std::function<void(const Rank&)>& body,
              const Configure& configure) const {
  share_gpus(rank);
  choose_machine(rank);
  sw_comm_config settings = config(rank);
  if (configure) configure(settings);
  sw_comm* comm = nullptr;
  ok(sw_comm_create(&settings, &comm));
  const std::unique_ptr<sw_comm, decltype(&sw_comm_destroy)> owner(comm, sw_comm_destroy);
  body({comm, rank, world_size_});
}

std::vector<Process> Job::start(const std::function<void(const Rank&)>& body,
                                const Configure& configure) const {
  std::vector<Process> ranks;
  ranks.reserve(world_size_);
  for (int rank = 0; rank < world_size_; ++rank) {
    ranks.emplace_back([&] { run(rank, body, configure); },
                       "rank " + std::to_string(rank) + " of " + std::to_string(world_size_));
  }
  return ranks;
}

std::vector<std::string> collect_ranks(int world_size,
                                       const std::function<std::string(const Rank&)>& body,
                                       const Configure& configure) {
  const Job job(world_size);
  std::vector<std::string> results(world_size);
  if (ranks_are_threads()) {
    const auto keep = [&](const Rank& self) { results[self.rank] = body(self); };
    run_threads(world_size, [&](int rank) { job.run(rank, keep, configure); });
    return results;
  }
  const double end = now() + deadline();
  auto ranks = job.start([&](const Rank& self) { Process::reply(body(self)); }, configure);
  for (int rank = 0; rank < world_size; ++rank) results[rank] = ranks[rank].finish(end - now());
  return results;
}

void run_ranks(int world_size, const std::function<void(const Rank&)>& body,
               const Configure& configure) {
  const auto no_result = [&](const Rank& self) {
    body(self);
    return std::string();
  };
  collect_ranks(world_size, no_result, configure);
}

}  // namespace sw::test
