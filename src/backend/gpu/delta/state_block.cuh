// U, O and S' of chunks.cuh, for a block of the state that stays in registers.
//
// Rows of the state are independent, so a pair of warps takes 16 of them, each warp with half of the keys. Everything
// is computed transposed, with values as rows: each product then leaves the tensor core in the layout in which the next
// one takes it, and only sums over the keys pass between the two warps.
#pragma once

#include "backend/gpu/delta/stage.cuh"

namespace isobit::gpu::delta {

constexpr int kPairThreads = 2 * kWarp;
constexpr int kFirstPairBarrier = 2;
constexpr int kTokenTiles = kChunk / kSide;
constexpr int kOwnKeyTiles = kKeys / kSide / 2;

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

// Where the warps of a pair pass each other their halves of sums.
struct Mailbox {
  float4 of_warp[2][2 * kTokenTiles][kWarp];

  __device__ void put(int warp, int tile, const Sums& sums) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float (&x)[4] = sums[half];
      of_warp[warp][2 * tile + half][threadIdx.x % kWarp] = {x[0], x[1], x[2], x[3]};
    }
  }

  __device__ void add(int warp, int tile, Sums& sums) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float4 other = of_warp[warp][2 * tile + half][threadIdx.x % kWarp];
      float (&x)[4] = sums[half];
      x[0] += other.x, x[1] += other.y, x[2] += other.z, x[3] += other.w;
    }
  }
};

// A warp's 16 x 64 block of the state. Warp w of a pair has half w of the keys, and writes tile w of a chunk's outputs.
template <typename Math, int kPairs>
class StateBlock {
 public:
  using Value = typename Math::Value;

  __device__ explicit StateBlock(Mailbox* mailboxes) : mailbox_(mailboxes[pair()]) {}

  // The first of this lane's two, among the block's.
  __device__ static int value() { return pair() * kSide + threadIdx.x % kWarp / 4 * 2; }

  __device__ void load(const States& states, const Task& task) {
    for_each_stored(states, task, [](float& low, float& high, const float2& stored) {
      const float2 both = stored;
      low = both.x, high = both.y;
    });
  }

  __device__ void save(const States& states, const Task& task) {
    for_each_stored(states, task, [](float low, float high, float2& stored) { stored = {low, high}; });
  }

  // Takes the state through a chunk of `count` tokens. `out` is this lane's place in the first token's output.
  __device__ __forceinline__ void advance(const Stage<Math, kPairs>& stage, Value* out, int out_stride, int count) {
    // K S^T and Q S^T. A warp passes the first through its own box, and the second through the box it has just read.
    const RowScales state_scales = scales_of<Math>(state_);
    Tile<Math> state_tiles[kOwnKeyTiles];
#pragma unroll
    for (int i = 0; i < kOwnKeyTiles; ++i) state_tiles[i] = as_a<Math>(state_[i], state_scales.to);
    Sums errors[kTokenTiles];
    recall(errors, state_tiles, state_scales, stage, true, 0);
    mailbox_.put(warp(), 0, errors[0]);
    mailbox_.put(warp(), 1, errors[1]);
    Sums outputs[kTokenTiles];
    recall(outputs, state_tiles, state_scales, stage, false, warp());

    Sums values[kTokenTiles];
    float2 decays[kTokenTiles][2][2];
    for_each_number<kTokenTiles>([&](int tile, int half, int i, int row, int token) {
      float both[2];
      Packed<Value, 2>::load(&stage.values[token][value()], both);
      values[tile][half][i] = both[row];
      decays[tile][half][i % 2] = {stage.decays(token).entry, stage.decays(token).exit};
    });
    const Tile<Math> t[] = {stage.triangle_as_b(kT, 0, 0), stage.triangle_as_b(kT, 1, 0),
                            stage.triangle_as_b(kT, 1, 1)};
    const float decay = stage.decays(0).whole;
    sync_pair();
    mailbox_.add(1 - warp(), 0, errors[0]);
    mailbox_.add(1 - warp(), 1, errors[1]);

    // U. Its numbers are at most kChunk times the largest error, so the errors' scale serves, with that much room.
    for_each_number<kTokenTiles>([&](int tile, int half, int i, int, int) {
      errors[tile][half][i] = fmaf(-decays[tile][half][i % 2].x, errors[tile][half][i], values[tile][half][i]);
    });
    const RowScales scales = scales_of<Math>(errors);
    const Tile<Math> error_tiles[] = {as_a<Math>(errors[0], scales.to), as_a<Math>(errors[1], scales.to)};
    Sums updates[kTokenTiles] = {};
    multiply(updates[1], updates[1], error_tiles[0], t[1]);
    multiply(updates[0], updates[0], error_tiles[0], t[0]);
    multiply(updates[1], updates[1], error_tiles[1], t[2]);
    constexpr float kShrink = 1 / (Math::kUnit * kChunk);
    const float shrink[] = {kShrink, kShrink};
    const float restore[] = {scales.from[0] * (kChunk / Math::kUnit), scales.from[1] * (kChunk / Math::kUnit)};

    mailbox_.put(1 - warp(), 0, outputs[1]);

    // P U.
    Sums within = {};
#pragma unroll
    for (int tile = 0; tile < kTokenTiles; ++tile) {
      multiply(within, within, as_a<Math>(updates[tile], shrink), stage.triangle_as_b(kP, warp(), tile));
    }

    // S'. In float32 the tensor core's truncating adder must not touch the state itself.
    for_each_number<kTokenTiles>(
        [&](int tile, int half, int i, int, int) { updates[tile][half][i] *= decays[tile][half][i % 2].y; });
    const Tile<Math> lasting[] = {as_a<Math>(updates[0], shrink), as_a<Math>(updates[1], shrink)};
    for_each_number<kOwnKeyTiles>([&](int tile, int half, int i, int, int) { state_[tile][half][i] *= decay; });
    Sums changes[kOwnKeyTiles] = {};
#pragma unroll
    for (int i = 0; i < kTokenTiles * kOwnKeyTiles; ++i) {
      const int tokens = i / kOwnKeyTiles;
      Sums& sums = (kExact ? changes : state_)[i % kOwnKeyTiles];
      multiply(sums, sums, lasting[tokens], stage.vectors.transposed_keys_as_b(tokens, key_tile(i % kOwnKeyTiles)));
    }

    // O.
    sync_pair();
    mailbox_.add(warp(), 0, outputs[0]);
    for_each_number<1>([&](int, int half, int i, int row, int column) {
      const int token = warp() * kSide + column;
      const float entry = (warp() == 0 ? decays[0][half][i % 2] : decays[1][half][i % 2]).x;
      float (&x)[4] = outputs[0][half];
      x[i] = fmaf(entry, x[i], kExact ? within[half][i] * restore[row] : within[half][i]);
      if (row == 1 && token < count) Packed<Value, 2>::store(out + token * out_stride, {x[i - 2], x[i]});
    });
    if constexpr (kExact) {
      for_each_number<kOwnKeyTiles>([&](int tile, int half, int i, int row, int) {
        state_[tile][half][i] = fmaf(changes[tile][half][i], restore[row], state_[tile][half][i]);
      });
    }
  }

