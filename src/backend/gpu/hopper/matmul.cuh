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
  static constexpr bool kOverlaps = Math::kCoded && !Math::kScaled;
  using Stage = OperandStage<Math, kTokens, kBlocks>;
  using Weights = WeightStage<kRows, kBlocks>;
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

  static size_t shared_bytes(const WeightLayout& weight) {
    return sizeof(Shared) + kStages * Weights(AnyRows{weight}).bytes();
  }

  template <typename Rows>
  __device__ Weights weights(const Rows& rows, int slot) const {
    return {rows, reinterpret_cast<std::byte*>(&shared + 1), slot};
  }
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
      const Weights stage = weights(general_rows<Math>(job.weight), slot);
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

  // Starts the products of a stage's blocks from `first` on, with the tiles [slab][block]. The sums are [block][slab].
  template <int kCount, typename SumsOf>
  __device__ __forceinline__ void start_products(int slot, int first, const typename Math::Tiles (&a)[kSlabs][kCount],
                                                 SumsOf sums_of) const {
    cute::warpgroup_arrive();
    const uint64_t terms = swizzled_rows(shared.stages[slot].terms[first]);
#pragma unroll
    for (int i = 0; i < kCount * kSlabs; ++i) {
      const int block = i / kSlabs;
      const int slab = i % kSlabs;
#pragma unroll
      for (int link = 0; link < Math::kLinks; ++link) {
        const int offset =
            (block * Math::kTerms + Math::term_of(link)) * kTokens * kGroupBytes + link % kTilesPerBlock * 32;
        wgmma<typename Math::Element>(sums_of(block)[slab], Math::tile_of(a[slab][block], link), terms + offset / 16,
                                      !Math::kScaled || link > 0);
      }
    }
    cute::warpgroup_commit_batch();
  }

  template <int kCount, typename Rows>
  __device__ __forceinline__ void read_tiles(const Rows& rows, Readers& readers, int slot, int block,
                                             typename Math::Tiles (&a)[kSlabs][kCount]) const {
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      readers[slab].template read<kCount>(rows, weights(rows, slot), strip_of(slab),
                                          kCount == kBlocks ? 0 : block % kBlocks, block, a[slab]);
    }
  }

  // While one warpgroup loads weights or scales its results, the other keeps the tensor cores busy.
  template <typename Rows>
  __device__ __forceinline__ void walk_by_stages(const Rows& rows, Readers& readers, Cursor& at, Sums& sums) const {
#pragma unroll 1
    for (int block = 0; block < job.weight.blocks; block += kBlocks, at.advance()) {
      shared.filled[at.slot].wait(at.parity);
      typename Math::Tiles a[kSlabs][kBlocks];
      read_tiles(rows, readers, at.slot, block, a);
      if constexpr (Math::kScaled) {
        Sums fresh[kBlocks];
        start_products(at.slot, 0, a, [&](int i) -> Sums& { return fresh[i]; });
        cute::warpgroup_wait<0>();
        pin_registers(fresh);
#pragma unroll
        for (int i = 0; i < kBlocks * kSlabs; ++i) {
#pragma unroll
          for (int octet = 0; octet < kOctets; ++octet) {
            add_scaled(sums[i % kSlabs][octet], fresh[i / kSlabs][i % kSlabs][octet],
                       lane_scales(&shared.scales[at.slot][i / kSlabs][octet * kOctet]));
          }
        }
      } else {
        pin_registers(sums);
        start_products(at.slot, 0, a, [&](int) -> Sums& { return sums; });
        cute::warpgroup_wait<0>();
        pin_registers(sums);
      }
      release_to_copies(shared.drained[at.slot]);
    }
  }

  // Unpacking takes as long as multiplying, so each block is unpacked while the one before is multiplied.
  template <typename Rows>
  __device__ __forceinline__ void walk_overlapped(const Rows& rows, Readers& readers, Cursor& at, Sums& sums) const {
    static_assert(!Math::kScaled);
    typename Math::Tiles a[2][kSlabs][1];
    int used_slot = 0;
    const auto step = [&](unsigned block, int turn) __attribute__((always_inline)) {
      const bool opens_stage = kBlocks == 1 || (turn == 0 && block % kBlocks == 0);
      if (opens_stage) shared.filled[at.slot].wait(at.parity);
      read_tiles(rows, readers, at.slot, block, a[turn]);
      start_products(at.slot, block % kBlocks, a[turn], [&](int) -> Sums& { return sums; });
      cute::warpgroup_wait<1>();
      if (opens_stage && block > 0) release_to_copies(shared.drained[used_slot]);
      used_slot = at.slot;
      if (kBlocks == 1 || (turn == 1 && (block + 1) % kBlocks == 0)) at.advance();
    };
    pin_registers(sums);
    // With the first block inside the loop, ptxas would give each format registers of its own, and run out.
    step(0, 0);
#pragma unroll 1
    for (int pair = 0;;) {
      step(2 * pair + 1, 1);
      if (2 * ++pair >= job.weight.blocks) break;
      step(2 * pair, 0);
    }
    cute::warpgroup_wait<0>();
    pin_registers(sums);
    release_to_copies(shared.drained[used_slot]);
  }

  __device__ __forceinline__ void finish(const Sums& sums, int first_strip, const TokenTile& tokens) const {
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

  __device__ __forceinline__ void multiply() const {
    Cursor at;
    for (int index = blockIdx.x; index < tiles(); index += gridDim.x) {
      const Tile tile = tile_at(index);
      Readers readers;
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab)
        readers[slab].start(job.weight, tile.first_strip + strip_of(slab), tile.tokens.expert);
      Sums sums = {};
      with_known_rows<Math, kFirstPackedFormat>(job.weight, [&](const auto& rows) __attribute__((always_inline)) {
        if constexpr (kOverlaps) {
          walk_overlapped(rows, readers, at, sums);
        } else {
          walk_by_stages(rows, readers, at, sums);
        }
      });
      finish(sums, tile.first_strip, tile.tokens);
    }
  }

  __device__ __forceinline__ void run() const {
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
  return {MatmulKernel{kTiles.rows(), kTiles.tokens,
                       std::max(kTiles.blocks, HopperMatmul<Math, kTiles>::kOverlaps ? 2 : 1), kTiles.residents, true,
                       HopperMatmul<Math, kTiles>::shared_bytes, launch_hopper<HopperMatmul<Math, kTiles>>}...};
}

// In a file of their own, so that no file takes a minute to compile.
std::vector<MatmulKernel> wide_coded_bfloat_kernels();

template <typename Math>
std::vector<MatmulKernel> hopper_kernels() {
  using T = HopperTile;
  if constexpr (std::is_same_v<Math, CodedBfloat>) {
    auto kernels = hopper_kernels_of<Math, T{1, 1, 32, 4, 4, 1}, T{1, 1, 64, 2, 6, 1}, T{2, 1, 32, 2, 4, 2},
                                     T{2, 1, 64, 2, 5, 1}>();
    std::ranges::copy(wide_coded_bfloat_kernels(), std::back_inserter(kernels));
    return kernels;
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
