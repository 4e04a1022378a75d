#include <gtest/gtest.h>
#include <hwy/targets.h>

#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <random>

#include "kernels/cpu/kernels.hpp"

namespace sw::cpu {
namespace {

using Floats = std::vector<float>;
using Halves = std::vector<std::uint16_t>;

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
constexpr std::array kHalfTypes{DType::float16, DType::bfloat16};
constexpr std::array kFloatTypes{DType::float32, DType::float16, DType::bfloat16};

// The reference: a 16-bit format by its definition, in fp64.
int mantissa_bits(DType type) { return type == DType::float16 ? 10 : 7; }
unsigned infinity_bits(DType type) { return type == DType::float16 ? 0x7C00 : 0x7F80; }
int bias(DType type) { return type == DType::float16 ? 15 : 127; }

// Goes on past the largest value, as if there were no infinity.
double magnitude_of(unsigned bits, DType type) {
  const int width = mantissa_bits(type);
  const int exponent = static_cast<int>(bits >> width);
  const unsigned mantissa = (bits & ((1U << width) - 1)) + (exponent == 0 ? 0 : 1U << width);
  return std::ldexp(mantissa, std::max(exponent, 1) - bias(type) - width);
}

float decode(unsigned bits, DType type) {
  const unsigned magnitude = bits & 0x7FFF;
  if (magnitude > infinity_bits(type)) return kNan;
  const float value = magnitude == infinity_bits(type)
                          ? kInfinity
                          : static_cast<float>(magnitude_of(magnitude, type));
  return bits == magnitude ? value : -value;
}

float round_to(double value, DType type) {
  if (type == DType::float32 || value == 0) return static_cast<float>(value);
  const int step = std::max(std::ilogb(value), 1 - bias(type)) - mantissa_bits(type);
  return static_cast<float>(std::ldexp(std::nearbyint(std::ldexp(value, -step)), step));
}

Floats random_floats(std::size_t count, unsigned seed) {
  std::mt19937 engine(seed);
  std::normal_distribution<float> normal;
  Floats values(count);
  for (float& value : values) value = normal(engine);
  return values;
}

// Values of any of the three types, with one more that no kernel may touch.
class Array {
 public:
  Array(const Floats& values, DType type) : type_(type), words_(values.size() + 1, kGuard) {
    convert({values.data(), DType::float32, data(), type, values.size()});
  }
  void* data() { return words_.data(); }
  [[nodiscard]] Floats read() const {
    Floats values(words_.size() - 1);
    Halves halves(words_.size() * 2);
    std::memcpy(halves.data(), words_.data(), halves.size() * 2);
    EXPECT_EQ(halves[values.size() * size_of(type_) / 2], kGuard & 0xFFFF);
    for (std::size_t i = 0; i < values.size(); ++i) {
      values[i] = is_16_bit(type_) ? decode(halves[i], type_) : std::bit_cast<float>(words_[i]);
    }
    return values;
  }

