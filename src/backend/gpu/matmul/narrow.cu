// The matmul for up to eight tokens, where all that counts is to keep memory busy. Each strip gets a small block of
// threads, so the card stays evenly loaded to the end and the next kernel moves in as this one drains.
//
// The warps take chunks of K in turn and load their weights straight into registers. The one walk over K that the
// other kernels make is kept by passing the sums from warp to warp.
#include <algorithm>
#include <array>

#include "backend/gpu/matmul/matmul.cuh"

namespace isobit::gpu {
namespace {

constexpr int kChunkBlocks = 4;
constexpr int kMaxWarps = 8;

template <Encoding kEncoding>
struct NarrowMatmul {
  using Math = Arithmetic<kEncoding>;
  static constexpr int kLinks = Math::kTerms * kTilesPerBlock;
  static constexpr int kTermsInChunk = kChunkBlocks * Math::kTerms;
  using Weights = uint4[kChunkBlocks][kTilesPerBlock];
  using Sums = float[1][4];

  // A warp's chunk of the operand: scales [block][octet], then terms [block][term][token], for the real tokens only.
  static constexpr int kScaleBytes = kChunkBlocks * kOctet * sizeof(float);
  static constexpr int warp_bytes(int tokens) { return kScaleBytes + kTermsInChunk * tokens * kGroupBytes; }

  const Matmul& job;
  float4 (&baton)[kWarp];
  std::byte* chunk_memory;
  int lane = threadIdx.x % kWarp;
  int warp = threadIdx.x / kWarp;
  int warps = blockDim.x / kWarp;
  int chunks = ceil_div(job.weight.blocks, kChunkBlocks);

  // Blocks past the end are zeros, which change no sum.
  __device__ void load_weights(int chunk, Weights& weights) const {
    const auto* first = reinterpret_cast<const uint4*>(job.weight.block(blockIdx.x, chunk * kChunkBlocks)) + lane;
#pragma unroll
    for (int i = 0; i < kChunkBlocks * kTilesPerBlock; ++i) {
      const int block = i / kTilesPerBlock;
      const int tile = i % kTilesPerBlock;
      weights[block][tile] = load_once(first + (block * kSlabStrips * kTilesPerBlock + tile) * kWarp,
                                       chunk * kChunkBlocks + block < job.weight.blocks);
    }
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
    commit_copies();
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

  __device__ void multiply_chunk(int chunk, Weights& weights, float (&sums)[4]) const {
    const auto request_next = [&] {
      if (chunk + warps >= chunks) return;
      load_weights(chunk + warps, weights);
      sync_warp();
      copy_operand(chunk + warps);
    };
    await_copies<0>();
    sync_warp();
    if constexpr (Math::kScaled) {
      float fresh[kChunkBlocks][4] = {};
      float2 scales[kChunkBlocks];
#pragma unroll
      for (int link = 0; link < kLinks; link += 2) {
#pragma unroll
        for (int block = 0; block < kChunkBlocks; ++block) {
          const uint4 two = two_inputs(block, link);
          mma<Half>(fresh[block], weights[block][link % kTilesPerBlock], {two.x, two.y});
          mma<Half>(fresh[block], weights[block][link % kTilesPerBlock + 1], {two.z, two.w});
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
          mma<Bfloat>(sums, weights[i / kLinks][i % kLinks], {inputs[i / 2].x, inputs[i / 2].y});
          mma<Bfloat>(sums, weights[i / kLinks][i % kLinks + 1], {inputs[i / 2].z, inputs[i / 2].w});
        }
      });
      request_next();
    }
  }

  // A strip yields an eighth of a group. If the group needs a scale, the last of its strips to finish encodes it.
  __device__ void finish_gated(const StripResult<kEncoding, 1>& result, int* counters) const {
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
    if (is_last) flush_gated<kWarp, kGatedRows>(job, staging, round_up(job.tokens, 2), 0, group * kGatedRows);
  }

  __device__ void run(int early_blocks, int* counters) const {
    Sums sums;
    const StripResult<kEncoding, 1> result(job, blockIdx.x, 0, sums);
    Weights weights;
    load_weights(warp, weights);
    allow_next_kernel();
    for (int block = warps * kChunkBlocks + threadIdx.x; block < early_blocks; block += blockDim.x) {
      prefetch_range(job.weight.block(blockIdx.x, block), kBlockBytes);
    }
    await_previous_kernel();
    copy_operand(warp);
    for (int chunk = warp; chunk < chunks; chunk += warps) {
      multiply_chunk(chunk, weights, sums[0]);
    }
    if (warp != (chunks - 1) % warps) return;
    if (job.ending == Ending::kGate) {
      finish_gated(result, counters);
    } else {
      result.store();
    }
  }
};

template <Encoding kEncoding>
__global__ void __launch_bounds__(kMaxWarps* kWarp, 2)
    narrow_matmul(const __grid_constant__ Matmul job, int early_blocks, int* counters) {
  using Kernel = NarrowMatmul<kEncoding>;
  __shared__ float4 baton[kWarp];
  extern __shared__ __align__(128) std::byte chunk_memories[];
  Kernel{job, baton, chunk_memories + threadIdx.x / kWarp * Kernel::warp_bytes(job.tokens)}.run(early_blocks, counters);
}

template <Encoding kEncoding>
void launch_narrow(const Device& device, const Matmul& job) {
  const int strips = job.ending == Ending::kGate ? job.gated.groups * kGatedRows / kStripRows : job.weight.strips;
  const int chunks = ceil_div(job.weight.blocks, kChunkBlocks);
  // Few strips need more warps each, to have enough loads in flight.
  const bool few_strips = strips <= 2 * device.multiprocessors;
  const int warps = std::min(few_strips ? kMaxWarps : 5, chunks);
  // Long ones also ask L2 for more before they wait. Short ones follow a mixer, whose loads this would only delay.
  constexpr int kEarlyBytes = 26 << 20;
  const int early_blocks =
      few_strips && chunks > 2 * warps ? std::min(job.weight.blocks, kEarlyBytes / kBlockBytes / strips) : 0;
  const size_t shared_bytes = warps * NarrowMatmul<kEncoding>::warp_bytes(job.tokens);
  launch(device, narrow_matmul<kEncoding>, {dim3(strips), warps * kWarp, shared_bytes}, job, early_blocks,
         device.counters);
}

}  // namespace

bool is_narrow(const Matmul& job) { return job.tokens <= kOctet && job.gated.groups <= kCounters; }

void multiply_narrow(const Device& device, const Matmul& job) {
  constexpr std::array kLaunches = {launch_narrow<Encoding::kBfloat>, launch_narrow<Encoding::kHalf>,
                                    launch_narrow<Encoding::kTwoHalves>};
  kLaunches[static_cast<int>(job.x.encoding)](device, job);
}

}  // namespace isobit::gpu
