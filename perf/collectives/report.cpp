#include "perf/collectives/report.hpp"

#include <cerrno>
#include <cinttypes>
#include <string>
#include <system_error>

namespace sw::perf {
namespace {

double algorithm_bandwidth(const Case& c, const Result& result) {
  return static_cast<double>(c.bytes()) / result.seconds / 1e9;
}

double bus_bandwidth(const Case& c, const Result& result) {
  return algorithm_bandwidth(c, result) * c.bus_factor();
}

const char* op_of(const Case& c) { return reduces(c.collective) ? kOpNames[c.op] : "none"; }

int root_of(const Case& c) { return c.collective == Collective::broadcast ? c.root : -1; }

std::string wrong_or(const Result& result, const char* unchecked) {
  return result.wrong ? std::to_string(*result.wrong) : unchecked;
}

void print_results(const Row& row) {
  for (const Result& result : {row.out_of_place, row.in_place}) {
    std::printf(" %10.2f %7.2f %7.2f %6s", result.seconds * 1e6,
                algorithm_bandwidth(row.shape, result), bus_bandwidth(row.shape, result),
                wrong_or(result, "N/A").c_str());
  }
}

}  // namespace

Report::Report(const Options& options, const sw_comm_info& info) {
  const char* name = kCollectiveNames[static_cast<int>(options.collective)];
  const char* version = nullptr;
  check(sw_version(&version));
  if (!options.json_path.empty()) {
    json_.reset(std::fopen(options.json_path.c_str(), "w"));
    if (!json_) throw std::system_error(errno, std::generic_category(), "-J " + options.json_path);
    std::fprintf(json_.get(),
                 R"({"collective": "%s", "version": "%s", "ranks": %d, "transport": "%s", )"
                 R"("library_buffers": %s, "results": [)",
                 name, version, info.world_size, info.transport,
                 options.library_buffers ? "true" : "false");
  }
  std::printf("# Shardwire %s %s: ranks %d, transport %s, threads a rank %d, %s buffers, %s\n",
              version, name, info.world_size, info.transport, info.threads,
              options.library_buffers ? "the library's" : "the caller's",
              options.with_stream ? "on a stream" : "blocking calls");
  std::printf("# warmup iters: %d iters: %d agg iters: %d validation: %d\n#\n",
              options.timing.warmups, options.timing.iterations, options.fused, options.checks);
  std::printf("#%74s%32s\n", "out-of-place", "in-place");
  constexpr const char* kHeading = "#%11s %13s %9s %7s %7s %10s %7s %7s %6s %10s %7s %7s %6s\n";
  std::printf(kHeading, "size", "count", "type", "redop", "root", "time", "algbw", "busbw",
              "#wrong", "time", "algbw", "busbw", "#wrong");
  std::printf(kHeading, "(B)", "(elements)", "", "", "", "(us)", "(GB/s)", "(GB/s)", "", "(us)",
              "(GB/s)", "(GB/s)", "");
  std::fflush(stdout);
}

void Report::add(const Row& row, const std::optional<Row>& nccl) {
  const Case& c = row.shape;
  std::printf("%12" PRId64 " %13" PRId64 " %9s %7s %7d", c.bytes(), c.count(), kTypeNames[c.dtype],
              op_of(c), root_of(c));
  print_results(row);
  write_json(row, "shardwire");
  if (nccl) {
    // A comment, so that whatever reads nccl-tests' table sees one row a size.
    std::printf("\n#%51s", "plain NCCL");
    print_results(*nccl);
    write_json(*nccl, "nccl");
  }
  std::printf("\n");
  std::fflush(stdout);
  bus_bandwidth_sum_ += bus_bandwidth(c, row.out_of_place) + bus_bandwidth(c, row.in_place);
  measurements_ += 2;
}

void Report::write_json(const Row& row, const char* backend) {
  if (!json_) return;
  const Case& c = row.shape;
  std::fprintf(json_.get(),
               "%s\n"
               R"({"backend": "%s", "size": %)" PRId64 R"(, "count": %)" PRId64
               R"(, "type": "%s", "redop": "%s", "root": %d)",
               separator_, backend, c.bytes(), c.count(), kTypeNames[c.dtype], op_of(c),
               root_of(c));
  const auto write = [&](const char* key, const Result& result) {
    std::fprintf(json_.get(), R"(, "%s": {"time": %g, "alg_bw": %g, "bus_bw": %g, "nwrong": %s})",
                 key, result.seconds * 1e6, algorithm_bandwidth(c, result),
                 bus_bandwidth(c, result), wrong_or(result, "null").c_str());
  };
  write("out_of_place", row.out_of_place);
  write("in_place", row.in_place);
  std::fputs("}", json_.get());
  separator_ = ",";
}

void Report::finish(std::int64_t wrong) {
  const double mean = bus_bandwidth_sum_ / static_cast<double>(measurements_);
  std::printf("# Out of bounds values : %" PRId64 " %s\n", wrong, wrong == 0 ? "OK" : "FAILED");
  std::printf("# Avg bus bandwidth    : %g\n#\n", mean);
  if (!json_) return;
  std::fprintf(json_.get(), "\n], \"out_of_bounds\": %" PRId64 ", \"average_bus_bandwidth\": %g}\n",
               wrong, mean);
  if (std::fflush(json_.get()) != 0 || std::ferror(json_.get()) != 0) {
    throw std::system_error(errno, std::generic_category(), "-J");
  }
}

}  // namespace sw::perf
