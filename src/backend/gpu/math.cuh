// Arithmetic that several kernels share. The compiler fuses no multiply-add of its own accord: write fmaf.
#pragma once

#include "backend/gpu/vendor.cuh"

namespace isobit::gpu {

// Combines over aligned runs of kLanes lanes, in a fixed order. Every lane gets the result.
template <int kLanes = kWarp, typename T, typename Combine>
__device__ inline T lane_reduce(T value, Combine combine) {
#pragma unroll
  for (int mask = 1; mask < kLanes; mask *= 2) value = combine(value, shuffle_xor(value, mask));
  return value;
}

template <int kLanes = kWarp, typename T>
__device__ inline T lane_sum(T value) {
  return lane_reduce<kLanes>(value, [](T a, T b) { return a + b; });
}

template <int kLanes = kWarp>
__device__ inline float lane_max(float value) {
  return lane_reduce<kLanes>(value, [](float a, float b) { return fmaxf(a, b); });
}

// Likewise over a whole block.
template <int kThreads, typename T, typename Combine>
__device__ inline T block_reduce(T value, Combine combine) {
  constexpr int kWarps = kThreads / kWarp;
  __shared__ T of_warp[kWarps];
  value = lane_reduce(value, combine);
  __syncthreads();
  if (threadIdx.x % kWarp == 0) of_warp[threadIdx.x / kWarp] = value;
  __syncthreads();
  return lane_reduce<kWarps>(of_warp[threadIdx.x % kWarps], combine);
}

template <int kThreads, typename T>
__device__ inline T block_sum(T value) {
  return block_reduce<kThreads>(value, [](T a, T b) { return a + b; });
}

// Within 2 ulps, and 0 once the exponential overflows.
__device__ inline float sigmoid(float x) { return __fdividef(1.0F, 1.0F + expf(-x)); }
__device__ inline float silu(float x) { return x * sigmoid(x); }
// A quarter of the instructions. Its relative error grows by an ulp for each unit of -x, where the value fades.
__device__ inline float silu_fast(float x) { return x * reciprocal_fast(1 + exp2_fast(x * -1.44269504F)); }

// A power of two that moves a group of values to the top of float16's range, and its inverse.
struct HalfScale {
  float to_half;
  float from_half;

  __device__ explicit HalfScale(float largest_magnitude) {
    constexpr int kTopExponent = 14;
    const int biased = max(__float_as_int(largest_magnitude) >> 23, kTopExponent + 1);
    to_half = __int_as_float((254 + kTopExponent - biased) << 23);
    from_half = __int_as_float((biased - kTopExponent) << 23);
  }
};

// Rounds two values to 16 bits and leaves the remainders in their place. Two float16 terms or three bfloat16 terms
// hold a float32.
template <typename Element>
__device__ inline uint32_t take_term(float& low, float& high) {
  const uint32_t term = pack_pair<Element>(low, high);
  const float2 taken = unpack_pair<Element>(term);
  low -= taken.x;
  high -= taken.y;
  return term;
}

}  // namespace isobit::gpu
