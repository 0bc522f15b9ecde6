// Attention for generated rows, in one launch.
//
// A row's keys are cut into segments by its position alone. A block takes one segment of one KV head, and its warps
// take turns of 16 keys, each streaming through a ring of its own. The warps' results are merged in order, and the
// last block of a row to end merges the segments' likewise.
#include <algorithm>

#include "backend/gpu/attention/heads.cuh"
#include "backend/gpu/attention/launches.cuh"
#include "backend/gpu/attention/softmax.cuh"
#include "backend/gpu/attention/work.cuh"

namespace isobit::gpu {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarp;
constexpr int kResidents = 2;   // blocks on a multiprocessor
constexpr int kBlockHeads = 8;  // query heads; a larger group takes several blocks
constexpr int kTurnKeys = 16;
constexpr int kRoundKeys = kWarps * kTurnKeys;
constexpr int kSliceBytes = kTurnKeys * kGroupBytes;  // a turn's part of a plane
constexpr int kLeastSegmentKeys = 256;
constexpr int kLaneResults = 4;

// A head's result over some of its keys, not yet divided by the total.
template <typename Format>
struct alignas(16) Partial {
  float sums[Format::kDim];
  float peak;
  float total;
};

// What the shape alone decides.
struct Plan {
  int head_blocks;  // for one KV head
  int most_segments;
  int launch_rows;  // few enough that the partial results stay small

  Plan(const AttentionShape& shape, size_t partial_bytes)
      : head_blocks(ceil_div(shape.heads / shape.kv_heads, kBlockHeads)) {
    constexpr int kBlocksForOneRow = 128;
    constexpr size_t kWorkspaceBytes = 68 << 20;
    const int units = shape.kv_heads * head_blocks;
    most_segments = std::clamp(kBlocksForOneRow / units, 8, 64);
    const int rows_that_fit = kWorkspaceBytes / (partial_bytes * shape.heads * most_segments);
    launch_rows = std::max(1, std::min(rows_that_fit, kCounters / units));
  }

  constexpr int segment_keys(VisibleKeys visible) const {
    return std::max(+kLeastSegmentKeys, round_up(ceil_div(visible.end, most_segments), kRoundKeys));
  }
  constexpr int segments(VisibleKeys visible) const { return ceil_div(visible.end, segment_keys(visible)); }
};

struct Launch {
  Plan plan;
  int first_row;
  int rows;
  bool appended;
  int* counters;
};

// A warp's copies: every plane of one turn, small terms first, then of its next turn. Keys from `end` on read as zeros.
template <typename Format>
class SliceStream {
 public:
  static constexpr int kTurnSlices = 2 * Format::kPlanes;
  static constexpr int kRingSlices = std::min(4, kTurnSlices);

  __device__ SliceStream(const CachedHead<Format>& cached, std::byte* ring, int first_key, int end)
      : cached_(cached), ring_(ring), key_(first_key), end_(end) {}

  __device__ void start() {
#pragma unroll
    for (int slice = 0; slice < kRingSlices; ++slice) request(slice);
  }

  // Brings the first turns into L2.
  __device__ void prefetch_turns(int turns) const {
    constexpr int kSliceLines = kSliceBytes / kLineBytes;
    const int lane = threadIdx.x % kWarp;
#pragma unroll 1
    for (int key = key_; key < min(end_, key_ + turns * kRoundKeys); key += kRoundKeys) {
      std::byte* page = cached_.page_of(key);
      const std::byte* line =
          page + lane / kSliceLines * kPlaneBytes + (key % kPageTokens + lane % kSliceLines) * kLineBytes;
#pragma unroll
      for (int slice = 0; slice < kTurnSlices; slice += kWarp / kSliceLines) prefetch(line + slice * kPlaneBytes);
      if (Format::kFloat32 && lane < 2) prefetch(Format::scales(page) + lane * kPageTokens + key % kPageTokens);
    }
  }

  // The turn's next slice as B tiles (16 dimensions each) or, transposed, as A tiles.
  template <bool kTransposed>
  __device__ void take(int slice, uint4 (&tiles)[4]) {
    await_copies<kRingSlices - 1>();
    sync_warp();
#pragma unroll
    for (int step = 0; step < 4; ++step) tiles[step] = load_matrices<kTransposed>(slot(slice) + b_tiles_offset(step));
    sync_warp();
    request((slice + kRingSlices) % kTurnSlices);
  }

 private:
  __device__ std::byte* slot(int slice) const { return ring_ + slice % kRingSlices * kSliceBytes; }

