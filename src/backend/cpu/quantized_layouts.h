// How the two sides of a product with quantized weights lie in memory. Such a product is done in integers, 32 inputs at
// a time, and the sums of these groups are scaled and added in float32.
#pragma once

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
  kOperand,   // the operand's own rows
  kBytes,     // int8
  kWords,     // int16
  kTwoWords,  // int16, then what that left over as a second row: finer than float32
};

constexpr int terms_of(Inputs inputs) { return inputs == Inputs::kTwoWords ? 2 : 1; }

// 32 inputs of one row, as scale * levels. These are held as [group][row][term].
template <typename Level>
struct InputGroup {
  Level levels[kGroupInputs];  // of each four int16, the middle two are swapped
  float scale;
  float sum;  // of the levels
  float half_sums[2];
};

constexpr size_t group_bytes(Inputs inputs) {
  return inputs == Inputs::kBytes ? sizeof(InputGroup<int8_t>) : sizeof(InputGroup<int16_t>);
}

// A matmul rounds an operand's float32 rows into the room behind them: bytes first, and then words.
constexpr size_t rounded_offset(int rows, int columns, Inputs inputs) {
  const size_t bytes = inputs == Inputs::kBytes ? 0 : group_bytes(Inputs::kBytes) * rows * (columns / kGroupInputs);
  return rows * row_bytes(columns) + bytes;
}

constexpr size_t operand_bytes(int rows, int columns) {
  const size_t words = 2 * group_bytes(Inputs::kWords) * rows * (columns / kGroupInputs);
  return round_up(rounded_offset(rows, columns, Inputs::kWords) + words, kAlignment);
}

struct RoundedRows {
  std::byte* data;
  size_t stride;  // from one group to the next

  RoundedRows(Operand x, Inputs inputs, int first_row)
      : data(x.data + rounded_offset(x.rows, x.columns, inputs) + group_bytes(inputs) * terms_of(inputs) * first_row),
        stride(group_bytes(inputs) * terms_of(inputs) * x.rows) {}
};

}  // namespace isobit::cpu
