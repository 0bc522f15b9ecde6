// How 32 inputs of some rows meet 32 inputs of a quantized panel. Integer sums are exact and each row's float32 steps
// are the same, so the number of rows changes no bit.
#if defined(ISOBIT_CPU_INTEGER_DOTS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef ISOBIT_CPU_INTEGER_DOTS_INL_H
#undef ISOBIT_CPU_INTEGER_DOTS_INL_H
#else
#define ISOBIT_CPU_INTEGER_DOTS_INL_H
#endif

#include <cstring>

#include "backend/cpu/multiply-inl.h"

HWY_BEFORE_NAMESPACE();
namespace isobit::cpu::HWY_NAMESPACE {

constexpr hn::ScalableTag<uint8_t> kCodes;
constexpr hn::ScalableTag<int8_t> kInt8s;
constexpr hn::ScalableTag<int16_t> kInt16s;

constexpr bool kHasQuadDot = HWY_TARGET == HWY_AVX3_ZEN4;
// Without that instruction, pairs of products are summed in 16 bits.
constexpr int kByteDotBits = kHasQuadDot ? 8 : (HWY_ARCH_X86 && kLanes > 4 ? 6 : 0);

// Keeps the compiler from regrouping integer sums, which would take more registers than there are.
HWY_INLINE void pin(Ints& sum) {
#if HWY_ARCH_X86
  asm("" : "+v"(sum.raw));
#else
  asm("" : "+w"(sum.raw));
#endif
}

// A dot takes a lane's worth of inputs in each step. A run is as many steps as one sum can hold; a stretch is the steps
// that share a weight's scale.
template <int kStretchInputs, bool kWithOffset>
struct WordDot {
  using Level = int16_t;
  static constexpr int kSteps = kGroupInputs / 2;
  static constexpr int kStretchSteps = kStretchInputs / 2;
  static constexpr int kRunSteps = kStretchSteps;
  static constexpr bool kHasOffset = kWithOffset;

  static HWY_INLINE Ints add(Ints weights, Ints inputs, Ints sum) {
    return hn::Add(sum, hn::WidenMulPairwiseAdd(kInts, hn::BitCast(kInt16s, weights), hn::BitCast(kInt16s, inputs)));
  }
  static HWY_INLINE Ints widen(Ints sum) { return sum; }
};

// Codes stay unsigned, and their zero goes into the offset.
template <int kStretchInputs, int kBits>
struct ByteDot {
  using Level = int8_t;
  static constexpr int kSteps = kGroupInputs / 4;
  static constexpr int kStretchSteps = kStretchInputs / 4;
  static constexpr int kRunSteps = std::min(kStretchSteps, kHasQuadDot ? kSteps : 128 >> kBits);
  static constexpr bool kHasOffset = true;

