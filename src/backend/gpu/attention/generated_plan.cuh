// How the keys of generated rows are cut up, which decides the bits, and dealt out, which does not.
//
// Keys are cut into tiles at fixed positions, and the tiles that a row sees are joined into segments by their number
// alone. Its result is its segments' results, folded in order. A block takes a piece: a run of segments, whose length
// suits the batch.
#pragma once

#include <algorithm>

#include "backend/gpu/attention/softmax.cuh"
#include "backend/gpu/attention/work.cuh"

namespace isobit::gpu {

// Query heads in a block. A unit is a KV head with up to this many of its query heads.
constexpr int kUnitHeads = 8;
constexpr int kResidentBlocks = 2;

// A head's result over some of its keys, not yet divided by the total.
template <typename Format>
struct alignas(16) Partial {
  float sums[Format::kDim];
  float peak;
  float total;
};

template <typename Format>
struct GeneratedPlan {
  static constexpr int kKeyBytes = 2 * Format::kPlanes * Format::kRowBytes;  // with its value
  static constexpr int kTileKeys = std::min(kPageTokens, (64 << 10) / kKeyBytes);
  // FP8 takes more arithmetic for each byte than one block on each multiprocessor can do.
  static constexpr bool kNeedsAllBlocks = Format::kFp8;

  int head_units;  // for one KV head
  int units;
  int most_segments;
  int most_rows;  // in a launch: few enough that the partial results stay small
  int multiprocessors;

  GeneratedPlan(const Device& device, const AttentionShape& shape)
      : head_units(ceil_div(shape.heads / shape.kv_heads, kUnitHeads)),
        units(shape.kv_heads * head_units),
        multiprocessors(device.multiprocessors) {
    constexpr int kSegmentsOfAllUnits = kNeedsAllBlocks ? 256 : 128;
    constexpr size_t kWorkspaceBytes = 68 << 20;
    most_segments = std::clamp(kSegmentsOfAllUnits / units, 8, 64);
    const int rows_that_fit = kWorkspaceBytes / (sizeof(Partial<Format>) * shape.heads * most_segments);
    most_rows = std::max(1, std::min(rows_that_fit, kCounters / units));
  }

  static constexpr int first_key(VisibleKeys visible) { return visible.begin() / kTileKeys * kTileKeys; }
  static constexpr int tiles(VisibleKeys visible) {
    return ceil_div<unsigned>(visible.end - first_key(visible), kTileKeys);
  }
  __device__ int segment_tiles(int tiles) const {
    const int least = quotient_up(tiles, most_segments);
    // The extra segments are not worth folding while they are short.
    constexpr int kShortTiles = 4;
    return kNeedsAllBlocks ? max(least, min(kShortTiles, quotient_up(2 * tiles, most_segments))) : least;
  }
  __device__ int segments(int tiles) const { return quotient_up(tiles, segment_tiles(tiles)); }
};

struct Piece {
  int row;  // among the launch's
  int unit;
  int index;
  int count;  // of the pieces of this row and unit
};

// Calls visit(piece, whether it is the block's first) for this block's pieces. Reads only the Step.
template <typename Format, typename Visit>
__device__ inline void for_each_piece(const GeneratedPlan<Format>& plan, Window window, const Token* tokens, int rows,
                                      Visit visit) {
  using Plan = GeneratedPlan<Format>;
  // Merging across blocks takes as long as one block takes for the first, and is negligible beside the second.
  constexpr int kFewTiles = 2;
  constexpr int kManyTiles = Plan::kNeedsAllBlocks ? 4 : (1 << 20) / (Plan::kTileKeys * Plan::kKeyBytes);
  const auto tiles_of = [&](int row) { return Plan::tiles(window.from(tokens[row].position)); };

  const int fair_tiles = quotient_up(sum_below(rows, tiles_of) * plan.units, plan.multiprocessors);
  const int piece_tiles = max(fair_tiles / kResidentBlocks, min(fair_tiles, kManyTiles));
  const auto pieces_of = [&](int row) {
    const int tiles = tiles_of(row);
    if (tiles <= max(kFewTiles, piece_tiles)) return 1;
    return quotient_up(plan.segments(tiles), quotient_up(piece_tiles, plan.segment_tiles(tiles)));
  };

  // Fewer blocks can keep memory busy, so it pays to leave some idle and make the last round a full one.
  const int pieces = sum_below(rows, pieces_of) * plan.units;
  const int blocks = pieces <= gridDim.x ? pieces : quotient_up(pieces, quotient_up(pieces, gridDim.x));
  PieceFinder finder;
#pragma unroll 1
  for (int piece = blockIdx.x; piece < pieces && blockIdx.x < blocks; piece += blocks) {
    const int of_unit = quotient(piece, plan.units);
    const PieceFinder::Place place =
        pieces == rows * plan.units ? PieceFinder::Place{of_unit, 0, 1} : finder.find(of_unit, rows, pieces_of);
    visit(Piece{place.owner, piece - of_unit * plan.units, place.piece, place.pieces}, piece == blockIdx.x);
  }
}

}  // namespace isobit::gpu