 private:
  static constexpr std::uint32_t kGuard = 0x5A5A5A5A;
  DType type_;
  std::vector<std::uint32_t> words_;
};

testing::AssertionResult same(const Floats& got, const Floats& wanted) {
  for (std::size_t i = 0; i < wanted.size(); ++i) {
    if (std::bit_cast<std::uint32_t>(got.at(i)) == std::bit_cast<std::uint32_t>(wanted[i]))
      continue;
    if (std::isnan(got[i]) && std::isnan(wanted[i])) continue;
    return testing::AssertionFailure()
           << "element " << i << " is " << got[i] << ", not " << wanted[i];
  }
  return testing::AssertionSuccess();
}

class Target : public testing::TestWithParam<std::int64_t> {
 protected:
  static void choose(std::int64_t target) {
    hwy::SetSupportedTargetsForTest(target);
    hwy::GetChosenTarget().Update(hwy::SupportedTargets());
  }
  void SetUp() override {
    choose(GetParam());
    ASSERT_STREQ(target_name(), hwy::TargetName(GetParam()));
  }
  void TearDown() override { choose(0); }
};

INSTANTIATE_TEST_SUITE_P(Every, Target, testing::ValuesIn(supported_targets()),
                         [](const auto& target) { return hwy::TargetName(target.param); });

TEST_P(Target, WidensAll16BitValuesExactly) {
  for (const DType type : kHalfTypes) {
    Halves all;
    Floats wanted;
    for (unsigned bits = 0; bits <= 0xFFFF; ++bits) {
      all.push_back(static_cast<std::uint16_t>(bits));
      wanted.push_back(decode(bits, type));
    }
    Floats got(all.size());
    convert({all.data(), type, got.data(), DType::float32, all.size()});
    EXPECT_TRUE(same(got, wanted)) << name_of(type);
  }
}

TEST_P(Target, RoundsEveryValueEveryTieAndItsNeighboursToNearestEven) {
  for (const DType type : kHalfTypes) {
    Floats values;
    Halves wanted;
    const auto expect = [&](float value, unsigned bits) {
      values.insert(values.end(), {value, -value});
      wanted.push_back(static_cast<std::uint16_t>(bits));
      wanted.push_back(static_cast<std::uint16_t>(bits | 0x8000));
    };
    expect(kInfinity, infinity_bits(type));
    expect(std::numeric_limits<float>::max(), infinity_bits(type));
    expect(std::numeric_limits<float>::denorm_min(), 0);
    for (unsigned bits = 0; bits < infinity_bits(type); ++bits) {
      const auto tie =
          static_cast<float>((magnitude_of(bits, type) + magnitude_of(bits + 1, type)) / 2);
      expect(decode(bits, type), bits);
      expect(std::nextafter(tie, 0.0F), bits);
      expect(tie, bits + bits % 2);
      expect(std::nextafter(tie, kInfinity), bits + 1);
    }
    Halves got(values.size());
    convert({values.data(), DType::float32, got.data(), type, values.size()});
    const auto wrong = std::mismatch(got.begin(), got.end(), wanted.begin()).first;
    EXPECT_TRUE(wrong == got.end()) << name_of(type) << " of " << values[wrong - got.begin()];
  }
}

TEST_P(Target, KeepsANanWhateverItsPayload) {
  for (const DType type : kHalfTypes) {
    for (const std::uint32_t bits : {0x7F800001U, 0x7FFFFFFFU, 0xFFFFFFFFU, 0xFF801000U}) {
      EXPECT_TRUE(
          same(Array(Floats(35, std::bit_cast<float>(bits)), type).read(), Floats(35, kNan)));
    }
  }
}

TEST_P(Target, RefiningReplacesOnlyTheMasterWeightsThatRoundToAnotherWeight) {
  for (const DType type : kHalfTypes) {
    for (const std::size_t count : {0, 1, 15, 16, 17, 1000}) {
      Floats expected = random_floats(count, 1);
      Array master(expected, DType::float32);
      Floats shown = expected;
      for (std::size_t i = 0; i < count; i += 1 + i % 37) {
        shown[i] += 1;
        expected[i] = round_to(shown[i], type);
      }
      Array weights(shown, type);
      convert(refinement(weights.data(), type, static_cast<float*>(master.data()), count));
      EXPECT_EQ(master.read(), expected);
    }
  }
}

TEST_P(Target, ConvertsDividesAndAddsWithOneRounding) {
  for (const DType from : kFloatTypes) {
    for (const DType to : kFloatTypes) {
      for (const std::size_t count : {0, 1, 15, 16, 83}) {
        const bool add = to == DType::float32 && count % 2 == 1;
        Array source(random_floats(count, 1), from);
        Array destination(random_floats(count, 2), to);
        const Floats values = source.read();
        Floats wanted = destination.read();
        for (std::size_t i = 0; i < count; ++i) {
          wanted[i] = add ? wanted[i] + values[i] / 3 : round_to(values[i] / 3, to);
        }
        convert({source.data(), from, destination.data(), to, count, add, 3});
        EXPECT_TRUE(same(destination.read(), wanted)) << name_of(from) << " to " << name_of(to);
      }
    }
  }
}

template <class T>
T combined(ReduceOp op, T a, T b) {
  if (op == ReduceOp::min) return std::min(a, b);
  return op == ReduceOp::max ? std::max(a, b) : static_cast<T>(a + b);
}

void check_reduction(DType from, DType to, ReduceOp op, unsigned ranks, bool add) {
  constexpr std::size_t kCount = 77;
  std::vector<Array> arrays;
  std::vector<const void*> sources;
  Floats wanted;
  for (unsigned rank = 0; rank < ranks; ++rank) {
    sources.push_back(arrays.emplace_back(random_floats(kCount, rank), from).data());
    const Floats values = arrays.back().read();
    if (rank == 0) wanted = values;
    for (std::size_t i = 0; rank > 0 && i < kCount; ++i)
      wanted[i] = combined(op, wanted[i], values[i]);
  }
  Array apart(random_floats(kCount, 99), to);
  Array& destination = from == to && ranks == 3 ? arrays[1] : apart;
  const Floats before = destination.read();
  for (std::size_t i = 0; i < kCount; ++i) {
    if (op == ReduceOp::avg) wanted[i] /= static_cast<float>(ranks);
    wanted[i] = add ? before[i] + wanted[i] : round_to(wanted[i], to);
  }
  reduce({sources, from, destination.data(), to, kCount, op, add});
  EXPECT_TRUE(same(destination.read(), wanted))
      << name_of(op) << " of " << ranks << " x " << name_of(from) << " to " << name_of(to);
}

TEST_P(Target, ReducesInFp32InRankOrderAndRoundsOnce) {
  for (const DType type : kFloatTypes) {
    for (const ReduceOp op : {ReduceOp::sum, ReduceOp::avg, ReduceOp::min, ReduceOp::max}) {
      for (const unsigned ranks : {1, 2, 3, 7}) {
        check_reduction(type, type, op, ranks, false);
        check_reduction(type, DType::float32, op, ranks, ranks != 2);
      }
    }
  }
}

TEST_P(Target, MinAndMaxKeepANanOfAnyRank) {
  const Floats ones(19, 1);
  const Floats nans(19, kNan);
  for (const ReduceOp op : {ReduceOp::min, ReduceOp::max}) {
    for (std::size_t rank = 0; rank < 3; ++rank) {
      std::vector<const void*> sources(3, ones.data());
      sources[rank] = nans.data();
      Floats got(19);
      reduce({sources, DType::float32, got.data(), DType::float32, got.size(), op});
      EXPECT_TRUE(same(got, nans));
    }
  }
}

// Sums are checked in `Wrapping`, whose overflow is defined.
template <class T, class Wrapping>
void check_native(DType type, ReduceOp op) {
  std::mt19937_64 engine(5);
  std::array<std::vector<T>, 3> inputs;
  std::vector<T> wanted;
  for (int i = 0; i < 131; ++i) {
    for (auto& input : inputs) input.push_back(static_cast<T>(engine()));
    T value = inputs[0].back();
    for (const T next : {inputs[1].back(), inputs[2].back()}) {
      value = op == ReduceOp::sum ? static_cast<T>(combined<Wrapping>(op, value, next))
                                  : combined(op, value, next);
    }
    wanted.push_back(op == ReduceOp::avg ? value / 3 : value);
  }
  const std::array<const void*, 3> sources{inputs[0].data(), inputs[1].data(), inputs[2].data()};
  reduce({sources, type, inputs[2].data(), type, wanted.size(), op});
  EXPECT_EQ(inputs[2], wanted) << name_of(op) << " of " << name_of(type);
}

TEST_P(Target, ReducesOtherTypesInTheirOwnArithmetic) {
  for (const ReduceOp op : {ReduceOp::sum, ReduceOp::min, ReduceOp::max}) {
    check_native<double, double>(DType::float64, op);
    check_native<std::int32_t, std::uint32_t>(DType::int32, op);
    check_native<std::int64_t, std::uint64_t>(DType::int64, op);
    check_native<std::uint8_t, std::uint8_t>(DType::uint8, op);
  }
  check_native<double, double>(DType::float64, ReduceOp::avg);
}

TEST_P(Target, SumsSquaresByBlockAndIsNotFiniteOnlyWhereAnElementIsNot) {
  Floats values = random_floats(4 * kNormBlock + 45, 3);
  std::fill_n(values.begin(), kNormBlock, std::numeric_limits<float>::max());
  values[2 * kNormBlock - 1] = -kInfinity;
  values[2 * kNormBlock] = kNan;
  std::array<double, 5> sums{};
  sum_squares({values.data(), values.size()}, sums.data());
  std::array<long double, 5> wanted{};
  for (std::size_t i = 0; i < values.size(); ++i) {
    wanted.at(i / kNormBlock) += static_cast<long double>(values[i]) * values[i];
  }
  for (const std::size_t block : {0, 3, 4}) EXPECT_NEAR(sums[block] / wanted[block], 1, 1e-14);
  EXPECT_FALSE(std::isfinite(sums[1]) || std::isfinite(sums[2]));

  choose(supported_targets().back());
  std::array<double, 2> portable{};
  sum_squares({&values[3 * kNormBlock], kNormBlock + 45}, portable.data());
  EXPECT_EQ(portable, (std::array{sums[3], sums[4]}));
}

struct Rule {
  UpdateCoefficients coefficients;
  int moments;
};

std::vector<Rule> rules() {
  const UpdateCoefficients adamw{
      UpdateRule::adam, 0.5F, 0, 0.01F, 0.99F, 0.1F, 0.99F, 0.01F, 3, 1e-3F};
  UpdateCoefficients adam = adamw;
  adam.coupled_decay = 0.1F;
  adam.decay_factor = 1;
  UpdateCoefficients sgd{UpdateRule::sgd, -0.25F, 0.1F, 0.05F};
  sgd.momentum = 0.9F;
  sgd.one_minus_dampening = 0.8F;
  UpdateCoefficients nesterov = sgd;
  nesterov.nesterov = true;
  return {{adamw, 2}, {adam, 2}, {sgd, 0}, {sgd, 1}, {nesterov, 1}};
}

struct State {
  State(std::size_t count, DType type)
      : w(random_floats(count, 1)),
        g(random_floats(count, 2)),
        m(random_floats(count, 3)),
        v(random_floats(count, 4)),
        rounded(count),
        rounded_type(type) {
    for (float& value : v) value *= value;
  }
  void step(const Rule& rule, std::size_t begin, std::size_t end, Stores stores = Stores::cached) {
    update({&w[begin], &g[begin], rule.moments > 0 ? &m[begin] : nullptr,
            rule.moments > 1 ? &v[begin] : nullptr, &rounded[begin], rounded_type, end - begin,
            rule.coefficients},
           stores);
  }
  bool operator==(const State&) const = default;

