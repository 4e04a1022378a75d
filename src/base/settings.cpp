#include "base/settings.hpp"

#include <array>
#include <charconv>
#include <cstdlib>
#include <limits>

namespace sw {
namespace {

constexpr std::array kTransports{"auto", "shm", "ucx", "nccl", "tcp"};
constexpr std::array kLogLevels{"off", "notice", "warn", "info", "debug"};
constexpr std::array kRegistrations{"0", "1", "window", "copy-engine"};
constexpr double kMaxTimeout = 1e9;
// A machine is probed once a second, and the first probe must get its answer in time.
constexpr double kMinSilence = 2;
constexpr double kMaxSilence = 3600;

// `names` are in the order of the enum's values, of which the first is the default.
template <class Enum, std::size_t kCount>
Enum read_choice(const char* variable, const std::array<const char*, kCount>& names) {
  const std::string text = environment(variable);
  if (text.empty()) return Enum{};
  std::string lower = text;
  for (char& c : lower) {
    if (c >= 'A' && c <= 'Z') c = static_cast<char>(c - 'A' + 'a');
  }
  std::string known;
  for (std::size_t i = 0; i < kCount; ++i) {
    if (lower == names[i]) return static_cast<Enum>(i);
    known += cat(i == 0 ? "" : ", ", names[i]);
  }
  fail(SW_ERROR_ARGUMENT, variable, " is \"", text, "\"; it must be one of ", known);
}

double read_seconds(const char* variable, double otherwise, double least, double most,
                    const char* range) {
  const std::string text = environment(variable);
  if (text.empty()) return otherwise;
  double seconds = 0;
  const char* end = text.data() + text.size();
  const auto parsed = std::from_chars(text.data(), end, seconds);
  require(parsed.ec == std::errc{} && parsed.ptr == end && seconds >= least && seconds <= most,
          variable, " is \"", text, "\"; it must be a number of seconds, ", range);
  return seconds;
}

LogLevel read_log_level(const char* variable) {
  if (environment(variable).empty()) return LogLevel::notice;
  return static_cast<LogLevel>(read_choice<int>(variable, kLogLevels) - 1);
}

int read_threads(const char* variable) {
  const std::string text = environment(variable);
  if (text.empty()) return SW_AUTO;
  int threads = 0;
  const char* end = text.data() + text.size();
  const auto parsed = std::from_chars(text.data(), end, threads);
  require(parsed.ec == std::errc{} && parsed.ptr == end && threads >= 1 && threads <= kMaxThreads,
          variable, " is \"", text, "\"; it must be a whole number from 1 to ", kMaxThreads);
  return threads;
}

}  // namespace

std::string environment(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe)
  return value == nullptr ? "" : value;
}

Settings Settings::from_environment() {
  Settings settings;
  settings.transport = read_choice<TransportChoice>("SHARDWIRE_TRANSPORT", kTransports);
  settings.address = environment("SHARDWIRE_ADDR");
  settings.token = environment("SHARDWIRE_TOKEN");
  settings.interface = environment("SHARDWIRE_INTERFACE");
  settings.timeout =
      read_seconds("SHARDWIRE_TIMEOUT", settings.timeout, std::numeric_limits<double>::min(),
                   kMaxTimeout, "above 0 and at most 1e9");
  settings.silence = read_seconds("SHARDWIRE_SILENCE_TIMEOUT", settings.silence, kMinSilence,
                                  kMaxSilence, "from 2 to 3600");
  settings.single_copy = read_choice<int>("SHARDWIRE_SINGLE_COPY", std::array{"on", "off"}) == 0;
  settings.sum_order = read_choice<SumOrder>("SHARDWIRE_SUM_ORDER", std::array{"rank", "machine"});
  settings.machine = environment("SHARDWIRE_MACHINE");
  settings.log = read_log_level("SHARDWIRE_LOG");
  settings.threads = read_threads("SHARDWIRE_THREADS");
  settings.trace = environment("SHARDWIRE_TRACE");
  settings.nccl_register = read_choice<Registration>("SHARDWIRE_NCCL_REGISTER", kRegistrations);
  set_log_level(settings.log);
  return settings;
}

const char* name_of(TransportChoice transport) {
  return kTransports.at(static_cast<std::size_t>(transport));
}

const char* name_of(Registration registration) {
  return kRegistrations.at(static_cast<std::size_t>(registration));
}

}  // namespace sw
