// The prompt kernel for Hopper: one thread keeps a ring of stages full, and each warpgroup multiplies 64 queries. While
// one is at its softmax, the others keep the tensor cores busy.
#include <algorithm>
#include <cute/arch/copy_sm90_tma.hpp>
#include <ranges>

#include "backend/gpu/attention/launches.cuh"
#include "backend/gpu/attention/prompt.cuh"
#include "backend/gpu/hopper/wgmma.cuh"

namespace isobit::gpu {
namespace {

// The last warpgroup copies.
[[maybe_unused]] __device__ int math_threads() { return blockDim.x - kWarpgroup; }

template <typename Format>
class HopperCores {
 public:
  using Stage = CacheStage<Format>;
  static constexpr int kMostSlabs = Format::kFloat32 || Format::kGroups > 2 ? 2 : 3;
  static constexpr int kStages =
      std::min<int>(6, ((224 << 10) - kMostSlabs * Format::kPlanes * kPlaneBytes) / sizeof(Stage));

  struct Shared : PromptShared<Format, kMostSlabs * kSlabQueries, kStages> {
    Barrier filled[kStages];
    Barrier drained[kStages];
  };

  __device__ explicit HopperCores(Shared& shared) : shared_(shared) {
    if (threadIdx.x < kStages) {
      shared.filled[threadIdx.x].init(1);
      shared.drained[threadIdx.x].init(math_threads() / kWarp);
    }
    publish_barriers();
  }

  __device__ void copy_pages(const AttentionJob& job, const QueryTile<Format>& tile) {
    constexpr int kScaleBytes = Format::kHeadBytes - Format::kScalesOffset;
#pragma unroll 1
    for (int page = tile.pages.first; page < tile.pages.end; ++page) {
      const std::byte* source = tile.cached_page(job, page);
#pragma unroll 1
      for (int part = 0; part < Stage::kPerPage; ++part, advance()) {
        Barrier& filled = shared_.filled[slot_];
        const bool has_scales = Format::kFloat32 && part == 0;
        // Until the first stage has been used, the queries need the bandwidth more.
        if ((page - tile.pages.first) * Stage::kPerPage + part == kStages / 2) shared_.drained[0].wait(0);
        shared_.drained[slot_].wait(parity_ ^ 1);
        filled.arrive_expecting(sizeof(Stage) + (has_scales ? kScaleBytes : 0));
        copy_bulk(&shared_.inputs.stages[slot_], source + part * sizeof(Stage), sizeof(Stage), filled);
        if (has_scales) copy_bulk(shared_.scales_of(page), source + Format::kScalesOffset, kScaleBytes, filled);
      }
    }
  }

  // They stay in shared memory: ptxas 13 can overwrite registers that feed a wgmma in every round of a loop.
  __device__ const QueryPlanes<Format>& publish_queries(QueryPlanes<Format>& queries) const {
    cute::tma_store_fence();
    sync_some(2 + threadIdx.x / kWarpgroup, kWarpgroup);
    return queries;
  }

  __device__ void await_all_warps() const { sync_some(1, math_threads()); }

  __device__ const Stage& acquire() const {
    shared_.filled[slot_].wait(parity_);
    return shared_.inputs.stages[slot_];
  }

  __device__ void release() {
    release_to_copies(shared_.drained[slot_]);
    advance();
  }

  template <typename Results, typename Start>
  __device__ void multiply(Results& results, Start start) const {
    cute::warpgroup_arrive();
    start();
    cute::warpgroup_commit_batch();
    cute::warpgroup_wait<0>();
    pin_registers(results);
  }

  __device__ void score(PlaneSums& sums, const std::byte* queries, const std::byte* keys, Chain chain) const {
    using Instruction = decltype(cute::SM90::GMMA::ss_op_selector<Input, Input, float, Shape>());
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      issue<Instruction>(sums, step > 0 ? Chain::kContinue : chain, swizzled_rows(queries) + step * 2,
                         swizzled_rows(keys) + step * 2);
    }
  }

