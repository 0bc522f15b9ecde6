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

  static constexpr int tiles(const Matmul& job) {
    return ceil_div(job.tokens, kTokens) * ceil_div(job.weight.strips, kStrips);
  }

  struct Tile {
    int first_strip;
    int first_token;
    bool is_last;  // for this block of threads
  };

  // Tokens vary fastest, so that weights leave memory once and the operand stays in L2.
  __device__ Tile tile_at(int index) const {
    const int token_tiles = ceil_div(job.tokens, kTokens);
    return {index / token_tiles * kStrips, index % token_tiles * kTokens, index + gridDim.x >= tiles(job)};
  }

  template <typename Fill>
  __device__ void fill_stages(Fill fill) const {
    Cursor at;
    for (int index = blockIdx.x; index < tiles(job); index += gridDim.x) {
      const Tile tile = tile_at(index);
      for (int block = 0; block < job.weight.blocks; block += kBlocks, at.advance()) {
        shared.drained[at.slot].wait(at.parity ^ 1);
        fill(at.slot, tile, block);
      }
    }
  }

  __device__ void copy_weights() const {
    fill_stages([&](int slot, const Tile& tile, int block) {
      Stage& stage = shared.stages[slot];
      shared.filled[slot].arrive_expecting(sizeof(stage.weights));
#pragma unroll
      for (int slab = 0; slab < kStrips / kSlabStrips; ++slab) {
        copy_bulk(stage.weights[slab], job.weight.block(tile.first_strip + slab * kSlabStrips, block),
                  sizeof(stage.weights[slab]), shared.filled[slot]);
      }
      if (tile.is_last && block + kBlocks > job.handover_block) allow_next_kernel();
    });
  }

  __device__ void copy_operand() const {
    constexpr int kScaleBytes = Math::kScaled ? sizeof(float) : 0;
    // A batch that is exactly one tile lies in memory as it does in a stage.
    const bool contiguous = job.x.padded_rows == kTokens && job.weight.planes == 1;
    fill_stages([&](int slot, const Tile& tile, int block) {
      const int tokens = min(kTokens, job.x.padded_rows - tile.first_token);
      Barrier& filled = shared.filled[slot];
      filled.arrive_expecting(kBlocks * tokens * (Math::kTerms * kGroupBytes + kScaleBytes));
      if (contiguous) {
        copy_bulk(shared.stages[slot].terms, job.x.term(block, 0, 0), sizeof(Stage::terms), filled);
        if (Math::kScaled) copy_bulk(shared.scales[slot], job.x.scale(block, 0), sizeof(shared.scales[slot]), filled);
        return;
      }
#pragma unroll
      for (int i = 0; i < kBlocks; ++i) {
        const int group = job.weight.group_of(block + i);
#pragma unroll
        for (int term = 0; term < Math::kTerms; ++term) {
          copy_bulk(shared.stages[slot].terms[i][term], job.x.term(group, term, tile.first_token), tokens * kGroupBytes,
                    filled);
        }
        if (Math::kScaled)
          copy_bulk(shared.scales[slot][i], job.x.scale(group, tile.first_token), tokens * kScaleBytes, filled);
      }
    });
  }

  __device__ int strip_of(int slab) const { return (warp / 4 * kSlabs + slab) * 4 + warp % 4; }

  // While one warpgroup loads weights or scales its results, the other keeps the tensor cores busy.
  __device__ void multiply_stage(int slot, Sums& sums) const {
    const Stage& stage = shared.stages[slot];
    uint4 a[kBlocks][kSlabs][kTilesPerBlock];
#pragma unroll
    for (int i = 0; i < kBlocks * kSlabs; ++i)
      stage.load_weights(strip_of(i % kSlabs), i / kSlabs, a[i / kSlabs][i % kSlabs]);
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
        const int term = Math::term_of(link);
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
                     lane_scales(&shared.scales[slot][i / kSlabs][octet * kOctet]));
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
    for (int index = blockIdx.x; index < tiles(job); index += gridDim.x) {
      Sums sums = {};
      for (int block = 0; block < job.weight.blocks; block += kBlocks, at.advance()) {
        shared.filled[at.slot].wait(at.parity);
        multiply_stage(at.slot, sums);
        release_to_copies(shared.drained[at.slot]);
      }
      finish(sums, tile_at(index).first_strip, tile_at(index).first_token);
    }
  }

  __device__ void run() const {
    constexpr int kMathWarps = kMathThreads / kWarp;
    if (threadIdx.x < kStages) {
      shared.filled[threadIdx.x].init(2);
      shared.drained[threadIdx.x].init(kMathWarps);
    }
    publish_barriers();

    if (warp < kMathWarps) {
      if constexpr (kMovesRegisters) claim_registers<232>();
      await_previous_kernel();
      multiply();
    } else {
      if constexpr (kMovesRegisters) give_up_registers<40>();
      // Weights need nothing from the previous kernel.
      if (warp == kMathWarps && lane == 0) copy_weights();
      if (warp == kMathWarps + 1 && lane == 0) {
        await_previous_kernel();
        copy_operand();
      }
    }
  }
};

template <typename Kernel>
__global__ void __launch_bounds__(Kernel::kThreads, Kernel::kResidents)
    hopper_matmul(const __grid_constant__ Matmul job) {
#if ISOBIT_HOPPER_PASS
  extern __shared__ __align__(1024) std::byte shared_memory[];
  Kernel{job, *reinterpret_cast<typename Kernel::Shared*>(shared_memory)}.run();
#endif
}

template <typename Kernel>
void launch_hopper(const Device& device, const Matmul& job) {
  const int blocks = std::min(Kernel::tiles(job), device.multiprocessors * Kernel::kResidents);
  launch(device, hopper_matmul<Kernel>, {dim3(blocks), Kernel::kThreads, sizeof(typename Kernel::Shared)}, job);
}

template <Encoding kEncoding, HopperTile... kTiles>
std::vector<MatmulKernel> hopper_kernels_of() {
  return {MatmulKernel{kTiles.rows(), kTiles.tokens, kTiles.blocks, kTiles.residents,
                       sizeof(typename HopperMatmul<kEncoding, kTiles>::Shared), true,
                       launch_hopper<HopperMatmul<kEncoding, kTiles>>}...};
}

template <Encoding kEncoding>
std::vector<MatmulKernel> hopper_kernels() {
  using T = HopperTile;
  if constexpr (kEncoding == Encoding::kBfloat) {
    return hopper_kernels_of<kEncoding, T{1, 1, 16, 4, 4, 1}, T{1, 1, 32, 4, 4, 1}, T{1, 1, 64, 4, 3, 1},
                             T{2, 1, 32, 1, 5, 2}, T{2, 1, 64, 2, 4, 1}, T{2, 1, 128, 1, 6, 1}, T{2, 1, 256, 1, 4, 1},
                             T{2, 2, 160, 1, 4, 1}>();
  } else if constexpr (kEncoding == Encoding::kHalf) {
    return hopper_kernels_of<kEncoding, T{1, 1, 32, 4, 3, 1}, T{2, 1, 32, 1, 4, 2}, T{2, 1, 128, 1, 4, 1}>();
  } else {
    return hopper_kernels_of<kEncoding, T{1, 1, 16, 4, 4, 1}, T{1, 1, 32, 4, 3, 1}, T{1, 1, 64, 2, 4, 1},
                             T{2, 1, 32, 1, 4, 2}, T{2, 1, 64, 1, 6, 1}, T{2, 1, 128, 1, 4, 1}, T{2, 2, 80, 1, 4, 1}>();
  }
}

}  // namespace isobit::gpu
