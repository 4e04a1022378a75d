#include "perf/collectives/environment.hpp"

#include <strings.h>

#include <algorithm>
#include <climits>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <stdexcept>
#include <string>

namespace sw::perf {
namespace {

// Scripts often pass on a variable that is empty, so that counts as unset.
const char* variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr && *value != '\0' ? value : nullptr;
}

[[noreturn]] void refuse(const char* name, const char* wanted) {
  throw std::invalid_argument(std::string(name) + ": '" + variable(name) + "' is not " + wanted);
}

// Negative for anything but a natural number. Base 0 takes the prefixes of C, and 0b.
long long parse_number(const char* text, int base) {
  text += std::strspn(text, " \t");
  if (base == 0 && strncasecmp(text, "0b", 2) == 0) return parse_number(text + 2, 2);
  char* end = nullptr;
  const long long number = std::strtoll(text, &end, base);
  return end != text && *end == '\0' ? number : -1;
}

Split read_split() {
  if (const char* text = variable("NCCL_TESTS_SPLIT_MASK")) {
    const long long mask = parse_number(text, 16);
    if (mask < 0) refuse("NCCL_TESTS_SPLIT_MASK", "a hexadecimal mask, such as 0x7");
    return {'&', static_cast<int>(mask & INT_MAX)};
  }
  const char* text = variable("NCCL_TESTS_SPLIT");
  if (text == nullptr) return {};
  for (const auto& [word, sign] :
       {std::pair{"AND", '&'}, {"OR", '|'}, {"MOD", '%'}, {"DIV", '/'}}) {
    const std::size_t length = *text == sign ? 1 : std::strlen(word);
    if (*text != sign && strncasecmp(text, word, length) != 0) continue;
    const long long number = parse_number(text + length, 0);
    const bool divides = sign == '%' || sign == '/';
    if (number < (divides ? 1 : 0)) break;
    return {sign,
            static_cast<int>(divides ? std::min<long long>(number, INT_MAX) : number & INT_MAX)};
  }
  refuse("NCCL_TESTS_SPLIT", "AND or OR with a mask, or MOD or DIV with a number above 0");
}

}  // namespace

int Split::group_of(int rank) const {
  if (operation == '&') return rank & operand;
  if (operation == '|') return rank | operand;
  return operation == '%' ? rank % operand : rank / operand;
}

Environment read_environment() {
  Environment environment;
  environment.split = read_split();
  if (const char* text = variable("NCCL_TESTS_MIN_BW")) {
    char* end = nullptr;
    const double least = std::strtod(text, &end);
    if (*end != '\0' || !std::isfinite(least)) refuse("NCCL_TESTS_MIN_BW", "a number of GB/s");
    if (least >= 0) environment.min_bandwidth = least;
  }
  if (const char* text = variable("NCCL_TESTS_DEVICE")) {
    const long long index = parse_number(text, 10);
    if (index < 0 || index > INT_MAX) refuse("NCCL_TESTS_DEVICE", "the number of a device");
    environment.device_index = static_cast<int>(index);
  }
  return environment;
}

}  // namespace sw::perf
