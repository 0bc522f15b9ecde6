// Warpgroup matrix instructions, through CuTe, on the tiles of vendor.cuh: warp w holds rows 16w to 16w + 15.
#pragma once

#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED
#include <cute/arch/mma_sm90.hpp>
#include <cute/layout.hpp>
#include <utility>

#include "backend/gpu/hopper/primitives.cuh"

namespace isobit::gpu {

// Describes 128-byte rows that are swizzled in eights, from an address in the first row of an aligned eight.
__device__ inline uint64_t swizzled_rows(const void* shared) {
  constexpr uint64_t kSwizzle128 = uint64_t{1} << 62;
  constexpr uint64_t kEightRows = uint64_t{1024 / 16} << 32;
  return kSwizzle128 | kEightRows | (shared_address(shared) & 0x3FFFF) / 16;
}

// Starts c = a b^T, or c += a b^T. It has ended after warpgroup_commit_batch and warpgroup_wait.
template <typename Element, int kOctets>
__device__ inline void wgmma(float (&c)[kOctets][4], const uint4& a, uint64_t b, bool accumulate) {
  using Input = std::conditional_t<std::is_same_v<Element, Half>, cute::half_t, cute::bfloat16_t>;
  using Shape = cute::Shape<cute::_64, cute::Int<8 * kOctets>, cute::_16>;
  using Instruction = decltype(cute::SM90::GMMA::rs_op_selector<Input, Input, float, Shape>());
  [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) {
    Instruction::fma(a.x, a.y, a.z, a.w, b, c[kIndex / 4][kIndex % 4]...,
                     accumulate ? cute::SM90::GMMA::ScaleOut::One : cute::SM90::GMMA::ScaleOut::Zero);
  }(std::make_integer_sequence<int, 4 * kOctets>());
}

// Stops the compiler from moving uses of these registers across an asynchronous instruction.
template <typename T, int kCount>
__device__ inline void pin_registers(T (&values)[kCount]) {
#pragma unroll
  for (T& value : values) {
    if constexpr (std::is_array_v<T>) {
      pin_registers(value);
    } else {
      cute::warpgroup_fence_operand(value);
    }
  }
}

}  // namespace isobit::gpu
