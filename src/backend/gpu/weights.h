// The layout of a packed weight, which is the tensor cores' A operand; tokens are the narrow dimension.
//
// Rows come in strips of 16 and slabs of 64, and columns in the operand's groups of 64. A block holds one strip of one
// group as four A tiles, lane by lane, and memory is [slab][group][strip], so that a slab is read in long copies. Rows
// 2g and 2g + 1 of a strip are the tile's rows g and g + 8, so that one lane ends up with two adjacent outputs, or
// with a gate and its partner.
//
// BF16 weights stay as they are for a bfloat16 operand. Otherwise each row is scaled by a power of two and held as
// float16, which keeps every 16-bit value down to 2^-28 of the row's largest. F32 takes two such planes.
#pragma once

#include "ops/tensors.h"

namespace isobit::gpu {

constexpr int kStripRows = 16;
constexpr int kSlabStrips = 4;
constexpr int kTilesPerBlock = 4;
constexpr int kBlockBytes = 2048;

struct WeightLayout {
  std::byte* data;
  float* row_scales;  // null for bfloat16
  int strips;         // a whole number of slabs
  int blocks;         // in a strip: the planes of each group in turn
  int planes;         // 1 or 2

  // Strips past the end repeat the last slab, so that a tile may overhang.
  constexpr std::byte* block(int strip, int index) const {
    const int64_t slab = static_cast<unsigned>(strip < strips ? strip : strips - 1) / kSlabStrips;
    return data + ((slab * blocks + index) * kSlabStrips + (strip & (kSlabStrips - 1))) * kBlockBytes;
  }
  constexpr int group_of(int block) const { return block >> (planes - 1); }
};

struct PackedWeight final : Weight {
  Buffer memory;
  WeightLayout layout;
};

inline const WeightLayout& layout_of(const Weight& weight) { return static_cast<const PackedWeight&>(weight).layout; }

}  // namespace isobit::gpu
