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

// Leaves in `values` what the levels miss.
template <typename Level>
HWY_INLINE void round_group(Floats (&values)[kGroupVectors], InputGroup<Level>& out) {
  // Compared as integers, NaN is the largest, and so it reaches the scale. The floor keeps the reciprocal finite.
  Ints largest = hn::BitCast(kInts, splat(1e-32F));
#pragma GCC unroll 8
  for (const Floats value : values) largest = hn::Max(largest, hn::BitCast(kInts, hn::Abs(value)));
  const Floats scale =
      hn::Mul(hn::BitCast(kFloats, hn::MaxOfLanes(kInts, largest)), splat(1.0F / std::numeric_limits<Level>::max()));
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
  for (int first = 0; first < columns; first += kGroupInputs, out.data += out.stride) {
    Floats values[kGroupVectors];
#pragma GCC unroll 8
    for (int i = 0; i < kGroupVectors; ++i) values[i] = load(row + first + i * kLanes);
    for (int term = 0; term < kTerms; ++term) round_group(values, reinterpret_cast<InputGroup<Level>*>(out.data)[term]);
  }
}

}  // namespace

void round_row(Operand x, int row, Inputs inputs) {
  const auto* values = reinterpret_cast<const float*>(operand_row(x, row));
  const RoundedRows out(x, inputs, row);
  if (inputs == Inputs::kBytes) round_groups<int8_t, 1>(values, x.columns, out);
  if (inputs == Inputs::kWords) round_groups<int16_t, 1>(values, x.columns, out);
  if (inputs == Inputs::kTwoWords) round_groups<int16_t, 2>(values, x.columns, out);
}

}  // namespace isobit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
