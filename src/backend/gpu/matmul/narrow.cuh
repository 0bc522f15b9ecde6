// The matmul for up to eight tokens, where all that counts is to keep memory busy. Each strip gets a small block of
// threads, so the card stays evenly loaded to the end and the next kernel moves in as this one drains.
//
// The warps take chunks of K in turn. Plain weights go straight into registers, and coded ones through two buffers in
// shared memory. The one walk over K that the other kernels make is kept by passing the sums from warp to warp.
#pragma once

#include <algorithm>

#include "backend/gpu/matmul/result.cuh"
#include "backend/gpu/matmul/stage.cuh"

namespace isobit::gpu {

constexpr int kChunkBlocks = kUnitBlocks;
constexpr int kMaxNarrowWarps = 8;

// A warp's memory. Its chunk of the operand is scales [block][octet], then terms [block][term][token], for the real
// tokens only. The buffers follow.
template <typename Math>
struct NarrowMemory {
  using Buffer = WeightStage<kStripRows, kChunkBlocks>;
  static constexpr int kScaleBytes = kChunkBlocks * kOctet * sizeof(float);

  static constexpr int operand_bytes(const Matmul& job) {
    return kScaleBytes + kChunkBlocks * Math::kTerms * job.tokens * kGroupBytes;
  }
  static constexpr int warp_bytes(const Matmul& job) {
    return operand_bytes(job) + (Math::kCoded ? round_up(2 * Buffer(AnyRows{job.weight}).bytes(), kGroupBytes) : 0);
  }
};

// One warp's part of the walk over K.
template <typename Math, typename Rows>
struct NarrowWalk {
  static constexpr int kLinks = Math::kLinks;
  static constexpr int kTermsInChunk = kChunkBlocks * Math::kTerms;
  // Blocks whose tiles are in registers together.
  static constexpr int kHeld = kChunkBlocks / Math::kPlanes;
  using Weights = typename Math::Tiles[kHeld];
  using Memory = NarrowMemory<Math>;
  using Buffer = Memory::Buffer;
  static constexpr int kScaleBytes = Memory::kScaleBytes;
  // Each block of codes is copied by a quarter of the lanes.
  static constexpr int kBlockLanes = kWarp / kChunkBlocks;

  const Matmul& job;
  float4 (&baton)[kWarp];
  std::byte* chunk_memory;
  int lane = threadIdx.x % kWarp;
  int warp = threadIdx.x / kWarp;
  int warps = blockDim.x / kWarp;
  int chunks = ceil_div(job.weight.blocks, kChunkBlocks);
  // Where this lane copies codes from, in the first chunk.
  const std::byte* first_codes = job.weight.block(blockIdx.x, lane / kBlockLanes) + lane % kBlockLanes * 16;
  int to_header = static_cast<int>(job.weight.header(blockIdx.x, 0) + lane * 16 - first_codes);

  __device__ Buffer buffer(int slot) const { return {Rows(), chunk_memory + Memory::operand_bytes(job), slot}; }

  // Blocks past the end are zeros, which change no sum.
  __device__ void load_weights(int chunk, Weights& weights) const {
    const auto* first = reinterpret_cast<const uint4*>(job.weight.block(blockIdx.x, chunk * kChunkBlocks)) + lane;
#pragma unroll
    for (int i = 0; i < kChunkBlocks * kTilesPerBlock; ++i) {
      const int block = i / kTilesPerBlock;
      const int tile = i % kTilesPerBlock;
      weights[block][0][tile] = load_once(first + (block * kSlabStrips * kTilesPerBlock + tile) * kWarp,
                                          chunk * kChunkBlocks + block < job.weight.blocks);
    }
  }

  // Likewise.
  __device__ void copy_codes(int chunk, int slot) const {
    if (chunk < chunks) {
      const Buffer to = buffer(slot);
      const bool present = Rows::kHasWholeUnits || chunk * kChunkBlocks + lane / kBlockLanes < job.weight.blocks;
      const std::byte* from = first_codes + chunk * kSlabStrips * to.bytes();
      std::byte* place = to.block(0, lane / kBlockLanes) + lane % kBlockLanes * 16;
#pragma unroll
      for (int at = 0; at < Rows::block_bytes(); at += kBlockLanes * 16) {
        if (at + kBlockLanes * 16 <= Rows::block_bytes() || at + lane % kBlockLanes * 16 < Rows::block_bytes())
          copy_async(place + at, from + at, present);
      }
      if (lane * 16 < Rows::header_bytes()) copy_async(to.header(0) + lane * 16, from + to_header);
    }
    commit_copies();
  }

