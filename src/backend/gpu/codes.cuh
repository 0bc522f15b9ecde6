// How eight rows of 64 weights lie in a coded block, for each kind of format, and how a lane unpacks its 16 of them.
//
// Every format unpacks to float32, which is then rounded or split for the tensor cores. That costs twice the
// instructions of 16-bit arithmetic, but it is exact, and one unpacking serves every dtype.
#pragma once

#include <bit>

#include "backend/gpu/operand.cuh"
#include "backend/gpu/weights.h"

namespace isobit::gpu {

constexpr int kLaneValues = 16;
constexpr int kCodedRows = kStripRows / 2;

// Lane l has row l / 4, and four values of each A tile.
constexpr int column_of(int lane, int value) { return value / 4 * 16 + value / 2 % 2 * 8 + lane % 4 * 2 + value % 2; }

// A header is [word][row].
using RowHeader = uint32_t[2];

// A row as a checkpoint has it.
template <typename Block>
struct StoredRow {
  const Block* blocks;
  int columns;
  const float* scales;  // of a ScaleGrid's tiles, or null
  int tile_columns;

  __device__ float scale(int column) const {
    return scales != nullptr && column < columns ? scales[column / tile_columns] : 1;
  }
  __device__ float value(int column) const {
    return column < columns ? blocks[column / Block::kValues].decode(column % Block::kValues) * scale(column) : 0;
  }
};

template <int kBytes>
struct alignas(kBytes) Words {
  std::conditional_t<kBytes == 2, uint16_t, uint32_t> at[ceil_div(kBytes, 4)];
};

// Floating-point formats keep their bits, in pieces of 16 bytes a lane.
template <typename Block>
struct Codes {
  static constexpr bool kIsFp8 = std::is_same_v<Block, Fp8>;
  static constexpr int kPieceValues = 16 / sizeof(Block);
  static constexpr int kBlockBytes = kCodedRows * kGroup * sizeof(Block);
  static constexpr int kHeaderBytes = kIsFp8 ? kCodedRows * sizeof(RowHeader) : 0;
  static constexpr bool kHasWholeUnits = false;
  static constexpr int kBlocksPerScale = ScaleGrid::kColumnStep / kGroup;

  __device__ static void pack(const StoredRow<Block>& row, int group, int lane, std::byte* block, std::byte* header) {
    for (int i = 0; i < kLaneValues; ++i) {
      const int column = group * kGroup + column_of(lane, i);
      const int place = (i / kPieceValues * kWarp + lane) * kPieceValues + i % kPieceValues;
      if (column < row.columns) reinterpret_cast<Block*>(block)[place] = row.blocks[column];
    }
    if (kIsFp8 && lane % 4 == 0 && group % kBlocksPerScale == 0) {
      reinterpret_cast<float*>(header)[group % kUnitBlocks / kBlocksPerScale * kCodedRows + lane / 4] =
          row.scale(group * kGroup);
    }
  }

  template <bool kExact>
  __device__ static void unpack(const std::byte* block, const RowHeader& header, unsigned group, int lane, float gain,
                                float (&out)[kLaneValues]) {
    if (kIsFp8) gain *= __uint_as_float(group % kUnitBlocks < kBlocksPerScale ? header[0] : header[1]);
#pragma unroll
    for (int piece = 0; piece < kLaneValues / kPieceValues; ++piece) {
      const Words<16> words = reinterpret_cast<const Words<16>*>(block)[piece * kWarp + lane];
#pragma unroll
      for (int i = 0; i < kPieceValues / 2; ++i) {
        const float2 values = pair(words, i);
        out[piece * kPieceValues + 2 * i] = values.x * gain;
        out[piece * kPieceValues + 2 * i + 1] = values.y * gain;
      }
    }
  }

 private:
  __device__ static float2 pair(const Words<16>& words, int i) {
    if constexpr (kIsFp8) {
      return unpack_pair<Half>(fp8_pair_to_halves(words.at[i / 2] >> i % 2 * 16));
    } else if constexpr (std::is_same_v<Block, F32>) {
      return {__uint_as_float(words.at[2 * i]), __uint_as_float(words.at[2 * i + 1])};
    } else {
      return unpack_pair<std::conditional_t<std::is_same_v<Block, F16>, Half, Bfloat>>(words.at[i]);
    }
  }
};

// A byte set into the mantissa of a power of two, which is quicker than a conversion.
template <bool kHasEighthBit>
struct ByteAsFloat {
  static constexpr float kBias = kHasEighthBit ? 32768 : 128;

