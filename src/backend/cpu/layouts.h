// How the two sides of a product lie in memory.
//
// The stored side (a weight, or cached keys or values) is cut into panels, each two vectors of columns wide. A panel
// is a list of steps; a step holds one input, or two, of each column. With outputs on the lanes, no sum crosses lanes,
// and so the order of a sum does not depend on the tile that computes it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>
#include <variant>

#include "base/sizes.h"
#include "ops/tensors.h"

namespace isobit::cpu {

constexpr int kLineBytes = 64;

// Columns in order.
template <typename StoredBlock>
struct Plain {
  using Block = StoredBlock;
  static constexpr int kStepInputs = 1;
  static constexpr int slot(int column, int /*width*/) { return column; }
};

// The two vectors interleaved: a shift widens one, and a mask the other.
struct Bf16Halves {
  using Block = Bf16;
  static constexpr int kStepInputs = 1;
  static constexpr int slot(int column, int width) { return column < width / 2 ? 2 * column : 2 * column - width + 1; }
};

// Two inputs in a lane, for bf16 dot instructions.
struct Bf16Pairs {
  using Block = Bf16;
  static constexpr int kStepInputs = 2;
  static constexpr int slot(int column, int /*width*/) { return 2 * column; }
};

using Layout = std::variant<Plain<F32>, Plain<F16>, Plain<Fp8>, Bf16Halves, Bf16Pairs>;

// A sum restarts from zero this often, which keeps the rounding error of a long one near that of a short one.
constexpr int kSegmentSteps = ScaleGrid::kColumnStep;

// After its steps, a weight's FP8 panel has a float32 scale for each segment and column.
template <typename L>
constexpr bool kHasScales = std::is_same_v<L, Plain<Fp8>>;
// FP8 is widened as the top of a float16, whose exponent has another bias. Scales make up for this factor.
constexpr float kFp8Shortfall = 256;

// Where a value is, in blocks from the start of its panel of `width` columns.
template <typename L>
constexpr int panel_index(int column, int input, int width) {
  return input / L::kStepInputs * L::kStepInputs * width + L::slot(column, width) + input % L::kStepInputs;
}

// Operands are row-major. Bf16Pairs takes kBf16Rows, with a zero after an odd number of columns.
enum Encoding : uint8_t { kFloatRows, kBf16Rows };

// An odd number of cache lines, so that the rows of a tile fall into different cache sets.
constexpr size_t row_bytes(int columns, int encoding = kFloatRows) {
  const size_t bytes = columns * (encoding == kBf16Rows ? sizeof(Bf16) : sizeof(float));
  return (ceil_div(bytes, kLineBytes) | 1) * kLineBytes;
}

constexpr std::byte* operand_row(Operand operand, int row) {
  return operand.data + row * row_bytes(operand.columns, operand.encoding);
}

}  // namespace isobit::cpu
