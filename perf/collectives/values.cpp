#include "perf/collectives/values.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <functional>

#include "kernels/element.hpp"

namespace sw::perf {
namespace {

// Values repeat, so that big buffers are filled and compared at the speed of memory. The period is
// a prime, so no chunk or shard of a likely size is a multiple of it.
constexpr std::int64_t kPeriod = 8191;

// Keeps a result over all ranks within 255, which bfloat16 and uint8 still hold, or 127 for int8.
int value_of(const Case& c, int rank, std::int64_t index, int seed) {
  std::uint64_t mixed = ((std::uint64_t{1} * seed * c.world_size + rank) * kPeriod + index + 1);
  mixed *= 0x9E3779B97F4A7C15;
  mixed = ((mixed ^ (mixed >> 32)) * 0x9E3779B97F4A7C15) >> 32;
  const std::int64_t place = (rank + index) % c.world_size;
  if (c.op == SW_PROD) return place < 4 ? static_cast<int>(1 + mixed % 3) : 1;
  const int most = c.dtype == SW_INT8 ? 127 : 255;
  return place < most ? static_cast<int>(mixed % (std::max(most / c.world_size, 1) + 1)) : 0;
}

double reduced_value(const Case& c, std::int64_t index, int seed) {
  double result = value_of(c, 0, index, seed);
  for (int rank = 1; rank < c.world_size; ++rank) {
    const double value = value_of(c, rank, index, seed);
    result = c.op == SW_MIN    ? std::min(result, value)
             : c.op == SW_MAX  ? std::max(result, value)
             : c.op == SW_PROD ? result * value
                               : result + value;
  }
  return c.op == SW_AVG ? result / c.world_size : result;
}

template <class T>
void put(std::byte* at, T value) {
  std::memcpy(at, &value, sizeof value);
}

template <class T>
T get(const std::byte* at) {
  T value;
  std::memcpy(&value, at, sizeof value);
  return value;
}

void store(sw_dtype dtype, std::byte* at, double value) {
  if (dtype == SW_FLOAT32) put(at, static_cast<float>(value));
  if (dtype == SW_FLOAT16) put(at, element::to_float16(static_cast<float>(value)));
  if (dtype == SW_BFLOAT16) put(at, element::to_bfloat16(static_cast<float>(value)));
  if (dtype == SW_FLOAT64) put(at, value);
  if (dtype == SW_INT32 || dtype == SW_UINT32) put(at, static_cast<std::int32_t>(value));
  if (dtype == SW_INT64 || dtype == SW_UINT64) put(at, static_cast<std::int64_t>(value));
  // The 8-bit floats only move, so any byte will do for them.
  if (kTypeBytes[dtype] == 1) put(at, static_cast<std::uint8_t>(value));
}

// An average may be rounded twice, as a factor and as a product.
bool close_to_average(sw_dtype dtype, const std::byte* at, double wanted) {
  const auto within = [&](double got, int bits) {
    return std::abs(got - wanted) <= std::ldexp(wanted, -bits);
  };
  if (dtype == SW_FLOAT16) return within(element::from_float16(get<std::uint16_t>(at)), 10);
  if (dtype == SW_BFLOAT16) return within(element::from_bfloat16(get<std::uint16_t>(at)), 7);
  return dtype == SW_FLOAT32 ? within(get<float>(at), 22) : within(get<double>(at), 51);
}

using Values = std::function<double(std::int64_t index)>;

// One period, or less, of the values from index `first` on.
std::vector<std::byte> period_of(const Case& c, const Values& values, std::int64_t first,
                                 std::int64_t count) {
  count = std::min(count, kPeriod);
  std::vector<std::byte> period(count * c.element_bytes());
  for (std::int64_t i = 0; i < count; ++i) {
    store(c.dtype, &period[i * c.element_bytes()], values((first + i) % kPeriod));
  }
  return period;
}

std::int64_t count_different(const Case& c, const std::byte* output, const Piece& piece,
                             const Values& values) {
  const std::int64_t size = c.element_bytes();
  const std::int64_t first = piece.send_offset;
  const auto period = period_of(c, values, first, piece.count);
  const bool averaged = c.has(kReduces) && c.op == SW_AVG;
  output += piece.recv_offset * size;
  std::int64_t wrong = 0;
  for (std::int64_t begin = 0; begin < piece.count; begin += kPeriod) {
    const std::int64_t length = std::min(kPeriod, piece.count - begin);
    if (std::memcmp(output + begin * size, period.data(), length * size) == 0) continue;
    for (std::int64_t i = 0; i < length; ++i) {
      const std::byte* got = output + (begin + i) * size;
      if (std::memcmp(got, &period[i * size], size) == 0) continue;
      if (!averaged || !close_to_average(c.dtype, got, values((first + i) % kPeriod))) ++wrong;
    }
  }
  return wrong;
}

}  // namespace

std::vector<std::byte> input_pattern(const Case& c, int rank, int seed) {
  const auto values = [&](std::int64_t index) { return value_of(c, rank, index, seed); };
  return period_of(c, values, 0, c.send_bytes(rank) / c.element_bytes());
}

std::int64_t count_wrong(const Case& c, const std::vector<std::byte>& output, int rank, int seed) {
  std::int64_t wrong = 0;
  for (const Piece& piece : c.takes(rank)) {
    wrong += count_different(c, output.data(), piece, [&](std::int64_t index) {
      return c.has(kReduces) ? reduced_value(c, index, seed)
                             : value_of(c, piece.giver, index, seed);
    });
    if (c.has(kReduces)) break;  // All of its pieces land in one place.
  }
  return wrong;
}

}  // namespace sw::perf
