// The layout of a packed weight, which is the tensor cores' A operand; tokens are the narrow dimension.
//
// Rows come in strips of 16 and slabs of 64, and columns in the operand's groups of 64. A block holds one strip of one
// group, and memory is [expert][slab][group][strip], so that a slab is read in long copies. Rows 2g and 2g + 1 of a
// strip are the tile's rows g and g + 8, so that one lane ends up with two adjacent outputs, or with a gate and its
// partner.
//
// A plain block is four A tiles, lane by lane. BF16 weights stay as they are for a bfloat16 operand. Otherwise each row
// is scaled by a power of two and held as float16, which keeps every 16-bit value down to 2^-28 of the row's largest.
// F32 takes two such planes.
//
// A coded block is unpacked in registers, and codes.cuh has its layout. Its even and odd rows each have their own
// format, so a gate and its partner may differ. Each run of kUnitBlocks groups starts with a header for each strip.
#pragma once

#include <span>
#include <vector>

#include "ops/tensors.h"

namespace isobit::gpu {

constexpr int kStripRows = 16;
constexpr int kSlabStrips = 4;
constexpr int kTilesPerBlock = 4;
constexpr int kPlainBlockBytes = 2048;
constexpr int kUnitBlocks = 4;

// The even or the odd rows of a coded strip.
struct CodedRows {
  int format;  // an index into Format
  int block_offset;
  int header_offset;
};

struct WeightLayout {
  std::byte* data;
  float* row_scales;  // [expert][row]: what undoes the scaling into float16. Null for bfloat16
  int strips;         // of an expert: a whole number of slabs
  int blocks;         // in a strip: the planes of each group in turn
  int planes;         // 1 or 2
  int block_bytes;
  int header_bytes;
  int64_t slab_bytes;
  bool coded;
  CodedRows rows[2];

  // Strips past the end repeat the last slab, so that a tile may overhang.
  constexpr std::byte* block(int strip, unsigned index, int expert = 0) const {
    const int64_t slab = static_cast<unsigned>(expert * strips + (strip < strips ? strip : strips - 1)) / kSlabStrips;
    return data + slab * slab_bytes + (index / kUnitBlocks + 1) * kSlabStrips * header_bytes +
           (index * kSlabStrips + (strip & (kSlabStrips - 1))) * block_bytes;
  }
  constexpr std::byte* header(int strip, unsigned index, int expert = 0) const {
    const int in_slab = strip & (kSlabStrips - 1);
    return block(strip - in_slab, index - index % kUnitBlocks, expert) - (kSlabStrips - in_slab) * header_bytes;
  }
  constexpr bool is_uniform() const { return rows[0].format == rows[1].format; }
  constexpr int group_of(int block) const { return block >> (planes - 1); }
};

// Neighbouring parts of a source that share a layout, and so a launch.
struct Segment {
  WeightLayout layout;
  int first_part;
  int parts;
  int first_output;
  int outputs;
  size_t value_bytes;
  size_t bytes;  // with the row scales, which follow the values
};

struct PackedWeight final : Weight {
  Buffer memory;
  std::vector<Segment> segments;
  Activation activation{};
};

inline const PackedWeight& packed(const Weight& weight) { return static_cast<const PackedWeight&>(weight); }

}  // namespace isobit::gpu