  __device__ static float biased(uint32_t bytes, int index) {
    const uint32_t selector = kHasEighthBit ? 0x7404 | index << 4 : 0x7044 | index << 8;
    return __uint_as_float(permute_bytes(bytes, std::bit_cast<uint32_t>(+kBias), selector));
  }
};

// Codes are cut into a plane of their low 2, 4 or 8 bits and one of the rest. Each row's scales follow: as float16, or
// as a byte for each factor, with the float16 scale and offset in the header.
template <Quantized Block>
struct Codes<Block> {
  static constexpr int kBits = Block::kCoding.bits;
  static constexpr int kLowBits = std::bit_floor(unsigned{kBits});
  static constexpr int kHighBits = kBits - kLowBits;
  static constexpr int kGroups = kGroup / Block::kCoding.group;
  static constexpr bool kNonlinear = Block::kCoding.nonlinear;
  static constexpr bool kHasOffset = Block::kCoding.has_offset;
  static constexpr bool kHasFactors = Block::kCoding.factor_bits > 0;
  static constexpr bool kFactorsShareBytes = kHasOffset && Block::kCoding.factor_bits == 4;
  static constexpr int kSignBias = 128;
  static constexpr int kScaleBytes = kGroups * (kHasFactors ? 1 : 2) * (kHasOffset && !kFactorsShareBytes ? 2 : 1);
  static constexpr int kScalesOffset = kCodedRows * kGroup * kBits / 8;
  static constexpr int kBlockBytes = kScalesOffset + kCodedRows * kScaleBytes;
  static constexpr int kHeaderBytes = kHasFactors ? kCodedRows * sizeof(uint32_t) : 0;
  static constexpr bool kHasWholeUnits = kHasFactors;
  static_assert(Block::kValues == (kHasFactors ? kUnitBlocks * kGroup : kGroup / 2));

  __device__ static void pack(const StoredRow<Block>& row, int group, int lane, std::byte* block, std::byte* header) {
    pack_plane<kLowBits>(row, group, lane, 0, block);
    if constexpr (kHighBits > 0) pack_plane<kHighBits>(row, group, lane, kLowBits, block + kHighPlaneOffset);
    if (lane % 4 != 0) return;
    for (int i = 0; i < kGroups; ++i) {
      const int column = (group * kGroups + i) * (kGroup / kGroups);
      if (column >= row.columns) break;
      const Block& stored = row.blocks[column / Block::kValues];
      std::byte* scales = block + kScalesOffset + lane / 4 * kScaleBytes;
      F16* halves = kHasFactors ? reinterpret_cast<F16*>(header) + lane / 4 * 2 : reinterpret_cast<F16*>(scales) + i;
      halves[0] = stored.scale;
      if constexpr (kHasOffset) halves[kHasFactors ? 1 : kGroups] = stored.offset;
      if constexpr (kHasFactors) {
        const int in_block = column % Block::kValues / (kGroup / kGroups);
        const int minimum = kHasOffset ? -stored.offset_factor(in_block) : 0;
        scales[i] = std::byte(stored.factor(in_block) + (kFactorsShareBytes ? minimum << 4
                                                         : kHasOffset       ? 0
                                                                            : kSignBias));
        if (kHasOffset && !kFactorsShareBytes) scales[kGroups + i] = std::byte(minimum);
      }
    }
  }

  // Unless kExact, a value may be off by 2^-15 of its group's range.
  template <bool kExact>
  __device__ static void unpack(const std::byte* block, const RowHeader& header, unsigned /*group*/, int lane,
                                float gain, float (&out)[kLaneValues]) {
    using Code = ByteAsFloat<kBits == 8 || kNonlinear>;
    constexpr float kBias = Code::kBias + (kNonlinear ? kSignBias : Block::kCoding.zero);
    // Folding the bias into the offset is exact if that product fits 24 bits and there is nothing to add it to.
    constexpr bool kFoldsBias = !kExact || !(kHasOffset || (kNonlinear && kHasFactors));
    const auto low = reinterpret_cast<const Words<2 * kLowBits>*>(block)[lane];
    const auto scales = reinterpret_cast<const Words<kScaleBytes>*>(block + kScalesOffset)[lane / 4];
#pragma unroll
    for (int tile = 0; tile < kTilesPerBlock; ++tile) {
      uint32_t codes = bytes_of<kLowBits>(low, tile);
      if constexpr (kHighBits > 0) {
        const auto high = reinterpret_cast<const Words<2 * kHighBits>*>(block + kHighPlaneOffset)[lane];
        codes |= bytes_of<kHighBits>(high, tile) << kLowBits;
      }
      const auto [scale, offset] = line_of(scales, header, tile * kGroups / kTilesPerBlock, gain);
      const float folded = kHasOffset ? fmaf(-kBias, scale, offset) : -kBias * scale;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float code = Code::biased(codes, i);
        out[4 * tile + i] = kFoldsBias ? fmaf(code, scale, folded) : fmaf(code - kBias, scale, offset);
      }
    }
  }