  __device__ void request(int slice) {
    constexpr int kCopyKeys = kWarp * 16 / kGroupBytes;
    const int lane = threadIdx.x % kWarp;
    if (key_ < end_) {
      if (slice == 0) source_ = cached_.page_of(key_) + key_ % kPageTokens * kGroupBytes + lane * 16;
      const std::byte* plane = source_ + (slice ^ (Format::kTerms - 1)) * kPlaneBytes;
#pragma unroll
      for (int key = 0; key < kTurnKeys; key += kCopyKeys) {
        copy_async(slot(slice) + key * kGroupBytes + lane * 16, plane + key * kGroupBytes,
                   key < end_ - key_ - lane / 8);
      }
    }
    if (slice == kTurnSlices - 1) key_ += kRoundKeys;
    commit_copies();
  }

  const CachedHead<Format>& cached_;
  std::byte* ring_;
  const std::byte* source_ = nullptr;
  int key_;
  int end_;
};

template <typename Format>
struct GeneratedShared {
  union Ring {
    std::byte slices[SliceStream<Format>::kRingSlices * kSliceBytes];
    Partial<Format> partials[kBlockHeads];
  };

  Ring rings[kWarps];
  // Two terms in every format: the second fills rows of the A tile that would be empty.
  std::byte queries[Format::kGroups][2 * kBlockHeads * kGroupBytes];
  float query_scales[kBlockHeads];
  bool ends_row;
};

// A lane's columns of several partial results, merged in order.
struct Merged {
  float sums[kLaneResults] = {};
  float peak = -0x1p127F;
  float total = 0;

  template <int kBatch, typename PartialAt>
  __device__ void add(int count, int column, PartialAt partial_at) {
    for (int first = 0; first < count; first += kBatch) {
      float4 values[kBatch];
      float2 peak_and_total[kBatch];
      float highest = peak;
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const auto& partial = partial_at(min(first + i, count - 1));
        values[i] = reinterpret_cast<const float4&>(partial.sums[column]);
        peak_and_total[i] = reinterpret_cast<const float2&>(partial.peak);
        highest = fmaxf(highest, peak_and_total[i].x);
      }
      const float factor = exp2_fast(peak - highest);
      peak = highest;
      total *= factor;
#pragma unroll
      for (float& sum : sums) sum *= factor;
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const float weight = first + i < count ? exp2_fast(peak_and_total[i].x - peak) : 0;
        const float terms[] = {values[i].x, values[i].y, values[i].z, values[i].w};
        total = fmaf(peak_and_total[i].y, weight, total);
#pragma unroll
        for (int j = 0; j < kLaneResults; ++j) sums[j] = fmaf(terms[j], weight, sums[j]);
      }
    }
  }
};

// One segment of one row, for up to kBlockHeads heads.
template <typename Format>
struct Segment {
  using Element = typename Format::Element;
  using Shared = GeneratedShared<Format>;
  // Transposed: a tile's rows are 16 dimensions and its columns are heads.
  using Sums = float[Format::kGroups][4][4];

  const AttentionJob& job;
  const Launch& launch;
  Shared& shared;
  int launch_row;
  int segment;
  int unit;  // KV head and block of query heads

  int lane = threadIdx.x % kWarp;
  int warp = shuffle(threadIdx.x / kWarp, 0);
  int row = launch.first_row + launch_row;
  Token token = job.step.tokens[row];
  VisibleKeys visible = VisibleKeys::from(token.position);
  int segments = launch.plan.segments(visible);
  int first_key = segment * launch.plan.segment_keys(visible) + warp * kTurnKeys;
  int end_key = min(visible.end, (segment + 1) * launch.plan.segment_keys(visible));
  int kv_head = unit / launch.plan.head_blocks;
  int first_head = kv_head * job.group_heads + unit % launch.plan.head_blocks * kBlockHeads;
  int heads = min(kBlockHeads, (kv_head + 1) * job.group_heads - first_head);
  CachedHead<Format> cached{job, job.step.spans[token.span], kv_head};

  // The last two warps append the row's key and value.
  __device__ void prepare(bool awaits) const {
    constexpr int kWarpHeads = kWarp / kHeadLanes<Format>;
    const bool appends = !launch.appended && warp >= kWarps - 2 && segment == segments - 1;
    std::byte* page = cached.page_of(token.position);
    const HeadTurner<Format> queries = query_turner<Format>(job.layer);
    const HeadTurner<Format> keys(job.layer, job.layer.key_norm, 1);
    if (awaits) await_previous_kernel();
    if (warp * kWarpHeads < heads) {
      const int index = threadIdx.x / kHeadLanes<Format>;
      auto head = queries.load(job.query(row, first_head + min(index, heads - 1)), row);
      queries.turn(head);
      encode_head<Format, kBlockHeads, 2>(head.values, shared.queries[0], shared.query_scales, index);
    }
    if (appends) append_head(job, keys, static_cast<Side>(warp % 2), row, kv_head, page, token.position);
  }

