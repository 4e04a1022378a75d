#include "perf/collectives/report.hpp"

#include <unistd.h>

#include <cerrno>
#include <cinttypes>
#include <ctime>
#include <nlohmann/json.hpp>
#include <string>
#include <system_error>

namespace sw::perf {
namespace {

using Json = nlohmann::ordered_json;

double algorithm_bandwidth(const Case& c, const Result& result) {
  return static_cast<double>(c.bytes()) / result.seconds / 1e9;
}

double bus_bandwidth(const Case& c, const Result& result) {
  return algorithm_bandwidth(c, result) * c.bus_factor();
}

const char* op_of(const Case& c) { return c.has(kReduces) ? kOpNames[c.op] : "none"; }

int root_of(const Case& c) { return describe(c.collective).has_root() ? c.root : -1; }

void print_results(const Row& row) {
  for (const Result& result : {row.out_of_place, row.in_place}) {
    std::printf(" %10.2f %7.2f %7.2f %6s", result.seconds * 1e6,
                algorithm_bandwidth(row.shape, result), bus_bandwidth(row.shape, result),
                result.wrong ? std::to_string(*result.wrong).c_str() : "N/A");
  }
}

std::string local_time() {
  const std::time_t now = std::time(nullptr);
  std::tm parts{};
  std::array<char, 32> text{};
  std::strftime(text.data(), text.size(), "%F %T", localtime_r(&now, &parts));
  return text.data();
}

// nccl-tests writes its booleans as strings.
const char* word_for(bool value) { return value ? "true" : "false"; }

std::string text_of(const Json& json) {
  return json.dump(-1, ' ', false, Json::error_handler_t::replace);
}

// The file is one object that is written as the run goes, so these have no braces.
std::string members_of(const Json& object) {
  const std::string text = text_of(object);
  return text.substr(1, text.size() - 2);
}

// People pass results around, so the file gets only settings, and never the job's secret.
Json settings() {
  Json found = Json::array();
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string text = *entry;
    if (text.substr(0, text.find('=')).find("TOKEN") != std::string::npos) continue;
    for (const char* prefix : {"SHARDWIRE_", "NCCL_", "UCX_", "CUDA_"}) {
      if (text.starts_with(prefix)) found.push_back(text);
    }
  }
  return found;
}

Json config_of(const Options& options, const std::vector<Place>& places) {
  Json devices = Json::array();
  for (const Place& place : places) {
    devices.push_back({{"rank", devices.size()},
                       {"group", place.group},
                       {"pid", place.pid},
                       {"hostname", place.host.data()},
                       {"device", place.device_index},
                       {"device_hex", place.device.bus.data()},
                       {"device_info", place.device.model.data()}});
  }
  return {{"nthreads", 1},
          {"ngpus", 1},
          {"minimum_bytes", options.sizes.front()},
          {"maximum_bytes", options.max_bytes},
          {options.step_multiplies ? "step_factor" : "step_bytes", options.step},
          {"warmup_iters", options.timing.warmups},
          {"iterations", options.timing.iterations},
          {"aggregated_iterations", options.fused},
          {"validation", options.checks},
          {"graph", 0},
          {"blocking_collectives", word_for(options.timing.blocking != Blocking::none)},
          {"parallel_init", word_for(options.parallel_init != 0)},
          {"devices", devices}};
}

void print_header(const Options& options, const std::vector<Place>& places) {
  const Description& kind = describe(options.collective);
  std::printf("# Collective test starting: %s_perf\n", kind.name);
  std::printf("# nThread 1 nGpus 1 minBytes %" PRId64 " maxBytes %" PRId64 " step: %" PRId64 "(%s)",
              options.sizes.front(), options.max_bytes, options.step,
              options.step_multiplies ? "factor" : "bytes");
  std::printf(" warmup iters: %d iters: %d agg iters: %d validation: %d graph: 0\n",
              options.timing.warmups, options.timing.iterations, options.fused, options.checks);
  if (!kind.has(kInPlace)) std::printf("# Never in place: both halves of a row are out of place\n");
  std::printf("#\n# Using devices\n");
  for (int rank = 0; const Place& place : places) {
    std::printf("#  Rank %2d Group %2d Pid %6d on %10s device %2d [%s] %s\n", rank++, place.group,
                place.pid, place.host.data(), place.device_index, place.device.bus.data(),
                place.device.model.data());
  }
  std::printf("#\n");
  std::printf("#%74s%32s\n", "out-of-place", "in-place");
  constexpr const char* kHeading = "#%11s %13s %9s %7s %7s %10s %7s %7s %6s %10s %7s %7s %6s\n";
  std::printf(kHeading, "size", "count", "type", "redop", "root", "time", "algbw", "busbw",
              "#wrong", "time", "algbw", "busbw", "#wrong");
  std::printf(kHeading, "(B)", "(elements)", "", "", "", "(us)", "(GB/s)", "(GB/s)", "", "(us)",
              "(GB/s)", "(GB/s)", "");
  std::fflush(stdout);
}

}  // namespace

