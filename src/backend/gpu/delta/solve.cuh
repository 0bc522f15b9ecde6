// The part of a chunk that does not depend on the state: T, P and the decays of chunks.cuh.
#pragma once

#include <numbers>

#include "backend/gpu/delta/chunks.cuh"

namespace isobit::gpu::delta {

constexpr int kSolveWarps = 4;

// Under strong decay a head's output is q . k times v, and the norm magnifies that product's error when it is small.
// So the products are taken in float16, which has three more bits, in either arithmetic.
template <typename Math>
struct ProductMath {
  using Element = Half;
  static constexpr int kTerms = Math::kTerms;
  static constexpr float kUnit = Math::kUnit;
};

// Q K^T and K K^T in shared memory, which all the value heads of a key head use.
struct alignas(16) Products {
  float of[2][kChunk][kChunk + 4];

  // For kSolveWarps warps.
  template <typename Math>
  __device__ void compute(const QueriesAndKeys<Math>& chunk) {
    const int lane = threadIdx.x % kWarp;
    const int warp = threadIdx.x / kWarp;
    const bool keys = warp / 2;
    const int row_tile = warp % 2;
    Sums sums[2] = {};
    Sums small[2] = {};
#pragma unroll
    for (int step = 0; step < kKeys / kSide; ++step) {
      const Tile<Math> a = chunk.as_a(keys, row_tile, step);
#pragma unroll
      for (int tile = 0; tile < 2; ++tile) multiply(sums[tile], small[tile], a, chunk.as_b(true, tile, step));
    }
#pragma unroll
    for (int n = 0; n < 4; ++n) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        of[keys][row_tile * kSide + i / 2 * 8 + lane / 4][n * 8 + lane % 4 * 2 + i % 2] =
            (sums[n / 2][n % 2][i] + small[n / 2][n % 2][i]) * (1 / (Math::kUnit * Math::kUnit));
      }
    }
  }
};

// For one warp, in which lane j has token j's gates and works out column j. Lanes past the chunk's `count` tokens pass
// zeros.
template <typename Math>
__device__ void solve(const Products& products, float log_decay, float beta, const Chunks<Math>& chunks, int head,
                      int first_row, int count) {
  using Pieces = Solution<Math>;
  const int lane = threadIdx.x % kWarp;
  const auto store = [&](int piece, const uint4& bits) {
    if (lane < count) *chunks.solution(head, piece, first_row + lane) = bits;
  };
  const auto store_terms = [&](int piece, float (&x)[8]) {
    using Element = typename Math::Element;
#pragma unroll
    for (int term = 0; term < Math::kTerms; ++term) {
      store(piece + term * Pieces::kTermPieces, {take_term<Element>(x[0], x[1]), take_term<Element>(x[2], x[3]),
                                                 take_term<Element>(x[4], x[5]), take_term<Element>(x[6], x[7])});
    }
  };

  // Each stretch of log decays is summed on its own: a difference of two running sums would lose bits.
  float log_entry = 0;
  float log_exit = 0;
  float inverse[kChunk];
#pragma unroll
  for (int piece = 0; piece < Pieces::kTermPieces; ++piece) {
    float t[8];
    float p[8];
#pragma unroll
    for (int i = 8 * piece; i < 8 * piece + 8; ++i) {
      float rest = i == lane ? 1 : 0;
#pragma unroll
      for (int j = 0; j < i; ++j) rest = fmaf(-products.of[1][i][j], inverse[j], rest);
      inverse[i] = shuffle(beta, i) * rest;

      const float step = shuffle(log_decay, i);
      if (i > lane) {
        log_exit += step;
      } else {
        log_entry += step;
      }
      const float decay = i < lane ? 0 : exp2_fast(log_exit * std::numbers::log2e_v<float>) * Math::kUnit;
      t[i % 8] = decay * inverse[i];
      p[i % 8] = decay * products.of[0][i][lane];
    }
    store_terms(Pieces::kT + piece, t);
    store_terms(Pieces::kP + piece, p);
  }
  const Decays decays{expf(log_entry), expf(log_exit), decay_of(log_entry + log_exit), 0};
  store(Pieces::kDecays, reinterpret_cast<const uint4&>(decays));
}

}  // namespace isobit::gpu::delta
