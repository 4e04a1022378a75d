#include "base/error.hpp"

#include <array>
#include <cerrno>
#include <cstdio>
#include <system_error>

namespace sw {

void append_text(std::string& text, std::string_view part) { text += part; }

void append_text(std::string& text, double part) {
  std::array<char, 32> digits{};
  std::snprintf(digits.data(), digits.size(), "%g", part);
  text += digits.data();
}

std::string format_bytes(std::size_t bytes) {
  if (bytes < 1024) return cat(bytes, " B");
  static constexpr std::array kUnits{"KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  double value = static_cast<double>(bytes) / 1024;
  std::size_t unit = 0;
  for (; value >= 1024; ++unit) value /= 1024;
  std::array<char, 32> text{};
  std::snprintf(text.data(), text.size(), "%.1f %s", value, kUnits.at(unit));
  return text.data();
}

void fail_errno(std::string_view what) {
  const int code = errno;
  fail(code == ENOMEM ? SW_ERROR_MEMORY : SW_ERROR_SYSTEM, what, ": ",
       std::generic_category().message(code), code == EMFILE ? "; raise `ulimit -n`" : "");
}

Error current_error() {
  try {
    throw;
  } catch (const Error& error) {
    return error;
  } catch (const std::bad_alloc&) {
    return {SW_ERROR_MEMORY, "out of host memory"};
  } catch (const std::system_error& error) {
    return {SW_ERROR_SYSTEM, error.what()};
  } catch (const std::exception& error) {
    return {SW_ERROR_INTERNAL, error.what()};
  } catch (...) {
    return {SW_ERROR_INTERNAL, "unknown exception"};
  }
}

}  // namespace sw
