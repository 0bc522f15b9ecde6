// The matmul for Hopper: persistent blocks, in which two warps issue bulk copies and warpgroups multiply. It gives
// the bits of the portable kernel.
#pragma once

#include <algorithm>

#include "backend/gpu/hopper/wgmma.cuh"
#include "backend/gpu/matmul/result.cuh"
#include "backend/gpu/matmul/stage.cuh"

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

template <typename Math, HopperTile kTile>
struct HopperMatmul {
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
  using Stage = OperandStage<Math, kTokens, kBlocks>;
  using Weights = WeightStage<Math, kRows, kBlocks>;
  using Readers = StripReader<Math>[kSlabs];
  using Sums = float[kSlabs][kOctets][4];

  // The stages of weights follow it.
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

  int row_tiles = ceil_div(job.weight.strips, kStrips);
  int token_tiles = job.token_tiles(kTokens);

  static size_t shared_bytes(const WeightLayout& weight) { return sizeof(Shared) + kStages * Weights(weight).bytes(); }

  __device__ Weights weights(int slot) const { return {job.weight, reinterpret_cast<std::byte*>(&shared + 1), slot}; }
  __device__ int tiles() const { return row_tiles * token_tiles; }

  struct Tile {
    int first_strip;
    TokenTile tokens;
    bool is_last;  // for this block of threads
  };

  // Tokens vary fastest, so that weights leave memory once and the operand stays in L2. Experts come one by one.
  __device__ Tile tile_at(int index) const {
    const int fastest = job.is_routed() ? row_tiles : token_tiles;
    const int slow = index / fastest;
    const int fast = index % fastest;
    return {(job.is_routed() ? fast : slow) * kStrips, job.token_tile(job.is_routed() ? slow : fast, kTokens),
            index + gridDim.x >= tiles()};
  }

  template <typename Fill>
  __device__ void fill_stages(Fill fill) const {
    Cursor at;
    for (int index = blockIdx.x; index < tiles(); index += gridDim.x) {
      const Tile tile = tile_at(index);
      for (int block = 0; block < job.weight.blocks; block += kBlocks, at.advance()) {
        shared.drained[at.slot].wait(at.parity ^ 1);
        fill(at.slot, tile, block);
      }
    }
  }

  __device__ void copy_weights() const {
    fill_stages([&](int slot, const Tile& tile, int block) {
      const Weights stage = weights(slot);
      const int lead = stage.lead_bytes(block);
      const int bytes = lead + kBlocks * kSlabStrips * stage.block_bytes;
      shared.filled[slot].arrive_expecting(Weights::kRuns * bytes);
#pragma unroll
      for (int strip = 0; strip < kStrips; strip += kSlabStrips) {
        copy_bulk(stage.block(strip, 0) - lead,
                  job.weight.block(tile.first_strip + strip, block, tile.tokens.expert) - lead, bytes,
                  shared.filled[slot]);
      }
      if (tile.is_last && block + kBlocks > job.handover_block) allow_next_kernel();
    });
  }

