// What a block of the scan works on.
#pragma once

#include "backend/gpu/delta/chunks.cuh"

namespace isobit::gpu::delta {

// A block's share of the work.
struct Task {
  Span span;
  int key_head;
  int head;
  int first_value;

  __device__ int chunks() const { return ceil_div(span.rows, kChunk); }
};

// One chunk in shared memory. Tokens past the span's end are all zeros, and so change nothing.
template <typename Math, int kPairs>
struct Stage {
  using Value = typename Math::Value;
  static constexpr int kPieceValues = sizeof(uint4) / sizeof(Value);

  QueriesAndKeys<Math> vectors;
  uint4 solution[Solution<Math>::kPieces][kChunk];
  Value values[kChunk][kPairs * kSide + kPieceValues];

  __device__ const Decays& decays(int token) const {
    return reinterpret_cast<const Decays&>(solution[Solution<Math>::kDecays][token]);
  }

  // A tile of T or P.
  __device__ Tile<Math> triangle_as_b(int first_piece, int row_tile, int column_tile) const {
    const int lane = threadIdx.x % kWarp;
    return Tile<Math>::template load<true>(
        &solution[first_piece + 2 * row_tile + lane / 16][column_tile * kSide + lane % 16],
        Solution<Math>::kTermPieces * kChunk);
  }
};

}  // namespace isobit::gpu::delta
