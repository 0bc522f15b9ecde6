// What the matmul kernels share: the problem and the arithmetic.
//
// An output is one walk over K from first column to last, with no split, so every tile size gives the same bits.
// A bfloat16 walk stays inside the tensor core. A float16 walk starts afresh at each block, small term first, and
// adds block * scale to a float32 register.
#pragma once

#include <vector>

#include "backend/gpu/device.h"
#include "backend/gpu/operand.cuh"
#include "backend/gpu/weights.h"

namespace isobit::gpu {

enum class Ending : int { kStore, kAdd, kGate };

constexpr int kOctet = 8;  // the tokens of one C tile
// A gated tile must yield whole groups of the next operand.
constexpr int kGatedRows = 2 * kGroup;

// The tokens that a block of threads takes: from `first`, as many as its tile holds before `end`.
struct TokenTile {
  int expert;
  int first;
  int end;
};

// For experts, a list on the device says which rows of the operand meet which weights.
struct Routing {
  const volatile TokenTile* tiles = nullptr;  // the first holds only the number of the others, in `end`
  int experts = 0;
  int picks = 0;
};

struct Matmul {
  WeightLayout weight;
  OperandLayout x;
  int tokens;
  Ending ending;
  Activation activation;
  const float* bias;
  Matrix out;  // unless kGate. Its rows may be longer than the outputs
  int outputs;
  OperandLayout gated;  // for kGate
  Routing routing;

  // Memory idles between two matmuls unless the second starts to read just as the first runs dry. So the next kernel
  // is let in only when the copying reaches `handover_block`.
  int handover_block = 0;

  constexpr bool is_routed() const { return routing.tiles != nullptr; }
  constexpr int most_token_tiles(int tile_tokens) const {
    if (!is_routed()) return ceil_div(tokens, tile_tokens);
    const int started = routing.picks < routing.experts ? routing.picks : routing.experts;
    return started + (routing.picks - started) / tile_tokens;
  }
  __device__ int token_tiles(int tile_tokens) const {
    return is_routed() ? routing.tiles[0].end : ceil_div(tokens, tile_tokens);
  }
  __device__ TokenTile token_tile(int index, int tile_tokens) const {
    if (!is_routed()) return {0, index * tile_tokens, tokens};
    const volatile TokenTile& tile = routing.tiles[1 + index];
    return {tile.expert, tile.first, tile.end};
  }
};

// Hopper's kernels leave out the formats before this one, which are coded only when stacked with quantized ones.
constexpr int kFirstPackedFormat = Format(Fp8()).index();

// A kernel, by the part of the output that one block of threads computes at a time.
struct MatmulKernel {
  int rows;
  int tokens;
  int blocks_per_stage;
  int residents;  // on a multiprocessor
  bool hopper;
  size_t (*shared_bytes)(const WeightLayout&);
  void (*launch)(const Device&, const Matmul&);
};

// linear.cu
Matmul linear_job(Operand x, const Segment& weight, Ending ending, const float* bias, Matrix out);
Matmul gated_job(Operand x, const Weight& gate_up, Operand out);
const MatmulKernel& choose_kernel(const Device& device, const Matmul& job);

template <Encoding kInputs, bool kIsCoded>
struct Arithmetic {
  static constexpr Encoding kEncoding = kInputs;
  static constexpr bool kCoded = kIsCoded;
  static constexpr bool kScaled = kEncoding != Encoding::kBfloat;
  static constexpr int kTerms = terms_of(kEncoding);
  using Element = std::conditional_t<kScaled, Half, Bfloat>;

  // Unpacked weights are split as the operand is, and the product of the two remainders is left out.
  static constexpr int kPlanes = kCoded ? kTerms : 1;
  using Tiles = uint4[kPlanes][kTilesPerBlock];

  // A block is a chain of products.
  static constexpr int kLinks = (kTerms + kPlanes - 1) * kTilesPerBlock;
  static constexpr int term_of(int link) { return kTerms > 1 && link < kTilesPerBlock ? 1 : 0; }
  static constexpr int plane_of(int link) { return kPlanes > 1 && link / kTilesPerBlock == 1 ? 1 : 0; }
  __device__ static const uint4& tile_of(const Tiles& tiles, int link) {
    return tiles[plane_of(link)][link % kTilesPerBlock];
  }
};

using PlainBfloat = Arithmetic<Encoding::kBfloat, false>;
using PlainHalf = Arithmetic<Encoding::kHalf, false>;
using PlainTwoHalves = Arithmetic<Encoding::kTwoHalves, false>;
using CodedBfloat = Arithmetic<Encoding::kBfloat, true>;
using CodedHalf = Arithmetic<Encoding::kHalf, true>;
using CodedTwoHalves = Arithmetic<Encoding::kTwoHalves, true>;

// Each is compiled in a small file of instances/.
template <typename Math>
void multiply_narrow(const Device& device, const Matmul& job);
template <typename Math>
std::vector<MatmulKernel> portable_kernels();
template <typename Math>
std::vector<MatmulKernel> hopper_kernels();

// Of this lane's two rows.
__device__ inline float2 lane_row_scales(const WeightLayout& weight, int strip, int expert) {
  return reinterpret_cast<const float2*>(weight.row_scales +
                                         (expert * weight.strips + strip) * kStripRows)[threadIdx.x % kWarp / 4];
}

// The scales of this lane's two tokens.
__device__ inline float2 lane_scales(const float* octet) {
  return reinterpret_cast<const float2*>(octet)[threadIdx.x % 4];
}

__device__ inline void add_scaled(float (&sums)[4], const float (&block)[4], float2 scales) {
#pragma unroll
  for (int i = 0; i < 4; ++i) sums[i] = fmaf(block[i], i % 2 == 0 ? scales.x : scales.y, sums[i]);
}

}  // namespace isobit::gpu