 private:
  static constexpr bool kExact = Math::kTerms == 2;
  static constexpr int kT = Solution<Math>::kT;
  static constexpr int kP = Solution<Math>::kP;

  __device__ static int pair() { return threadIdx.x / kPairThreads; }
  __device__ static int warp() { return threadIdx.x / kWarp % 2; }
  __device__ static int key_tile(int own) { return warp() * kOwnKeyTiles + own; }
  __device__ static void sync_pair() { sync_some(kFirstPairBarrier + pair(), kPairThreads); }

  // What this half of the state recalls for each key or each query, beginning with the tile `first`.
  __device__ __forceinline__ static void recall(Sums (&sums)[kTokenTiles], const Tile<Math> (&state)[kOwnKeyTiles],
                                                const RowScales& scales, const Stage<Math, kPairs>& stage, bool keys,
                                                int first) {
    Sums large[kTokenTiles] = {};
    Sums small[kTokenTiles] = {};
#pragma unroll
    for (int i = 0; i < kOwnKeyTiles * kTokenTiles; ++i) {
      const int step = i / kTokenTiles;
      const int tile = i % kTokenTiles;
      multiply(large[tile], small[tile], state[step], stage.vectors.as_b(keys, tile ^ first, key_tile(step)));
    }
    for_each_number<kTokenTiles>([&](int tile, int half, int i, int row, int) {
      const float x = large[tile][half][i];
      sums[tile][half][i] = kExact ? (x + small[tile][half][i]) * (scales.from[row] * (1 / Math::kUnit)) : x;
    });
  }

  // Calls visit(low, high, stored) for each two neighbours among this lane's numbers that the head has.
  template <typename Visit>
  __device__ __forceinline__ void for_each_stored(const States& states, const Task& task, Visit visit) {
    const int own_value = task.first_value + value();
    const int first_key = key_tile(0) * kSide;
    float* first = states.row(task.span.slot, task.head, own_value) + first_key;
    for_each_number<kOwnKeyTiles>([&](int tile, int half, int i, int row, int key) {
      if (i % 2 == 0 && own_value + row < states.value_dim && first_key + key < states.key_stride) {
        visit(state_[tile][half][i], state_[tile][half][i + 1],
              *reinterpret_cast<float2*>(first + row * states.key_stride + key));
      }
    });
  }

  Mailbox& mailbox_;
  Sums state_[kOwnKeyTiles] = {};
};

}  // namespace isobit::gpu::delta
