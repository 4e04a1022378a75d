#include "perf/collectives/sweep.hpp"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <map>
#include <numeric>
#include <stdexcept>

#include "local_ranks.h"
#include "perf/collectives/report.hpp"

namespace sw::perf {
namespace {

double combine(const std::vector<double>& times, Average average) {
  if (average == Average::rank_0) return times.front();
  if (average == Average::min) return *std::min_element(times.begin(), times.end());
  if (average == Average::max) return *std::max_element(times.begin(), times.end());
  return std::accumulate(times.begin(), times.end(), 0.0) / static_cast<double>(times.size());
}

std::vector<Place> find_places(const Options& options, sw_comm* job) {
  const sw_comm_info info = info_of(job);
  Place place{options.environment.split.group_of(info.rank), getpid(), 0, {}, {}};
  gethostname(place.host.data(), place.host.size() - 1);
  if (info.device == SW_DEVICE_CUDA) {
    place.device_index = info.device_index;
    place.device = cuda_device_name(job);
  }
  return from_all_ranks(job, place);
}

int smallest_group(const std::vector<Place>& places) {
  std::map<int, int> sizes;
  for (const Place& place : places) ++sizes[place.group];
  int smallest = static_cast<int>(places.size());
  for (const auto& [group, size] : sizes) smallest = std::min(smallest, size);
  return smallest;
}

// Every case of one cycle, with no size yet. Groups run in step, so all use the same `roots`.
std::vector<Case> list_cases(const Options& options, int world_size, int roots) {
  if (options.root.value_or(0) >= roots) {
    throw std::runtime_error("--root: a communicator has only " + std::to_string(roots) + " ranks");
  }
  const bool reduces = describe(options.collective).has(kReduces);
  std::vector<Case> cases;
  for (const sw_dtype dtype : options.types) {
    for (const sw_op op : options.ops) {
      for (int root = 0; root < roots; ++root) {
        if ((reduces && !can_reduce(op, dtype)) || options.root.value_or(root) != root) continue;
        cases.push_back({options.collective, world_size, 0, dtype, op, root});
      }
    }
  }
  return cases;
}

class Sweep {
 public:
  Sweep(const Options& options, sw_comm* job, sw_comm* comm)
      : options_(options),
        job_(job),
        comm_(comm),
        buffers_(
            [&](std::int64_t bytes) {
              return (options.library_buffers ? library_memory : own_memory)(comm, bytes);
            },
            room_for(options.collective, info_of(comm).world_size, options.sizes.back()),
            options.fused),
        shardwire_(make_shardwire(comm, options.with_stream)),
        nccl_(options.plain_nccl ? make_plain_nccl(comm) : nullptr) {}

  // Tells whether the run passed. Only rank 0 judges the bandwidth.
  bool run(const std::vector<Place>& places) {
    const sw_comm_info info = info_of(comm_);
    const std::vector<Case> cases = list_cases(options_, info.world_size, smallest_group(places));
    std::optional<Report> report;
    if (info_of(job_).rank == 0) report.emplace(options_, info, places);
    for (std::int64_t cycle = 0; options_.cycles == 0 || cycle < options_.cycles; ++cycle) {
      for (Case c : cases) {
        for (const std::int64_t size : options_.sizes) {
          c.wanted_bytes = size;
          const Row ours = measure_row(*shardwire_, c);
          const auto nccl = nccl_ ? std::optional(measure_row(*nccl_, c)) : std::nullopt;
          if (report) report->add(ours, nccl);
        }
      }
    }
    const bool fast_enough = !report || report->finish(wrong_);
    // A launcher ends the job when a rank fails, which must not cut the report short.
    check(sw_barrier(job_, nullptr));
    return fast_enough && wrong_ == 0;
  }

 private:
  Row measure_row(Backend& backend, const Case& c) {
    // Scripts expect both halves of a row. nccl-tests too leaves the second unchecked where the
    // call has no form in place.
    Case second = c;
    second.in_place = c.has(kInPlace);
    return {c, measure(backend, c, options_.checks),
            measure(backend, second, second.in_place ? options_.checks : 0)};
  }

  Result measure(Backend& backend, const Case& c, int checks) {
    Bench bench(job_, comm_, backend, buffers_);
    bench.fill(c, 0);
    Result result{combine(bench.time(c, options_.timing), options_.average), std::nullopt};
    for (int seed = 1; seed <= checks; ++seed) {
      result.wrong = result.wrong.value_or(0) + bench.count_wrong(c, seed);
    }
    wrong_ += result.wrong.value_or(0);
    return result;
  }

  const Options& options_;
  sw_comm* job_;
  sw_comm* comm_;
  Buffers buffers_;
  std::unique_ptr<Backend> shardwire_;
  std::unique_ptr<Backend> nccl_;
  std::int64_t wrong_ = 0;
};

int run_rank(sw_comm_config* config, void* user) {
  const Options& options = *static_cast<const Options*>(user);
  config->device = options.device;
  config->timeout = options.timeout;
  if (options.device == SW_DEVICE_CUDA) config->device_index = options.environment.device_index;
  sw_comm* job = nullptr;
  sw_comm* group = nullptr;
  int code = EXIT_FAILURE;
  try {
    check(sw_comm_create(config, &job));
    const std::vector<Place> places = find_places(options, job);
    if (smallest_group(places) < std::ssize(places)) {
      check(sw_comm_split(job, places[info_of(job).rank].group, 0, &group));
    }
    if (Sweep(options, job, group != nullptr ? group : job).run(places)) code = EXIT_SUCCESS;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s_perf: %s\n", describe(options.collective).name, error.what());
    if (group != nullptr) sw_comm_abort(group, error.what());
    if (job != nullptr) sw_comm_abort(job, error.what());
  }
  sw_comm_destroy(group);
  sw_comm_destroy(job);
  return code;
}

}  // namespace

int run_sweep(Collective collective, int argc, char** argv) {
  Options options = parse_options(collective, argc, argv);
  return run_ranks(options.ranks, run_rank, &options);
}

}  // namespace sw::perf
