#include "base/log.hpp"

#include <unistd.h>

#include <array>
#include <atomic>

namespace sw {
namespace {

std::atomic<LogLevel> current_level{LogLevel::off};

}  // namespace

void set_log_level(LogLevel level) { current_level.store(level, std::memory_order_relaxed); }

bool log_enabled(LogLevel level) { return level <= current_level.load(std::memory_order_relaxed); }

void write_log(LogLevel level, std::string_view text) {
  static constexpr std::array kNames{"", "warning", "info", "debug"};
  const std::string line = cat("shardwire[", getpid(), "] ",
                               kNames.at(static_cast<std::size_t>(level)), ": ", text, "\n");
  [[maybe_unused]] const auto written = write(STDERR_FILENO, line.data(), line.size());
}

}  // namespace sw
