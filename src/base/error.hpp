#pragma once

#include <shardwire/types.h>

#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>

namespace sw {

// The one exception type. The C boundary turns it into a status and a message.
class Error : public std::runtime_error {
 public:
  Error(sw_status status, const std::string& message)
      : std::runtime_error(message), status_(status) {}
  [[nodiscard]] sw_status status() const { return status_; }

 private:
  sw_status status_;
};

void append_text(std::string& text, std::string_view part);
void append_text(std::string& text, double part);
template <class T>
requires std::is_integral_v<T>
void append_text(std::string& text, T part) { append_text(text, std::to_string(part)); }

// Joins text and numbers.
template <class... Parts>
std::string cat(const Parts&... parts) {
  std::string text;
  (append_text(text, parts), ...);
  return text;
}

// "12.4 GiB"
std::string format_bytes(std::size_t bytes);

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(sw_status status, const Parts&... parts) {
  throw Error(status, cat(parts...));
}

template <class... Parts>
void require(bool holds, const Parts&... parts) {
  if (!holds) fail(SW_ERROR_ARGUMENT, parts...);
}

template <class... Parts>
void require_state(bool holds, const Parts&... parts) {
  if (!holds) fail(SW_ERROR_STATE, parts...);
}

// Fails with "what: <errno's text>".
[[noreturn]] void fail_errno(std::string_view what);

// The exception that is being handled, as an Error. Only inside a catch block.
Error current_error();

}  // namespace sw