 private:
  static constexpr int kHighPlaneOffset = kWarp * 2 * kLowBits;

  // Where value i of a tile lies in a lane's part of a plane, so that bytes_of is quick.
  static constexpr int bit_of(int width, int tile, int i) {
    if (kNonlinear) return 16 * tile + 4 * i;
    if (width == 1) return 4 * (i % 2 * 2 + i / 2) + tile;
    return tile * width / 8 * 32 + 8 * i + tile * width % 8;
  }

  template <int kWidth>
  __device__ static void pack_plane(const StoredRow<Block>& row, int group, int lane, int shift, std::byte* plane) {
    Words<2 * kWidth> words{};
#pragma unroll
    for (int i = 0; i < kLaneValues; ++i) {
      const unsigned column = group * kGroup + column_of(lane, i);
      const uint32_t code =
          column < row.columns ? row.blocks[column / Block::kValues].code(column % Block::kValues) : 0;
      const int bit = bit_of(kWidth, i / 4, i % 4);
      words.at[bit / 32] |= (code >> shift & ((1 << kWidth) - 1)) << bit % 32;
    }
    reinterpret_cast<Words<2 * kWidth>*>(plane)[lane] = words;
  }

  template <int kFirst>
  static constexpr uint32_t kLevels = [] {
    uint32_t bytes = 0;
    for (int i = 0; i < 4; ++i) bytes |= static_cast<uint32_t>(Block::kCoding.level(kFirst + i) + kSignBias) << 8 * i;
    return bytes;
  }();

  // A byte for each of a tile's four values.
  template <int kWidth>
  __device__ static uint32_t bytes_of(const Words<2 * kWidth>& words, int tile) {
    const int first = bit_of(kWidth, tile, 0);
    const uint32_t word = words.at[first / 32];
    const uint32_t bits = (kWidth == 1 ? word | word << 12 : word) >> first % 32;
    if constexpr (kNonlinear) {
      return permute_bytes(permute_bytes(kLevels<0>, kLevels<4>, bits & 0x7777),
                           permute_bytes(kLevels<8>, kLevels<12>, bits & 0x7777), 0x3210 | (bits >> 1 & 0x4444));
    }
    return bits & ((1U << kWidth) - 1) * 0x01010101;
  }

  // The scale and the offset of one group.
  __device__ static float2 line_of(const Words<kScaleBytes>& scales, const RowHeader& header, int group, float gain) {
    if constexpr (kHasFactors) {
      using Factor = ByteAsFloat<true>;
      const float2 unit = unpack_pair<Half>(header[0]);
      const auto times = [](uint32_t bytes, int index, float bias, float number) {
        return fmaf(Factor::biased(bytes, index), number, -(Factor::kBias + bias) * number);
      };
      const uint32_t bytes = scales.at[0];
      if (!kHasOffset) return {times(bytes, group, kSignBias, unit.x * gain), 0};
      constexpr uint32_t kMask = kFactorsShareBytes ? 0x0F0F0F0F : ~0U;
      const uint32_t minimums = kFactorsShareBytes ? bytes >> 4 & kMask : bytes;
      return {times(bytes & kMask, group, 0, unit.x * gain),
              times(minimums, kFactorsShareBytes ? group : kGroups + group, 0, -unit.y * gain)};
    } else {
      const auto pick = [&](uint32_t pair) {
        return gain * (group == 0 ? unpack_pair<Half>(pair).x : unpack_pair<Half>(pair).y);
      };
      return {pick(scales.at[0]), kHasOffset ? pick(scales.at[kHasOffset]) : 0};
    }
  }
};

// Calls visit(Codes<Block>()) for the Block at this index of Format.
template <size_t kIndex = 0, size_t kEnd = std::variant_size_v<Format>, typename Visit>
__device__ __forceinline__ void visit_codes(int format, const Visit& visit) {
  constexpr int kMiddle = (kIndex + kEnd) / 2;
  if constexpr (kIndex + 1 == kEnd) {
    visit(Codes<std::variant_alternative_t<kIndex, Format>>());
  } else if (format < kMiddle) {
    visit_codes<kIndex, kMiddle>(format, visit);
  } else {
    visit_codes<kMiddle, kEnd>(format, visit);
  }
}

// Formats with a short header, or none, read what follows it and ignore that.
__device__ inline void read_row_header(const std::byte* header, int lane, RowHeader& out) {
  out[0] = reinterpret_cast<const uint32_t*>(header)[lane / 4];
  out[1] = reinterpret_cast<const uint32_t*>(header)[kCodedRows + lane / 4];
}

}  // namespace isobit::gpu