  __device__ void copy_operand(int chunk) const {
    constexpr int kPieces = kGroupBytes / 16;
    const auto group = [&](int block) {
      return job.weight.group_of(min(chunk * kChunkBlocks + block, job.weight.blocks - 1));
    };
#pragma unroll
    for (int term = lane / kPieces; term < kTermsInChunk; term += kWarp / kPieces) {
      const std::byte* from = job.x.term(group(term / Math::kTerms), term % Math::kTerms, 0) + lane % kPieces * 16;
      std::byte* to = chunk_memory + kScaleBytes + term * job.tokens * kGroupBytes + lane % kPieces * 16;
#pragma unroll 1
      for (int token = 0; token < job.tokens; ++token) copy_async(to + token * kGroupBytes, from + token * kGroupBytes);
    }
    if (Math::kScaled && lane < kScaleBytes / 16)
      copy_async(chunk_memory + lane * 16, job.x.scale(group(lane / 2), lane % 2 * 4));
  }

  // The tile's spare columns repeat the last token.
  __device__ uint4 two_inputs(int block, int link) const {
    const int token = min(lane % kOctet, job.tokens - 1);
    const int row = (block * Math::kTerms + Math::term_of(link)) * job.tokens + token;
    return load_matrices(chunk_memory + kScaleBytes + row * kGroupBytes +
                         OperandLayout::swizzled(token, link % kTilesPerBlock * 32 + lane / 8 * 16));
  }

  // Runs `extend` on the sums so far, once the previous chunk's warp has passed them on.
  template <typename Extend>
  __device__ void take_turn(int chunk, float (&sums)[4], Extend extend) const {
    float4 so_far{};
    if (chunk > 0) {
      sync_some(1 + warp, 2 * kWarp);
      so_far = baton[lane];
    }
    sums[0] = so_far.x, sums[1] = so_far.y, sums[2] = so_far.z, sums[3] = so_far.w;
    extend();
    if (chunk + 1 == chunks) return;
    baton[lane] = {sums[0], sums[1], sums[2], sums[3]};
    arrive_some(1 + (warp + 1 == warps ? 0 : warp + 1), 2 * kWarp);
  }

  // Copies are committed in the order: ..., this chunk's codes, its operand, the next chunk's codes.
  __device__ void multiply_chunk(int chunk, int slot, StripReader<Math>& reader, Weights& weights,
                                 float (&sums)[4]) const {
    const auto unpack = [&](int first) {
      if constexpr (Math::kCoded) reader.template read<kHeld>(Rows(), buffer(slot), 0, first, first, weights);
    };
    const auto request_next = [&] {
      if (chunk + warps >= chunks) return;
      if constexpr (!Math::kCoded) load_weights(chunk + warps, weights);
      sync_warp();
      copy_operand(chunk + warps);
      commit_copies();
      if constexpr (Math::kCoded) copy_codes(chunk + 2 * warps, slot);
    };
    if constexpr (Math::kCoded) {
      await_copies<2>();
      sync_warp();
      unpack(0);
    }
    await_copies<Math::kCoded ? 1 : 0>();
    sync_warp();
    if constexpr (Math::kScaled) {
      float fresh[kChunkBlocks][4] = {};
      float2 scales[kChunkBlocks];
#pragma unroll
      for (int first = 0; first < kChunkBlocks; first += kHeld) {
        if (first > 0) unpack(first);
#pragma unroll
        for (int i = 0; i < kLinks / 2 * kHeld; ++i) {
          const int link = i / kHeld * 2;
          const int block = first + i % kHeld;
          const uint4 two = two_inputs(block, link);
          mma<Half>(fresh[block], Math::tile_of(weights[i % kHeld], link), {two.x, two.y});
          mma<Half>(fresh[block], Math::tile_of(weights[i % kHeld], link + 1), {two.z, two.w});
          scales[block] = lane_scales(reinterpret_cast<const float*>(chunk_memory) + block * kOctet);
        }
      }
      request_next();
      take_turn(chunk, sums, [&] {
#pragma unroll
        for (int block = 0; block < kChunkBlocks; ++block) add_scaled(sums, fresh[block], scales[block]);
      });
    } else {
      uint4 inputs[kChunkBlocks * kLinks / 2];
#pragma unroll
      for (int i = 0; i < kChunkBlocks * kLinks; i += 2) inputs[i / 2] = two_inputs(i / kLinks, i % kLinks);
      take_turn(chunk, sums, [&] {
#pragma unroll
        for (int i = 0; i < kChunkBlocks * kLinks; i += 2) {
          mma<Bfloat>(sums, Math::tile_of(weights[i / kLinks], i % kLinks), {inputs[i / 2].x, inputs[i / 2].y});
          mma<Bfloat>(sums, Math::tile_of(weights[i / kLinks], i % kLinks + 1), {inputs[i / 2].z, inputs[i / 2].w});
        }
      });
      request_next();
    }
  }

