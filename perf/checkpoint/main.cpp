// Times save and load beside plain writes and reads of as many bytes, and a background save beside
// a plain copy, and measures extra memory.
#include <fcntl.h>
#include <malloc.h>
#include <shardwire/shardwire.h>
#include <unistd.h>

#include <CLI/CLI.hpp>
#include <chrono>
#include <cstdio>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <map>
#include <random>

#include "local_ranks.h"

namespace {

namespace fs = std::filesystem;

constexpr int64_t kBytesPerParameter = 14;  // bf16 weights, master weights and two moments.
constexpr int32_t kUnits = 12;
constexpr int32_t kTensors = 4 * kUnits;
constexpr size_t kPlainBlockBytes = size_t{4} << 20;

struct Options {
  int ranks = 2;
  int rounds = 5;
  std::vector<int64_t> megabytes{100, 1000};
  std::string folder = ".";
};

void ok(sw_status status) {
  if (status != SW_OK) throw std::runtime_error(sw_last_error());
}

void system_ok(bool holds, const std::string& path) {
  if (!holds) throw std::system_error(errno, std::generic_category(), path);
}

double status_mb(const std::string& key) {
  std::ifstream status("/proc/self/status");
  std::string word;
  while (status >> word && word != key) {
  }
  double kib = 0;
  status >> kib;
  return kib * 1024 / 1e6;
}

// Stage 3 AdamW in bf16, after one step on random values.
sw_optimizer* make_optimizer(sw_comm* comm, int64_t bytes, std::vector<float>& values) {
  const int64_t count = bytes / kBytesPerParameter / kTensors;
  sw_model* model = nullptr;
  ok(sw_model_create(SW_AUTO, &model));
  for (int32_t tensor = 0, unit = 0, id = 0; tensor < kTensors; ++tensor) {
    const std::string name = std::to_string(tensor);
    if (tensor % (kTensors / kUnits) == 0) ok(sw_model_add_unit(model, name.c_str(), 0, &unit));
    ok(sw_model_add_tensor(model, unit, name.c_str(), SW_BFLOAT16, &count, 1, 0, &id));
  }
  sw_optimizer* optimizer = nullptr;
  sw_partition* partition = nullptr;
  ok(sw_optimizer_create(comm, model, nullptr, &optimizer));
  ok(sw_model_destroy(model));
  ok(sw_optimizer_partition(optimizer, &partition));
  values.resize(static_cast<size_t>(count));
  std::minstd_rand random;
  for (float& value : values) value = static_cast<float>(random()) * 1e-9F;
  for (int32_t tensor = 0; tensor < kTensors; ++tensor) {
    ok(sw_partition_write(partition, tensor, 0, count, values.data(), SW_FLOAT32, nullptr));
  }
  ok(sw_optimizer_begin_pass(optimizer, SW_PASS_BACKWARD, SW_SYNC_DEFAULT, nullptr));
  for (int32_t tensor = 0; tensor < kTensors; ++tensor) {
    ok(sw_optimizer_add_gradient(optimizer, tensor, values.data(), SW_FLOAT32, nullptr));
  }
  ok(sw_optimizer_end_pass(optimizer, nullptr));
  ok(sw_optimizer_step(optimizer, nullptr, 0, nullptr));
  return optimizer;
}

enum class Direction { write, read };

void plain_io(Direction direction, const std::string& path, char* data, size_t bytes) {
  const bool writes = direction == Direction::write;
  const int file = open(path.c_str(), writes ? O_WRONLY | O_CREAT | O_EXCL : O_RDONLY, 0600);
  system_ok(file >= 0, path);
  for (size_t done = 0; done < bytes;) {
    const size_t block = std::min(kPlainBlockBytes, bytes - done);
    const ssize_t moved = writes ? write(file, data + done, block) : read(file, data + done, block);
    system_ok(moved > 0, path);
    done += static_cast<size_t>(moved);
  }
  system_ok((!writes || fsync(file) == 0) && close(file) == 0, path);
}

void drop_from_cache(const std::string& folder) {
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    const int file = open(entry.path().c_str(), O_RDONLY);
    system_ok(file >= 0 && posix_fadvise(file, 0, 0, POSIX_FADV_DONTNEED) == 0, entry.path());
    close(file);
  }
}

// The slowest rank's seconds, and the largest growth of a rank's resident memory.
class Samples {
 public:
  explicit Samples(sw_comm* comm) : comm_(comm) {}

  void measure(const std::string& name, const std::function<void()>& work) {
    malloc_trim(0);
    std::ofstream("/proc/self/clear_refs") << "5";  // Resets the peak.
    const double resident = status_mb("VmRSS:");
    ok(sw_barrier(comm_, nullptr));
    const auto start = std::chrono::steady_clock::now();
    work();
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
    std::array result{elapsed.count(), status_mb("VmHWM:") - resident};
    ok(sw_all_reduce(result.data(), result.data(), 2, SW_FLOAT64, SW_MAX, comm_, nullptr));
    seconds_[name].push_back(result[0]);
    extra_mb_[name] = std::max(extra_mb_[name], result[1]);
  }

  void print(int64_t megabytes, const std::string& name, const std::string& beside) {
    const double ours = median(name);
    const double plain = median(beside);
    std::printf("%8lld  %-17s %9.1f %9.1f %6.2f %9.1f\n", static_cast<long long>(megabytes),
                name.c_str(), ours * 1e3, plain * 1e3, ours / plain, extra_mb_[name]);
  }

