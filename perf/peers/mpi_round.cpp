// One round of compare.py, under the mpirun of the MPI that this was linked with. The same ranks
// time Shardwire, MPI and the bare loop in turn, and check each one's values.
//
//   PROGRAM SECONDS COLLECTIVE,... BYTES,... CONTENDER,... [fresh]
//
// Prints a line "collective bytes contender seconds" for each batch, in the order in which they
// ran.
#include <mpi.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <numeric>
#include <sstream>
#include <stdexcept>
#include <string>

#include "perf/collectives/bench.hpp"
#include "perf/peers/bare_loop.hpp"

namespace sw::perf {
namespace {

// An MPI may be faster with a count per rank than with equal counts, or with two requests than with
// MPI_Sendrecv. So those calls are timed in a second form too.
bool has_second_form(Collective collective) {
  const Description& kind = describe(collective);
  return (kind.has(kSendParts | kRecvParts) && !kind.has(kUneven)) || kind.route == Route::to_next;
}

class Mpi final : public Backend {
 public:
  Mpi(int ranks, bool second_form) : ranks_(ranks), second_form_(second_form) {}

  void prepare(const std::vector<Call>& calls) override {
    call_ = calls.front();
    const auto parts = [&](std::vector<std::int64_t> counts) {
      if (!describe(call_.collective).has(kUneven)) counts.assign(ranks_, call_.count);
      Parts made{{counts.begin(), counts.end()}, std::vector<int>(ranks_)};
      std::exclusive_scan(made.counts.begin(), made.counts.end(), made.offsets.begin(), 0);
      return made;
    };
    send_ = parts(call_.send_counts);
    recv_ = parts(call_.recv_counts);
  }

  void launch() override { second_form_ ? run_second_form() : run(); }

 private:
  struct Parts {
    std::vector<int> counts;
    std::vector<int> offsets;
  };

  int run() {
    const Call& c = call_;
    const int n = static_cast<int>(c.count);
    switch (c.collective) {
      case Collective::all_gather:
        return MPI_Allgather(c.send, n, type_, c.recv, n, type_, world_);
      case Collective::reduce_scatter:
        return MPI_Reduce_scatter_block(c.send, c.recv, n, type_, MPI_SUM, world_);
      case Collective::all_reduce:
        return MPI_Allreduce(c.send, c.recv, n, type_, MPI_SUM, world_);
      case Collective::broadcast:
        return MPI_Bcast(c.recv, n, type_, c.root, world_);
      case Collective::reduce:
        return MPI_Reduce(c.send, c.recv, n, type_, MPI_SUM, c.root, world_);
      case Collective::gather:
        return MPI_Gather(c.send, n, type_, c.recv, n, type_, c.root, world_);
      case Collective::scatter:
        return MPI_Scatter(c.send, n, type_, c.recv, n, type_, c.root, world_);
      case Collective::alltoall:
        return MPI_Alltoall(c.send, n, type_, c.recv, n, type_, world_);
      case Collective::alltoallv:
        return run_second_form();
      case Collective::sendrecv:
        return MPI_Sendrecv(c.send, n, type_, c.gives[0].taker, 0, c.recv, n, type_,
                            c.takes[0].giver, 0, world_, MPI_STATUS_IGNORE);
      default:
        if (!c.gives.empty()) return MPI_Send(c.send, n, type_, c.gives[0].taker, 0, world_);
        if (c.takes.empty()) return MPI_SUCCESS;
        return MPI_Recv(c.recv, n, type_, c.takes[0].giver, 0, world_, MPI_STATUS_IGNORE);
    }
  }

  int run_second_form() {
    const Call& c = call_;
    const int n = static_cast<int>(c.count);
    const int* counts = send_.counts.data();
    const int* offsets = send_.offsets.data();
    switch (c.collective) {
      case Collective::all_gather:
        return MPI_Allgatherv(c.send, n, type_, c.recv, counts, offsets, type_, world_);
      case Collective::reduce_scatter:
        return MPI_Reduce_scatter(c.send, c.recv, counts, type_, MPI_SUM, world_);
      case Collective::gather:
        return MPI_Gatherv(c.send, n, type_, c.recv, counts, offsets, type_, c.root, world_);
      case Collective::scatter:
        return MPI_Scatterv(c.send, counts, offsets, type_, c.recv, n, type_, c.root, world_);
      case Collective::sendrecv: {
        MPI_Request requests[2];
        MPI_Status statuses[2];
        MPI_Irecv(c.recv, n, type_, c.takes[0].giver, 0, world_, &requests[0]);
        MPI_Isend(c.send, n, type_, c.gives[0].taker, 0, world_, &requests[1]);
        return MPI_Waitall(2, requests, statuses);
      }
      default:
        return MPI_Alltoallv(c.send, counts, offsets, type_, c.recv, recv_.counts.data(),
                             recv_.offsets.data(), type_, world_);
    }
  }

