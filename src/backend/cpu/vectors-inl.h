// The vocabulary of the kernels. Highway includes this file once for each instruction set, hence the toggling guard.
#if defined(ISOBIT_CPU_VECTORS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef ISOBIT_CPU_VECTORS_INL_H
#undef ISOBIT_CPU_VECTORS_INL_H
#else
#define ISOBIT_CPU_VECTORS_INL_H
#endif

#include <hwy/contrib/math/math-inl.h>
#include <hwy/highway.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <numbers>

#include "backend/cpu/layouts.h"

HWY_BEFORE_NAMESPACE();
namespace isobit::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

constexpr hn::ScalableTag<float> kFloats;
constexpr hn::ScalableTag<double> kDoubles;
constexpr hn::ScalableTag<int32_t> kInts;
using Ints = hn::Vec<decltype(kInts)>;
using Floats = hn::Vec<decltype(kFloats)>;
using Doubles = hn::Vec<decltype(kDoubles)>;

constexpr int kLanes = hn::MaxLanes(kFloats);
constexpr int kPanelWidth = 2 * kLanes;
constexpr float kInfinity = std::numeric_limits<float>::infinity();

HWY_INLINE Floats splat(float value) { return hn::Set(kFloats, value); }

// These touch at most `left` values, so one loop body serves for the tail too. Lanes past the end read as `filler`.
HWY_INLINE Floats load(const float* from, int left = kLanes, float filler = 0) {
  return HWY_LIKELY(left >= kLanes) ? hn::LoadU(kFloats, from)
                                    : hn::LoadNOr(splat(filler), kFloats, from, std::max(left, 0));
}

HWY_INLINE void store(Floats values, float* to, int left = kLanes) {
  if (HWY_LIKELY(left >= kLanes)) {
    hn::StoreU(values, kFloats, to);
  } else {
    hn::StoreN(values, kFloats, to, std::max(left, 0));
  }
}

// For x <= 0. Results near the subnormals become zero, since arithmetic on those is slow on some CPUs.
HWY_INLINE Floats exp_of_negative(Floats x) {
  const Floats lowest = splat(-80);
  return hn::IfThenElseZero(hn::Gt(x, lowest), hn::Exp(kFloats, hn::Max(x, lowest)));
}

// value * sigmoid(gate).
HWY_INLINE Floats gated_by(Floats gate, Floats value) {
  const Floats exponential = hn::Exp(kFloats, hn::Min(hn::Neg(gate), splat(88)));
  return hn::Div(value, hn::Add(splat(1), exponential));
}

HWY_INLINE Floats silu(Floats x) { return gated_by(x, x); }

// (1 + tanh(y)) / 2 is sigmoid(2 y).
HWY_INLINE Floats gelu_tanh(Floats x) {
  constexpr double kSlope = 2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
  return gated_by(hn::Mul(x, hn::MulAdd(hn::Mul(x, x), splat(0.044715 * kSlope), splat(kSlope))), x);
}

// A long sum, kept in float64.
struct WideSum {
  Doubles lower;
  Doubles upper;

  HWY_INLINE WideSum() : lower(hn::Zero(kDoubles)), upper(lower) {}
  HWY_INLINE void add(Floats values) {
    lower = hn::Add(lower, hn::PromoteLowerTo(kDoubles, values));
    upper = hn::Add(upper, hn::PromoteUpperTo(kDoubles, values));
  }
  HWY_INLINE double total() const { return hn::ReduceSum(kDoubles, hn::Add(lower, upper)); }
};

inline double sum_of_squares(const float* values, int count) {
  WideSum sum;
  for (int i = 0; i < count; i += kLanes) {
    const Floats x = load(values + i, count - i);
    sum.add(hn::Mul(x, x));
  }
  return sum.total();
}

inline float highest(const float* values, int count) {
  Floats best = splat(-kInfinity);
  for (int i = 0; i < count; i += kLanes) best = hn::Max(best, load(values + i, count - i, -kInfinity));
  return hn::ReduceMax(kFloats, best);
}

inline void scale(float* values, int count, float factor) {
  for (int i = 0; i < count; i += kLanes)
    store(hn::Mul(load(values + i, count - i), splat(factor)), values + i, count - i);
}

// An RMS norm, fitted to one row.
struct Normalizer {
  const float* scales;
  float factor = 1;

  HWY_INLINE Normalizer(const Norm& norm, const float* row, int count) : scales(norm.scale) {
    if (scales != nullptr)
      factor = static_cast<float>(1 / std::sqrt(sum_of_squares(row, count) / count + norm.epsilon));
  }
  HWY_INLINE Floats operator()(const float* row, int column, int left) const {
    const Floats x = load(row + column, left);
    return scales == nullptr ? x : hn::Mul(hn::Mul(x, splat(factor)), load(scales + column, left));
  }
};

HWY_INLINE void store_operand(Floats values, Operand out, int row, int column, int left) {
#if HWY_NATIVE_DOT_BF16
  if (out.encoding == kBf16Rows) {
    const hn::Rebind<hwy::bfloat16_t, decltype(kFloats)> halves;
    auto* to = reinterpret_cast<hwy::bfloat16_t*>(operand_row(out, row));
    const int count = std::min(left, kLanes);
    hn::StoreN(hn::DemoteTo(halves, values), halves, to + column, count);
    if (column + count == out.columns && out.columns % 2 != 0) to[out.columns] = hwy::BF16FromF32(0);
    return;
  }
#endif
  store(values, reinterpret_cast<float*>(operand_row(out, row)) + column, left);
}

}  // namespace isobit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
