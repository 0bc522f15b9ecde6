// Every instruction that is particular to a vendor. The portable kernels use these and plain C++ only.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

namespace isobit::gpu {

constexpr int kWarp = 32;

using Half = __half;
using Bfloat = __nv_bfloat16;

// Launch overlap.

// Lets the next kernel start, up to its own wait.
__device__ inline void allow_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Before this call any earlier kernel may still be running: write nothing, and read only weights and the Step.
__device__ inline void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Lanes. All 32 must take part.

template <typename T>
__device__ inline T shuffle(T value, int lane) {
  return __shfl_sync(~0U, value, lane);
}

template <typename T>
__device__ inline T shuffle_xor(T value, int mask) {
  return __shfl_xor_sync(~0U, value, mask);
}

__device__ inline int count_lanes(bool condition) { return __popc(__ballot_sync(~0U, condition)); }

__device__ inline void sync_warp() { __syncwarp(); }

// A barrier for `threads` threads of the block. Barrier 0 is __syncthreads'.
__device__ inline void sync_some(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// Counts a block in, and tells whether it is the last of `blocks`, which leaves the counter at zero. One thread calls
// this between two __syncthreads; the last block then sees what the others wrote before.
__device__ inline bool arrives_last(int* counter, int blocks) {
  int before;
  asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
               : "=r"(before)
               : "l"(counter), "r"(blocks - 1)
               : "memory");
  return before == blocks - 1;
}

// Clusters of blocks, which share their shared memory. Where a GPU has none, each block is its own cluster.

__device__ inline void sync_cluster() {
#if __CUDA_ARCH__ >= 900
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
#else
  __syncthreads();
#endif
}

template <typename T>
__device__ inline const T& in_cluster_block(const T& shared, [[maybe_unused]] int block) {
  const T* twin = &shared;
#if __CUDA_ARCH__ >= 900
  asm("mapa.u64 %0, %1, %2;" : "=l"(twin) : "l"(&shared), "r"(block));
#endif
  return *twin;
}

// Counts toward sync_some without waiting. What this thread wrote before is seen by those that wait.
__device__ inline void arrive_some(int barrier, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// Loads constant data that no cache should keep, or zeros unless `present`.
__device__ inline uint4 load_once(const uint4* global, bool present) {
  uint4 r{};
  if (present) {
    asm volatile("ld.global.cs.v4.u32 {%0,%1,%2,%3},[%4];" : "=r"(r.x), "=r"(r.y), "=r"(r.z), "=r"(r.w) : "l"(global));
  }
  return r;
}

// Copies of 16 bytes from global to shared memory, in the background.

__device__ inline uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Writes zeros, and reads nothing, unless `present`.
__device__ inline void copy_async(void* shared, const void* global, bool present = true) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(shared)), "l"(global),
               "r"(present ? 16 : 0)
               : "memory");
}

__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but the last kPending commits of this thread.
template <int kPending>
__device__ inline void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Asks for a multiple of 16 bytes to be brought into L2. Only GPUs that overlap launches gain from it.
__device__ inline void prefetch_range(const void* global, int bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(global), "r"(bytes));
#endif
}

// *out += pair, with no round trip. Only one thread may add to a place, or the order of the sums would vary.
__device__ inline void add_without_waiting(float* out, float2 pair) {
#if __CUDA_ARCH__ >= 900
  asm volatile("red.global.add.v2.f32 [%0], {%1, %2};" ::"l"(out), "f"(pair.x), "f"(pair.y) : "memory");
#else
  atomicAdd(out, pair.x);
  atomicAdd(out + 1, pair.y);
#endif
}

// Asks for the line that holds `global` to be brought into L2. Safe at any time, since L2 is coherent.
__device__ inline void prefetch(const void* global) { asm volatile("prefetch.global.L2 [%0];" ::"l"(global)); }

// Within 2 ulps; results below 2^-126 are 0.
__device__ inline float exp2_fast(float x) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
  return power;
}

// Within 1 ulp; results below 2^-126 are 0.
__device__ inline float reciprocal_fast(float x) {
  float reciprocal;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(x));
  return reciprocal;
}

// Pairs of 16-bit numbers in one register.

template <typename Element>
__device__ inline uint32_t pack_pair(float low, float high) {
  uint32_t bits;
  if constexpr (std::is_same_v<Element, Half>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  }
  return bits;
}

template <typename Element>
__device__ inline float2 unpack_pair(uint32_t bits) {
  if constexpr (std::is_same_v<Element, Half>) {
    return __half22float2(reinterpret_cast<const __half2&>(bits));
  } else {
    return {__uint_as_float(bits << 16), __uint_as_float(bits & 0xFFFF0000)};
  }
}

// Byte i of the result is the byte of {low, high} that nibble i of `selector`, from 0 to 7, names.
__device__ inline uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t bytes;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(selector));
  return bytes;
}

// Two finite E4M3 numbers as two float16s.
__device__ inline uint32_t fp8_pair_to_halves(uint16_t pair) {
  uint32_t halves;
#if __CUDA_ARCH__ >= 890
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(pair));
#else
  constexpr uint32_t kTwo256s = 0x5C005C00;
  const uint32_t spread = permute_bytes(pair, 0, 0x1404);
  asm("mul.f16x2 %0, %1, %2;" : "=r"(halves) : "r"((spread & 0x80008000) | (spread >> 1 & 0x3F803F80)), "r"(kTwo256s));
#endif
  return halves;
}

// Tensor-core tiles. With g = lane / 4 and t = lane % 4, a lane holds:
//   A (16 x 16): the pairs at (g, 2t), (g + 8, 2t), (g, 2t + 8) and (g + 8, 2t + 8);
//   B (8 x 16, one row per output column): the pairs at (g, 2t) and (g, 2t + 8);
//   C (16 x 8): (g, 2t), (g, 2t + 1), (g + 8, 2t) and (g + 8, 2t + 1).

// c += a b^T. The adder truncates, so float32 accuracy needs short chains that are summed outside.
template <typename Element>
__device__ inline void mma(float (&c)[4], const uint4& a, const uint2& b) {
  if constexpr (std::is_same_v<Element, Half>) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3},{%4,%5,%6,%7},{%8,%9},{%0,%1,%2,%3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
  } else {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3},{%4,%5,%6,%7},{%8,%9},{%0,%1,%2,%3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
  }
}

// Loads four 8 x 8 matrices of 16-bit numbers from shared memory. Lane l points at row l % 8 of matrix l / 8, and
// gets the pair at (g, 2t) of each matrix, or of its transpose.
template <bool kTransposed = false>
__device__ inline uint4 load_matrices(const void* row) {
  uint4 r;
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3},[%4];"
                 : "=r"(r.x), "=r"(r.y), "=r"(r.z), "=r"(r.w)
                 : "r"(shared_address(row))
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3},[%4];"
                 : "=r"(r.x), "=r"(r.y), "=r"(r.z), "=r"(r.w)
                 : "r"(shared_address(row))
                 : "memory");
  }
  return r;
}

}  // namespace isobit::gpu