  __device__ void mix(PlaneSums& sums, const PlaneTiles& weights, const std::byte* values, Chain chain) const {
    using Major = cute::SM90::GMMA::Major;
    using Instruction = decltype(cute::SM90::GMMA::rs_op_selector<Input, Input, float, Shape, Major::K, Major::MN>());
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      const uint4& a = weights[step];
      issue<Instruction>(sums, step > 0 ? Chain::kContinue : chain, a.x, a.y, a.z, a.w,
                         swizzled_rows(values) + step * kGroupBytes);
    }
  }

 private:
  using Input = std::conditional_t<Format::kFloat32, cute::half_t, cute::bfloat16_t>;
  using Shape = cute::Shape<cute::_64, cute::_64, cute::_16>;

  template <typename Instruction, typename... Operands>
  static __device__ void issue(PlaneSums& sums, Chain chain, Operands... operands) {
    [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) {
      Instruction::fma(operands..., sums[kIndex / 4][kIndex % 4]...,
                       chain == Chain::kContinue ? cute::SM90::GMMA::ScaleOut::One : cute::SM90::GMMA::ScaleOut::Zero);
    }(std::make_integer_sequence<int, kGroup / 2>());
  }

  __device__ void advance() {
    if (++slot_ == kStages) slot_ = 0, parity_ ^= 1;
  }

  Shared& shared_;
  int slot_ = 0;
  int parity_ = 0;
};

template <typename Format>
__global__ void __launch_bounds__((HopperCores<Format>::kMostSlabs + 1) * kWarpgroup, 1)
    attend(const __grid_constant__ AttentionJob job) {
#if ISOBIT_HOPPER_PASS
  using Cores = HopperCores<Format>;
  extern __shared__ __align__(1024) std::byte shared_memory[];
  auto& shared = *reinterpret_cast<typename Cores::Shared*>(shared_memory);
  allow_next_kernel();
  const auto tile = QueryTile<Format>::of_block(job, math_threads() / kWarp * kWarpQueries);
  Cores cores(shared);
  await_previous_kernel();
  if (shuffle(threadIdx.x, 0) < math_threads()) {
    claim_registers<Cores::kMostSlabs == 2 ? 240 : 160>();
    PromptWarp<Format, Cores>{job, tile, cores, shared}.run();
  } else {
    give_up_registers<24>();
    if (threadIdx.x == math_threads()) cores.copy_pages(job, tile);
  }
#endif
}

// In arbitrary units. Large tiles use a multiprocessor best; small ones spread a short step and fill its last round.
double estimate_time(const Device& device, const AttentionJob& job, int slabs) {
  constexpr double kPagesToStartAndEnd = 4;
  constexpr double kIdleSlabs = 0.8;
  double total = 0;
  double shortest = INFINITY;
  double longest = 0;
  for (const Span& span : job.step.prompt_spans) {
    const auto time_at = [&](int position) {
      const VisibleKeys visible = job.window.from(position);
      return kPagesToStartAndEnd + static_cast<double>(visible.end - visible.begin()) / kPageTokens;
    };
    const double first = time_at(span.position);
    const double last = time_at(span.position + span.rows - 1);
    total += (first + last) / 2 * ceil_div(span.rows * job.group_heads, slabs * kSlabQueries);
    shortest = std::min(shortest, first);
    longest = std::max(longest, last);
  }
  const int rounds = ceil_div(count_prompt_blocks(job, slabs * kSlabQueries), device.multiprocessors);
  const double mean = total * job.layer.shape.kv_heads / device.multiprocessors;
  return (slabs + kIdleSlabs) * std::max({mean, longest, rounds * shortest});
}

}  // namespace

void attend_prompts_on_hopper(const Device& device, const AttentionJob& job) {
  with_prompt_format(device, job.layer.shape, [&]<typename Format>(Format) {
    using Cores = HopperCores<Format>;
    const int slabs = std::ranges::min(std::views::iota(1, Cores::kMostSlabs + 1), {},
                                       [&](int count) { return estimate_time(device, job, count); });
    const dim3 blocks(count_prompt_blocks(job, slabs * kSlabQueries));
    launch(device, attend<Format>, {blocks, (slabs + 1) * kWarpgroup, sizeof(typename Cores::Shared)}, job);
  });
}

}  // namespace isobit::gpu
