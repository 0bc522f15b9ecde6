// The matmul for Hopper: persistent blocks, in which two warps issue bulk copies and warpgroups multiply. It gives
// the bits of the portable kernel.
#pragma once

#include <algorithm>

#include "backend/gpu/hopper/wgmma.cuh"
#include "backend/gpu/matmul/matmul.cuh"

namespace isobit::gpu {

struct HopperTile {
  int warpgroups;
  int slabs;  // of 64 rows, in a warpgroup
  int tokens;
  int blocks;  // in a stage; must divide the weight's
  int stages;
  int cluster;    // blocks of threads that take neighbouring rows and share each copy of the operand
  int residents;  // blocks of threads on a multiprocessor

  constexpr int rows() const { return warpgroups * slabs * 64; }
};

template <Encoding kEncoding, HopperTile kTile>
struct HopperMatmul {
  using Math = Arithmetic<kEncoding>;
  static constexpr int kRows = kTile.rows();
  static constexpr int kStrips = kRows / kStripRows;
  static constexpr int kSlabs = kTile.slabs;
  static constexpr int kTokens = kTile.tokens;
  static constexpr int kOctets = kTokens / kOctet;
  static constexpr int kBlocks = kTile.blocks;
  static constexpr int kStages = kTile.stages;
  static constexpr int kCluster = kTile.cluster;
  static constexpr int kResidents = kTile.residents;
  static constexpr int kMathThreads = kTile.warpgroups * kWarpgroup;
  // The copy warps come as a whole warpgroup when they must hand over their registers.
  static constexpr bool kMovesRegisters = kResidents == 1 && kTile.warpgroups == 2;
  static constexpr int kThreads = kMathThreads + (kMovesRegisters ? kWarpgroup : 2 * kWarp);
  static constexpr int kStagedTokens = std::min(kTokens, kRows > kGatedRows || kResidents > 1 ? 32 : 64);
  using Stage = MatmulStage<kEncoding, kRows, kTokens, kBlocks>;
  using Sums = float[kSlabs][kOctets][4];

  struct Shared {
    Stage stages[kStages];
    float scales[kStages][kBlocks][Math::kScaled ? kTokens : 4];
    float staging[kStagedTokens][kStagingColumns<kRows>];
    Barrier filled[kStages];
    Barrier drained[kStages];
  };

  // A role's place in the ring of stages.
  struct Cursor {
    int slot = 0;
    int parity = 0;

    __device__ void advance() {
      if (++slot == kStages) slot = 0, parity ^= 1;
    }
  };

  const Matmul& job;
  Shared& shared;
  int lane = threadIdx.x % kWarp;
  int warp = shuffle(threadIdx.x / kWarp, 0);
  int rank = blockIdx.x % kCluster;

  static constexpr int cluster_tiles(const Matmul& job) {
    return ceil_div(job.tokens, kTokens) * ceil_div(job.weight.strips, kStrips * kCluster);
  }

  // Tokens vary fastest, so that weights leave memory once and the operand stays in L2.
  template <typename Visit>
  __device__ void for_each_tile(Visit visit) const {
    const int token_tiles = ceil_div(job.tokens, kTokens);
    for (int tile = blockIdx.x / kCluster; tile < cluster_tiles(job); tile += gridDim.x / kCluster) {
      visit((tile / token_tiles * kCluster + rank) * kStrips, tile % token_tiles * kTokens);
    }
  }

  template <typename Fill>
  __device__ void fill_stages(Fill fill) const {
    Cursor at;
    for_each_tile([&](int first_strip, int first_token) {
      for (int block = 0; block < job.weight.blocks; block += kBlocks, at.advance()) {
        shared.drained[at.slot].wait(at.parity ^ 1);
        fill(at.slot, first_strip, first_token, block);
      }
    });
  }

  __device__ void copy_weights() const {
    fill_stages([&](int slot, int first_strip, int /*first_token*/, int block) {
      if (lane == 0) shared.filled[slot].arrive_expecting(sizeof(Stage::weights));
      if (lane < kStrips) {
        copy_bulk(shared.stages[slot].weights[lane], job.weight.block(first_strip + lane, block), kBlocks * kBlockBytes,
                  shared.filled[slot]);
      }
      sync_warp();
    });
  }

