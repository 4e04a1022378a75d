// How a program hears from the library: the names of statuses, and the log.
#include <array>

#include "api/boundary.hpp"
#include "base/log.hpp"

const char* sw_status_name(sw_status status) {
  static constexpr std::array kNames{"SW_OK",
                                     "SW_ERROR_ARGUMENT",
                                     "SW_ERROR_STATE",
                                     "SW_ERROR_MEMORY",
                                     "SW_ERROR_UNAVAILABLE",
                                     "SW_ERROR_SYSTEM",
                                     "SW_ERROR_DEVICE",
                                     "SW_ERROR_MISMATCH",
                                     "SW_ERROR_PEER",
                                     "SW_ERROR_TIMEOUT",
                                     "SW_ERROR_ABORTED",
                                     "SW_ERROR_FORKED",
                                     "SW_ERROR_CHECKPOINT",
                                     "SW_ERROR_CALLBACK",
                                     "SW_ERROR_NUMERIC",
                                     "SW_ERROR_INTERNAL"};
  static_assert(kNames.size() == SW_ERROR_INTERNAL + 1);
  return status >= 0 && status < std::ssize(kNames) ? kNames.at(status) : "unknown status";
}

sw_status sw_set_log_callback(sw_log_fn callback, void* user, sw_log_level level) {
  return sw::api::guard([&] {
    sw::require(callback == nullptr || (level >= SW_LOG_WARN && level <= SW_LOG_DEBUG), level,
                " is not an sw_log_level");
    sw::set_log_callback(callback, user, static_cast<sw::LogLevel>(level));
  });
}
