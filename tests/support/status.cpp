#include "support/status.hpp"

#include <stdexcept>

namespace sw::test {

testing::AssertionResult failed_with(sw_status got, sw_status wanted, const std::string& text) {
  const std::string message = got == SW_OK ? "" : sw_last_error();
  if (got == wanted && message.find(text) != std::string::npos) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "got status " << got << " \"" << message << "\", wanted "
                                     << wanted << " with \"" << text << '"';
}

void ok(sw_status status) {
  if (status == SW_OK) return;
  throw std::runtime_error("status " + std::to_string(status) + ": " + sw_last_error());
}

std::string error_of(const std::function<void()>& work) {
  try {
    work();
  } catch (const std::exception& error) {
    return error.what();
  }
  return "no error";
}

}  // namespace sw::test