  MPI_Comm world_ = MPI_COMM_WORLD;
  MPI_Datatype type_ = MPI_FLOAT;
  int ranks_;
  bool second_form_;
  Call call_{};
  Parts send_;
  Parts recv_;
};

std::vector<std::string> split(const char* list) {
  std::vector<std::string> words;
  std::istringstream stream(list);
  for (std::string word; std::getline(stream, word, ',');) words.push_back(word);
  return words;
}

Collective collective_named(const std::string& name) {
  for (std::size_t i = 0; i < kCollectives.size(); ++i) {
    if (name == kCollectives[i].name) return static_cast<Collective>(i);
  }
  throw std::runtime_error("can't compare " + name);
}

struct Contender {
  // The slowest rank's seconds per call.
  [[nodiscard]] double time(const Case& c) const {
    const auto times = bench->time(c, timing);
    return *std::max_element(times.begin(), times.end());
  }

  std::string name;
  Bench* bench;
  Timing timing;
};

// The time between two cores can change severalfold within a second, as in a virtual machine. So
// contenders take turns in short batches, which together last `seconds` for each.
void compare(const Case& c, std::vector<Contender> contenders, double seconds, bool prints) {
  constexpr int kTurns = 9;
  constexpr int kLongTurns = 5;
  double longest = 0;
  for (Contender& contender : contenders) {
    if (contender.bench->count_wrong(c, 1) != 0) {
      throw std::runtime_error(contender.name + " gave wrong values in " +
                               describe(c.collective).name);
    }
    // A batch first takes the caches back from the last contender, if its data can fit there.
    contender.timing.warmups = c.bytes() <= std::int64_t{64} << 20 ? 2 : 0;
    // The first estimate is of one call, which is good enough only for a long one.
    for (int estimate = 0; estimate < 2; ++estimate) {
      const double call = contender.time(c);
      longest = std::max(longest, call);
      contender.timing.iterations = static_cast<int>(std::clamp(seconds / kTurns / call, 1.0, 1e7));
      if (call > seconds) break;
    }
  }
  for (int turn = 0; turn < (longest > seconds ? kLongTurns : kTurns); ++turn) {
    for (const Contender& contender : contenders) {
      const double time = contender.time(c);
      if (!prints) continue;
      std::printf("%s %s %s %g\n", describe(c.collective).name,
                  std::to_string(c.wanted_bytes).c_str(), contender.name.c_str(), time);
    }
    std::reverse(contenders.begin(), contenders.end());
  }
}

void run_round(sw_comm* comm, char** words, bool fresh) {
  const sw_comm_info info = info_of(comm);
  std::vector<Collective> collectives;
  for (const auto& word : split(words[1])) collectives.push_back(collective_named(word));
  std::vector<std::int64_t> sizes;
  for (const auto& word : split(words[2])) sizes.push_back(std::stoll(word));
  const std::int64_t largest = *std::max_element(sizes.begin(), sizes.end());
  std::int64_t room = 0;
  for (const Collective c : collectives)
    room = std::max(room, room_for(c, info.world_size, largest));

  const auto shardwire = make_shardwire(comm, false);
  Mpi mpi(info.world_size, false);
  Mpi second_form(info.world_size, true);
  BareLoop bare(comm, false);
  BareLoop streaming(comm, true);
  const Buffers own([&](std::int64_t bytes) { return own_memory(comm, bytes); }, room);
  const Buffers library([&](std::int64_t bytes) { return library_memory(comm, bytes); }, room);
  const Buffers mapped([&](std::int64_t bytes) { return bare.allocate(bytes); }, room);
  const Buffers streamed([&](std::int64_t bytes) { return streaming.allocate(bytes); }, room);
  std::map<std::string, Bench> benches = {
      {"R1", {comm, comm, *shardwire, library}},
      {"R0", {comm, comm, *shardwire, own}},
      {"mpi", {comm, comm, mpi, own}},
      {"mpi_counted", {comm, comm, second_form, own}},
      {"bare", {comm, comm, bare, mapped}},
      {"bare_streaming", {comm, comm, streaming, streamed}},
  };

  for (const Collective collective : collectives) {
    std::vector<Contender> contenders;
    for (const auto& name : split(words[3])) {
      if (name == "mpi_counted" && !has_second_form(collective)) continue;
      contenders.push_back({name, &benches.at(name), {0, 1, Blocking::none, fresh}});
    }
    for (const std::int64_t size : sizes) {
      Case c{collective, info.world_size, size};
      c.in_place = collective == Collective::broadcast;  // MPI has no other form.
      compare(c, contenders, std::stod(words[0]), info.rank == 0);
    }
  }
}

}  // namespace
}  // namespace sw::perf

int main(int argc, char** argv) {
  if (argc != 5 && argc != 6) {
    std::fputs("perf/peers/compare.py runs this program\n", stderr);
    return 2;
  }
  MPI_Init(&argc, &argv);
  sw_comm* comm = nullptr;
  try {
    sw::perf::check(sw_comm_create(nullptr, &comm));
    sw::perf::run_round(comm, argv + 1, argc == 6);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s: %s\n", argv[0], error.what());
    MPI_Abort(MPI_COMM_WORLD, EXIT_FAILURE);
  }
  sw_comm_destroy(comm);
  return MPI_Finalize();
}
