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

// Keeps the order of the source. Left alone, the compiler regroups integer sums until they spill, and interleaves the
// phases of a tile, which costs a tenth of the speed.
template <typename Vector>
HWY_INLINE Vector pinned(Vector value) {
#if HWY_ARCH_X86
  asm volatile("" : "+v"(value.raw));
#else
  asm volatile("" : "+w"(value.raw));
#endif
  return value;
}

HWY_INLINE Ints splat_lane(const void* lanes, int index) {
  int32_t lane = 0;
  std::memcpy(&lane, static_cast<const std::byte*>(lanes) + sizeof(lane) * index, sizeof(lane));
  return hn::Set(kInts, lane);
}

// A dot takes a lane's worth of inputs in each step. A stretch is the inputs that share a weight's scale, and a run is
// the steps that `add` can sum before `widen` must make room.
template <typename InputLevel, int kStretchInputs, bool kWithOffset>
struct ScaledDot {
  using Level = InputLevel;
  using Input = ScaledGroup<Level>;
  static constexpr int kSteps = kGroupInputs * sizeof(Level) / (sizeof(int32_t));
  static constexpr int kStretches = kGroupInputs / kStretchInputs;
  static constexpr int kRunSteps = kSteps / kStretches;
  static constexpr bool kHasOffset = kWithOffset;

  static HWY_INLINE void add(const Ints* weights, Ints inputs, Ints* sums) {
#pragma GCC unroll 2
    for (int half = 0; half < 2; ++half) sums[half] = pinned(add(weights[half], inputs, sums[half]));
  }
  static HWY_INLINE Ints add(Ints weights, Ints inputs, Ints sum) {
    if constexpr (sizeof(Level) == 1) {
      return hn::SumOfMulQuadAccumulate(kInts, hn::BitCast(kCodes, weights), hn::BitCast(kInt8s, inputs), sum);
    } else {
      return hn::Add(sum, hn::WidenMulPairwiseAdd(kInts, hn::BitCast(kInt16s, weights), hn::BitCast(kInt16s, inputs)));
    }
  }
  static HWY_INLINE Ints widen(Ints sum, const Input& /*x*/, int /*step*/) { return sum; }
  static HWY_INLINE Floats finish(Floats dot, Floats scale, Floats offset, const Input& x, Floats level_sum,
                                  Floats sum) {
    const Floats product = hn::Mul(dot, scale);
    return hn::MulAdd(kHasOffset ? hn::MulAdd(level_sum, offset, product) : product, splat(x.scale), sum);
  }
};

template <int kRuns, int kStretchInputs>
struct RunDot {
  using Level = int8_t;
  using Input = RunGroup<kRuns>;
  static constexpr int kSteps = kGroupInputs * sizeof(Level) / (sizeof(int32_t));
  static constexpr int kStretches = kGroupInputs / kStretchInputs;
  static constexpr int kRunSteps = kSteps / std::max(kRuns, kStretches);

  static HWY_INLINE void add(const Ints* weights, Ints inputs, Ints* sums) {
    const auto levels = hn::BitCast(kInt8s, inputs);
    const auto left = pinned(hn::SatWidenMulPairwiseAdd(kInt16s, hn::BitCast(kCodes, weights[0]), levels));
    const auto right = pinned(hn::SatWidenMulPairwiseAdd(kInt16s, hn::BitCast(kCodes, weights[1]), levels));
    sums[0] = pinned(hn::BitCast(kInts, hn::Add(hn::BitCast(kInt16s, sums[0]), left)));
    sums[1] = pinned(hn::BitCast(kInts, hn::Add(hn::BitCast(kInt16s, sums[1]), right)));
  }
  static HWY_INLINE Ints widen(Ints sum, const Input& x, int step) {
    const Ints multipliers = splat_lane(x.multipliers, step * kRuns / kSteps);
    return hn::WidenMulPairwiseAdd(kInts, hn::BitCast(kInt16s, sum), hn::BitCast(kInt16s, multipliers));
  }
  static HWY_INLINE Floats finish(Floats dot, Floats scale, Floats offset, const Input& /*x*/, Floats level_sum,
                                  Floats sum) {
    return hn::MulAdd(dot, scale, hn::MulAdd(level_sum, offset, sum));
  }
};

