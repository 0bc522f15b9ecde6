// The sequential part of the chunked rule: U, O and S' of chunks.cuh.
//
// Rows of the state are independent, so a warp keeps 16 of them in registers for a whole span. Everything is computed
// transposed, with values as rows: each product then leaves the tensor core in the layout in which the next one takes
// it, and warps never exchange anything. Two more warps of each block do nothing but fetch chunks.
#include <algorithm>

#include "backend/gpu/delta/chunks.cuh"

namespace isobit::gpu::delta {
namespace {

constexpr int kLoaderThreads = 2 * kWarp;
constexpr int kMaxStateWarps = kValueBlock / kSide;
constexpr int kMaxStages = 4;
constexpr int kTokenTiles = kChunk / kSide;
constexpr int kKeyTiles = kKeys / kSide;

// One chunk in shared memory. Tokens past the span's end are all zeros, and so change nothing.
template <typename Math>
struct Stage {
  using Value = typename Math::Value;
  static constexpr int kPieceValues = sizeof(uint4) / sizeof(Value);

  QueriesAndKeys<Math> vectors;
  uint4 solution[Solution<Math>::kPieces][kChunk];
  Value values[kChunk][kValueBlock + kPieceValues];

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

// A block's share of the work.
struct Task {
  Span span;
  int key_head;
  int head;
  int first_value;
  int values;

