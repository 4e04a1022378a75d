// One collective with its buffers, and its result as plain scalar arithmetic gives it.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <memory>
#include <random>

#include "support/ranks.hpp"

namespace sw::test::collectives {

enum class Kind { all_gather, reduce_scatter, all_reduce, broadcast };
using Bytes = std::vector<unsigned char>;

struct Shape {
  Kind kind;
  int64_t count;
  sw_dtype dtype = SW_FLOAT32;
  sw_op op = SW_SUM;
  int root = 0;
  bool in_place = false;
  std::vector<int64_t> counts{};  // If not empty, the call is the uneven one.
  unsigned own_memory = 0;        // A bit for each rank that brings its own, on the host.
  bool fractions = false;         // Values whose sum depends on the order and on each rounding.
  unsigned seed = 0;
};

inline size_t width_of(sw_dtype dtype) {
  constexpr std::array<size_t, 11> kWidths{4, 2, 2, 8, 4, 8, 1, 1, 1, 1, 1};
  return kWidths.at(dtype);
}

inline bool is_float(sw_dtype dtype) { return dtype <= SW_FLOAT64; }

// To nearest, ties to even. The tests keep clear of subnormal values and overflow.
inline double round_to(sw_dtype dtype, double value) {
  constexpr std::array<int, 4> kDigits{24, 11, 8, 53};
  if (!is_float(dtype)) return value;
  int exponent = 0;
  const double fraction = std::frexp(value, &exponent);
  const int digits = kDigits.at(dtype);
  return std::ldexp(std::nearbyint(std::ldexp(fraction, digits)), exponent - digits);
}

// The low bytes of the result are the element.
inline uint64_t encode(sw_dtype dtype, double value) {
  if (!is_float(dtype)) return static_cast<uint64_t>(static_cast<int64_t>(value));
  if (dtype == SW_FLOAT64) return std::bit_cast<uint64_t>(value);
  const auto bits = std::bit_cast<uint32_t>(static_cast<float>(value));
  if (dtype == SW_FLOAT32) return bits;
  if (dtype == SW_BFLOAT16 || value == 0) return bits >> 16U;
  return (bits >> 16U & 0x8000U) | ((bits & 0x7fffffffU) - (112U << 23U)) >> 13U;
}

class Trial {
 public:
  Trial(const Rank& self, Shape shape) : self_(self), shape_(std::move(shape)) {
    const bool gathers = shape_.kind == Kind::all_gather;
    const bool scatters = shape_.kind == Kind::reduce_scatter;
    const size_t own = part(self.rank);
    const size_t before = gathers || scatters ? offset(self.rank) : 0;
    const size_t all = gathers || scatters ? offset(self.size) : own;
    const size_t sent = scatters ? all : own;
    const size_t received = gathers ? all : own;
    send_ = kMargin + (shape_.in_place && gathers ? before : 0);
    recv_ = kMargin + (shape_.in_place ? (scatters ? before : 0) : sent + kMargin);

    expected_.assign((std::max(send_ + sent, recv_ + received) + kMargin) * width(), 0xa5);
    put(send_, sent, 0, [&](size_t i) { return value(self.rank, i); });
    if ((shape_.own_memory >> self.rank & 1U) != 0 && test_device() == SW_DEVICE_HOST) {
      own_ = expected_;
    } else {
      shared_ = std::make_unique<DeviceArray<unsigned char>>(self.comm, expected_);
    }

    if (gathers) {
      for (int rank = 0; rank < self.size; ++rank) {
        put(recv_ + offset(rank), part(rank), 0, [&](size_t i) { return value(rank, i); });
      }
    } else if (shape_.kind == Kind::broadcast) {
      put(recv_, own, 0, [&](size_t i) { return value(shape_.root, i); });
    } else {
      put(recv_, own, before, [&](size_t i) { return reduced(i); });
    }
  }

  sw_status run(sw_stream* stream = nullptr) {
    const auto& [kind, count, dtype, op, root, in_place, counts, memory, fractions, seed] = shape_;
    sw_comm* comm = self_.comm;
    if (kind == Kind::all_reduce)
      return sw_all_reduce(send(), recv(), count, dtype, op, comm, stream);
    if (kind == Kind::broadcast)
      return sw_broadcast(send(), recv(), count, dtype, root, comm, stream);
    if (kind == Kind::all_gather) {
      return counts.empty() ? sw_all_gather(send(), recv(), count, dtype, comm, stream)
                            : sw_all_gather_v(send(), recv(), counts.data(), dtype, comm, stream);
    }
    return counts.empty()
               ? sw_reduce_scatter(send(), recv(), count, dtype, op, comm, stream)
               : sw_reduce_scatter_v(send(), recv(), counts.data(), dtype, op, comm, stream);
  }