  __device__ void copy_operand() const {
    constexpr int kScaleBytes = Math::kScaled ? sizeof(float) : 0;
    fill_stages([&](int slot, int /*first_strip*/, int first_token, int block) {
      Barrier& filled = shared.filled[slot];
      const int tokens = min(kTokens, job.x.padded_rows - first_token);
      if (lane == 0) filled.arrive_expecting(kBlocks * tokens * (Math::kTerms * kGroupBytes + kScaleBytes));
      if (lane < kBlocks * Math::kTerms) {
        const int index = lane / Math::kTerms;
        const int term = lane % Math::kTerms;
        const int group = job.weight.group_of(block + index);
        const int share = tokens / kCluster;
        copy_bulk<kCluster>(shared.stages[slot].terms[index][term][rank * share],
                            job.x.term(group, term, first_token + rank * share), share * kGroupBytes, filled);
        if (Math::kScaled && term == 0) {
          copy_bulk(shared.scales[slot][index], job.x.scale(group, first_token), tokens * kScaleBytes, filled);
        }
      }
      sync_warp();
    });
  }

  __device__ int strip_of(int slab) const { return (warp / 4 * kSlabs + slab) * 4 + warp % 4; }

  // While one warpgroup loads weights or scales its results, the other keeps the tensor cores busy.
  __device__ void multiply_stage(int slot, Sums& sums) const {
    const Stage& stage = shared.stages[slot];
    uint4 a[kBlocks][kSlabs][kTilesPerBlock];
#pragma unroll
    for (int i = 0; i < kBlocks * kSlabs; ++i) {
#pragma unroll
      for (int tile = 0; tile < kTilesPerBlock; ++tile) {
        a[i / kSlabs][i % kSlabs][tile] = stage.weights[strip_of(i % kSlabs)][i / kSlabs][tile][lane];
      }
    }
    float fresh[kBlocks][kSlabs][kOctets][4];
    if constexpr (!Math::kScaled) pin_registers(sums);
    cute::warpgroup_arrive();
    const uint64_t terms = swizzled_rows(stage.terms);
#pragma unroll
    for (int i = 0; i < kBlocks * kSlabs; ++i) {
      const int block = i / kSlabs;
      const int slab = i % kSlabs;
#pragma unroll
      for (int link = 0; link < Math::kTerms * kTilesPerBlock; ++link) {
        const int term = Math::kTerms - 1 - link / kTilesPerBlock;
        const int tile = link % kTilesPerBlock;
        const int offset = (block * Math::kTerms + term) * kTokens * kGroupBytes + tile * 32;
        wgmma<typename Math::Element>(Math::kScaled ? fresh[block][slab] : sums[slab], a[block][slab][tile],
                                      terms + offset / 16, !Math::kScaled || link > 0);
      }
    }
    cute::warpgroup_commit_batch();
    cute::warpgroup_wait<0>();
    if constexpr (Math::kScaled) {
      pin_registers(fresh);
#pragma unroll
      for (int i = 0; i < kBlocks * kSlabs; ++i) {
#pragma unroll
        for (int octet = 0; octet < kOctets; ++octet) {
          add_scaled(sums[i % kSlabs][octet], fresh[i / kSlabs][i % kSlabs][octet],
                     &shared.scales[slot][i / kSlabs][octet * kOctet]);
        }
      }
    } else {
      pin_registers(sums);
    }
  }

  __device__ void finish(const Sums& sums, int first_strip, int first_token) const {
    const auto result = [&](int slab) {
      return StripResult<kEncoding, kOctets>(job, first_strip + strip_of(slab), first_token, sums[slab]);
    };
    if (job.ending != Ending::kGate) {
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) result(slab).store();
    } else if constexpr (kRows % kGatedRows == 0) {
      const int first_row = first_strip * kStripRows;
#pragma unroll
      for (int token = 0; token < kTokens; token += kStagedTokens) {
        sync_some(1, kMathThreads);
#pragma unroll
        for (int slab = 0; slab < kSlabs; ++slab) {
          result(slab).template stage_gated<kStagedTokens / kOctet>(token / kOctet, shared.staging, 0, first_row);
        }
        sync_some(1, kMathThreads);
        flush_gated<kMathThreads, kRows>(job, shared.staging, min(kStagedTokens, kTokens - token), first_token + token,
                                         first_row);
      }
    }
  }

