// Loads, stores and arithmetic in fp32 for one Highway target: `Wide` over a vector, and `Narrow`
// over one element, with the same results.

namespace hn = hwy::HWY_NAMESPACE;

#include "kernels/rules.inc"

template <DType kType>
using Stored = typename element::Format<kType>::Stored;

struct Narrow : element::ScalarMath {
  static constexpr std::size_t kLanes = 1;

  template <DType kType>
  SW_ELEMENT static float load(const Stored<kType>* from) {
    return element::Format<kType>::widen(*from);
  }
  template <DType kType>
  SW_ELEMENT static void store(float value, Stored<kType>* to, bool /*streaming*/ = false) {
    *to = element::Format<kType>::round(value);
  }
  SW_ELEMENT static float extreme(bool least, float a, float b) {
    return (least ? b < a : a < b) || std::isnan(b) ? b : a;
  }
};

// b if it is beyond a or NaN, and otherwise a.
template <class Vector>
SW_ELEMENT Vector extreme_of(bool least, Vector a, Vector b) {
  const auto beyond = least ? hn::Lt(b, a) : hn::Lt(a, b);
  return hn::IfThenElse(hn::Or(beyond, hn::Not(hn::Eq(b, b))), b, a);
}

#if HWY_TARGET == HWY_SCALAR || HWY_TARGET == HWY_EMU128

// Highway's portable targets neither fuse a multiply-add nor round fp16 to nearest.
using Wide = Narrow;

#else

struct Wide {
  using Floats = hn::ScalableTag<float>;
  using Words = hn::Rebind<std::uint32_t, Floats>;
  using Halves = hn::Rebind<std::uint16_t, Floats>;
  using Float16s = hn::Rebind<hwy::float16_t, Floats>;
  using Value = hn::Vec<Floats>;
  static constexpr std::size_t kLanes = hn::MaxLanes(Floats());

  SW_ELEMENT static Value splat(float x) { return hn::Set(Floats(), x); }
  SW_ELEMENT static Value add(Value a, Value b) { return hn::Add(a, b); }
  SW_ELEMENT static Value sub(Value a, Value b) { return hn::Sub(a, b); }
  SW_ELEMENT static Value mul(Value a, Value b) { return hn::Mul(a, b); }
  SW_ELEMENT static Value div(Value a, Value b) { return hn::Div(a, b); }
  SW_ELEMENT static Value sqrt(Value a) { return hn::Sqrt(a); }
  SW_ELEMENT static Value fma(Value a, Value b, Value c) { return hn::MulAdd(a, b, c); }
  SW_ELEMENT static Value extreme(bool least, Value a, Value b) { return extreme_of(least, a, b); }

  template <DType kType>
  SW_ELEMENT static Value load(const Stored<kType>* from) {
    if constexpr (kType == DType::float32) {
      return hn::LoadU(Floats(), from);
    } else if constexpr (kType == DType::float16) {
      return hn::PromoteTo(Floats(), hn::BitCast(Float16s(), hn::LoadU(Halves(), from)));
    } else {
      const auto words = hn::PromoteTo(Words(), hn::LoadU(Halves(), from));
      return hn::BitCast(Floats(), hn::ShiftLeft<16>(words));
    }
  }

  // A streaming store needs `to` aligned to what it writes.
  template <DType kType>
  SW_ELEMENT static void store(Value value, Stored<kType>* to, bool streaming = false) {
    if constexpr (kType == DType::float32) {
      put(value, Floats(), to, streaming);
    } else if constexpr (kType == DType::float16) {
      put(hn::BitCast(Halves(), hn::DemoteTo(Float16s(), value)), Halves(), to, streaming);
    } else {
      put(to_bfloat16(value), Halves(), to, streaming);
    }
  }

 private:
  template <class Vector, class Tag, class T>
  SW_ELEMENT static void put(Vector value, Tag tag, T* to, bool streaming) {
    if (streaming) {
      hn::Stream(value, tag, to);
    } else {
      hn::StoreU(value, tag, to);
    }
  }

  // As element::to_bfloat16. Highway's own conversion truncates in older releases.
  SW_ELEMENT static hn::Vec<Halves> to_bfloat16(Value value) {
    const Words words;
    const auto bits = hn::BitCast(words, value);
    const auto odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(words, 1));
    const auto rounded = hn::Add(hn::Add(bits, hn::Set(words, 0x7FFF)), odd);
    const auto quiet = hn::Or(bits, hn::Set(words, element::kQuietNan));
    const auto chosen = hn::IfThenElse(hn::RebindMask(words, hn::Eq(value, value)), rounded, quiet);
    return hn::TruncateTo(Halves(), hn::ShiftRight<16>(chosen));
  }
};

#endif
