// The layout of a matmul's input, and how a kernel writes one.
//
// Columns come in groups of 64, the last padded with zeros. Terms are stored as [group][term][row][64 numbers], each
// row's 16-byte pieces swizzled, so that a tile of rows is one straight copy away from the tensor cores. Float16 terms
// have a scale for each [group][row]. Rows are padded to a multiple of 8 with garbage, which reaches no stored result.
#pragma once

#include "backend/gpu/math.cuh"
#include "base/sizes.h"
#include "ops/tensors.h"

namespace isobit::gpu {

constexpr int kGroup = 64;
constexpr int kGroupBytes = kGroup * 2;
constexpr int kSwizzleRows = 8;

enum class Encoding : int {
  kBfloat,    // one bfloat16 term
  kHalf,      // one scaled float16 term
  kTwoHalves  // a scaled float16 term and its remainder, which together are as good as float32
};

constexpr int terms_of(Encoding encoding) { return encoding == Encoding::kTwoHalves ? 2 : 1; }

struct OperandLayout {
  // Scratch for a writer whose blocks each compute only part of a group.
  static constexpr size_t kSpareBytesPerGroup = 2304;

  std::byte* data;
  int padded_rows;
  int groups;
  Encoding encoding;

  constexpr explicit OperandLayout(const Operand& operand)
      : data(operand.data),
        padded_rows(round_up(operand.rows, kSwizzleRows)),
        groups(ceil_div(operand.columns, kGroup)),
        encoding(static_cast<Encoding>(operand.encoding)) {}

  static constexpr size_t max_bytes(int rows, int columns) {
    const size_t group_bytes = (2 * kGroupBytes + sizeof(float)) * round_up(rows, kSwizzleRows);
    return (group_bytes + kSpareBytesPerGroup) * ceil_div(columns, kGroup);
  }

  // Where the byte at `offset` of a row lies within that row.
  static constexpr int swizzled(int row, int offset) { return offset ^ (row % kSwizzleRows * 16); }

  constexpr std::byte* term(int group, int index, int row) const {
    return data + (int64_t{group * terms_of(encoding) + index} * padded_rows + row) * kGroupBytes;
  }

  __host__ __device__ float* scale(int group, int row) const {
    return reinterpret_cast<float*>(term(groups, 0, 0)) + group * padded_rows + row;
  }

  __device__ void* spare() const { return scale(groups, 0); }

  // Stores kCount (2, 4 or 8) values from `column` on. The whole warp calls this, and each aligned run of
  // kGroup / kCount lanes covers one group of one row, in order. Values past the last column must be zero.
  template <int kCount>
  __device__ void store(int row, int column, float (&values)[kCount], bool present = true) const {
    const int group = column / kGroup;
    if (encoding == Encoding::kBfloat) {
      if (present) store_term<Bfloat>(term(group, 0, row), row, column, values);
      return;
    }
    float largest = 0;
#pragma unroll
    for (const float value : values) largest = fmaxf(largest, fabsf(value));
    const HalfScale scaling(lane_max<kGroup / kCount>(largest));
    if (!present) return;
    if (column % kGroup == 0) *scale(group, row) = scaling.from_half;
#pragma unroll
    for (float& value : values) value *= scaling.to_half;
    store_term<Half>(term(group, 0, row), row, column, values);
    if (encoding == Encoding::kTwoHalves) store_term<Half>(term(group, 1, row), row, column, values);
  }

 private:
  template <typename Element, int kCount>
  __device__ static void store_term(std::byte* start, int row, int column, float (&values)[kCount]) {
    struct alignas(2 * kCount) Pairs {
      uint32_t bits[kCount / 2];
    } pairs;
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) pairs.bits[i] = take_term<Element>(values[2 * i], values[2 * i + 1]);
    *reinterpret_cast<Pairs*>(start + swizzled(row, column % kGroup * 2)) = pairs;
  }
};

}  // namespace isobit::gpu