// `Group` gives weights(step, half), scale(stretch, half) and offset(stretch, half) for the two halves of a panel.
template <typename Dot, int kRows, typename Group>
HWY_INLINE void add_products(const Group& group, const typename Dot::Input* x, float* sums) {
  constexpr int kStretchSteps = Dot::kSteps / Dot::kStretches;
#pragma GCC unroll 2
  for (int stretch = 0; stretch < Dot::kStretches; ++stretch) {
    Ints dots[2 * kRows];
#pragma GCC unroll 4
    for (int run = 0; run < kStretchSteps; run += Dot::kRunSteps) {
      Ints runs[2 * kRows];
#pragma GCC unroll 16
      for (int i = 0; i < Dot::kRunSteps; ++i) {
        const int step = stretch * kStretchSteps + run + i;
        const Ints weights[2] = {group.weights(step, 0), group.weights(step, 1)};
#pragma GCC unroll 16
        for (int row = 0; row < kRows; ++row) {
          if (i == 0) runs[2 * row] = runs[2 * row + 1] = hn::Zero(kInts);
          Dot::add(weights, splat_lane(x[row].levels, step), runs + 2 * row);
        }
      }
#pragma GCC unroll 32
      for (int j = 0; j < 2 * kRows; ++j) {
        const Ints wide = Dot::widen(runs[j], x[j / 2], stretch * kStretchSteps + run);
        dots[j] = pinned(run == 0 ? wide : hn::Add(dots[j], wide));
      }
    }
    const Floats scales[2] = {group.scale(stretch, 0), group.scale(stretch, 1)};
    const Floats offsets[2] = {group.offset(stretch, 0), group.offset(stretch, 1)};
#pragma GCC unroll 32
    for (int j = 0; j < 2 * kRows; ++j) {
      const Floats level_sum = splat(Dot::kStretches == 1 ? x[j / 2].sum : x[j / 2].half_sums[stretch]);
      const Floats dot = hn::ConvertTo(kFloats, dots[j]);
      float* sum = sums + j * kLanes;
      store(pinned(Dot::finish(dot, scales[j % 2], offsets[j % 2], x[j / 2], level_sum, load(sum))), sum);
    }
  }
}

// A group that has been unpacked once for many rows.
template <typename Dot>
struct UnpackedGroup {
  HWY_ALIGN int32_t steps[Dot::kSteps][kPanelWidth];
  HWY_ALIGN float scales[Dot::kStretches][kPanelWidth];
  HWY_ALIGN float offsets[Dot::kStretches][kPanelWidth];

  template <typename Group>
  HWY_INLINE explicit UnpackedGroup(const Group& group) {
#pragma GCC unroll 2
    for (int half = 0; half < 2; ++half) {
#pragma GCC unroll 16
      for (int i = 0; i < Dot::kSteps; ++i) hn::Store(group.weights(i, half), kInts, steps[i] + half * kLanes);
#pragma GCC unroll 2
      for (int i = 0; i < Dot::kStretches; ++i) {
        store(group.scale(i, half), scales[i] + half * kLanes);
        store(group.offset(i, half), offsets[i] + half * kLanes);
      }
    }
  }

  HWY_INLINE Ints weights(int step, int half) const { return hn::Load(kInts, steps[step] + half * kLanes); }
  HWY_INLINE Floats scale(int stretch, int half) const { return load(scales[stretch] + half * kLanes); }
  HWY_INLINE Floats offset(int stretch, int half) const { return load(offsets[stretch] + half * kLanes); }
};

template <typename Dot, int kRows>
HWY_INLINE void add_tiles(const UnpackedGroup<Dot>& group, const typename Dot::Input* x, int rows, float* sums) {
  for (; rows >= kRows; rows -= kRows, x += kRows, sums += kRows * kPanelWidth)
    add_products<Dot, kRows>(group, x, sums);
  if constexpr (kRows > 1) add_tiles<Dot, ceil_div(kRows, 2)>(group, x, rows, sums);
}

// Formats share this code.
template <typename Dot>
HWY_NOINLINE void add_products(const UnpackedGroup<Dot>& group, const typename Dot::Input* HWY_RESTRICT x, int rows,
                               float* HWY_RESTRICT sums) {
  // Several runs to a stretch take twice the registers.
  constexpr int kRows = Dot::kRunSteps * Dot::kStretches < Dot::kSteps ? 3 : 4;
  add_tiles < Dot, kLanes<16 ? kRows : 2 * kRows>(group, x, rows, sums);
}

}  // namespace isobit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
