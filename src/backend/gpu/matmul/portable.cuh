// The matmul for more than eight tokens on any GPU: a pipeline of asynchronous copies that feeds warp-wide tensor-core
// instructions.
#pragma once

#include <algorithm>

#include "backend/gpu/matmul/result.cuh"
#include "backend/gpu/matmul/stage.cuh"

namespace isobit::gpu {

struct PortableTile {
  int row_warps;
  int token_warps;
  int strips;  // in a warp
  int octets;  // in a warp
  int blocks;  // in a stage
  int stages;
  // Warps that only copy. With few tokens a warp's walk over K is the critical path, so it must do nothing else.
  int copy_warps;

  constexpr int rows() const { return row_warps * strips * kStripRows; }
  constexpr int tokens() const { return token_warps * octets * kOctet; }
  constexpr int math_threads() const { return row_warps * token_warps * kWarp; }
  constexpr int threads() const { return math_threads() + copy_warps * kWarp; }
};

template <typename Math, PortableTile kTile>
struct PortableMatmul {
  static constexpr int kRows = kTile.rows();
  static constexpr int kTokens = kTile.tokens();
  static constexpr int kBlocks = kTile.blocks;
  static constexpr int kStages = kTile.stages;
  static constexpr int kStrips = kTile.strips;
  static constexpr int kOctets = kTile.octets;
  static constexpr int kTokenWarps = kTile.token_warps;
  static constexpr int kThreads = kTile.threads();
  static constexpr int kMathThreads = kTile.math_threads();
  static constexpr int kCopyThreads = kThreads > kMathThreads ? kThreads - kMathThreads : kThreads;
  using Stage = OperandStage<Math, kTokens, kBlocks>;
  using Weights = WeightStage<kRows, kBlocks>;
  using Readers = StripReader<Math>[kStrips];
  using Sums = float[kStrips][kOctets][4];

  // The stages of weights follow the pipeline.
  union Shared {
    struct {
      Stage stages[kStages];
      float scales[kStages][kBlocks][kTokens];
    } pipeline;
    float staging[kTokens][kStagingColumns<kRows>];
  };

  const Matmul& job;
  Shared& shared;
  TokenTile tokens = job.token_tile(blockIdx.x, kTokens);
  int first_strip = blockIdx.y * (kRows / kStripRows);
  int copier = threadIdx.x - (kThreads - kCopyThreads);
  int lane = threadIdx.x % kWarp;
  int warp_strip = threadIdx.x / kWarp / kTokenWarps * kStrips;
  int warp_token = threadIdx.x / kWarp % kTokenWarps * kOctets * kOctet;

  static size_t shared_bytes(const WeightLayout& weight) {
    return std::max(sizeof(Shared), sizeof(Shared::pipeline) + kStages * Weights(AnyRows{weight}).bytes());
  }

  __device__ Weights weights(int step) const {
    return {general_rows<Math>(job.weight), reinterpret_cast<std::byte*>(&shared.pipeline + 1), step % kStages};
  }

  template <int kPieces, typename Copy>
  __device__ void share_out(Copy copy) const {
#pragma unroll
    for (int first = 0; first < kPieces; first += kCopyThreads) {
      const unsigned piece = first + copier;
      if (kPieces % kCopyThreads == 0 || piece < kPieces) copy(piece);
    }
  }

  __device__ void copy_weights(int step) const {
    static_assert(!Math::kCoded || Weights::kRunStrips == kSlabStrips, "headers adjoin only a whole slab's blocks");
    const Weights stage = weights(step);
#pragma unroll
    for (int i = 0; i < Weights::kRuns * kBlocks; ++i) {
      const int strip = i / kBlocks * kSlabStrips;
      const int block = step * kBlocks + i % kBlocks;
      if (block >= job.weight.blocks) continue;
      const int lead = stage.lead_bytes(block);
      std::byte* to = stage.block(strip, i % kBlocks) - lead;
      const std::byte* from = job.weight.block(first_strip + strip, block, tokens.expert) - lead;
      for (int at = copier * 16; at < lead + Weights::kRunStrips * stage.block_bytes; at += kCopyThreads * 16)
        copy_async(to + at, from + at);
    }
    if ((step + 1) * kBlocks > job.handover_block) allow_next_kernel();
  }

  __device__ void copy_operand(int step) const {
    constexpr int kPerToken = kGroupBytes / 16;
    constexpr int kPerTerm = kTokens * kPerToken;
    const int first_token = tokens.first;
    const int count = tokens.end - first_token;
    auto* to = &shared.pipeline.stages[step % kStages].terms[0][0][0][0];
    share_out<kBlocks * Math::kTerms * kPerTerm>([&](unsigned piece) {
      const int block = step * kBlocks + piece / kPerTerm / Math::kTerms;
      if (block >= job.weight.blocks || piece % kPerTerm / kPerToken >= count) return;
      const std::byte* term = job.x.term(job.weight.group_of(block), piece / kPerTerm % Math::kTerms, first_token);
      copy_async(to + piece * 16, term + piece % kPerTerm * 16);
    });
    if constexpr (Math::kScaled) {
      share_out<kBlocks * kTokens / 4>([&](unsigned piece) {
        const int index = piece * 4 / kTokens;
        const int token = piece * 4 % kTokens;
        if (step * kBlocks + index >= job.weight.blocks || token >= count) return;
        copy_async(&shared.pipeline.scales[step % kStages][index][token],
                   job.x.scale(job.weight.group_of(step * kBlocks + index), first_token + token));
      });
    }
  }

