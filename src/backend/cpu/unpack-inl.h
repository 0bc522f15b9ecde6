// For each layout: how one step of a panel gets into registers, and how it meets the inputs of a row.
#if defined(ISOBIT_CPU_UNPACK_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef ISOBIT_CPU_UNPACK_INL_H
#undef ISOBIT_CPU_UNPACK_INL_H
#else
#define ISOBIT_CPU_UNPACK_INL_H
#endif

#include <cstring>

#include "backend/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace isobit::cpu::HWY_NAMESPACE {

constexpr hn::ScalableTag<hwy::bfloat16_t> kBf16s;

// In every encoding, a step takes this much of a row of x.
constexpr int kStepXBytes = 4;

struct FloatStep {
  Floats left;
  Floats right;

  HWY_INLINE void add_products(const std::byte* x, Floats& left_sum, Floats& right_sum) const {
    const Floats input = splat(*reinterpret_cast<const float*>(x));
    left_sum = hn::MulAdd(input, left, left_sum);
    right_sum = hn::MulAdd(input, right, right_sum);
  }
};

HWY_INLINE FloatStep unpack(Plain<F32> /*layout*/, const std::byte* step) {
  const auto* values = reinterpret_cast<const float*>(step);
  return {load(values), load(values + kLanes)};
}

HWY_INLINE FloatStep unpack(Plain<F16> /*layout*/, const std::byte* step) {
  const hn::Rebind<hwy::float16_t, decltype(kFloats)> halves;
  const auto* values = reinterpret_cast<const hwy::float16_t*>(step);
  return {hn::PromoteTo(kFloats, hn::LoadU(halves, values)),
          hn::PromoteTo(kFloats, hn::LoadU(halves, values + kLanes))};
}

HWY_INLINE FloatStep unpack(Plain<Fp8> /*layout*/, const std::byte* step) {
  const hn::ScalableTag<int16_t> words;
  const hn::Rebind<int8_t, decltype(words)> bytes;
  const auto widened = hn::PromoteTo(words, hn::LoadU(bytes, reinterpret_cast<const int8_t*>(step)));
  // The sign was copied into the exponent's top bit.
  const auto values =
      hn::BitCast(hn::ScalableTag<hwy::float16_t>(), hn::AndNot(hn::Set(words, 0x4000), hn::ShiftLeft<7>(widened)));
  return {hn::PromoteLowerTo(kFloats, values), hn::PromoteUpperTo(kFloats, values)};
}

HWY_INLINE FloatStep unpack(Bf16Halves /*layout*/, const std::byte* step) {
  const auto values = hn::LoadU(kBf16s, reinterpret_cast<const hwy::bfloat16_t*>(step));
  return {hn::PromoteEvenTo(kFloats, values), hn::PromoteOddTo(kFloats, values)};
}

#if HWY_NATIVE_DOT_BF16
struct PairStep {
  hn::Vec<decltype(kBf16s)> left;
  hn::Vec<decltype(kBf16s)> right;

  HWY_INLINE void add_products(const std::byte* x, Floats& left_sum, Floats& right_sum) const {
    uint32_t pair = 0;
    std::memcpy(&pair, x, sizeof(pair));
    const auto inputs = hn::BitCast(kBf16s, hn::Set(hn::ScalableTag<uint32_t>(), pair));
    Floats unused = splat(0);  // the native instruction has one sum
    left_sum = hn::ReorderWidenMulAccumulate(kFloats, inputs, left, left_sum, unused);
    right_sum = hn::ReorderWidenMulAccumulate(kFloats, inputs, right, right_sum, unused);
  }
};

HWY_INLINE PairStep unpack(Bf16Pairs /*layout*/, const std::byte* step) {
  const auto* values = reinterpret_cast<const hwy::bfloat16_t*>(step);
  return {hn::LoadU(kBf16s, values), hn::LoadU(kBf16s, values + 2 * kLanes)};
}
#endif

}  // namespace isobit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
