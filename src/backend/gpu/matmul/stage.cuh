// One step of a pipeline in shared memory, and how its weights reach the registers.
#pragma once

#include "backend/gpu/codes.cuh"
#include "backend/gpu/matmul/matmul.cuh"

namespace isobit::gpu {

template <typename Math, int kTokens, int kBlocks>
struct OperandStage {
  alignas(1024) std::byte terms[kBlocks][Math::kTerms][kTokens][kGroupBytes];
};

// What a kernel knows of a layout as it compiles. A loop over K is quicker if it knows the format.

struct PlainRows {
  static constexpr int block_bytes() { return kPlainBlockBytes; }
  static constexpr int header_bytes() { return 0; }
};

template <typename Codes>
struct UniformRows {
  static constexpr bool kHasWholeUnits = Codes::kHasWholeUnits;

  static constexpr int block_bytes() { return 2 * Codes::kBlockBytes; }
  static constexpr int header_bytes() { return 2 * Codes::kHeaderBytes; }

  // Calls visit(codes, CodedRows) for the even or the odd rows.
  template <typename Visit>
  __device__ __forceinline__ static void with_side(int side, const Visit& visit) {
    visit(Codes(), CodedRows{0, side * Codes::kBlockBytes, side * Codes::kHeaderBytes});
  }
};

struct AnyRows {
  const WeightLayout& weight;

  constexpr int block_bytes() const { return weight.block_bytes; }
  constexpr int header_bytes() const { return weight.header_bytes; }

  template <typename Visit>
  __device__ __forceinline__ void with_side(int side, const Visit& visit) const {
    visit_codes(weight.rows[side].format, [&](auto codes) { visit(codes, weight.rows[side]); });
  }
};

template <typename Math>
constexpr auto general_rows(const WeightLayout& weight) {
  if constexpr (Math::kCoded) {
    return AnyRows{weight};
  } else {
    return PlainRows();
  }
}

// For a weight whose rows share a format, from kFirstFormat on.
template <typename Math, int kFirstFormat = 0, typename Visit>
__device__ __forceinline__ void with_known_rows(const WeightLayout& weight, const Visit& visit) {
  if constexpr (Math::kCoded) {
    visit_codes<kFirstFormat>(weight.rows[0].format, [&]<typename Codes>(Codes) __attribute__((always_inline)) {
      visit(UniformRows<Codes>());
    });
  } else {
    visit(PlainRows());
  }
}

// A run for each slab, laid out as in global memory. Its headers are filled only if its first block starts a unit.
template <int kRows, int kBlocks>
struct WeightStage {
  static constexpr int kStrips = kRows / kStripRows;
  static constexpr int kRunStrips = kStrips < kSlabStrips ? kStrips : kSlabStrips;
  static constexpr int kRuns = kStrips / kRunStrips;
  static_assert(kUnitBlocks % kBlocks == 0);

  int block_bytes;
  int header_bytes;
  std::byte* data = nullptr;

  template <typename Rows>
  constexpr explicit WeightStage(const Rows& rows)
      : block_bytes(rows.block_bytes()), header_bytes(rows.header_bytes()) {}
  template <typename Rows>
  constexpr WeightStage(const Rows& rows, std::byte* ring, int slot) : WeightStage(rows) {
    data = ring + slot * bytes();
  }

  constexpr int run_bytes() const { return kRunStrips * (header_bytes + kBlocks * block_bytes); }
  constexpr int bytes() const { return kRuns * run_bytes(); }
  // What a copy takes along from before a run's first block.
  constexpr int lead_bytes(int first_block) const {
    return first_block % kUnitBlocks == 0 ? kRunStrips * header_bytes : 0;
  }
  constexpr std::byte* header(unsigned strip) const {
    return data + strip / kRunStrips * run_bytes() + strip % kRunStrips * header_bytes;
  }
  constexpr std::byte* block(unsigned strip, int index) const {
    return data + strip / kRunStrips * run_bytes() + kRunStrips * header_bytes +
           (index * kRunStrips + strip % kRunStrips) * block_bytes;
  }
};

// Gives a warp the A tiles of one strip, block after block.
template <typename Math>
class StripReader {
 public:
  __device__ void start(const WeightLayout& weight, int strip, int expert) {
    if constexpr (Math::kCoded && Math::kScaled) {
      const float2 scales = lane_row_scales(weight, min(strip, weight.strips - 1), expert);
      // The inverse of a power of two. Padding rows have a scale of zero, and hold zeros.
      const auto inverse = [](float scale) { return __int_as_float((254 << 23) - __float_as_int(scale)); };
      gains_[0] = inverse(scales.x);
      gains_[1] = inverse(scales.y);
    }
  }

  // Reads kCount blocks from the stage's block `first` on, which is block `index` of the weight.
  template <int kCount, typename Rows, typename Stage>
  __device__ __forceinline__ void read(const Rows& layout, const Stage& stage, int strip, int first, unsigned index,
                                       typename Math::Tiles* tiles) {
    const int lane = threadIdx.x % kWarp;
    if constexpr (Math::kCoded) {
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        layout.with_side(side, [&](auto codes, const CodedRows& rows) {
          if (index % kUnitBlocks == 0) read_row_header(stage.header(strip) + rows.header_offset, lane, headers_[side]);
#pragma unroll
          for (int i = 0; i < kCount; ++i) {
            float values[kLaneValues];
            codes.template unpack<(Math::kPlanes > 1)>(stage.block(strip, first + i) + rows.block_offset,
                                                       headers_[side], index + i, lane,
                                                       Math::kScaled ? gains_[side] : 1, values);
            round(values, side, tiles[i]);
          }
        });
      }
    } else {
#pragma unroll
      for (int i = 0; i < kCount * kTilesPerBlock; ++i) {
        const auto* block = reinterpret_cast<const uint4*>(stage.block(strip, first + i / kTilesPerBlock));
        tiles[i / kTilesPerBlock][0][i % kTilesPerBlock] = block[i % kTilesPerBlock * kWarp + lane];
      }
    }
  }

 private:
  __device__ static void round(float (&values)[kLaneValues], int side, typename Math::Tiles& tiles) {
#pragma unroll
    for (int i = 0; i < Math::kPlanes * kTilesPerBlock; ++i) {
      uint4& tile = tiles[i / kTilesPerBlock][i % kTilesPerBlock];
      float* four = values + i % kTilesPerBlock * 4;
      (side == 0 ? tile.x : tile.y) = take_term<typename Math::Element>(four[0], four[1]);
      (side == 0 ? tile.z : tile.w) = take_term<typename Math::Element>(four[2], four[3]);
    }
  }

  RowHeader headers_[2] = {};
  float gains_[2] = {};
};

}  // namespace isobit::gpu
