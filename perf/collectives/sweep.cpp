#include "perf/collectives/sweep.hpp"

#include <algorithm>
#include <cstdlib>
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

// Every case of one cycle, with no size yet.
std::vector<Case> list_cases(const Options& options, int world_size) {
  if (options.root.value_or(0) >= world_size) {
    throw std::runtime_error("--root: there are only " + std::to_string(world_size) + " ranks");
  }
  std::vector<Case> cases;
  for (const sw_dtype dtype : options.types) {
    for (const sw_op op : options.ops) {
      for (int root = 0; root < world_size; ++root) {
        if (!defined_for(op, dtype) || options.root.value_or(root) != root) continue;
        cases.push_back({options.collective, world_size, 0, dtype, op, root});
      }
    }
  }
  return cases;
}

class Sweep {
 public:
  Sweep(const Options& options, sw_comm* comm)
      : options_(options),
        comm_(comm),
        buffers_(
            [&](std::int64_t bytes) {
              return (options.library_buffers ? library_memory : own_memory)(comm, bytes);
            },
            options.sizes.back(), options.fused),
        shardwire_(make_shardwire(comm, options.with_stream)),
        nccl_(options.plain_nccl ? make_plain_nccl(comm) : nullptr) {}

  // Returns the number of wrong values.
  std::int64_t run() {
    const sw_comm_info info = info_of(comm_);
    const std::vector<Case> cases = list_cases(options_, info.world_size);
    std::optional<Report> report;
    if (info.rank == 0) report.emplace(options_, info);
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
    if (report) report->finish(wrong_);
    return wrong_;
  }

 private:
  Row measure_row(Backend& backend, const Case& c) {
    Case in_place = c;
    in_place.in_place = true;
    return {c, measure(backend, c), measure(backend, in_place)};
  }

  Result measure(Backend& backend, const Case& c) {
    Bench bench(comm_, backend, buffers_);
    bench.fill(c, 0);
    Result result{combine(bench.time(c, options_.timing), options_.average), std::nullopt};
    for (int seed = 1; seed <= options_.checks; ++seed) {
      result.wrong = result.wrong.value_or(0) + bench.count_wrong(c, seed);
    }
    wrong_ += result.wrong.value_or(0);
    return result;
  }

  const Options& options_;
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
  sw_comm* comm = nullptr;
  int code = EXIT_FAILURE;
  try {
    check(sw_comm_create(config, &comm));
    if (Sweep(options, comm).run() == 0) code = EXIT_SUCCESS;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s_perf: %s\n", kCollectiveNames[static_cast<int>(options.collective)],
                 error.what());
    if (comm != nullptr) sw_comm_abort(comm, error.what());
  }
  sw_comm_destroy(comm);
  return code;
}

}  // namespace

int run_sweep(Collective collective, int argc, char** argv) {
  Options options = parse_options(collective, argc, argv);
  return run_ranks(options.ranks, run_rank, &options);
}

}  // namespace sw::perf
