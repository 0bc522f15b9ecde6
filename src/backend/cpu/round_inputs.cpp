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
constexpr float kSmallestMagnitude = 1e-32F;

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

// The finest steps to which a run may be rounded. Levels must fit int8. And whatever the unsigned codes, the sum of
// their products must fit int16, which bounds the sum of the positive levels and that of the negative ones.
template <int kRuns>
HWY_INLINE Eight finest_steps(const float* run) {
  constexpr int kVectors = kRuns == 1 ? 2 : 1;  // that are summed in 16 bits with the widest codes
  constexpr int kLargestCode = kRuns == 1 ? 63 : 255;
  constexpr int kLargestSum = std::numeric_limits<int16_t>::max() / kLargestCode;
  constexpr float kRoom = kLargestSum - 0.5F * 4 * kVectors + 0.25F;  // each level may be rounded up by a half
  const auto add = [](Eight a, Eight b) HWY_ATTR { return hn::Add(a, b); };
  const auto higher = [](Eight a, Eight b) HWY_ATTR { return hn::Max(a, b); };

  Eight steps = hn::Zero(kEight);
  Eight largest = hn::Zero(kEight);
#pragma GCC unroll 2
  for (int first = 0; first < kGroupInputs / kRuns; first += 8 * kVectors) {
    const Eight one = hn::LoadU(kEight, run + first);
    const Eight other = kVectors > 1 ? hn::LoadU(kEight, run + first + 8) : hn::Zero(kEight);
    const Eight magnitudes = across_run(hn::Add(hn::Abs(one), hn::Abs(other)), add);
    const Eight twice_larger_sum = hn::Add(magnitudes, hn::Abs(across_run(hn::Add(one, other), add)));
    steps = highest_bits(steps, hn::Mul(twice_larger_sum, hn::Set(kEight, 0.5F / kRoom)));
    largest = hn::Max(largest, hn::Max(hn::Abs(one), hn::Abs(other)));
  }
  if (kRoom < 127) return steps;
  return highest_bits(steps, hn::Mul(across_run(largest, higher), hn::Set(kEight, 1.0F / 127)));
}

template <int kRuns>
void round_runs(const float* row, int columns, RoundedRows out) {
  constexpr int kRunInputs = kGroupInputs / kRuns;
  // The products of a group's 2 * kRuns sums with their multipliers add up within int32.
  constexpr float kLargestMultiplier = (1 << 15) / kRuns - 2;
  Eight coarsest = hn::Set(kEight, kSmallestMagnitude);
  for (int i = 0; i < columns; i += kRunInputs) coarsest = highest_bits(coarsest, finest_steps<kRuns>(row + i));
  const float scale =
      std::bit_cast<float>(hn::ReduceMax(kEightInts, hn::BitCast(kEightInts, coarsest))) / kLargestMultiplier;
  const Eight reciprocal = hn::Set(kEight, 1 / scale);
  *out.scales = scale;

  const hn::FixedTag<int8_t, 8> narrow;
  for (int first = 0; first < columns; first += kGroupInputs, out.groups += out.stride) {
    auto& group = *reinterpret_cast<RunGroup<kRuns>*>(out.groups);
    hn::Vec<decltype(kEightInts)> sums[2] = {hn::Zero(kEightInts), hn::Zero(kEightInts)};
#pragma GCC unroll 4
    for (int run = 0; run < kRuns; ++run) {
      const Eight needed = hn::Mul(finest_steps<kRuns>(row + first + run * kRunInputs), reciprocal);
      const Eight multipliers = hn::Max(hn::Ceil(needed), hn::Set(kEight, 1));
      const Eight per_level = hn::Div(reciprocal, multipliers);
      const auto integers = hn::NearestInt(multipliers);
      group.multipliers[run][0] = static_cast<int16_t>(hn::GetLane(integers));
      group.multipliers[run][1] = static_cast<int16_t>(hn::ExtractLane(integers, 2));
#pragma GCC unroll 4
      for (int i = run * kRunInputs; i < (run + 1) * kRunInputs; i += 8) {
        const auto levels = hn::NearestInt(hn::Mul(hn::LoadU(kEight, row + first + i), per_level));
        hn::StoreU(hn::DemoteTo(narrow, levels), narrow, group.levels + i);
        sums[i / 16] = hn::Add(sums[i / 16], hn::Mul(levels, integers));
      }
    }
    for (int half = 0; half < 2; ++half)
      group.half_sums[half] = static_cast<float>(hn::ReduceSum(kEightInts, sums[half]));
    group.sum = group.half_sums[0] + group.half_sums[1];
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
