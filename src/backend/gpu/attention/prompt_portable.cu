// The prompt kernel for any GPU: all warps copy the next stage while they multiply this one.
#include "backend/gpu/attention/launches.cuh"
#include "backend/gpu/attention/prompt.cuh"

namespace isobit::gpu {
namespace {

// The offset in a plane that a lane gives to load_matrices for the A tile of the first rows and 16 columns from 16 *
// step.
__device__ int a_tile_offset(int step) {
  const int lane = threadIdx.x % kWarp;
  return lane % 16 * kGroupBytes + OperandLayout::swizzled(lane, step * 32 + lane / 16 * 16);
}

__device__ void load_query_tiles(PlaneTiles& tiles, const std::byte* plane) {
  const std::byte* rows = plane + threadIdx.x / kWarp * kWarpQueries * kGroupBytes;
#pragma unroll
  for (int step = 0; step < 4; ++step) tiles[step] = load_matrices(rows + a_tile_offset(step));
}

// As a_tile_offset, for two B tiles.
__device__ int b_tiles_offset(int step) {
  const int lane = threadIdx.x % kWarp;
  return (lane / 16 * 8 + lane % 8) * kGroupBytes + OperandLayout::swizzled(lane, step * 32 + lane / 8 % 2 * 16);
}

template <typename Format>
class PortableCores {
 public:
  static constexpr int kQueries = kSlabQueries;
  static constexpr int kThreads = kQueries / kWarpQueries * kWarp;
  using Shared = PromptShared<Format, kQueries, 2>;
  using Stage = CacheStage<Format>;

  __device__ PortableCores(const AttentionJob& job, const QueryTile<Format>& tile, Shared& shared)
      : job_(job), tile_(tile), shared_(shared) {
    request();
  }

  // In registers, where there is room.
  __device__ const auto& publish_queries(const QueryPlanes<Format>& queries) {
    sync_warp();
    if constexpr (Format::kPlanes <= 2) {
#pragma unroll
      for (int i = 0; i < Format::kPlanes; ++i) load_query_tiles(queries_[i], queries[i]);
      return queries_;
    } else {
      return queries;
    }
  }

  __device__ void await_all_warps() const { __syncthreads(); }

  __device__ const Stage& acquire() {
    await_copies<0>();
    __syncthreads();
    const Stage& stage = shared_.inputs.stages[1 - requested_ % 2];
    request();
    return stage;
  }

  __device__ void release() const {}

  template <typename Results, typename Start>
  __device__ void multiply(Results& /*results*/, Start start) const {
    start();
  }

  __device__ void score(PlaneSums& sums, const std::byte* queries, const std::byte* keys, Chain chain) const {
    PlaneTiles tiles;
    load_query_tiles(tiles, queries);
    score(sums, tiles, keys, chain);
  }

  __device__ void score(PlaneSums& sums, const PlaneTiles& queries, const std::byte* keys, Chain chain) const {
    product(sums, queries, chain,
            [&](int step, int pair) { return load_matrices(keys + pair * 16 * kGroupBytes + b_tiles_offset(step)); });
  }

  __device__ void mix(PlaneSums& sums, const PlaneTiles& weights, const std::byte* values, Chain chain) const {
    product(sums, weights, chain, [&](int step, int pair) {
      return load_matrices<true>(values + step * 16 * kGroupBytes + a_tile_offset(pair));
    });
  }

 private:
  template <typename LoadPair>
  static __device__ void product(PlaneSums& sums, const PlaneTiles& a, Chain chain, LoadPair load_pair) {
#pragma unroll
    for (int i = 0; chain == Chain::kStart && i < kGroup / 2; ++i) sums[i / 4][i % 4] = 0;
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const uint4 b = load_pair(i / 4, i % 4);
      mma<typename Format::Element>(sums[i % 4 * 2], a[i / 4], {b.x, b.y});
      mma<typename Format::Element>(sums[i % 4 * 2 + 1], a[i / 4], {b.z, b.w});
    }
  }

  __device__ void request() {
    const int page = tile_.pages.first + requested_ / Stage::kPerPage;
    const int part = requested_ % Stage::kPerPage;
    std::byte* stage = shared_.inputs.stages[requested_++ % 2].planes[0];
    if (page >= tile_.pages.end) return;
    const int offset = threadIdx.x * 16;
    const std::byte* source = tile_.cached_page(job_, page) + offset;
#pragma unroll
    for (int byte = 0; byte < sizeof(Stage); byte += kThreads * 16) {
      copy_async(stage + offset + byte, source + part * sizeof(Stage) + byte);
    }
    if (Format::kFloat32 && part == 0 && threadIdx.x < Format::kScales / 4) {
      copy_async(shared_.scales_of(page) + threadIdx.x * 4, source + Format::kScalesOffset);
    }
    commit_copies();
  }

  const AttentionJob& job_;
  const QueryTile<Format>& tile_;
  Shared& shared_;
  unsigned requested_ = 0;  // stages
  PlaneTiles queries_[Format::kPlanes];
};

template <typename Format>
__global__ void __launch_bounds__(PortableCores<Format>::kThreads) attend(const __grid_constant__ AttentionJob job) {
  using Cores = PortableCores<Format>;
  extern __shared__ __align__(1024) std::byte shared_memory[];
  auto& shared = *reinterpret_cast<typename Cores::Shared*>(shared_memory);
  allow_next_kernel();
  const auto tile = QueryTile<Format>::of_block(job, Cores::kQueries);
  await_previous_kernel();
  Cores cores(job, tile, shared);
  PromptWarp<Format, Cores>{job, tile, cores, shared}.run();
}

}  // namespace

void attend_prompts_portably(const Device& device, const AttentionJob& job) {
  with_prompt_format(device, job.layer.shape, [&]<typename Format>(Format) {
    using Cores = PortableCores<Format>;
    const dim3 blocks(count_prompt_blocks(job, Cores::kQueries));
    launch(device, attend<Format>, {blocks, Cores::kThreads, sizeof(typename Cores::Shared)}, job);
  });
}

}  // namespace isobit::gpu