  static HWY_INLINE Ints add(Ints weights, Ints inputs, Ints sum) {
    const auto codes = hn::BitCast(kCodes, weights);
    const auto levels = hn::BitCast(kInt8s, inputs);
    if constexpr (kHasQuadDot) return hn::SumOfMulQuadAccumulate(kInts, codes, levels, sum);
    return hn::BitCast(kInts, hn::Add(hn::BitCast(kInt16s, sum), hn::SatWidenMulPairwiseAdd(kInt16s, codes, levels)));
  }
  static HWY_INLINE Ints widen(Ints sum) {
    if constexpr (kHasQuadDot) return sum;
    return hn::WidenMulPairwiseAdd(kInts, hn::BitCast(kInt16s, sum), hn::Set(kInt16s, 1));
  }
};

// `Group` gives weights(step, half), scale(stretch, half) and offset(stretch, half) for the two halves of a panel.
template <typename Dot, int kRows, typename Group>
HWY_INLINE void add_products(const Group& group, const InputGroup<typename Dot::Level>* x, float* sums) {
#pragma GCC unroll 2
  for (int stretch = 0; stretch < Dot::kSteps / Dot::kStretchSteps; ++stretch) {
    Ints dots[2 * kRows];
    Ints runs[2 * kRows];
#pragma GCC unroll 16
    for (int i = 0; i < Dot::kStretchSteps; ++i) {
      const int step = stretch * Dot::kStretchSteps + i;
      const Ints weights[2] = {group.weights(step, 0), group.weights(step, 1)};
#pragma GCC unroll 16
      for (int row = 0; row < kRows; ++row) {
        int32_t lane = 0;
        std::memcpy(&lane, reinterpret_cast<const std::byte*>(x[row].levels) + sizeof(lane) * step, sizeof(lane));
        const Ints inputs = hn::Set(kInts, lane);
#pragma GCC unroll 2
        for (int j = 2 * row; j < 2 * row + 2; ++j) {
          runs[j] = Dot::add(weights[j % 2], inputs, i % Dot::kRunSteps == 0 ? hn::Zero(kInts) : runs[j]);
          pin(runs[j]);
          if ((i + 1) % Dot::kRunSteps != 0) continue;
          dots[j] = i < Dot::kRunSteps ? Dot::widen(runs[j]) : hn::Add(dots[j], Dot::widen(runs[j]));
        }
      }
    }
    const Floats scales[2] = {group.scale(stretch, 0), group.scale(stretch, 1)};
    const Floats offsets[2] = {group.offset(stretch, 0), group.offset(stretch, 1)};
#pragma GCC unroll 16
    for (int row = 0; row < kRows; ++row) {
      const Floats scale = splat(x[row].scale);
      const Floats sum = splat(Dot::kStretchSteps == Dot::kSteps ? x[row].sum : x[row].half_sums[stretch]);
#pragma GCC unroll 2
      for (int j = 2 * row; j < 2 * row + 2; ++j) {
        Floats product = hn::Mul(hn::ConvertTo(kFloats, dots[j]), scales[j % 2]);
        if constexpr (Dot::kHasOffset) product = hn::MulAdd(sum, offsets[j % 2], product);
        store(hn::MulAdd(product, scale, load(sums + j * kLanes)), sums + j * kLanes);
      }
    }
  }
}

// A group that has been unpacked once for many rows.
template <typename Dot>
struct UnpackedGroup {
  static constexpr int kStretches = Dot::kSteps / Dot::kStretchSteps;

  HWY_ALIGN int32_t steps[Dot::kSteps][kPanelWidth];
  HWY_ALIGN float scales[kStretches][kPanelWidth];
  HWY_ALIGN float offsets[kStretches][kPanelWidth];

  template <typename Group>
  HWY_INLINE explicit UnpackedGroup(const Group& group) {
#pragma GCC unroll 2
    for (int half = 0; half < 2; ++half) {
#pragma GCC unroll 16
      for (int i = 0; i < Dot::kSteps; ++i) hn::Store(group.weights(i, half), kInts, steps[i] + half * kLanes);
#pragma GCC unroll 2
      for (int i = 0; i < kStretches; ++i) {
        store(group.scale(i, half), scales[i] + half * kLanes);
        store(group.offset(i, half), offsets[i] + half * kLanes);
      }
    }
  }

  HWY_INLINE Ints weights(int step, int half) const { return hn::Load(kInts, steps[step] + half * kLanes); }
  HWY_INLINE Floats scale(int stretch, int half) const { return load(scales[stretch] + half * kLanes); }
  HWY_INLINE Floats offset(int stretch, int half) const { return load(offsets[stretch] + half * kLanes); }
};

template <typename Dot>
HWY_NOINLINE void add_products(const UnpackedGroup<Dot>& group, const InputGroup<typename Dot::Level>* x, int rows,
                               float* sums) {
  constexpr int kRows = 4;
  for (; rows >= kRows; rows -= kRows, x += kRows, sums += kRows * kPanelWidth) {
    add_products<Dot, kRows>(group, x, sums);
  }
  for (; rows > 0; --rows, ++x, sums += kPanelWidth) add_products<Dot, 1>(group, x, sums);
}

}  // namespace isobit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