Report::Report(const Options& options, const sw_comm_info& info, const std::vector<Place>& places)
    : options_(options) {
  const char* name = describe(options.collective).name;
  const char* version = nullptr;
  check(sw_version(&version));
  if (!options.json_path.empty()) {
    json_.reset(std::fopen(options.json_path.c_str(), "w"));
    if (!json_) throw std::system_error(errno, std::generic_category(), "-J " + options.json_path);
    const Json head = {{"collective", name},
                       {"version", version},
                       {"ranks", info.world_size},
                       {"transport", info.transport},
                       {"library_buffers", options.library_buffers},
                       {"start_time", local_time()},
                       {"args", options.arguments},
                       {"env", settings()},
                       {"config", config_of(options, places)}};
    std::fprintf(json_.get(), "{%s,\n\"results\":[", members_of(head).c_str());
  }
  std::printf("# Shardwire %s %s: ranks %d, transport %s, threads a rank %d, %s buffers, %s\n",
              version, name, info.world_size, info.transport, info.threads,
              options.library_buffers ? "the library's" : "the caller's",
              options.with_stream ? "on a stream" : "blocking calls");
  print_header(options, places);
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
  const auto json_of = [&](const Result& result) {
    return Json{{"time", result.seconds * 1e6},
                {"alg_bw", algorithm_bandwidth(c, result)},
                {"bus_bw", bus_bandwidth(c, result)},
                {"nwrong", result.wrong ? Json(*result.wrong) : Json()}};
  };
  const Json record = {{"backend", backend},
                       {"size", c.bytes()},
                       {"count", c.count()},
                       {"type", kTypeNames[c.dtype]},
                       {"redop", op_of(c)},
                       {"root", root_of(c)},
                       {"out_of_place", json_of(row.out_of_place)},
                       {"in_place", json_of(row.in_place)},
                       {"actual_iterations", options_.timing.iterations},
                       {"experiment_name", ""}};
  std::fprintf(json_.get(), "%s\n%s", separator_, text_of(record).c_str());
  separator_ = ",";
}

bool Report::finish(std::int64_t wrong) {
  constexpr double kTolerance = 0.9;  // That of nccl-tests, so that a gate means the same.
  const double mean = bus_bandwidth_sum_ / static_cast<double>(measurements_);
  const std::optional<double> least = options_.environment.min_bandwidth;
  const bool enough = !least || mean >= *least * kTolerance;
  const char* verdict = enough ? " OK" : " FAILED";
  std::printf("# Out of bounds values : %" PRId64 " %s\n", wrong, wrong == 0 ? "OK" : "FAILED");
  std::printf("# Avg bus bandwidth    : %g%s\n#\n", mean, least ? verdict : "");
  std::printf("# Collective test concluded: %s_perf\n", describe(options_.collective).name);
  std::fflush(stdout);
  if (!json_) return enough;
  const Json tail = {{"out_of_bounds", {{"count", wrong}, {"okay", word_for(wrong == 0)}}},
                     {"average_bus_bandwidth",
                      {{"bandwidth", mean}, {"okay", least ? word_for(enough) : "unchecked"}}},
                     {"errors", Json::array()},
                     {"end_time", local_time()}};
  std::fprintf(json_.get(), "\n],%s}\n", members_of(tail).c_str());
  if (std::fflush(json_.get()) != 0 || std::ferror(json_.get()) != 0) {
    throw std::system_error(errno, std::generic_category(), "-J");
  }
  return enough;
}

}  // namespace sw::perf
