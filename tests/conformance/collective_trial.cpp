#include "collective_trial.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

namespace sw::test::collectives {
namespace {

constexpr size_t kMargin = 3;
// Values repeat, so that large cases are quick. No chunk size is a multiple of this.
constexpr size_t kPeriod = 251;

size_t width_of(sw_dtype dtype) {
  constexpr std::array<size_t, kDtypes> kWidths{4, 2, 2, 8, 4, 8, 1, 1, 1, 1, 1, 4, 8};
  return kWidths.at(dtype);
}

bool is_float(sw_dtype dtype) { return dtype <= SW_FLOAT64; }
bool reduces(Kind kind) { return std::ranges::count(kReductions, kind) != 0; }

// To nearest, ties to even. The tests keep clear of subnormal values and overflow.
double round_to(sw_dtype dtype, double value) {
  constexpr std::array<int, 4> kDigits{24, 11, 8, 53};
  int exponent = 0;
  const double fraction = std::frexp(value, &exponent);
  const int digits = kDigits.at(dtype);
  return std::ldexp(std::nearbyint(std::ldexp(fraction, digits)), exponent - digits);
}

// Here and below, the low bytes of a uint64_t are the element.
uint64_t encode(sw_dtype dtype, double value) {
  if (dtype == SW_FLOAT64) return std::bit_cast<uint64_t>(value);
  const auto bits = std::bit_cast<uint32_t>(static_cast<float>(value));
  if (dtype == SW_FLOAT32) return bits;
  if (dtype == SW_BFLOAT16 || value == 0) return bits >> 16U;
  return (bits >> 16U & 0x8000U) | ((bits & 0x7fffffffU) - (112U << 23U)) >> 13U;
}

uint64_t noise(const Shape& shape, int rank, size_t index) {
  uint64_t hash = (index + kPeriod * (rank + 64ULL * shape.seed) + 1) * 0x9e3779b97f4a7c15U;
  hash = (hash ^ hash >> 31U) * 0xbf58476d1ce4e5b9U;
  return hash ^ hash >> 32U;
}

// Without `fractions`, seven ranks' sums and products are exact in every type and in any order.
double real_value(const Shape& shape, int rank, size_t index) {
  const uint64_t hash = noise(shape, rank, index);
  const auto below = [hash](uint64_t limit) { return static_cast<double>(hash % limit); };
  if (shape.fractions) return round_to(shape.dtype, std::exp2(below(100003) / 9973 - 5));
  if (shape.op != SW_PROD) return below(17) - 8;
  constexpr std::array kFactors{1.0, -1.0, 2.0, -0.5, 3.0, -1.5};
  return kFactors.at(hash % (rank < 5 ? 6 : 4));
}

// Whatever is not added as a float has any bits at all, so NaNs move too and integers wrap.
uint64_t value(const Shape& shape, int rank, size_t index) {
  const uint64_t hash = noise(shape, rank, index);
  // Elements are mostly true and mostly false in turn, so "and" and "or" give both answers.
  if (shape.dtype == SW_BOOL) return (hash % 5 == 0) == (index % 2 == 0) ? 1 : 0;
  if (!reduces(shape.kind)) return hash;
  if (is_float(shape.dtype)) return encode(shape.dtype, real_value(shape, rank, index));
  return hash | index % 2;  // A product of many even numbers would be zero.
}

uint64_t reduce_reals(const Shape& shape, int ranks, size_t index) {
  const sw_dtype wide = width_of(shape.dtype) == 2 ? SW_FLOAT32 : shape.dtype;
  double result = real_value(shape, 0, index);
  for (int rank = 1; rank < ranks; ++rank) {
    const double next = real_value(shape, rank, index);
    if (shape.op == SW_MIN) result = std::min(result, next);
    if (shape.op == SW_MAX) result = std::max(result, next);
    if (shape.op == SW_PROD) result = round_to(wide, result * next);
    if (shape.op == SW_SUM || shape.op == SW_AVG) result = round_to(wide, result + next);
  }
  if (shape.op == SW_AVG) result = round_to(wide, result / ranks);
  return encode(shape.dtype, round_to(shape.dtype, result));
}

uint64_t reduce_integers(const Shape& shape, int ranks, size_t index) {
  const bool is_signed =
      shape.dtype == SW_INT8 || shape.dtype == SW_INT32 || shape.dtype == SW_INT64;
  // With its sign bit flipped, a signed number sorts as an unsigned one.
  const auto order = [&](uint64_t bits) {
    return bits << (64 - 8 * width_of(shape.dtype)) ^ (is_signed ? uint64_t{1} << 63U : 0);
  };
  uint64_t result = value(shape, 0, index);
  for (int rank = 1; rank < ranks; ++rank) {
    const uint64_t next = value(shape, rank, index);
    if (shape.op == SW_MIN) result = std::ranges::min(result, next, {}, order);
    if (shape.op == SW_MAX) result = std::ranges::max(result, next, {}, order);
    if (shape.op == SW_PROD) result *= next;
    if (shape.op == SW_SUM) result += next;
  }
  return shape.dtype == SW_BOOL ? std::min<uint64_t>(result, 1) : result;
}

}  // namespace

std::vector<sw_op> ops_of(Kind kind, sw_dtype dtype) {
  if (!reduces(kind)) return {SW_SUM};
  if (dtype == SW_FLOAT8_E4M3 || dtype == SW_FLOAT8_E5M2) return {};
  if (is_float(dtype)) return {SW_SUM, SW_MIN, SW_MAX, SW_PROD, SW_AVG};
  return {SW_SUM, SW_MIN, SW_MAX, SW_PROD};
}

Shape random_shape(std::mt19937& random, int ranks, double most) {
  const auto count = [&] {
    return static_cast<int64_t>(std::pow(most, static_cast<double>(random() % 1000) / 999)) - 1;
  };
  Shape shape{kCollectives.at(random() % kCollectives.size()), count()};
  std::vector<sw_op> ops;
  while (ops.empty()) {
    shape.dtype = static_cast<sw_dtype>(random() % kDtypes);
    ops = ops_of(shape.kind, shape.dtype);
  }
  shape.op = ops[random() % ops.size()];
  shape.root = static_cast<int>(random() % ranks);
  shape.in_place = random() % 2 == 0;
  shape.own_memory = random() % 2 == 0 ? 0 : random();
  shape.seed = random() % 1000;
  if (shape.kind <= Kind::all_to_all && random() % 2 == 0) {
    const int rows = shape.kind == Kind::all_to_all ? ranks : 1;
    std::generate_n(std::back_inserter(shape.counts), rows * ranks, count);
  }
  return shape;
}

Trial::Trial(const Rank& self, Shape shape) : self_(self), shape_(std::move(shape)) {
  lay_out();
  const size_t end = std::max(send_.begin + send_.count, recv_.begin + recv_.count);
  expected_.assign((end + kMargin) * width_of(shape_.dtype), 0xa5);
  put(send_.begin, send_.count, 0, [&](size_t i) { return value(shape_, self.rank, i); });
  initial_ = expected_;
  if ((shape_.own_memory >> self.rank & 1U) != 0 && test_device() == SW_DEVICE_HOST) {
    own_ = initial_;
  } else {
    shared_ = std::make_unique<DeviceArray<unsigned char>>(self.comm, initial_);
  }
  expect_result();
}

size_t Trial::piece(int from, int to) const {
  if (shape_.counts.empty()) return shape_.count;
  if (shape_.kind == Kind::all_to_all) return shape_.counts.at(from * self_.size + to);
  return shape_.counts.at(shape_.kind == Kind::all_gather ? from : to);
}

size_t Trial::sent_before(int from, int to) const {
  return to == 0 ? 0 : sent_before(from, to - 1) + piece(from, to - 1);
}

size_t Trial::received_before(int from, int to) const {
  return from == 0 ? 0 : received_before(from - 1, to) + piece(from - 1, to);
}

void Trial::lay_out() {
  const Kind kind = shape_.kind;
  const int rank = self_.rank;
  const bool trades = kind == Kind::all_to_all;
  const bool splits = trades || kind == Kind::reduce_scatter || kind == Kind::scatter;
  const bool joins = trades || kind == Kind::all_gather || kind == Kind::gather;
  const bool in_place = shape_.in_place && !trades;
  const auto span = [&](size_t count, bool used) {
    const bool null = (!used || count == 0) && !in_place && shape_.seed % 2 == 0;
    return Span{kMargin, null ? 0 : count, null};
  };
  const bool root = rank == shape_.root;
  send_ = span(splits ? sent_before(rank, self_.size) : piece(rank, rank),
               kind != Kind::recv && (root || (kind != Kind::broadcast && kind != Kind::scatter)));
  recv_ = span(joins ? received_before(self_.size, rank) : piece(rank, rank),
               kind != Kind::send && (root || (kind != Kind::reduce && kind != Kind::gather)));
  if (!in_place) recv_.begin += send_.count + kMargin;
  if (in_place && joins) send_.begin += received_before(rank, rank);
  if (in_place && splits) recv_.begin += sent_before(rank, rank);
  for (int peer = 0; trades && peer < self_.size; ++peer) {
    send_counts_.push_back(static_cast<int64_t>(piece(rank, peer)));
    recv_counts_.push_back(static_cast<int64_t>(piece(peer, rank)));
  }
}

void Trial::expect_result() {
  const Kind kind = shape_.kind;
  const int rank = self_.rank;
  if (kind == Kind::send) return;
  if ((kind == Kind::reduce || kind == Kind::gather) && rank != shape_.root) return;
  const bool splits =
      kind == Kind::all_to_all || kind == Kind::reduce_scatter || kind == Kind::scatter;
  const auto first_of = [&](int from) { return splits ? sent_before(from, rank) : 0; };
  const auto copy = [&](int from, size_t position) {
    put(recv_.begin + position, piece(from, rank), first_of(from),
        [&](size_t i) { return value(shape_, from, i); });
  };
  if (reduces(kind)) {
    const auto reduce = is_float(shape_.dtype) ? reduce_reals : reduce_integers;
    put(recv_.begin, recv_.count, first_of(rank),
        [&](size_t i) { return reduce(shape_, self_.size, i); });
  } else if (kind == Kind::broadcast || kind == Kind::scatter || kind == Kind::recv) {
    copy(shape_.root, 0);
  } else {
    for (int from = 0; from < self_.size; ++from) copy(from, received_before(from, rank));
  }
}

void Trial::put(size_t position, size_t count, size_t first,
                const std::function<uint64_t(size_t)>& values) {
  const size_t width = width_of(shape_.dtype);
  unsigned char* start = expected_.data() + position * width;
  for (size_t i = 0; i < std::min(count, kPeriod); ++i) {
    const uint64_t bits = values((first + i) % kPeriod);
    std::memcpy(start + i * width, &bits, width);
  }
  for (size_t done = kPeriod; done < count; done *= 2) {
    std::memcpy(start + done * width, start, std::min(done, count - done) * width);
  }
}

void* Trial::address(const Span& span) {
  if (span.null) return nullptr;
  return (shared_ ? shared_->data() : own_.data()) + span.begin * width_of(shape_.dtype);
}

sw_status Trial::run(sw_stream* stream) {
  const auto& [kind, count, dtype, op, root, in_place, counts, memory, fractions, seed] = shape_;
  void* send = address(send_);
  void* recv = address(recv_);
  sw_comm* comm = self_.comm;
  switch (kind) {
    case Kind::all_gather:
      if (counts.empty()) return sw_all_gather(send, recv, count, dtype, comm, stream);
      return sw_all_gather_v(send, recv, counts.data(), dtype, comm, stream);
    case Kind::reduce_scatter:
      if (counts.empty()) return sw_reduce_scatter(send, recv, count, dtype, op, comm, stream);
      return sw_reduce_scatter_v(send, recv, counts.data(), dtype, op, comm, stream);
    case Kind::all_to_all:
      if (counts.empty()) return sw_all_to_all(send, recv, count, dtype, comm, stream);
      return sw_all_to_all_v(send, send_counts_.data(), recv, recv_counts_.data(), dtype, comm,
                             stream);
    case Kind::all_reduce:
      return sw_all_reduce(send, recv, count, dtype, op, comm, stream);
    case Kind::broadcast:
      return sw_broadcast(send, recv, count, dtype, root, comm, stream);
    case Kind::reduce:
      return sw_reduce(send, recv, count, dtype, op, root, comm, stream);
    case Kind::gather:
      return sw_gather(send, recv, count, dtype, root, comm, stream);
    case Kind::scatter:
      return sw_scatter(send, recv, count, dtype, root, comm, stream);
    case Kind::send:
      return sw_send(send, count, dtype, root, comm, stream);
    default:
      return sw_recv(recv, count, dtype, root, comm, stream);
  }
}

sw_status Trial::add_to(sw_group* group) {
  const auto& [kind, count, dtype, op, root, in_place, counts, memory, fractions, seed] = shape_;
  void* send = address(send_);
  void* recv = address(recv_);
  switch (kind) {
    case Kind::all_gather:
      if (counts.empty()) return sw_group_all_gather(send, recv, count, dtype, group);
      return sw_group_all_gather_v(send, recv, counts.data(), dtype, group);
    case Kind::reduce_scatter:
      if (counts.empty()) return sw_group_reduce_scatter(send, recv, count, dtype, op, group);
      return sw_group_reduce_scatter_v(send, recv, counts.data(), dtype, op, group);
    case Kind::all_to_all:
      if (counts.empty()) return sw_group_all_to_all(send, recv, count, dtype, group);
      return sw_group_all_to_all_v(send, send_counts_.data(), recv, recv_counts_.data(), dtype,
                                   group);
    case Kind::all_reduce:
      return sw_group_all_reduce(send, recv, count, dtype, op, group);
    case Kind::broadcast:
      return sw_group_broadcast(send, recv, count, dtype, root, group);
    case Kind::reduce:
      return sw_group_reduce(send, recv, count, dtype, op, root, group);
    case Kind::gather:
      return sw_group_gather(send, recv, count, dtype, root, group);
    case Kind::scatter:
      return sw_group_scatter(send, recv, count, dtype, root, group);
    case Kind::send:
      return sw_group_send(send, count, dtype, root, group);
    default:
      return sw_group_recv(recv, count, dtype, root, group);
  }
}

void Trial::verify() const {
  const std::vector<unsigned char> got = shared_ ? shared_->read() : own_;
  if (got == expected_) return;
  const auto wrong = std::mismatch(got.begin(), got.end(), expected_.begin()).first - got.begin();
  ADD_FAILURE() << "element " << wrong / width_of(shape_.dtype) << " is wrong; recv starts at "
                << recv_.begin << "; kind " << static_cast<int>(shape_.kind) << ", count "
                << shape_.count << ", counts " << testing::PrintToString(shape_.counts)
                << ", dtype " << shape_.dtype << ", op " << shape_.op << ", root " << shape_.root
                << ", in place " << shape_.in_place << ", own memory " << shape_.own_memory;
}

void Trial::reset() {
  if (shared_) return shared_->write(initial_);
  std::ranges::copy(initial_, own_.begin());
}

GroupTrial::GroupTrial(const Rank& self, const std::vector<Shape>& shapes) : self_(self) {
  sw_group* group = nullptr;
  ok(sw_group_create(self.comm, &group));
  group_.reset(group);
  for (const Shape& shape : shapes) add(shape);
}

void GroupTrial::verify() const { std::ranges::for_each(trials_, &Trial::verify); }
void GroupTrial::reset() { std::ranges::for_each(trials_, &Trial::reset); }

OwnedStream make_stream(sw_comm* comm) {
  sw_stream* stream = nullptr;
  ok(sw_stream_create(comm, &stream));
  return {stream, sw_stream_destroy};
}

void check(const Rank& self, const Shape& shape) {
  Trial trial(self, shape);
  ok(trial.run());
  trial.verify();
}

}  // namespace sw::test::collectives
