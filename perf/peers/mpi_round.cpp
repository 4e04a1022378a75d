// One round of compare.py, under the mpirun of the MPI that this was linked with. The same ranks
// time Shardwire, MPI and the bare loop in turn, and check each one's values.
//
//   PROGRAM SECONDS COLLECTIVE,... BYTES,... CONTENDER,...
//
// Prints a line "collective bytes contender seconds" for each.
#include <mpi.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <sstream>
#include <stdexcept>
#include <string>

#include "perf/collectives/bench.hpp"
#include "perf/peers/bare_loop.hpp"

namespace sw::perf {
namespace {

// An MPI may be faster with a count per rank than with equal counts, so both forms are timed.
class Mpi final : public Backend {
 public:
  Mpi(int ranks, bool counted) : counted_(counted), counts_(ranks), offsets_(ranks) {}

  void prepare(const std::vector<Call>& calls) override {
    call_ = calls.front();
    for (std::size_t rank = 0; rank < counts_.size(); ++rank) {
      counts_[rank] = static_cast<int>(call_.count);
      offsets_[rank] = static_cast<int>(rank) * counts_[rank];
    }
  }

  void launch() override {
    const int count = counts_[0];
    MPI_Comm world = MPI_COMM_WORLD;
    if (call_.collective == Collective::all_reduce) {
      MPI_Allreduce(call_.send, call_.recv, count, MPI_FLOAT, MPI_SUM, world);
    } else if (call_.collective == Collective::reduce_scatter && counted_) {
      MPI_Reduce_scatter(call_.send, call_.recv, counts_.data(), MPI_FLOAT, MPI_SUM, world);
    } else if (call_.collective == Collective::reduce_scatter) {
      MPI_Reduce_scatter_block(call_.send, call_.recv, count, MPI_FLOAT, MPI_SUM, world);
    } else if (counted_) {
      MPI_Allgatherv(call_.send, count, MPI_FLOAT, call_.recv, counts_.data(), offsets_.data(),
                     MPI_FLOAT, world);
    } else {
      MPI_Allgather(call_.send, count, MPI_FLOAT, call_.recv, count, MPI_FLOAT, world);
    }
  }

 private:
  bool counted_;
  std::vector<int> counts_;
  std::vector<int> offsets_;
  Call call_{};
};

std::vector<std::string> split(const char* list) {
  std::vector<std::string> words;
  std::istringstream stream(list);
  for (std::string word; std::getline(stream, word, ',');) words.push_back(word);
  return words;
}

// The slowest rank's seconds per call, in the best of three batches that together take `seconds`.
double measure(Bench& bench, const Case& c, double seconds) {
  if (bench.count_wrong(c, 1) != 0) throw std::runtime_error("wrong values");
  const auto slowest = [&](int warmups, int iterations) {
    const auto times = bench.time(c, {warmups, iterations});
    return *std::max_element(times.begin(), times.end());
  };
  double best = slowest(0, 1);
  const int warmups = best < seconds ? 2 : 0;
  const auto batch = [&](double share) {
    return slowest(warmups, static_cast<int>(std::clamp(seconds * share / best, 1.0, 1e7)));
  };
  best = batch(0.1);
  double result = batch(0.3);
  for (int i = 0; i < 2; ++i) result = std::min(result, batch(0.3));
  return result;
}

void run_round(sw_comm* comm, char** words) {
  const sw_comm_info info = info_of(comm);
  const double seconds = std::stod(words[0]);
  std::vector<std::int64_t> sizes;
  for (const auto& word : split(words[2])) sizes.push_back(std::stoll(word));
  const std::int64_t most = *std::max_element(sizes.begin(), sizes.end());

  const auto shardwire = make_shardwire(comm, false);
  Mpi equal(info.world_size, false);
  Mpi counted(info.world_size, true);
  BareLoop bare(comm);
  const Buffers own([&](std::int64_t bytes) { return own_memory(comm, bytes); }, most);
  const Buffers library([&](std::int64_t bytes) { return library_memory(comm, bytes); }, most);
  const Buffers mapped([&](std::int64_t bytes) { return bare.allocate(bytes); }, most);
  std::map<std::string, Bench> benches = {
      {"R1", {comm, *shardwire, library}}, {"R0", {comm, *shardwire, own}},
      {"mpi", {comm, equal, own}},         {"mpi_counted", {comm, counted, own}},
      {"bare", {comm, bare, mapped}},
  };

  for (const auto& name : split(words[1])) {
    const auto* found = std::find(kCollectiveNames.begin(), kCollectiveNames.end(), name);
    const auto collective = static_cast<Collective>(found - kCollectiveNames.begin());
    if (collective >= Collective::broadcast) throw std::runtime_error("can't compare " + name);
    for (const std::int64_t size : sizes) {
      for (const auto& contender : split(words[3])) {
        if (contender == "mpi_counted" && collective == Collective::all_reduce) continue;
        const double time =
            measure(benches.at(contender), {collective, info.world_size, size}, seconds);
        if (info.rank != 0) continue;
        std::printf("%s %s %s %g\n", name.c_str(), std::to_string(size).c_str(), contender.c_str(),
                    time);
      }
    }
  }
}

}  // namespace
}  // namespace sw::perf

int main(int argc, char** argv) {
  if (argc != 5) {
    std::fputs("perf/peers/compare.py runs this program\n", stderr);
    return 2;
  }
  MPI_Init(&argc, &argv);
  sw_comm* comm = nullptr;
  try {
    sw::perf::check(sw_comm_create(nullptr, &comm));
    sw::perf::run_round(comm, argv + 1);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s: %s\n", argv[0], error.what());
    MPI_Abort(MPI_COMM_WORLD, EXIT_FAILURE);
  }
  sw_comm_destroy(comm);
  return MPI_Finalize();
}