  __device__ void multiply() const {
    Cursor at;
    for_each_tile([&](int first_strip, int first_token) {
      Sums sums = {};
      for (int block = 0; block < job.weight.blocks; block += kBlocks, at.advance()) {
        shared.filled[at.slot].wait(at.parity);
        multiply_stage(at.slot, sums);
        sync_warp();
        if constexpr (kCluster > 1) {
          if (lane < kCluster) shared.drained[at.slot].arrive_in(lane);
        } else {
          if (lane == 0) shared.drained[at.slot].arrive();
        }
      }
      finish(sums, first_strip, first_token);
    });
  }

  __device__ void run() const {
    constexpr int kMathWarps = kMathThreads / kWarp;
    allow_next_kernel();
    if (threadIdx.x < kStages) {
      shared.filled[threadIdx.x].init(2);
      shared.drained[threadIdx.x].init(kMathWarps * kCluster);
    }
    publish_barriers<kCluster>();

    if (warp < kMathWarps) {
      if constexpr (kMovesRegisters) claim_registers<232>();
      await_previous_kernel();
      multiply();
    } else {
      if constexpr (kMovesRegisters) give_up_registers<40>();
      // Weights need nothing from the previous kernel.
      if (warp == kMathWarps) copy_weights();
      await_previous_kernel();
      if (warp == kMathWarps + 1) copy_operand();
    }
    // A block must outlive its neighbour's arrivals at its barriers.
    if constexpr (kCluster > 1) sync_cluster();
  }
};

template <typename Kernel>
__global__ void __launch_bounds__(Kernel::kThreads, Kernel::kResidents) hopper_matmul(const __grid_constant__ Matmul job) {
#if ISOBIT_HOPPER_PASS
  extern __shared__ __align__(1024) std::byte shared_memory[];
  Kernel{job, *reinterpret_cast<typename Kernel::Shared*>(shared_memory)}.run();
#endif
}

template <typename Kernel>
void launch_hopper(const Device& device, const Matmul& job) {
  const int clusters = std::min(Kernel::cluster_tiles(job), device.multiprocessors * Kernel::kResidents / Kernel::kCluster);
  launch(device, hopper_matmul<Kernel>,
         {dim3(clusters * Kernel::kCluster), Kernel::kThreads, sizeof(typename Kernel::Shared), Kernel::kCluster}, job);
}

template <Encoding kEncoding, HopperTile... kTiles>
std::vector<MatmulKernel> hopper_kernels_of() {
  return {MatmulKernel{kTiles.rows(), kTiles.tokens, kTiles.blocks, sizeof(typename HopperMatmul<kEncoding, kTiles>::Shared),
                       true, launch_hopper<HopperMatmul<kEncoding, kTiles>>}...};
}

template <Encoding kEncoding>
std::vector<MatmulKernel> hopper_kernels() {
  using T = HopperTile;
  if constexpr (kEncoding == Encoding::kBfloat) {
    return hopper_kernels_of<kEncoding, T{2, 1, 8, 1, 6, 1, 2}, T{2, 1, 32, 1, 5, 1, 2}, T{2, 1, 64, 1, 4, 1, 2}, T{2, 1, 128, 1, 3, 1, 2},
      T{1, 1, 16, 4, 4, 1, 1}, T{1, 1, 32, 4, 4, 1, 1}, T{1, 1, 64, 4, 3, 1, 1}, T{2, 1, 64, 2, 4, 1, 1}, T{2, 1, 128, 1, 6, 2, 1},
      T{2, 1, 256, 1, 4, 1, 1}, T{2, 1, 256, 1, 4, 2, 1}, T{2, 2, 160, 1, 4, 2, 1}, T{2, 2, 128, 1, 4, 1, 1}, T{2, 1, 160, 1, 5, 2, 1}>();
  } else {
    return hopper_kernels_of<kEncoding, T{2, 1, 8, 1, 6, 1, 2}, T{2, 1, 32, 1, 4, 1, 2}, T{2, 1, 64, 1, 3, 1, 2},
      T{1, 1, 16, 4, 4, 1, 1}, T{1, 1, 32, 4, 3, 1, 1}, T{1, 1, 64, 2, 4, 1, 1}, T{2, 1, 64, 1, 6, 2, 1},
      T{2, 1, 128, 1, 4, 1, 1}, T{2, 1, 128, 1, 4, 2, 1}, T{2, 1, 160, 1, 3, 2, 1}, T{2, 2, 80, 1, 4, 2, 1}>();
  }
}

}  // namespace isobit::gpu
