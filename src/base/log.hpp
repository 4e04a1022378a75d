// Lines for the caller's callback, or on standard error at the level of SHARDWIRE_LOG.
#pragma once

#include "base/error.hpp"

namespace sw {

// From `warn` on these are the values of sw_log_level. A callback gets a notice as a warning.
enum class LogLevel { off = -1, notice, warn, info, debug };

void set_log_level(LogLevel level);
// A callback takes the place of standard error and of that level. Null undoes that.
void set_log_callback(sw_log_fn callback, void* user, LogLevel level);
bool log_enabled(LogLevel level);
// One write for each line, so that the lines of ranks that share a terminal don't mix.
void write_log(LogLevel level, std::string_view text);

template <class... Parts>
void log_at(LogLevel level, const Parts&... parts) {
  if (log_enabled(level)) write_log(level, cat(parts...));
}

// For what a user must see without asking, since the job would otherwise seem to hang.
template <class... Parts>
void log_notice(const Parts&... parts) {
  log_at(LogLevel::notice, parts...);
}

template <class... Parts>
void log_warn(const Parts&... parts) {
  log_at(LogLevel::warn, parts...);
}

template <class... Parts>
void log_info(const Parts&... parts) {
  log_at(LogLevel::info, parts...);
}

template <class... Parts>
void log_debug(const Parts&... parts) {
  log_at(LogLevel::debug, parts...);
}

}  // namespace sw
