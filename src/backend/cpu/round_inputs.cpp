// Rounds activations to the integers that quantized weights meet.
#include <cstring>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/round_inputs.cpp"
#include <hwy/foreach_target.h>

#include "backend/cpu/multiply-inl.h"

HWY_BEFORE_NAMESPACE();
namespace isobit::cpu::HWY_NAMESPACE {
namespace {

constexpr int kGroupVectors = kGroupInputs / kLanes;

// A floor under scales, which keeps their reciprocals finite.
constexpr float kSmallestMagnitude = 1e-30F;

// The larger of two magnitudes. Compared as integers NaN is the largest, and so it reaches the scale.
template <typename Vector>
HWY_INLINE Vector highest_bits(Vector a, Vector b) {
  const hn::DFromV<Vector> floats;
  const hn::RebindToSigned<decltype(floats)> ints;
  return hn::BitCast(floats, hn::Max(hn::BitCast(ints, a), hn::BitCast(ints, hn::Abs(b))));
}

// Leaves in `values` what the levels miss.
template <typename Level>
HWY_INLINE void round_group(Floats (&values)[kGroupVectors], ScaledGroup<Level>& out) {
  Floats largest = splat(kSmallestMagnitude);
#pragma GCC unroll 8
  for (const Floats value : values) largest = highest_bits(largest, value);
  largest = hn::BitCast(kFloats, hn::MaxOfLanes(kInts, hn::BitCast(kInts, largest)));
  const Floats scale = hn::Mul(largest, splat(1.0F / std::numeric_limits<Level>::max()));
  const Floats reciprocal = hn::Div(splat(1), scale);

  const hn::Rebind<Level, decltype(kInts)> narrow;
  Ints sums[2] = {hn::Zero(kInts), hn::Zero(kInts)};
#pragma GCC unroll 8
  for (int i = 0; i < kGroupVectors; ++i) {
    Ints levels = hn::NearestInt(hn::Mul(values[i], reciprocal));
    // In two exact products, for instruction sets that have no fused multiply-add.
    const Floats coarse = hn::And(scale, hn::BitCast(kFloats, hn::Set(kInts, ~0x7FFF)));
    const Floats rounded = hn::ConvertTo(kFloats, levels);
    values[i] = hn::NegMulAdd(rounded, hn::Sub(scale, coarse), hn::NegMulAdd(rounded, coarse, values[i]));
    sums[2 * i / kGroupVectors] = hn::Add(sums[2 * i / kGroupVectors], levels);
    if constexpr (sizeof(Level) == 2) levels = hn::Per4LaneBlockShuffle<3, 1, 2, 0>(levels);
    hn::StoreU(hn::DemoteTo(narrow, levels), narrow, out.levels + i * kLanes);
  }
  out.scale = hn::GetLane(scale);
  for (int half = 0; half < 2; ++half) out.half_sums[half] = static_cast<float>(hn::ReduceSum(kInts, sums[half]));
  out.sum = out.half_sums[0] + out.half_sums[1];
}

template <typename Level, int kTerms>
void round_groups(const float* row, int columns, RoundedRows out) {
  *out.scales = 1;
  for (int first = 0; first < columns; first += kGroupInputs, out.groups += out.stride) {
    Floats values[kGroupVectors];
#pragma GCC unroll 8
    for (int i = 0; i < kGroupVectors; ++i) values[i] = load(row + first + i * kLanes);
    for (int term = 0; term < kTerms; ++term)
      round_group(values, reinterpret_cast<ScaledGroup<Level>*>(out.groups)[term]);
  }
}

#if HWY_ARCH_X86 && HWY_MAX_BYTES > 16
constexpr hn::FixedTag<float, 8> kEight;
constexpr hn::RebindToSigned<decltype(kEight)> kEightInts;
using Eight = hn::Vec<decltype(kEight)>;

// Combines the four lanes that share a multiplier.
template <typename Combine>
HWY_INLINE Eight across_run(Eight values, const Combine& combine) {
  values = combine(values, hn::Reverse2(kEight, values));
  return combine(values, hn::SwapAdjacentBlocks(values));
}

// Whatever the unsigned codes, a sum of their products with levels must fit int16. That bounds the sum of the positive
// levels, and that of the negative ones.
template <int kRuns>
struct RunLimits {
  static constexpr int kSummed = kRuns == 1 ? 8 : 4;  // inputs, with the widest codes
  static constexpr int kLargestCode = kRuns == 1 ? 63 : 255;
  // Each level may be rounded up by a half.
  static constexpr int kLargestSum = std::numeric_limits<int16_t>::max() / kLargestCode - kSummed / 2;
  // The products of a group's 2 * kRuns sums with their multipliers add up within int32.
  static constexpr int kLargestMultiplier = (1 << 15) / kRuns - 2;
};

// The finest steps to which the two sets of inputs in a run may be rounded.
template <int kRuns>
HWY_INLINE Eight finest_steps(const float* run) {
  using Limits = RunLimits<kRuns>;
  const auto add = [](Eight a, Eight b) HWY_ATTR { return hn::Add(a, b); };
  const auto higher = [](Eight a, Eight b) HWY_ATTR { return hn::Max(a, b); };
  const auto larger_sum = [&](Eight magnitudes, Eight values) HWY_ATTR {
    const Eight twice = hn::Add(across_run(magnitudes, add), hn::Abs(across_run(values, add)));
    return hn::Mul(twice, hn::Set(kEight, 0.5F / Limits::kLargestSum));
  };
  const Eight a = hn::LoadU(kEight, run);
  if constexpr (kRuns > 1) return larger_sum(hn::Abs(a), a);
  const Eight b = hn::LoadU(kEight, run + 8);
  const Eight c = hn::LoadU(kEight, run + 16);
  const Eight d = hn::LoadU(kEight, run + 24);
  const Eight largest = hn::Max(hn::Max(hn::Abs(a), hn::Abs(b)), hn::Max(hn::Abs(c), hn::Abs(d)));
  return hn::Max(hn::Mul(across_run(largest, higher), hn::Set(kEight, 1.0F / 127)),
                 hn::Max(larger_sum(hn::Add(hn::Abs(a), hn::Abs(b)), hn::Add(a, b)),
                         larger_sum(hn::Add(hn::Abs(c), hn::Abs(d)), hn::Add(c, d))));
}

template <int kRuns>
HWY_INLINE void write_group(const float* values, const Eight* multipliers, const Eight* per_level,
                            RunGroup<kRuns>& out) {
  const hn::FixedTag<int8_t, 32> bytes;
  const hn::FixedTag<int16_t, 16> words;
  hn::Vec<decltype(kEightInts)> levels[4];
  Eight sums[2] = {hn::Zero(kEight), hn::Zero(kEight)};
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i) {
    const int run = i * kRuns / 4;
    const Eight rounded = hn::Round(hn::Mul(hn::LoadU(kEight, values + 8 * i), per_level[run]));
    levels[i] = hn::ConvertInRangeTo(kEightInts, rounded);
    sums[i / 2] = hn::MulAdd(rounded, multipliers[run], sums[i / 2]);
    const auto integers = hn::ConvertInRangeTo(kEightInts, multipliers[run]);
    out.multipliers[run][0] = static_cast<int16_t>(hn::GetLane(integers));
    out.multipliers[run][1] = static_cast<int16_t>(hn::ExtractLane(integers, 2));
  }
  hn::StoreU(hn::OrderedDemote2To(bytes, hn::OrderedDemote2To(words, levels[0], levels[1]),
                                  hn::OrderedDemote2To(words, levels[2], levels[3])),
             bytes, out.levels);
  const float first = hn::ReduceSum(kEight, sums[0]);
  const float second = hn::ReduceSum(kEight, sums[1]);
  out.sum = first + second;
  out.half_sums[0] = first;
  out.half_sums[1] = second;
}

template <int kRuns>
void round_runs(const float* row, int columns, RoundedRows out) {
  using Limits = RunLimits<kRuns>;
  Floats largest = splat(kSmallestMagnitude);
  for (int i = 0; i < columns; i += kLanes) largest = highest_bits(largest, load(row + i));
  // No step is coarser than that of equal inputs.
  constexpr float kShare = 1.0 * Limits::kSummed / Limits::kLargestSum / Limits::kLargestMultiplier;
  *out.scales = std::bit_cast<float>(hn::ReduceMax(kInts, hn::BitCast(kInts, largest))) * kShare;
  const Eight reciprocal = hn::Set(kEight, 1 / *out.scales);

  // As one loop, these would make a chain too long for the CPU to overlap.
  constexpr int kRunsAtOnce = 32;
  constexpr int kRunInputs = kGroupInputs / kRuns;
  for (int first = 0; first < columns; first += kRunsAtOnce * kRunInputs) {
    const int runs = std::min(kRunsAtOnce, (columns - first) / kRunInputs);
    Eight multipliers[kRunsAtOnce];
    Eight per_level[kRunsAtOnce];
    for (int i = 0; i < runs; ++i) multipliers[i] = finest_steps<kRuns>(row + first + i * kRunInputs);
    for (int i = 0; i < runs; ++i) {
      multipliers[i] = hn::Max(hn::Ceil(hn::Mul(multipliers[i], reciprocal)), hn::Set(kEight, 1));
      per_level[i] = hn::Div(reciprocal, multipliers[i]);
    }
    for (int i = 0; i < runs; i += kRuns, out.groups += out.stride) {
      write_group(row + first + i * kRunInputs, multipliers + i, per_level + i,
                  *reinterpret_cast<RunGroup<kRuns>*>(out.groups));
    }
  }
}
#endif

}  // namespace

void round_row(Operand x, int row, Inputs inputs) {
  const auto* values = reinterpret_cast<const float*>(operand_row(x, row));
  const RoundedRows out(x, inputs, row);
  if constexpr (kByteProducts == ByteProducts::kQuadsTo32Bits) {
    if (inputs == Inputs::kBytes) round_groups<int8_t, 1>(values, x.columns, out);
  }
#if HWY_ARCH_X86 && HWY_MAX_BYTES > 16
  if (inputs == Inputs::kLongRuns) round_runs<1>(values, x.columns, out);
  if (inputs == Inputs::kShortRuns) round_runs<4>(values, x.columns, out);
#endif
  if (inputs == Inputs::kWords) round_groups<int16_t, 1>(values, x.columns, out);
  if (inputs == Inputs::kTwoWords) round_groups<int16_t, 2>(values, x.columns, out);
}

}  // namespace isobit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
