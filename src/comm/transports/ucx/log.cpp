#include "comm/transports/ucx/log.hpp"

#include <array>
#include <atomic>
#include <cerrno>
#include <cstdarg>
#include <cstdio>
#include <deque>
#include <mutex>
#include <system_error>

#include "base/log.hpp"

namespace sw::ucx {
namespace {

constexpr std::size_t kLinesKept = 3;

struct KeptLines {
  std::mutex mutex;
  std::deque<std::string> lines;
  bool printed_anyway = false;
  std::atomic<std::uint64_t> shortages{0};
};

// Never destroyed: UCX logs while the process exits.
KeptLines& kept() {
  static auto* const lines = new KeptLines;
  return *lines;
}

thread_local int quiet_scopes = 0;

[[gnu::format(printf, 6, 0)]] ucs_log_func_rc_t keep_line(
    const char* /*file*/, unsigned /*line*/, const char* /*function*/, ucs_log_level_t level,
    const ucs_log_component_config_t* /*component*/, const char* format, va_list arguments) noexcept
    try {
  if (level != UCS_LOG_LEVEL_ERROR && level != UCS_LOG_LEVEL_WARN) return UCS_LOG_FUNC_RC_CONTINUE;
  std::array<char, 512> text{};
  const int error = errno;  // The next handler's "%m" needs it too.
  std::vsnprintf(text.data(), text.size(), format, arguments);
  {
    const std::lock_guard lock(kept().mutex);
    std::deque<std::string>& lines = kept().lines;
    if (lines.empty() || lines.back() != text.data()) lines.emplace_back(text.data());
    if (lines.size() > kLinesKept) lines.pop_front();
  }
  if (quiet_scopes == 0 && tells_of_descriptors(text.data())) ++kept().shortages;
  const bool quiet = quiet_scopes > 0 && !kept().printed_anyway;
  if (quiet) {
    log_at(level == UCS_LOG_LEVEL_ERROR ? LogLevel::warn : LogLevel::debug, "UCX: ", text.data());
  }
  errno = error;
  return quiet ? UCS_LOG_FUNC_RC_STOP : UCS_LOG_FUNC_RC_CONTINUE;
} catch (const std::bad_alloc&) {
  return UCS_LOG_FUNC_RC_CONTINUE;
}

}  // namespace

QuietScope::QuietScope() { ++quiet_scopes; }
QuietScope::~QuietScope() { --quiet_scopes; }

ucs_log_func_t log_handler(bool site_wants_log) {
  kept().printed_anyway = site_wants_log;
  return keep_line;
}

std::string logged_lines() {
  const std::lock_guard lock(kept().mutex);
  std::string text;
  for (const std::string& line : kept().lines)
    text += cat(text.empty() ? "; UCX logged: " : "; ", line);
  return text;
}

bool tells_of_descriptors(std::string_view text) {
  // For sockets, UCX has words of its own.
  return text.find("ulimit -n") != std::string_view::npos ||
         text.find(std::generic_category().message(EMFILE)) != std::string_view::npos;
}

std::uint64_t descriptor_shortages() { return kept().shortages; }

void forget_log() {
  const std::lock_guard lock(kept().mutex);
  kept().lines.clear();
}

}  // namespace sw::ucx
