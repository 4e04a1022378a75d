#include "perf/collectives/options.hpp"

#include <CLI/CLI.hpp>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <stdexcept>

#include "local_ranks.h"

namespace sw::perf {
namespace {

constexpr int kMostRepeats = 1'000'000'000;
constexpr double kLongestTimeout = 1e9;  // The library takes no more.
constexpr std::size_t kMostSizes = 1'000'000;

// Flags that are turned into options only once all are known.
struct Words {
  std::string min_bytes = "32M";
  std::string max_bytes = "32M";
  std::string step_bytes = "1M";
  int step_factor = 1;
  std::string type = "float";
  std::string op = "sum";
  std::string root = "0";
  std::string device = "host";
  int average = 1;
  int registered = 0;
  int blocking = 0;
  int stream_null = 0;
};

[[noreturn]] void refuse(const std::string& flag, const std::string& reason) {
  throw CLI::ValidationError(flag, reason);
}

std::int64_t parse_size(const std::string& flag, const std::string& text) {
  char* end = nullptr;
  double bytes = std::strtod(text.c_str(), &end);
  const bool has_number = end != text.c_str();
  const std::size_t unit = std::string("KMGT").find(static_cast<char>(std::toupper(*end)));
  if (unit != std::string::npos) {
    bytes = std::ldexp(bytes, 10 * static_cast<int>(unit + 1));
    ++end;
  }
  if (!has_number || *end != '\0' || !(bytes >= 0 && bytes <= 0x1p40)) {
    refuse(flag, "'" + text + "' is not a size from 0 to 1T, such as 4096, 8K or 1.5G");
  }
  return static_cast<std::int64_t>(bytes);
}

void list_sizes(const Words& words, Options& options) {
  const std::int64_t first = parse_size("--minbytes", words.min_bytes);
  const std::int64_t last = parse_size("--maxbytes", words.max_bytes);
  const std::int64_t step = parse_size("--stepbytes", words.step_bytes);
  if (first > last)
    refuse("--minbytes", words.min_bytes + " is above --maxbytes " + words.max_bytes);
  if (step == 0) refuse("--stepbytes", "must be above 0");
  options.max_bytes = last;
  options.step_multiplies = words.step_factor > 1;
  options.step = options.step_multiplies ? words.step_factor : step;
  std::vector<std::int64_t>& sizes = options.sizes;
  for (std::int64_t size = first; size <= last;) {
    if (sizes.size() == kMostSizes) refuse("--stepbytes", "gives more than a million sizes");
    sizes.push_back(size);
    size =
        words.step_factor > 1 ? std::max<std::int64_t>(size * words.step_factor, 1) : size + step;
  }
}

// The index of `word` among `names`, or every index for "all".
template <std::size_t kCount>
std::vector<std::int32_t> choose(const std::string& flag, const std::string& word,
                                 const std::array<const char*, kCount>& names) {
  std::vector<std::int32_t> chosen;
  std::string offered;
  for (std::size_t i = 0; i < kCount; ++i) {
    if (names[i] == nullptr) continue;
    if (word == names[i] || word == "all") chosen.push_back(static_cast<std::int32_t>(i));
    offered += std::string(names[i]) + ", ";
  }
  if (chosen.empty()) refuse(flag, "'" + word + "' is not one of " + offered + "all");
  return chosen;
}

std::optional<int> parse_root(const std::string& word) {
  if (word == "all" || word == "-1") return std::nullopt;
  int root = 0;
  if (!CLI::detail::lexical_cast(word, root) || root < 0) {
    refuse("--root", "'" + word + "' is neither a rank nor all");
  }
  return root;
}

// Takes a flag of nccl-tests only to say why it doesn't apply, unless it has a harmless value.
void add_refused(CLI::App& app, const std::string& names, const std::string& reason,
                 const std::string& harmless) {
  const auto check_value = [=](const std::string& value) {
    if (value != harmless) refuse(names, reason);
  };
  app.add_option_function<std::string>(names, check_value)->group("");
}

void add_flags(CLI::App& app, Options& options, Words& words) {
  const auto text = [&](const char* names, std::string& value, const char* help) {
    app.add_option(names, value, help)->capture_default_str();
  };
  const auto number = [&](const char* names, int& value, int low, int high, const char* help) {
    app.add_option(names, value, help)
        ->capture_default_str()
        ->check(CLI::Range(low, high).description(""));
  };
  text("-b,--minbytes", words.min_bytes, "The first size; K, M and G are binary");
  text("-e,--maxbytes", words.max_bytes, "The last size");
  text("-i,--stepbytes", words.step_bytes, "What each size adds to the one before");
  number("-f,--stepfactor", words.step_factor, 0, 1 << 20, "Above 1: multiplies sizes instead");
  number("-n,--iters", options.timing.iterations, 1, kMostRepeats, "Timed iterations");
  number("-w,--warmup_iters", options.timing.warmups, 0, kMostRepeats, "Untimed iterations");
  number("-m,--agg_iters", options.fused, 1, 4096, "Calls fused into each iteration");
  number("-N,--run_cycles", options.cycles, 0, kMostRepeats, "Runs of all sizes; 0 is for ever");
  number("-c,--check", options.checks, 0, 1 << 20, "Value checks of each size");
  text("-d,--datatype", words.type,
       "float, half, bfloat16, double, [u]int8, [u]int32, [u]int64, f8e4m3, f8e5m2 or all");
  text("-o,--op", words.op, "sum, prod, min, max, avg or all, if the collective reduces");
  text("-r,--root", words.root, "A rank or all, if the collective has a root");
  number("-a,--average", words.average, 0, 3, "Over ranks: 0 rank 0's time, 1 mean, 2 min, 3 max");
  number("-z,--blocking", words.blocking, 0, 2,
         "After each iteration: 1 waits for all ranks, 2 for this one");
  number("-R,--local_register", words.registered, 0, 1,
         "1: the library's buffers; 0: the caller's");
  app.add_option("-y,--stream_null", words.stream_null,
                 "1: blocking calls (the host's default); 0: a stream (CUDA's)")
      ->check(CLI::Range(0, 1).description(""));
  app.add_option("-T,--timeout", options.timeout, "Seconds to wait for an absent rank; 0: no limit")
      ->check(CLI::Range(0.0, kLongestTimeout).description(""));
  app.add_option("-J,--output_file", options.json_path, "Also write the results there, as JSON");
  app.add_option("--ranks", options.ranks, "Ranks to fork, with no launcher (host 2, CUDA 1)")
      ->check(CLI::Range(1, MAX_LOCAL_RANKS).description(""));
  app.add_option("--device", words.device, "Where buffers live")
      ->check(CLI::IsMember({"host", "cuda"}));
  app.add_flag("--nccl", options.plain_nccl, "With --device cuda: also time plain NCCL");

  // Ranks always join in parallel, and -V counts only with a -D that is refused.
  app.add_option("-p,--parallel_init", options.parallel_init)->check(CLI::Range(0, 1))->group("");
  app.add_option("-V,--device_cta_count")->check(CLI::NonNegativeNumber)->group("");

  add_refused(app, "-g,--ngpus", "each rank is a process with one device; use --ranks", "1");
  add_refused(app, "-t,--nthreads", "each rank is a process; use --ranks", "1");
  add_refused(app, "-G,--cudagraph", "collectives can't be captured in a CUDA graph", "0");
  add_refused(app, "-C,--report_cputime", "only elapsed time is reported", "0");
  add_refused(app, "-S,--report_timestamps", "use SHARDWIRE_TRACE for a timeline", "0");
  add_refused(app, "-M,--memory,--memory_report", "memory is not reported", "0");
  add_refused(app, "-x,--cta_policy", "NCCL's policy is left as it is", "0");
  add_refused(app, "-D,--device_implementation", "there are no kernels on NCCL's device API", "0");
  add_refused(app, "-u,--unalign", "buffers are always aligned", "0");
  add_refused(app, "-I,--per_iter_timing", "use SHARDWIRE_TRACE for the time of each call", "0");
}

void settle(const CLI::App& app, Words words, Options& options) {
  // One bound alone moves the other's default out of its way.
  const bool crossed =
      parse_size("--minbytes", words.min_bytes) > parse_size("--maxbytes", words.max_bytes);
  if (crossed && app.count("-b") == 0) words.min_bytes = words.max_bytes;
  if (crossed && app.count("-e") == 0) words.max_bytes = words.min_bytes;
  list_sizes(words, options);
  options.types = choose("--datatype", words.type, kTypeNames);
  // As in nccl-tests, -o and -r pass where they mean nothing.
  const Description& kind = describe(options.collective);
  options.ops =
      kind.has(kReduces) ? choose("--op", words.op, kOpNames) : std::vector<sw_op>{SW_SUM};
  if (kind.has(kReduces) && !can_reduce(options.ops.front(), options.types.front())) {
    if (!can_reduce(SW_SUM, options.types.front())) {
      refuse("--datatype", words.type + " can be moved, but not reduced");
    }
    refuse("--op", "avg needs a floating-point type, not " + words.type);
  }
  options.root = kind.has_root() ? parse_root(words.root) : 0;
  if (options.timeout == 0) options.timeout = kLongestTimeout;
  options.average = static_cast<Average>(words.average);
  options.timing.blocking = static_cast<Blocking>(words.blocking);
  options.library_buffers = words.registered != 0;

  const bool cuda = words.device == "cuda";
  options.device = cuda ? SW_DEVICE_CUDA : SW_DEVICE_HOST;
  options.with_stream = app.count("-y") > 0 ? words.stream_null == 0 : cuda;
  if (options.plain_nccl && !cuda) refuse("--nccl", "needs --device cuda");
  if (options.ranks != 0 && under_launcher())
    refuse("--ranks", "the launcher has started the ranks");
  if (options.ranks == 0) options.ranks = default_ranks(cuda ? 1 : 2);
}

}  // namespace

Options parse_options(Collective collective, int argc, char** argv) {
  const std::string name = describe(collective).name;
  CLI::App app("Times and checks Shardwire's " + name + ".", name + "_perf");
  app.option_defaults()->take_last();
  Options options;
  options.collective = collective;
  options.arguments.assign(argv, argv + argc);
  Words words;
  add_flags(app, options, words);
  try {
    app.parse(argc, argv);
    settle(app, words, options);
    options.environment = read_environment();
  } catch (const std::invalid_argument& error) {
    std::fprintf(stderr, "%s\n", error.what());
    std::exit(2);
  } catch (const CLI::ParseError& error) {
    std::exit(app.exit(error) == 0 ? EXIT_SUCCESS : 2);
  }
  return options;
}

}  // namespace sw::perf