  __device__ int chunks() const { return ceil_div(span.rows, kChunk); }
};

template <typename Math>
__device__ void fetch_chunk(Stage<Math>& stage, const Chunks<Math>& chunks, const Task& task, int chunk) {
  const unsigned thread = threadIdx.x % kLoaderThreads;
  const int first_row = task.span.first_row + chunk * kChunk;
  const int count = task.span.rows - chunk * kChunk;

  constexpr int kRowPieces = QueriesAndKeys<Math>::kRowPieces;
  const uint4* vectors = chunks.queries_and_keys(task.key_head, first_row) + thread;
#pragma unroll
  for (int first = 0; first < kChunk * kRowPieces; first += kLoaderThreads) {
    const int token = first / kRowPieces + thread / kRowPieces;
    copy_async(&stage.vectors.rows[token][thread % kRowPieces], vectors + first, token < count);
  }
  const int lane = thread % kWarp;
  for (int piece = thread / kWarp; piece < Solution<Math>::kPieces; piece += kLoaderThreads / kWarp) {
    copy_async(&stage.solution[piece][lane], chunks.solution(task.head, piece, first_row + lane), lane < count);
  }
  const int value_pieces = task.values / Stage<Math>::kPieceValues;
  const int value = thread % value_pieces * Stage<Math>::kPieceValues;
  for (int token = thread / value_pieces; token < kChunk; token += kLoaderThreads / value_pieces) {
    copy_async(&stage.values[token][value], chunks.values(task.head, first_row + token) + task.first_value + value,
               token < count);
  }
}

// Meets the other warps once for each chunk, when it has arrived and they are done with the one before.
template <typename Math>
__device__ void fetch_chunks(Stage<Math>* stages, int stage_count, const Chunks<Math>& chunks, const Task& task) {
  static_assert(kMaxStages == 4);
  for (int next = 0, stage = 0; next < task.chunks() + stage_count - 1; ++next) {
    if (next >= stage_count - 1) {
      stage_count == 2 ? await_copies<0>() : stage_count == 3 ? await_copies<1>() : await_copies<2>();
      sync_some(1, blockDim.x);
    }
    if (next < task.chunks()) fetch_chunk(stages[stage], chunks, task, next);
    commit_copies();
    if (++stage == stage_count) stage = 0;
  }
}

// Calls visit(tile, half, i, row, column) for each number that this lane has of kTiles results side by side. The lane's
// two rows, 0 and 1, stand for neighbouring values.
template <int kTiles, typename Visit>
__device__ __forceinline__ void for_each_number(Visit visit) {
#pragma unroll
  for (int n = 0; n < kTiles * 8; ++n) {
    visit(n / 8, n / 4 % 2, n % 4, n / 2 % 2, n / 4 * 8 + static_cast<int>(threadIdx.x % 4) * 2 + n % 2);
  }
}

// For each of a lane's two rows, the power of two that fits it to float16, and its inverse.
struct RowScales {
  float to[2] = {1, 1};
  float from[2] = {1, 1};
};

template <typename Math, int kTiles>
__device__ RowScales scales_of(const Sums (&x)[kTiles]) {
  RowScales scales;
  if constexpr (std::is_same_v<typename Math::Element, Half>) {
    float largest[4] = {};
    for_each_number<kTiles>(
        [&](int tile, int half, int i, int, int) { largest[i] = fmaxf(largest[i], fabsf(x[tile][half][i])); });
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const HalfScale scale(lane_max<4>(fmaxf(largest[2 * row], largest[2 * row + 1])));
      scales.to[row] = scale.to_half;
      scales.from[row] = scale.from_half;
    }
  }
  return scales;
}

// A result, times a factor for each row, as the next product's A.
template <typename Math>
__device__ Tile<Math> as_a(const Sums& sums, const float (&factors)[2]) {
  using Element = typename Math::Element;
  Sums x;
  for_each_number<1>([&](int, int half, int i, int row, int) {
    x[half][i] = Math::kTerms == 1 ? sums[half][i] : sums[half][i] * factors[row];
  });
  Tile<Math> tile;
#pragma unroll
  for (uint4& term : tile.terms) {
    term = {take_term<Element>(x[0][0], x[0][1]), take_term<Element>(x[0][2], x[0][3]),
            take_term<Element>(x[1][0], x[1][1]), take_term<Element>(x[1][2], x[1][3])};
  }
  return tile;
}

// sums += x M^T, where M is T or P.
template <typename Math>
__device__ void multiply_by_triangle(Sums (&sums)[kTokenTiles], const Tile<Math> (&x)[kTokenTiles],
                                     const Stage<Math>& stage, int first_piece) {
#pragma unroll
  for (int column = 0; column < kTokenTiles; ++column) {
#pragma unroll
    for (int row = column; row < kTokenTiles; ++row) {
      multiply(sums[row], sums[row], x[column], stage.triangle_as_b(first_piece, row, column));
    }
  }
}

// Takes the state through one chunk. `value` is this lane's first within the stage, and `out` points at its output.
template <typename Math>
__device__ __forceinline__ void advance(Sums (&state)[kKeyTiles], const Stage<Math>& stage, int value,
                                        typename Math::Value* out, int out_stride, int count) {
  using Pair = Packed<typename Math::Value, 2>;
  constexpr bool kExact = Math::kTerms == 2;

  // What the old state recalls for each key and each query.
  const RowScales state_scales = scales_of<Math>(state);
  Sums recalled[2][kTokenTiles] = {};
  Sums small[2][kTokenTiles] = {};
#pragma unroll
  for (int step = 0; step < kKeyTiles; ++step) {
    const Tile<Math> a = as_a<Math>(state[step], state_scales.to);
#pragma unroll
    for (int keys = 1; keys >= 0; --keys) {
#pragma unroll
      for (int tile = 0; tile < kTokenTiles; ++tile) {
        multiply(recalled[keys][tile], small[keys][tile], a, stage.vectors.as_b(keys, tile, step));
      }
    }
  }
  Sums errors[kTokenTiles];
  Sums outputs[kTokenTiles];
  for_each_number<kTokenTiles>([&](int tile, int half, int i, int row, int token) {
    const auto total = [&](int keys) {
      const float large = recalled[keys][tile][half][i];
      return kExact ? (large + small[keys][tile][half][i]) * (state_scales.from[row] * (1 / Math::kUnit)) : large;
    };
    float values[2];
    Pair::load(&stage.values[token][value], values);
    errors[tile][half][i] = fmaf(-stage.decays(token).entry, total(1), values[row]);
    outputs[tile][half][i] = stage.decays(token).entry * total(0);
  });

  // U. Its numbers are at most kChunk times the largest error, so the errors' scale serves, with that much room.
  const RowScales error_scales = scales_of<Math>(errors);
  const Tile<Math> error_tiles[] = {as_a<Math>(errors[0], error_scales.to), as_a<Math>(errors[1], error_scales.to)};
  Sums updates[kTokenTiles] = {};
  multiply_by_triangle(updates, error_tiles, stage, Solution<Math>::kT);
  constexpr float kShrink = 1 / (Math::kUnit * kChunk);
  const float shrink[] = {kShrink, kShrink};
  const float restore[] = {error_scales.from[0] * (kChunk / Math::kUnit),
                           error_scales.from[1] * (kChunk / Math::kUnit)};

  // O.
  const Tile<Math> update_tiles[] = {as_a<Math>(updates[0], shrink), as_a<Math>(updates[1], shrink)};
  Sums within[kTokenTiles] = {};
  multiply_by_triangle(kExact ? within : outputs, update_tiles, stage, Solution<Math>::kP);

  // S'. In float32 the tensor core's truncating adder must not touch the state itself.
  for_each_number<kTokenTiles>(
      [&](int tile, int half, int i, int, int token) { updates[tile][half][i] *= stage.decays(token).exit; });
  const Tile<Math> lasting[] = {as_a<Math>(updates[0], shrink), as_a<Math>(updates[1], shrink)};
  const float decay = stage.decays(0).whole;
#pragma unroll
  for (int step = 0; step < kKeyTiles; ++step) {
    for_each_number<1>([&](int, int half, int i, int, int) { state[step][half][i] *= decay; });
    Sums change = {};
    Sums& sums = kExact ? change : state[step];
#pragma unroll
    for (int tile = 0; tile < kTokenTiles; ++tile) {
      multiply(sums, sums, lasting[tile], stage.vectors.transposed_keys_as_b(tile, step));
    }
    if constexpr (kExact) {
      for_each_number<1>([&](int, int half, int i, int row, int) {
        state[step][half][i] = fmaf(change[half][i], restore[row], state[step][half][i]);
      });
    }
  }

  for_each_number<kTokenTiles>([&](int tile, int half, int i, int row, int token) {
    float (&sums)[4] = outputs[tile][half];
    if constexpr (kExact) sums[i] = fmaf(within[tile][half][i], restore[row], sums[i]);
    if (row == 1 && token < count) Pair::store(out + token * out_stride, {sums[i - 2], sums[i]});
  });
}

// Calls visit(low, high, stored) for each pair of this lane's state numbers that the head has.
template <typename Visit>
__device__ __forceinline__ void for_each_stored_pair(Sums (&state)[kKeyTiles], const States& states, const Task& task,
                                                     int value, Visit visit) {
  float* first = states.row(task.span.slot, task.head, value);
  for_each_number<kKeyTiles>([&](int tile, int half, int i, int row, int key) {
    if (i % 2 == 0 && value + row < states.value_dim && key < states.key_stride) {
      visit(state[tile][half][i], state[tile][half][i + 1],
            *reinterpret_cast<float2*>(first + row * states.key_stride + key));
    }
  });
}

template <typename Math>
__global__ void __launch_bounds__(kMaxStateWarps* kWarp + kLoaderThreads)
    scan_chunks(const Chunks<Math> chunks, const States states, const Span* spans, int heads_per_key, int stage_count) {
  extern __shared__ uint4 shared[];
  auto* stages = reinterpret_cast<Stage<Math>*>(shared);
  allow_next_kernel();
  const int state_threads = blockDim.x - kLoaderThreads;
  const int values = state_threads / kWarp * kSide;
  const int head = blockIdx.y;
  const Task task{spans[blockIdx.z], head / heads_per_key, head, static_cast<int>(blockIdx.x) * values, values};
  await_previous_kernel();
  if (threadIdx.x >= state_threads) {
    fetch_chunks(stages, stage_count, chunks, task);
    return;
  }

  const int value_in_stage = threadIdx.x / 4 * 2;
  const int value = task.first_value + value_in_stage;
  Sums state[kKeyTiles] = {};
  if (task.span.position > 0) {
    for_each_stored_pair(state, states, task, value, [](float& low, float& high, const float2& stored) {
      const float2 pair = stored;
      low = pair.x;
      high = pair.y;
    });
  }
#pragma unroll 1
  for (int done = 0, stage = 0; done < task.span.rows; done += kChunk) {
    sync_some(1, blockDim.x);
    advance(state, stages[stage], value_in_stage, chunks.values(head, task.span.first_row + done) + value,
            chunks.value_stride(), task.span.rows - done);
    if (++stage == stage_count) stage = 0;
  }
  for_each_stored_pair(state, states, task, value, [](float low, float high, float2& stored) { stored = {low, high}; });
}

}  // namespace

// Neither the warps in a block nor the stages affect the bits.
template <typename Math>
void scan(const Device& device, const Chunks<Math>& chunks, const States& states, const Span* spans, ScanShape shape) {
  const int wide_blocks = chunks.value_stride() / kValueBlock * shape.value_heads * shape.spans;
  const int warps = 2 * wide_blocks <= device.multiprocessors ? kMaxStateWarps / 2 : kMaxStateWarps;
  const int stages = wide_blocks > device.multiprocessors
                         ? 2
                         : std::min<int>(kMaxStages, device.max_shared_bytes / sizeof(Stage<Math>));
  launch(device, scan_chunks<Math>,
         {dim3(chunks.value_stride() / (warps * kSide), shape.value_heads, shape.spans), warps * kWarp + kLoaderThreads,
          stages * sizeof(Stage<Math>)},
         chunks, states, spans, shape.heads_per_key, stages);
}

template void scan(const Device&, const Chunks<Rounded>&, const States&, const Span*, ScanShape);
template void scan(const Device&, const Chunks<Exact>&, const States&, const Span*, ScanShape);

}  // namespace isobit::gpu::delta
