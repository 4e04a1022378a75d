#include "perf/collectives/case.hpp"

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

// Keeps a sum over all ranks within 255, which bfloat16 and uint8 still hold.
int value_of(int rank, int world_size, std::int64_t index, int seed) {
  if ((rank + index) % world_size >= 255) return 0;
  std::uint64_t mixed = ((std::uint64_t{1} * seed * world_size + rank) * kPeriod + index + 1);
  mixed *= 0x9E3779B97F4A7C15;
  mixed = (mixed ^ (mixed >> 32)) * 0x9E3779B97F4A7C15;
  return static_cast<int>((mixed >> 32) % (std::max(255 / world_size, 1) + 1));
}

double reduced_value(const Case& c, std::int64_t index, int seed) {
  double result = value_of(0, c.world_size, index, seed);
  for (int rank = 1; rank < c.world_size; ++rank) {
    const double value = value_of(rank, c.world_size, index, seed);
    result = c.op == SW_MIN   ? std::min(result, value)
             : c.op == SW_MAX ? std::max(result, value)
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
  if (dtype == SW_INT32) put(at, static_cast<std::int32_t>(value));
  if (dtype == SW_INT64) put(at, static_cast<std::int64_t>(value));
  if (dtype == SW_UINT8) put(at, static_cast<std::uint8_t>(value));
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

// Compares count() elements at `output` with the values from index `first` on.
std::int64_t count_different(const Case& c, const std::byte* output, const Values& values,
                             std::int64_t first) {
  const std::int64_t size = c.element_bytes();
  const auto period = period_of(c, values, first, c.count());
  const bool averaged = reduces(c.collective) && c.op == SW_AVG;
  std::int64_t wrong = 0;
  for (std::int64_t begin = 0; begin < c.count(); begin += kPeriod) {
    const std::int64_t length = std::min(kPeriod, c.count() - begin);
    if (std::memcmp(output + begin * size, period.data(), length * size) == 0) continue;
    for (std::int64_t i = 0; i < length; ++i) {
      const std::byte* got = output + (begin + i) * size;
      if (std::memcmp(got, &period[i * size], size) == 0) continue;
      if (!averaged || !close_to_average(c.dtype, got, values((first + i) % kPeriod))) ++wrong;
    }
  }
  return wrong;
}

bool is_sharded(Collective collective) {
  return collective == Collective::all_gather || collective == Collective::reduce_scatter;
}

}  // namespace

std::int64_t Case::element_bytes() const {
  return static_cast<std::int64_t>(size_of(static_cast<DType>(dtype)));
}

std::int64_t Case::count() const {
  return wanted_bytes / element_bytes() / (is_sharded(collective) ? world_size : 1);
}

std::int64_t Case::send_count() const {
  return count() * (collective == Collective::reduce_scatter ? world_size : 1);
}

std::int64_t Case::recv_count() const {
  return count() * (collective == Collective::all_gather ? world_size : 1);
}

std::int64_t Case::bytes() const { return std::max(send_count(), recv_count()) * element_bytes(); }

double Case::bus_factor() const {
  if (collective == Collective::broadcast) return 1;
  return (is_sharded(collective) ? 1.0 : 2.0) * (world_size - 1) / world_size;
}

Call Case::call(int rank, std::byte* send, std::byte* recv) const {
  if (in_place) {
    const std::int64_t own = rank * count() * element_bytes();
    send = recv + (collective == Collective::all_gather ? own : 0);
    recv += collective == Collective::reduce_scatter ? own : 0;
  }
  return {collective, send, recv, count(), dtype, op, root};
}

std::vector<std::byte> Case::input(int rank, int seed) const {
  const auto values = [&](std::int64_t index) { return value_of(rank, world_size, index, seed); };
  const auto period = period_of(*this, values, 0, send_count());
  std::vector<std::byte> all(send_count() * element_bytes());
  for (std::size_t at = 0; at < all.size(); at += period.size()) {
    std::memcpy(&all[at], period.data(), std::min(period.size(), all.size() - at));
  }
  return all;
}

std::int64_t Case::count_wrong(const std::vector<std::byte>& output, int rank, int seed) const {
  if (reduces(collective)) {
    const auto values = [&](std::int64_t index) { return reduced_value(*this, index, seed); };
    return count_different(*this, output.data(), values,
                           is_sharded(collective) ? rank * count() : 0);
  }
  const auto wrong_from = [&](int source, std::int64_t part) {
    const auto values = [&](std::int64_t i) { return value_of(source, world_size, i, seed); };
    return count_different(*this, output.data() + part * count() * element_bytes(), values, 0);
  };
  if (collective == Collective::broadcast) return wrong_from(root, 0);
  std::int64_t wrong = 0;
  for (int source = 0; source < world_size; ++source) wrong += wrong_from(source, source);
  return wrong;
}

}  // namespace sw::perf
