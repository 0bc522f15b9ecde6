// The core of the chunked rule, which knows nothing of the convolution or the norm.
//
// Take a chunk with unit-length queries Q and keys K, values V and the state S before it. Let D[i][j] be the decay from
// after token j to after token i (0 for j > i), `entry` the decay from before the chunk to after each token, and `exit`
// the decay from after each token to after the chunk. Then, with * for elementwise products,
//
//   T = D * (diag(1 / beta) + strictly_lower(K K^T))^-1        P = D * Q K^T           in solve.cuh, all chunks at once
//   U = T (V - entry * K S^T)                                                          in scan.cuh, chunk after chunk
//   O = entry * Q S^T + P U                                    S' = decay S + (exit * U)^T K
#pragma once

#include "backend/gpu/delta/states.cuh"
#include "backend/gpu/device.h"
#include "backend/gpu/math.cuh"
#include "base/sizes.h"
#include "ops/step.h"

namespace isobit::gpu::delta {

// One lane a token, so that one warp can invert a chunk's triangle by plain substitution in float32.
constexpr int kChunk = kWarp;
static_assert(kChunkTokens % kChunk == 0);
// Shorter keys are padded with zeros.
constexpr int kKeys = 128;
// The side of a tensor-core tile.
constexpr int kSide = 16;
// A head's outputs are padded to a multiple of this.
constexpr int kValueBlock = 64;

// The two arithmetics. Q, K, T and P lie within [-1, 1], and are stored times kUnit.
struct Rounded {
  using Element = Bfloat;
  using Value = Bfloat;
  static constexpr int kTerms = 1;
  static constexpr float kUnit = 1;
};

struct Exact {
  using Element = Half;
  using Value = float;
  static constexpr int kTerms = 2;
  static constexpr float kUnit = 0x1p12F;
};

// A 16 x 16 operand: as A, or as two B's, (x, y) and (z, w).
template <typename Math>
struct Tile {
  uint4 terms[Math::kTerms];

  // From shared memory, as load_matrices.
  template <bool kTransposed = false>
  __device__ static Tile load(const uint4* row, int term_stride) {
    Tile tile;
#pragma unroll
    for (int i = 0; i < Math::kTerms; ++i) tile.terms[i] = load_matrices<kTransposed>(row + i * term_stride);
    return tile;
  }
};

// A 16 x 16 result: two C's side by side.
using Sums = float[2][4];

// sums += a b^T. The products of remainders go to `small`: apart, they cost a long chain no truncations.
template <typename Math>
__device__ inline void multiply(Sums& sums, Sums& small, const Tile<Math>& a, const Tile<Math>& b) {
  const auto add = [](Sums& to, const uint4& left, const uint4& right) {
    mma<typename Math::Element>(to[0], left, {right.x, right.y});
    mma<typename Math::Element>(to[1], left, {right.z, right.w});
  };
  if constexpr (Math::kTerms == 2) {
    add(small, a.terms[1], b.terms[0]);
    add(small, a.terms[0], b.terms[1]);
  }
  add(sums, a.terms[0], b.terms[0]);
}

// A chunk's [query terms | key terms] in shared memory. The padding of each row keeps load_matrices free of conflicts.
template <typename Math>
struct QueriesAndKeys {
  static constexpr int kTermPieces = kKeys / 8;
  static constexpr int kKeyPiece = Math::kTerms * kTermPieces;
  static constexpr int kRowPieces = 2 * kKeyPiece;

  uint4 rows[kChunk][kRowPieces + 1];

  // Each of these takes the tile of 16 tokens and 16 dimensions at (`tokens`, `dimensions`), counted in tiles.
  __device__ Tile<Math> as_a(bool keys, int tokens, int dimensions) const {
    return load<false>(keys, tokens, dimensions, lane() % 16, lane() / 16);
  }
  __device__ Tile<Math> as_b(bool keys, int tokens, int dimensions) const {
    return load<false>(keys, tokens, dimensions, lane() % 8 + lane() / 16 * 8, lane() / 8 % 2);
  }
  __device__ Tile<Math> transposed_keys_as_b(int tokens, int dimensions) const {
    return load<true>(true, tokens, dimensions, lane() % 16, lane() / 16);
  }