  // Leaves the scores in the upper half of the tiles.
  __device__ void score(SliceStream<Format>& stream, float (&scores)[2][4]) const {
#pragma unroll
    for (int group = 0; group < Format::kGroups; ++group) {
      float fresh[2][4] = {};
#pragma unroll
      for (int term = 0; term < Format::kTerms; ++term) {
        uint4 keys[4];
        stream.template take<false>(group * Format::kTerms + term, keys);
#pragma unroll
        for (int step = 0; step < 4; ++step) {
          const uint4 queries = load_matrices(shared.queries[group] + a_tile_offset(step));
          mma<Element>(fresh[0], queries, {keys[step].x, keys[step].y});
          mma<Element>(fresh[1], queries, {keys[step].z, keys[step].w});
        }
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) scores[i / 2][i % 2] += fresh[i / 2][i % 2] + fresh[i / 2][2 + i % 2];
    }
  }

  __device__ void mix(SliceStream<Format>& stream, float (&weights)[2][4], float row_factor, Sums& sums) const {
    const float factors[] = {of_head(row_factor, 0), of_head(row_factor, 1)};
    uint2 terms[Format::kTerms];
#pragma unroll
    for (uint2& term : terms) {
      term = {take_term<Element>(weights[0][0], weights[0][1]), take_term<Element>(weights[1][0], weights[1][1])};
    }
#pragma unroll
    for (int slice = 0; slice < Format::kPlanes; ++slice) {
      const bool is_second_slice = slice % Format::kTerms == 1;
      uint4 values[4];
      stream.template take<true>(Format::kPlanes + slice, values);
#pragma unroll
      for (int tile = 0; tile < 4; ++tile) {
        float fresh[4] = {};
        if (is_second_slice) mma<Element>(fresh, values[tile], terms[Format::kTerms - 1]);
        mma<Element>(fresh, values[tile], terms[0]);
        float (&sum)[4] = sums[slice / Format::kTerms][tile];
#pragma unroll
        for (int i = 0; i < 4; ++i) sum[i] = fmaf(sum[i], is_second_slice ? 1 : factors[i % 2], fresh[i]);
      }
    }
  }

  // From the lanes that have a head as a row to those that have it as their first or second column.
  __device__ float of_head(float value, int column) const { return shuffle(value, (lane % 4 * 2 + column) * 4); }