  sw_status add_to(sw_group* group) {
    const int64_t count = shape_.count;
    switch (shape_.kind) {
      case Kind::all_gather:
        return sw_group_all_gather(send(), recv(), count, shape_.dtype, group);
      case Kind::reduce_scatter:
        return sw_group_reduce_scatter(send(), recv(), count, shape_.dtype, shape_.op, group);
      case Kind::all_reduce:
        return sw_group_all_reduce(send(), recv(), count, shape_.dtype, shape_.op, group);
      default:
        return sw_group_broadcast(send(), recv(), count, shape_.dtype, shape_.root, group);
    }
  }

  // Compares the result, and also the input and the margins, which must be as they were.
  void verify() const {
    const Bytes got = shared_ ? shared_->read() : own_;
    if (got == expected_) return;
    const auto wrong = std::mismatch(got.begin(), got.end(), expected_.begin()).first - got.begin();
    ADD_FAILURE() << "element " << wrong / width() << " is wrong; recv starts at " << recv_
                  << "; kind " << static_cast<int>(shape_.kind) << ", count " << shape_.count
                  << ", counts " << testing::PrintToString(shape_.counts) << ", dtype "
                  << shape_.dtype << ", op " << shape_.op << ", in place " << shape_.in_place
                  << ", own memory " << shape_.own_memory;
  }

 private:
  static constexpr size_t kMargin = 3;
  // Values repeat, so that large cases are quick. No chunk size is a multiple of this.
  static constexpr size_t kPeriod = 251;

  [[nodiscard]] size_t width() const { return width_of(shape_.dtype); }
  [[nodiscard]] size_t part(int rank) const {
    return shape_.counts.empty() ? shape_.count : shape_.counts[rank];
  }
  [[nodiscard]] size_t offset(int rank) const {
    return rank == 0 ? 0 : offset(rank - 1) + part(rank - 1);
  }
  unsigned char* at(size_t element) {
    return (shared_ ? shared_->data() : own_.data()) + element * width();
  }
  void* recv() { return at(recv_); }
  void* send() {
    return shape_.kind == Kind::broadcast && self_.rank != shape_.root ? nullptr : at(send_);
  }

  // Small whole numbers add up exactly in every type and in any order.
  [[nodiscard]] double value(int rank, size_t index) const {
    uint64_t hash = (index + kPeriod * (rank + 64ULL * shape_.seed) + 1) * 0x9e3779b97f4a7c15U;
    hash = (hash ^ hash >> 31U) * 0xbf58476d1ce4e5b9U >> 32U;
    if (shape_.fractions) return round_to(shape_.dtype, std::exp2(hash % 100003 / 9973.0 - 5));
    return static_cast<double>(hash % 17) - (shape_.dtype == SW_UINT8 ? 0 : 8);
  }

  [[nodiscard]] double reduced(size_t index) const {
    const sw_dtype wide = width() == 2 ? SW_FLOAT32 : shape_.dtype;
    double result = value(0, index);
    for (int rank = 1; rank < self_.size; ++rank) {
      const double next = value(rank, index);
      if (shape_.op == SW_MIN) result = std::min(result, next);
      if (shape_.op == SW_MAX) result = std::max(result, next);
      if (shape_.op == SW_SUM || shape_.op == SW_AVG) result = round_to(wide, result + next);
    }
    if (shape_.op == SW_AVG) result = round_to(wide, result / self_.size);
    return round_to(shape_.dtype, result);
  }

  // Expects values(first), values(first + 1) and so on at `position`.
  void put(size_t position, size_t count, size_t first,
           const std::function<double(size_t)>& values) {
    unsigned char* start = expected_.data() + position * width();
    for (size_t i = 0; i < std::min(count, kPeriod); ++i) {
      const uint64_t bits = encode(shape_.dtype, values((first + i) % kPeriod));
      std::memcpy(start + i * width(), &bits, width());
    }
    for (size_t done = kPeriod; done < count; done *= 2) {
      std::memcpy(start + done * width(), start, std::min(done, count - done) * width());
    }
  }

  Rank self_;
  Shape shape_;
  size_t send_;  // In elements, from the start of the memory.
  size_t recv_;
  Bytes expected_;
  Bytes own_;
  std::unique_ptr<DeviceArray<unsigned char>> shared_;
};

// Every rank draws the same shape from the same generator.
inline Shape random_shape(std::mt19937& random, int ranks, double most, bool may_be_uneven) {
  const auto count = [&] {
    return static_cast<int64_t>(std::pow(most, static_cast<double>(random() % 1000) / 999)) - 1;
  };
  Shape shape{static_cast<Kind>(random() % 4), count(), static_cast<sw_dtype>(random() % 7)};
  shape.op = static_cast<sw_op>(random() % (is_float(shape.dtype) ? 4 : 3));
  shape.root = static_cast<int>(random() % ranks);
  shape.in_place = random() % 2 == 0;
  shape.own_memory = random() % 2 == 0 ? 0 : random();
  shape.seed = random() % 1000;
  if (may_be_uneven && shape.kind <= Kind::reduce_scatter && random() % 2 == 0) {
    std::generate_n(std::back_inserter(shape.counts), ranks, count);
  }
  return shape;
}

}  // namespace sw::test::collectives