  __device__ void copy_operand() const {
    constexpr int kScaleBytes = Math::kScaled ? sizeof(float) : 0;
    // A batch that is exactly one tile lies in memory as it does in a stage.
    const bool contiguous = job.x.padded_rows == kTokens && job.weight.planes == 1 && !job.is_routed();
    fill_stages([&](int slot, const Tile& tile, int block) {
      const int tokens = min(kTokens, round_up(tile.tokens.end, kOctet) - tile.tokens.first);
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
          copy_bulk(shared.stages[slot].terms[i][term], job.x.term(group, term, tile.tokens.first),
                    tokens * kGroupBytes, filled);
        }
        if (Math::kScaled)
          copy_bulk(shared.scales[slot][i], job.x.scale(group, tile.tokens.first), tokens * kScaleBytes, filled);
      }
    });
  }

  __device__ int strip_of(int slab) const { return (warp / 4 * kSlabs + slab) * 4 + warp % 4; }

  // While one warpgroup loads weights or scales its results, the other keeps the tensor cores busy.
  __device__ void multiply_stage(int slot, int first_block, Readers& readers, Sums& sums) const {
    const Stage& stage = shared.stages[slot];
    typename Math::Tiles a[kSlabs][kBlocks];
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      readers[slab].template read<kBlocks>(job.weight, weights(slot), strip_of(slab), 0, first_block, a[slab]);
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
      for (int link = 0; link < Math::kLinks; ++link) {
        const int term = Math::term_of(link);
        const int tile = link % kTilesPerBlock;
        const int offset = (block * Math::kTerms + term) * kTokens * kGroupBytes + tile * 32;
        wgmma<typename Math::Element>(Math::kScaled ? fresh[block][slab] : sums[slab],
                                      Math::tile_of(a[slab][block], link), terms + offset / 16,
                                      !Math::kScaled || link > 0);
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

  __device__ void finish(const Sums& sums, int first_strip, const TokenTile& tokens) const {
    const auto result = [&](int slab) {
      return StripResult<Math, kOctets>(job, first_strip + strip_of(slab), tokens, sums[slab]);
    };
    if (job.ending != Ending::kGate) {
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) result(slab).store();
    } else if constexpr (kRows % kGatedRows == 0) {
      const int first_row = first_strip * kStripRows;
#pragma unroll
      for (int token = 0; token < kTokens; token += kStagedTokens) {
        if (tokens.first + token >= tokens.end) break;
        sync_some(1, kMathThreads);
#pragma unroll
        for (int slab = 0; slab < kSlabs; ++slab) {
          result(slab).template stage_gated<kStagedTokens / kOctet>(token / kOctet, shared.staging, 0, first_row);
        }
        sync_some(1, kMathThreads);
        flush_gated<kMathThreads, kRows>(job, shared.staging, min(kStagedTokens, kTokens - token), tokens.first + token,
                                         tokens.end, first_row);
      }
    }
  }

  __device__ void multiply() const {
    Cursor at;
    for (int index = blockIdx.x; index < tiles(); index += gridDim.x) {
      const Tile tile = tile_at(index);
      Readers readers;
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab)
        readers[slab].start(job.weight, tile.first_strip + strip_of(slab), tile.tokens.expert);
      Sums sums = {};
#pragma unroll 1
      for (int block = 0; block < job.weight.blocks; block += kBlocks, at.advance()) {
        shared.filled[at.slot].wait(at.parity);
        multiply_stage(at.slot, block, readers, sums);
        release_to_copies(shared.drained[at.slot]);
      }
      finish(sums, tile.first_strip, tile.tokens);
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
  const int tiles = job.most_token_tiles(Kernel::kTokens) * ceil_div(job.weight.strips, Kernel::kStrips);
  const int blocks = std::min(tiles, device.multiprocessors * Kernel::kResidents);
  launch(device, hopper_matmul<Kernel>, {dim3(blocks), Kernel::kThreads, Kernel::shared_bytes(job.weight)}, job);
}

template <typename Math, HopperTile... kTiles>
std::vector<MatmulKernel> hopper_kernels_of() {
  return {MatmulKernel{kTiles.rows(), kTiles.tokens, kTiles.blocks, kTiles.residents, true,
                       HopperMatmul<Math, kTiles>::shared_bytes, launch_hopper<HopperMatmul<Math, kTiles>>}...};
}

template <typename Math>
std::vector<MatmulKernel> hopper_kernels() {
  using T = HopperTile;
  if constexpr (std::is_same_v<Math, CodedBfloat>) {
    return hopper_kernels_of<Math, T{1, 1, 32, 4, 4, 1}, T{1, 1, 64, 2, 6, 1}, T{2, 1, 32, 2, 4, 2},
                             T{2, 1, 64, 1, 5, 2}, T{2, 1, 128, 2, 4, 1}, T{2, 1, 160, 1, 6, 1},
                             T{2, 1, 256, 1, 4, 1}>();
  } else if constexpr (Math::kCoded) {
    return hopper_kernels_of<Math, T{1, 1, 32, 2, 4, 1}, T{2, 1, 16, 1, 6, 2}, T{2, 1, 64, 1, 6, 1},
                             T{2, 1, 128, 1, 4, 1}>();
  } else if constexpr (std::is_same_v<Math, PlainBfloat>) {
    return hopper_kernels_of<Math, T{1, 1, 16, 4, 4, 1}, T{1, 1, 32, 4, 4, 1}, T{1, 1, 64, 4, 3, 1},
                             T{2, 1, 32, 1, 5, 2}, T{2, 1, 64, 2, 4, 1}, T{2, 1, 128, 1, 6, 1}, T{2, 1, 256, 1, 4, 1},
                             T{2, 2, 160, 1, 4, 1}>();
  } else if constexpr (std::is_same_v<Math, PlainHalf>) {
    return hopper_kernels_of<Math, T{1, 1, 32, 4, 3, 1}, T{2, 1, 32, 1, 4, 2}, T{2, 1, 128, 1, 4, 1}>();
  } else {
    return hopper_kernels_of<Math, T{1, 1, 16, 4, 4, 1}, T{1, 1, 32, 4, 3, 1}, T{1, 1, 64, 2, 4, 1},
                             T{2, 1, 32, 1, 4, 2}, T{2, 1, 64, 1, 6, 1}, T{2, 1, 128, 1, 4, 1}, T{2, 2, 80, 1, 4, 1}>();
  }
}

}  // namespace isobit::gpu