  // Leaves the warp's partial results in its ring.
  __device__ void attend(SliceStream<Format>& stream) const {
    RunningSoftmax<Format> softmax(visible, shared.query_scales[lane / 4]);
    Sums sums = {};
    for (int key = first_key; key < end_key; key += kRoundKeys) {
      const KeyScales<Format, 2> scales(Format::scales(cached.page_of(key)) + key % kPageTokens);
      float scores[2][4] = {};
      score(stream, scores);
      const float factor = softmax.advance(scores, 0, key, scales);
      mix(stream, scores, factor, sums);
    }

    Partial<Format>* partials = shared.rings[warp].partials;
    const float units[] = {of_head(softmax.unit(), 0), of_head(softmax.unit(), 1)};
#pragma unroll
    for (int tile = 0; tile < 4 * Format::kGroups; ++tile) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        partials[lane % 4 * 2 + i % 2].sums[tile * 16 + i / 2 * 8 + lane / 4] =
            sums[tile / 4][tile % 4][i] * units[i % 2];
      }
    }
    partials[lane / 4].peak = softmax.peak();
    partials[lane / 4].total = softmax.total();
  }

  // Calls visit(head, column, present) for all results, with whole warps.
  template <typename Visit>
  __device__ void for_each_result(Visit visit) const {
    constexpr int kLanes = Format::kDim / kLaneResults;
    for (int index = threadIdx.x; index - lane < heads * kLanes; index += kThreads) {
      visit(min(index / kLanes, heads - 1), index % kLanes * kLaneResults, index / kLanes < heads);
    }
  }

  __device__ Partial<Format>& stored_partial(int of_segment, int head) const {
    return reinterpret_cast<Partial<Format>*>(
        job.layer.workspace)[(of_segment * launch.rows + launch_row) * job.layer.shape.heads + first_head + head];
  }

  template <int kBatch, typename PartialAt>
  __device__ void finish(int count, PartialAt partial_at) const {
    for_each_result([&](int head, int column, bool present) {
      const Outlet<kLaneResults> outlet(job, row, first_head + head, column);
      Merged merged;
      merged.add<kBatch>(count, column, [&](int index) -> auto& { return partial_at(index, head); });
      const float inverse = __fdividef(1, merged.total);
#pragma unroll
      for (float& sum : merged.sums) sum *= inverse;
      outlet.write(job, merged.sums, present);
    });
  }

  __device__ void merge() const {
    if (segments == 1) {
      return finish<kWarps>(kWarps, [&](int index, int head) -> auto& { return shared.rings[index].partials[head]; });
    }
    for_each_result([&](int head, int column, bool present) {
      Merged merged;
      merged.add<kWarps>(kWarps, column, [&](int index) -> auto& { return shared.rings[index].partials[head]; });
      if (!present) return;
      Partial<Format>& stored = stored_partial(segment, head);
      reinterpret_cast<float4&>(stored.sums[column]) = {merged.sums[0], merged.sums[1], merged.sums[2], merged.sums[3]};
      if (column == 0) stored.peak = merged.peak, stored.total = merged.total;
    });
    __syncthreads();
    if (threadIdx.x == 0) {
      int* ended = launch.counters + unit * launch.rows + launch_row;
      __threadfence();
      shared.ends_row = atomicAdd(ended, 1) == segments - 1;
      if (shared.ends_row) {
        *ended = 0;
        __threadfence();
      }
    }
    __syncthreads();
    if (shared.ends_row)
      finish<16>(segments, [&](int index, int head) -> auto& { return stored_partial(index, head); });
  }

  __device__ void run(bool is_first) const {
    // Enough blocks to warm L2 for a short context, and too few to flood it.
    constexpr int kPrefetchingBlocks = 64;
    SliceStream<Format> stream(cached, shared.rings[warp].slices, first_key, end_key);
    // Earlier steps have ended, so what they cached can be read without waiting.
    const bool starts_early = min(first_key + kTurnKeys, end_key) <= job.step.spans[token.span].position;
    if (is_first && blockIdx.x < kPrefetchingBlocks) stream.prefetch_turns(kLeastSegmentKeys / kRoundKeys);
    if (starts_early) stream.start();
    prepare(is_first);
    __syncthreads();
    if (!starts_early) stream.start();
    attend(stream);
    __syncthreads();
    merge();
    __syncthreads();
  }
};

template <typename Format>
__global__ void __launch_bounds__(kThreads, kResidents)
    attend(const __grid_constant__ AttentionJob job, const __grid_constant__ Launch launch) {
  extern __shared__ __align__(1024) std::byte shared_memory[];
  auto& shared = *reinterpret_cast<GeneratedShared<Format>*>(shared_memory);
  allow_next_kernel();
  const int units = job.layer.shape.kv_heads * launch.plan.head_blocks;
  PieceFinder finder;
  for (int item = blockIdx.x;; item += gridDim.x) {
    const auto [row, segment] = finder.find(item / units, launch.rows, [&](int index) {
      return launch.plan.segments(VisibleKeys::from(job.step.tokens[launch.first_row + index].position));
    });
    if (row == launch.rows) break;
    Segment<Format>{job, launch, shared, row, segment, item % units}.run(item == blockIdx.x);
  }
  await_previous_kernel();
}

}  // namespace

size_t generated_workspace_bytes(const Device& device, const AttentionShape& shape, const StepLimits& limits) {
  return with_cache_format(device, shape, [&]<typename Format>(Format) {
    const Plan plan(shape, sizeof(Partial<Format>));
    return sizeof(Partial<Format>) * shape.heads * std::min(plan.launch_rows, limits.rows) *
           std::min(plan.most_segments, ceil_div(limits.context, kLeastSegmentKeys));
  });
}

void attend_generated(const Device& device, const AttentionJob& job, bool appended) {
  with_cache_format(device, job.layer.shape, [&]<typename Format>(Format) {
    const Plan plan(job.layer.shape, sizeof(Partial<Format>));
    for (int first_row = 0; first_row < job.step.generated_rows; first_row += plan.launch_rows) {
      const int rows = std::min(plan.launch_rows, job.step.generated_rows - first_row);
      const int most_items = rows * job.layer.shape.kv_heads * plan.head_blocks * plan.most_segments;
      const dim3 blocks(std::min(most_items, kResidents * device.multiprocessors));
      launch(device, attend<Format>, {blocks, kThreads, sizeof(GeneratedShared<Format>)}, job,
             Launch{plan, first_row, rows, appended, device.counters});
    }
  });
}

}  // namespace isobit::gpu
