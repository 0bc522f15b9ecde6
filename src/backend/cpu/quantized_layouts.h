// How the two sides of a product with quantized weights lie in memory. Such a product is done in integers, 32 inputs at
// a time, and the sums of these groups are scaled and added in float32.
#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>

#include "backend/cpu/layouts.h"

namespace isobit::cpu {

constexpr int kGroupInputs = 32;

// One block of every column of a panel. Each field is an array over the columns, so the places below, which count bytes
// for one column, are multiplied by the panel's width.
//
// The codes of a group are cut into a low and a high plane of 0, 1, 2, 4 or 8 bits. A plane of b bits is b words, laid
// out as striped_field<b, 4 * b>: one shift and one mask give four consecutive inputs in each lane.
template <Quantized Block>
struct QuantizedLayout {
  static constexpr Coding kCoding = Block::kCoding;
  static constexpr int kGroups = Block::kValues / kGroupInputs;
  static constexpr int kLowBits = std::bit_floor(unsigned{kCoding.bits});
  static constexpr int kHighBits = kCoding.bits - kLowBits;
  // A factor takes a byte. So does the negated factor of an offset, unless the two can share one.
  static constexpr int kFactors = kCoding.factor_bits > 0 ? Block::kValues / kCoding.group : 0;
  static constexpr bool kSharedFactorByte = kCoding.has_offset && kCoding.factor_bits <= 4;

  static constexpr int kScaleAt = 0;
  static constexpr int kOffsetAt = sizeof(F16);
  static constexpr int kFactorsAt = kOffsetAt + (kCoding.has_offset ? sizeof(F16) : 0);
  static constexpr int kOffsetFactorsAt = kFactorsAt + kFactors;
  static constexpr int kCodesAt = kOffsetFactorsAt + (kCoding.has_offset && !kSharedFactorByte ? kFactors : 0);
  static constexpr int kGroupBytes = sizeof(uint32_t) * kCoding.bits;
  static constexpr int kBytes = kCodesAt + kGroups * kGroupBytes;
  static_assert(kBytes <= 1.05 * sizeof(Block));
};

// What a weight is multiplied by.
enum class Inputs : uint8_t {
  kOperand,    // the operand's own rows
  kBytes,      // int8
  kLongRuns,   // int8 whose products with codes of up to 6 bits can be summed in 16 bits, a stretch at a time
  kShortRuns,  // the same for 8-bit codes, eight inputs at a time
  kWords,      // int16
  kTwoWords,   // int16, then what that left over as a second row: finer than float32
};

constexpr int terms_of(Inputs inputs) { return inputs == Inputs::kTwoWords ? 2 : 1; }

// 32 inputs of one row, as scale * levels.
template <typename Level>
struct ScaledGroup {
  Level levels[kGroupInputs];  // of each four int16, the middle two are swapped
  float scale;
  float sum;  // of the levels
  float half_sums[2];
};

// 32 inputs of one row, as the row's scale * multiplier * level. Of each four inputs in a run, two take its first
// multiplier and two its second. Those are the two 16-bit sums in a lane, and widening them multiplies for free.
template <int kRuns>
struct RunGroup {
  int8_t levels[kGroupInputs];
  int16_t multipliers[kRuns][2];
  float sum;  // of multiplier * level
  float half_sums[2];
};

constexpr size_t group_bytes(Inputs inputs) {
  if (inputs == Inputs::kBytes) return sizeof(ScaledGroup<int8_t>);
  if (inputs == Inputs::kLongRuns) return sizeof(RunGroup<1>);
  return inputs == Inputs::kShortRuns ? sizeof(RunGroup<4>) : sizeof(ScaledGroup<int16_t>);
}

// Groups as [group][row][term], and then each row's scale.
constexpr size_t rounded_bytes(int rows, int columns, Inputs inputs) {
  return round_up((group_bytes(inputs) * terms_of(inputs) * (columns / kGroupInputs) + sizeof(float)) * rows,
                  kAlignment);
}

// A matmul rounds an operand's float32 rows into the room behind them. Its parts may need two kinds of Inputs, but
// only when one of those is kShortRuns.
constexpr size_t rounded_offset(int rows, int columns, Inputs inputs) {
  const size_t skipped = inputs == Inputs::kShortRuns ? rounded_bytes(rows, columns, Inputs::kLongRuns) : 0;
  return rows * row_bytes(columns) + skipped;
}

constexpr size_t operand_bytes(int rows, int columns) {
  const auto end = [&](Inputs inputs) {
    return rounded_offset(rows, columns, inputs) + rounded_bytes(rows, columns, inputs);
  };
  return round_up(std::max(end(Inputs::kShortRuns), end(Inputs::kTwoWords)), kAlignment);
}

struct RoundedRows {
  std::byte* groups;
  size_t stride;  // from one group to the next
  float* scales;

  RoundedRows(Operand x, Inputs inputs, int first_row) {
    std::byte* start = x.data + rounded_offset(x.rows, x.columns, inputs);
    groups = start + group_bytes(inputs) * terms_of(inputs) * first_row;
    stride = group_bytes(inputs) * terms_of(inputs) * x.rows;
    scales = reinterpret_cast<float*>(start + stride * (x.columns / kGroupInputs)) + first_row;
  }
};

// The instructions that multiply bytes.
enum class ByteProducts : uint8_t { kNone, kPairsTo16Bits, kQuadsTo32Bits };

constexpr Inputs fastest_inputs(const Coding& coding, ByteProducts products) {
  if (products == ByteProducts::kNone) return Inputs::kWords;
  if (products == ByteProducts::kQuadsTo32Bits) return Inputs::kBytes;
  // A long run has room for 5 bits times 32 inputs, or 6 bits times 16.
  const bool fits = !coding.nonlinear && (coding.group << coding.bits) <= 32 << 5;
  return fits ? Inputs::kLongRuns : Inputs::kShortRuns;
}

}  // namespace isobit::cpu