  Floats w, g, m, v;
  Halves rounded;
  DType rounded_type;
};

std::array<double, 3> reference_update(const Rule& rule, double w, double g, double m, double v) {
  const UpdateCoefficients& c = rule.coefficients;
  g = g * c.gradient_scale + c.coupled_decay * w;
  if (rule.moments == 2) {
    m += (g - m) * c.one_minus_beta1;
    v = v * c.beta2 + g * g * c.one_minus_beta2;
    return {w * c.decay_factor - c.step_size * m / (std::sqrt(v) * c.inverse_sqrt_bias2 + c.eps), m,
            v};
  }
  if (rule.moments == 1) {
    m = m * c.momentum + g * c.one_minus_dampening;
    g = c.nesterov ? g + c.momentum * m : m;
  }
  return {w - c.step_size * g, m, v};
}

TEST_P(Target, UpdatesMatchAnFp64Reference) {
  for (const Rule& rule : rules()) {
    for (const DType type : kHalfTypes) {
      const State before(203, type);
      State after = before;
      after.step(rule, 0, 203);
      for (std::size_t i = 0; i < 203; ++i) {
        const auto [w, m, v] =
            reference_update(rule, before.w[i], before.g[i], before.m[i], before.v[i]);
        ASSERT_NEAR(after.w[i], w, 5e-7);
        ASSERT_NEAR(after.m[i], m, 5e-7);
        ASSERT_NEAR(after.v[i], v, 3e-7 * v);
        ASSERT_EQ(decode(after.rounded[i], type), round_to(after.w[i], type));
      }
    }
  }
}

TEST_P(Target, AnUpdatesBitsDependOnNeitherPositionNorStoresNorTarget) {
  constexpr std::size_t kCount = 9001;
  for (const Rule& rule : rules()) {
    State whole(kCount, rule.moments == 1 ? DType::float16 : DType::bfloat16);
    State pieces = whole;
    State streamed = whole;
    State portable = whole;
    choose(GetParam());
    whole.step(rule, 0, kCount);
    for (std::size_t at = 0, length = 1; at < kCount; at += length++) {
      pieces.step(rule, at, std::min(kCount, at + length));
    }
    streamed.step(rule, 0, 4099, Stores::streaming);
    streamed.step(rule, 4099, kCount, Stores::streaming);
    choose(supported_targets().back());
    portable.step(rule, 0, kCount);
    EXPECT_TRUE(pieces == whole);
    EXPECT_TRUE(streamed == whole);
    EXPECT_TRUE(portable == whole);
  }
}

TEST_P(Target, AnInfiniteWeightStaysInfiniteWithoutCoupledDecay) {
  State state(19, DType::bfloat16);
  state.w.assign(19, -kInfinity);
  state.step(rules()[0], 0, 19);
  EXPECT_TRUE(same(state.w, Floats(19, -kInfinity)));
}

TEST_P(Target, StreamingStoresWriteTheSameBytesAtEveryAlignment) {
  constexpr std::size_t kCount = 4200;
  const Floats source = random_floats(kCount, 8);
  for (std::size_t offset = 0; offset < 66; ++offset) {
    std::vector<char> wanted(kCount * 4 + 300, 7);
    std::vector<char> got = wanted;
    std::memcpy(&wanted[offset], source.data(), kCount + offset);
    copy(source.data(), &got[offset], kCount + offset, Stores::streaming);
    for (const DType type : kFloatTypes) {
      ASSERT_TRUE(got == wanted) << offset;
      const std::size_t at = offset * size_of(type);
      convert({source.data(), DType::float32, &wanted[at], type, kCount}, Stores::cached);
      convert({source.data(), DType::float32, &got[at], type, kCount}, Stores::streaming);
    }
    ASSERT_TRUE(got == wanted) << offset;
  }
}

}  // namespace
}  // namespace sw::cpu
