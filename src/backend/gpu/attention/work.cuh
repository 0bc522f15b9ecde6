// Deals out work whose size only the device knows.
#pragma once

#include "backend/gpu/math.cuh"

namespace isobit::gpu {

// Exact for dividends below 2^21, in a fraction of the time of an integer division.
__device__ inline int quotient(int dividend, int divisor) {
  return static_cast<int>((static_cast<float>(dividend) + 0.5F) * reciprocal_fast(static_cast<float>(divisor)));
}

__device__ inline int quotient_up(int dividend, int divisor) { return quotient(dividend + divisor - 1, divisor); }

// The sum of term(i) for i below `count`. A whole warp calls it.
template <typename Term>
__device__ inline int sum_below(int count, Term term) {
  int sum = 0;
#pragma unroll 1
  for (int i = threadIdx.x % kWarp; i < count; i += kWarp) sum += term(i);
  return shuffle(lane_sum(sum), 0);
}

// Numbers the pieces of a list of owners in order, and finds the owner of a piece. A whole warp calls it, for pieces
// that exist and never decrease.
class PieceFinder {
 public:
  struct Place {
    int owner;
    int piece;   // among the owner's
    int pieces;  // of the owner
  };

  template <typename PiecesOf>
  __device__ Place find(int piece, int owners, PiecesOf pieces_of) {
    const int lane = threadIdx.x % kWarp;
    for (;; first_owner_ += kWarp) {
      const int own = first_owner_ + lane < owners ? pieces_of(first_owner_ + lane) : 0;
      int end = own;
#pragma unroll
      for (int distance = 1; distance < kWarp; distance *= 2) {
        const int before = shuffle(end, lane - distance);
        if (lane >= distance) end += before;
      }
      end += first_piece_;
      const int passed = count_lanes(end <= piece);
      if (passed < kWarp) return {first_owner_ + passed, piece - shuffle(end - own, passed), shuffle(own, passed)};
      first_piece_ = shuffle(end, kWarp - 1);
    }
  }

 private:
  int first_owner_ = 0;
  int first_piece_ = 0;
};

}  // namespace isobit::gpu