  // The blocks' scaled chains do not depend on each other, so they take turns and hide each other's latency.
  template <int kCount>
  __device__ void multiply_blocks(int step, int first, Readers& readers, Sums& sums) const {
    const int slot = step % kStages;
    const Stage& stage = shared.pipeline.stages[slot];
    typename Math::Tiles a[kStrips][kCount];
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      readers[strip].template read<kCount>(general_rows<Math>(job.weight), weights(step), warp_strip + strip, first,
                                           step * kBlocks + first, a[strip]);
    }
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
      const int token = warp_token + octet * kOctet;
      constexpr int kLinks = Math::kLinks;
      uint2 b[kCount][kLinks];
#pragma unroll
      for (int i = 0; i < kCount * kLinks; i += 2) {
        const std::byte* row = stage.terms[first + i / kLinks][Math::term_of(i % kLinks)][token + lane % 8];
        const uint4 two = load_matrices(row + OperandLayout::swizzled(lane, i % kTilesPerBlock * 32 + lane / 8 * 16));
        b[i / kLinks][i % kLinks] = {two.x, two.y};
        b[i / kLinks][i % kLinks + 1] = {two.z, two.w};
      }
      float fresh[kCount][kStrips][4] = {};
#pragma unroll
      for (int i = 0; i < kCount * kLinks; ++i) {
        const int block = Math::kScaled ? i % kCount : i / kLinks;
        const int link = Math::kScaled ? i / kCount : i % kLinks;
#pragma unroll
        for (int strip = 0; strip < kStrips; ++strip) {
          mma<typename Math::Element>(Math::kScaled ? fresh[block][strip] : sums[strip][octet],
                                      Math::tile_of(a[strip][block], link), b[block][link]);
        }
      }
#pragma unroll
      for (int i = 0; Math::kScaled && i < kCount * kStrips; ++i) {
        add_scaled(sums[i % kStrips][octet], fresh[i / kStrips][i % kStrips],
                   lane_scales(&shared.pipeline.scales[slot][first + i / kStrips][token]));
      }
    }
  }

  __device__ void run() const {
    const bool copies = copier >= 0;
    const bool multiplies = threadIdx.x < kMathThreads;

    // Weights need nothing from the previous kernel, so memory stays busy while it ends.
    for (int step = 0; copies && step < kStages - 1; ++step) copy_weights(step);
    await_previous_kernel();
    for (int step = 0; copies && step < kStages - 1; ++step) {
      copy_operand(step);
      commit_copies();
    }

    Readers readers;
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip)
      readers[strip].start(job.weight, first_strip + warp_strip + strip, tokens.expert);
    Sums sums = {};
#pragma unroll 1
    for (int step = 0; step * kBlocks < job.weight.blocks; ++step) {
      await_copies<kStages - 2>();
      __syncthreads();
      if (copies) {
        copy_weights(step + kStages - 1);
        copy_operand(step + kStages - 1);
        commit_copies();
      }
      if (!multiplies) continue;
      const int left = job.weight.blocks - step * kBlocks;
      if (kBlocks == 1 || left >= kBlocks) {
        multiply_blocks<kBlocks>(step, 0, readers, sums);
      } else {
#pragma unroll 1
        for (int block = 0; block < left; ++block) multiply_blocks<1>(step, block, readers, sums);
      }
    }
    if (multiplies) finish(sums);
  }

  __device__ void finish(const Sums& sums) const {
    const auto result = [&](int strip) {
      return StripResult<Math, kOctets>(job, first_strip + warp_strip + strip,
                                        {tokens.expert, tokens.first + warp_token, tokens.end}, sums[strip]);
    };
    if (job.ending != Ending::kGate) {
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) result(strip).store();
    } else if constexpr (kRows % kGatedRows == 0) {
      const int first_row = first_strip * kStripRows;
      sync_some(1, kMathThreads);
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) {
        result(strip).template stage_gated<kOctets>(0, shared.staging, warp_token, first_row);
      }
      sync_some(1, kMathThreads);
      flush_gated<kMathThreads, kRows>(job, shared.staging, kTokens, tokens.first, tokens.end, first_row);
    }
  }
};

template <typename Kernel>
__global__ void __launch_bounds__(Kernel::kThreads) portable_matmul(const __grid_constant__ Matmul job) {
  extern __shared__ __align__(1024) std::byte shared_memory[];
  if (blockIdx.x >= job.token_tiles(Kernel::kTokens)) {
    await_previous_kernel();
    return;
  }
  Kernel{job, *reinterpret_cast<typename Kernel::Shared*>(shared_memory)}.run();
}

template <typename Kernel>
void launch_portable(const Device& device, const Matmul& job) {
  const dim3 tiles(job.most_token_tiles(Kernel::kTokens), ceil_div(job.weight.strips * kStripRows, Kernel::kRows));
  launch(device, portable_matmul<Kernel>, {tiles, Kernel::kThreads, Kernel::shared_bytes(job.weight)}, job);
}

template <typename Math, PortableTile... kTiles>
std::vector<MatmulKernel> portable_kernels_of() {
  return {MatmulKernel{kTiles.rows(), kTiles.tokens(), 1, 1, false, PortableMatmul<Math, kTiles>::shared_bytes,
                       launch_portable<PortableMatmul<Math, kTiles>>}...};
}

template <typename Math>
std::vector<MatmulKernel> portable_kernels() {
  using T = PortableTile;
  if constexpr (Math::kCoded) {
    // No two warps unpack the same strip.
    return portable_kernels_of<Math, T{4, 1, 1, 2, 1, 4, 0}, T{8, 1, 1, 2, 1, 3, 0},
                               T{8, 1, 1, 16 / Math::kTerms, 1, 3, 0}>();
  } else {
    return portable_kernels_of<Math, T{2, 2, 1, 1, 4, 3, 4}, T{4, 2, 2, 2, 1, 4, 4}, T{4, 2, 2, 4, 1, 3, 0}>();
  }
}

}  // namespace isobit::gpu