 private:
  double median(const std::string& name) {
    std::vector<double>& seconds = seconds_[name];
    std::sort(seconds.begin(), seconds.end());
    return seconds[seconds.size() / 2];
  }

  sw_comm* comm_;
  std::map<std::string, std::vector<double>> seconds_;
  std::map<std::string, double> extra_mb_;
};

void run_size(sw_comm* comm, const Options& options, int64_t megabytes) {
  sw_comm_info info;
  ok(sw_comm_get_info(comm, &info, sizeof info));
  std::vector<float> values;
  sw_optimizer* optimizer = make_optimizer(comm, megabytes * 1'000'000, values);
  // The plain calls also move this rank's share between a file and memory of that size.
  const size_t share = static_cast<size_t>(megabytes * 1'000'000 / info.world_size);
  std::string memory;
  memory.reserve(share + values.size() * sizeof(float));
  while (memory.size() < share) {
    memory.append(reinterpret_cast<const char*>(values.data()), values.size() * sizeof(float));
  }
  const char* folder = options.folder.c_str();
  const std::string plain = options.folder + "/plain-" + std::to_string(info.rank);

  Samples samples(comm);
  // Each side goes through the same steps, so that both find the page cache in the same state.
  using Work = std::function<void()>;
  const auto run = [&](const std::string& side, const Work& save, const Work& load) {
    if (info.rank == 0) fs::create_directory(options.folder);
    samples.measure(side + "save", save);
    drop_from_cache(options.folder);
    samples.measure(side + "load, cold", load);
    samples.measure(side + "load, cached", load);
    if (info.rank == 0) fs::remove_all(options.folder);
  };
  for (int round = 0; round < options.rounds; ++round) {
    run(
        "plain ", [&] { plain_io(Direction::write, plain, memory.data(), share); },
        [&] { plain_io(Direction::read, plain, memory.data(), share); });
    run(
        "", [&] { ok(sw_checkpoint_save(optimizer, folder, 0, nullptr, nullptr)); },
        [&] { ok(sw_checkpoint_load(optimizer, folder, 0, nullptr, nullptr)); });
  }
  // The call of a background save, beside a copy into memory that has been used before.
  std::vector<char> copy(share);
  const auto begin = [&] {
    ok(sw_checkpoint_save(optimizer, folder, SW_CHECKPOINT_BACKGROUND, nullptr, nullptr));
  };
  for (int round = 0; round <= options.rounds; ++round) {
    samples.measure("copy", [&] { std::memcpy(copy.data(), memory.data(), share); });
    samples.measure(round == 0 ? "background, first" : "background", begin);
    ok(sw_checkpoint_wait(optimizer));
    if (info.rank == 0) fs::remove_all(options.folder);
  }
  system_ok(std::memcmp(copy.data(), memory.data(), share) == 0, "the copy");
  ok(sw_optimizer_destroy(optimizer));
  if (info.rank != 0) return;
  if (megabytes == options.megabytes.front()) {
    std::printf(
        "# %d ranks, median of %d\n#     MB  call                     ms  plain ms  ratio  extra "
        "MB\n",
        info.world_size, options.rounds);
  }
  for (const std::string name : {"save", "load, cold", "load, cached"}) {
    samples.print(megabytes, name, "plain " + name);
  }
  for (const char* name : {"background, first", "background"})
    samples.print(megabytes, name, "copy");
  std::fflush(stdout);
}

int run_rank(sw_comm_config* config, void* user) {
  const Options& options = *static_cast<const Options*>(user);
  sw_comm* comm = nullptr;
  int code = 0;
  try {
    ok(sw_comm_create(config, &comm));
    for (const int64_t megabytes : options.megabytes) run_size(comm, options, megabytes);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "checkpoint_perf: %s\n", error.what());
    if (comm != nullptr) sw_comm_abort(comm, error.what());
    code = 1;
  }
  sw_comm_destroy(comm);
  return code;
}

}  // namespace

int main(int argc, char** argv) {
  Options options;
  CLI::App app("Times checkpoints beside plain writes (with a sync) and reads of as many bytes");
  app.option_defaults()->always_capture_default();
  app.add_option("--ranks", options.ranks, "Local ranks")->check(CLI::Range(1, MAX_LOCAL_RANKS));
  app.add_option("--rounds", options.rounds, "Repetitions")->check(CLI::Range(1, 1000));
  app.add_option("--megabytes", options.megabytes, "Checkpoint sizes")
      ->check(CLI::Range(1, 1'000'000));
  app.add_option("--folder", options.folder, "On the disk to measure")
      ->check(CLI::ExistingDirectory);
  CLI11_PARSE(app, argc, argv);
  if (under_launcher() != 0) {
    std::fprintf(stderr, "checkpoint_perf starts its own ranks; use --ranks, and no launcher\n");
    return 1;
  }
  options.folder += "/checkpoint_perf.XXXXXX";
  if (mkdtemp(options.folder.data()) == nullptr) {
    std::perror(options.folder.c_str());
    return 1;
  }
  const int code = run_ranks(options.ranks, run_rank, &options);
  std::error_code ignored;
  fs::remove_all(options.folder, ignored);
  return code;
}
