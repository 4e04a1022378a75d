#include "base/log.hpp"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <mutex>

namespace sw {
namespace {

std::atomic<LogLevel> current_level{LogLevel::notice};

std::atomic<LogLevel> callback_level{LogLevel::off};  // Off while there is no callback.
std::mutex callback_mutex;                            // Held while it runs.
sw_log_fn callback_function = nullptr;
void* callback_user = nullptr;

bool has_callback() { return callback_level.load(std::memory_order_relaxed) != LogLevel::off; }

}  // namespace

void set_log_level(LogLevel level) { current_level.store(level, std::memory_order_relaxed); }

void set_log_callback(sw_log_fn callback, void* user, LogLevel level) {
  const std::lock_guard lock(callback_mutex);
  callback_function = callback;
  callback_user = user;
  callback_level = callback == nullptr ? LogLevel::off : level;
}

bool log_enabled(LogLevel level) {
  return level <= (has_callback() ? callback_level : current_level).load(std::memory_order_relaxed);
}

void write_log(LogLevel level, std::string_view text) {
  if (has_callback()) {
    const std::string message(text);
    const std::lock_guard lock(callback_mutex);
    if (level <= callback_level) {
      const auto shown = static_cast<sw_log_level>(std::max(level, LogLevel::warn));
      callback_function(callback_user, shown, message.c_str());
    }
    return;
  }
  static constexpr std::array kNames{"notice", "warning", "info", "debug"};
  const std::string line = cat("shardwire[", getpid(), "] ",
                               kNames.at(static_cast<std::size_t>(level)), ": ", text, "\n");
  [[maybe_unused]] const auto written = write(STDERR_FILENO, line.data(), line.size());
}

}  // namespace sw