 private:
  __device__ static int lane() { return threadIdx.x % kWarp; }

  template <bool kTransposed>
  __device__ Tile<Math> load(bool keys, int tokens, int dimensions, int row, int piece) const {
    const uint4* start = &rows[tokens * kSide + row][(keys ? kKeyPiece : 0) + 2 * dimensions + piece];
    return Tile<Math>::template load<kTransposed>(start, kTermPieces);
  }
};

// What a token contributes to a chunk's solution, in pieces of 16 bytes: its column of T, its column of P, its Decays.
template <typename Math>
struct Solution {
  static constexpr int kTermPieces = kChunk / 8;
  static constexpr int kT = 0;
  static constexpr int kP = Math::kTerms * kTermPieces;
  static constexpr int kDecays = 2 * kP;
  static constexpr int kPieces = kDecays + 1;
};

struct alignas(16) Decays {
  float entry;
  float exit;
  float whole;
  float unused;
};

// What passes between the kernels, in global memory. It is laid out by row, so ragged spans waste none.
template <typename Math>
class Chunks {
 public:
  using Value = typename Math::Value;

  Chunks(std::byte* memory, int rows, int key_heads, int value_heads, int value_dim)
      : memory_(memory), rows_(rows), value_stride_(round_up(value_dim, kValueBlock)) {
    const auto bytes_of = [&](size_t per_row) { return round_up(per_row * rows, kAlignment); };
    solutions_ = bytes_of(sizeof(uint4) * key_heads * QueriesAndKeys<Math>::kRowPieces);
    outputs_ = solutions_ + bytes_of(sizeof(uint4) * value_heads * Solution<Math>::kPieces);
    bytes_ = outputs_ + bytes_of(sizeof(Value) * value_heads * value_stride_);
  }

  size_t bytes() const { return bytes_; }
  constexpr int value_stride() const { return value_stride_; }

  __device__ uint4* queries_and_keys(int key_head, int row) const {
    return reinterpret_cast<uint4*>(memory_) + index(key_head, row) * QueriesAndKeys<Math>::kRowPieces;
  }
  __device__ uint4* solution(int head, int piece, int row) const {
    return reinterpret_cast<uint4*>(memory_ + solutions_) + index(head * Solution<Math>::kPieces + piece, row);
  }
  __device__ Value* outputs(int head, int row) const {
    return reinterpret_cast<Value*>(memory_ + outputs_) + index(head, row) * value_stride_;
  }

 private:
  constexpr int64_t index(int plane, int row) const { return int64_t{plane} * rows_ + row; }

  std::byte* memory_;
  int rows_;
  int value_stride_;
  size_t solutions_;
  size_t outputs_;
  size_t bytes_;
};

// kCount neighbouring values, to be moved as one.
template <typename Value, int kCount>
struct alignas(sizeof(Value) * kCount < 16 ? sizeof(Value) * kCount : 16) Packed {
  static constexpr bool kIsFloat = std::is_same_v<Value, float>;

  std::conditional_t<kIsFloat, float2, uint32_t> pairs[kCount / 2];

  __device__ static void store(Value* to, const float (&values)[kCount]) {
    Packed packed;
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) {
      if constexpr (kIsFloat) {
        packed.pairs[i] = {values[2 * i], values[2 * i + 1]};
      } else {
        packed.pairs[i] = pack_pair<Value>(values[2 * i], values[2 * i + 1]);
      }
    }
    *reinterpret_cast<Packed*>(to) = packed;
  }

  __device__ static void load(const Value* from, float (&values)[kCount]) {
    const Packed packed = *reinterpret_cast<const Packed*>(from);
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) {
      float2 pair;
      if constexpr (kIsFloat) {
        pair = packed.pairs[i];
      } else {
        pair = unpack_pair<Value>(packed.pairs[i]);
      }
      values[2 * i] = pair.x;
      values[2 * i + 1] = pair.y;
    }
  }
};

}  // namespace isobit::gpu::delta
