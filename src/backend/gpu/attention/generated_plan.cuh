// How the keys of generated rows are cut up, which decides the bits, and dealt out, which does not.
//
// A row's keys are cut into tiles, and tiles are joined into segments by the row's position alone. Its result is its
// segments' results, folded in order. A block takes a piece: a run of segments, whose length suits the batch.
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
  static constexpr int kKeyBytes = 2 * Format::kPlanes * kGroupBytes;  // with its value
  static constexpr int kLeastSegmentKeys = (64 << 10) / kKeyBytes;
  static constexpr int kTileKeys = std::min(kPageTokens, kLeastSegmentKeys);

  int head_units;  // for one KV head
  int units;
  int most_segments;
  int most_rows;  // in a launch: few enough that the partial results stay small
  int multiprocessors;

  GeneratedPlan(const Device& device, const AttentionShape& shape)
      : head_units(ceil_div(shape.heads / shape.kv_heads, kUnitHeads)),
        units(shape.kv_heads * head_units),
        multiprocessors(device.multiprocessors) {
    constexpr int kSegmentsOfAllUnits = 128;
    constexpr size_t kWorkspaceBytes = 68 << 20;
    most_segments = std::clamp(kSegmentsOfAllUnits / units, 8, 64);
    const int rows_that_fit = kWorkspaceBytes / (sizeof(Partial<Format>) * shape.heads * most_segments);
    most_rows = std::max(1, std::min(rows_that_fit, kCounters / units));
  }

  constexpr int segment_keys(VisibleKeys visible) const {
    return std::max(+kLeastSegmentKeys, round_up(ceil_div(visible.end, most_segments), kTileKeys));
  }
  constexpr int segments(VisibleKeys visible) const { return ceil_div(visible.end, segment_keys(visible)); }
};

struct Piece {
  int row;  // among the launch's
  int unit;
  int index;
  int count;  // of the pieces of this row and unit
};

// Calls visit(piece, whether it is the block's first) for this block's pieces. Reads only the Step.
template <typename Format, typename Visit>
__device__ inline void for_each_piece(const GeneratedPlan<Format>& plan, const Token* tokens, int rows, Visit visit) {
  constexpr int kLeastKeys = GeneratedPlan<Format>::kLeastSegmentKeys;
  // Merging across blocks takes as long as one block takes for the first, and is negligible beside the second.
  constexpr int kShortKeys = 2 * kLeastKeys;
  constexpr int kLongKeys = 16 * kLeastKeys;
  const auto visible = [&](int row) { return VisibleKeys::from(tokens[row].position); };
  const auto sum_over_rows = [&](auto of_row) {
    int sum = 0;
#pragma unroll 1
    for (int row = threadIdx.x % kWarp; row < rows; row += kWarp) sum += of_row(row);
    return shuffle(lane_sum(sum), 0);
  };

  const int all_tiles = sum_over_rows([&](int row) { return ceil_div(visible(row).end, plan.kTileKeys); }) * plan.units;
  const int fair_keys = ceil_div(all_tiles, plan.multiprocessors) * plan.kTileKeys;
  const int piece_keys = max(fair_keys / kResidentBlocks, min(fair_keys, kLongKeys));
  const auto pieces_of = [&](int row) {
    const VisibleKeys keys = visible(row);
    return keys.end <= kShortKeys ? 1 : ceil_div(plan.segments(keys), ceil_div(piece_keys, plan.segment_keys(keys)));
  };

  // Half the blocks are enough to keep memory busy, so it pays to leave some idle and make the last round a full one.
  const int pieces = sum_over_rows(pieces_of) * plan.units;
  const int blocks = ceil_div(pieces, ceil_div(pieces, gridDim.x));
  PieceFinder finder;
#pragma unroll 1
  for (int piece = blockIdx.x; piece < pieces && blockIdx.x < blocks; piece += blocks) {
    const PieceFinder::Place place = finder.find(piece / plan.units, rows, pieces_of);
    visit(Piece{place.owner, piece % plan.units, place.piece, place.pieces}, piece == blockIdx.x);
  }
}

}  // namespace isobit::gpu