  __device__ __forceinline__ void run(int early_blocks, float (&sums)[4]) const {
    StripReader<Math> reader;
    reader.start(job.weight, blockIdx.x, 0);
    Weights weights;
    if constexpr (Math::kCoded) {
      copy_codes(warp, 0);
      copy_codes(warp + warps, 1);
    } else {
      load_weights(warp, weights);
    }
    allow_next_kernel();
    const int requested = (Math::kCoded ? 2 : 1) * warps * kChunkBlocks;
    for (int block = requested + threadIdx.x; block < early_blocks; block += blockDim.x) {
      prefetch_range(job.weight.block(blockIdx.x, block), job.weight.block_bytes);
    }
    await_previous_kernel();
    copy_operand(warp);
    commit_copies();
    if constexpr (Math::kCoded) commit_copies();
#pragma unroll 1
    for (int chunk = warp, slot = 0; chunk < chunks; chunk += warps, slot ^= 1)
      multiply_chunk(chunk, slot, reader, weights, sums);
  }
};

// A strip yields an eighth of a group. If the group needs a scale, the last of its strips to finish encodes it.
template <typename Math>
__device__ void finish_gated(const Matmul& job, const StripResult<Math, 1>& result, int* counters) {
  const int lane = threadIdx.x % kWarp;
  constexpr int kGroupStrips = kGatedRows / kStripRows;
  constexpr int kOutputs = kStripRows / 2;
  if (job.gated.encoding == Encoding::kBfloat) {
    __shared__ float outputs[kOctet][kOutputs];
    result.template stage_gated<1>(0, outputs, 0, blockIdx.x * kStripRows);
    sync_warp();
    if (lane < job.tokens) job.gated.store(lane, blockIdx.x * kOutputs, outputs[lane]);
    return;
  }
  using Staging = float[kOctet][kStagingColumns<kGatedRows>];
  static_assert(sizeof(Staging) <= OperandLayout::kSpareBytesPerGroup);
  const int group = blockIdx.x / kGroupStrips;
  Staging& staging = reinterpret_cast<Staging*>(job.gated.spare())[group];
  result.template stage_gated<1>(0, staging, 0, group * kGatedRows);
  sync_warp();
  const bool is_last = shuffle(lane == 0 && arrives_last(counters + group, kGroupStrips), 0);
  sync_warp();
  if (is_last) flush_gated<kWarp, kGatedRows>(job, staging, round_up(job.tokens, 2), 0, job.tokens, group * kGatedRows);
}

template <typename Math>
__global__ void __launch_bounds__(kMaxNarrowWarps* kWarp, 2)
    narrow_matmul(const __grid_constant__ Matmul job, int early_blocks, int* counters) {
  __shared__ float4 baton[kWarp];
  extern __shared__ __align__(128) std::byte chunk_memories[];
  const int warp = threadIdx.x / kWarp;
  float sums[1][4];
  const StripResult<Math, 1> result(job, blockIdx.x, {0, 0, job.tokens}, sums);
  with_known_rows<Math>(job.weight, [&]<typename Rows>(Rows) {
    NarrowWalk<Math, Rows>{job, baton, chunk_memories + warp * NarrowMemory<Math>::warp_bytes(job)}.run(early_blocks,
                                                                                                        sums[0]);
  });
  if (warp != (job.weight.blocks - 1) / kChunkBlocks % (blockDim.x / kWarp)) return;
  if (job.ending == Ending::kGate) {
    finish_gated(job, result, counters);
  } else {
    result.store();
  }
}

template <typename Math>
void multiply_narrow(const Device& device, const Matmul& job) {
  const int strips = job.ending == Ending::kGate ? job.gated.groups * kGatedRows / kStripRows : job.weight.strips;
  const int chunks = ceil_div(job.weight.blocks, kChunkBlocks);
  // Few strips need more warps each, to have enough loads in flight.
  const bool few_strips = strips <= 2 * device.multiprocessors;
  // With coded weights the passing of sums is the limit, so many strips are better off with few warps each.
  constexpr int kResidentWarps = 2 * kMaxNarrowWarps;
  const int for_many = Math::kCoded ? std::clamp(kResidentWarps * device.multiprocessors / strips, 2, 5) : 5;
  const int wanted = few_strips ? kMaxNarrowWarps : for_many;
  const size_t warp_bytes = NarrowMemory<Math>::warp_bytes(job);
  constexpr size_t kStaticSharedBytes = 1024;
  const int warps =
      std::min({wanted, chunks, static_cast<int>((device.max_shared_bytes - kStaticSharedBytes) / warp_bytes)});
  // Long ones also ask L2 for more before they wait. Short ones follow a mixer, whose loads this would only delay.
  constexpr int kEarlyBytes = 26 << 20;
  const int early_blocks =
      few_strips && chunks > 2 * warps ? std::min(job.weight.blocks, kEarlyBytes / job.weight.block_bytes / strips) : 0;
  launch(device, narrow_matmul<Math>, {dim3(strips), warps * kWarp, warps * warp_bytes}, job, early_blocks,
         device.counters);
}

}  // namespace isobit::gpu
