// Attention for prompt rows. A block takes a tile of queries, which are the heads of one group at consecutive tokens,
// and walks the pages that they see of their KV head. `Cores` moves the pages and multiplies planes:
//
//   publish_queries(planes) returns them in the form that score() takes;
//   acquire() and release() bracket the use of the next stage of the cache;
//   multiply(results, start) calls `start`, whose score() and mix() calls have ended when it returns.
#pragma once

#include <algorithm>

#include "backend/gpu/attention/heads.cuh"
#include "backend/gpu/attention/softmax.cuh"
#include "backend/gpu/attention/work.cuh"

namespace isobit::gpu {

constexpr int kWarpQueries = 16;
constexpr int kSlabQueries = kPageTokens;  // so that queries have planes of the cache's size

// A warp's 16 rows by 64 columns, as C tiles and as A tiles.
using PlaneSums = float[kGroup / 8][4];
using PlaneTiles = uint4[kPageTokens / 16];

template <typename Format>
using QueryPlanes = std::byte[Format::kPlanes][kPlaneBytes];

// Whether a product replaces the sums or is added to them.
enum class Chain : bool { kStart, kContinue };

// Consecutive planes that are copied together: one group in float32, otherwise all keys or all values.
template <typename Format>
struct CacheStage {
  static constexpr int kPlanes = Format::kFloat32 ? Format::kTerms : Format::kPlanes;
  static constexpr int kPerPage = 2 * Format::kPlanes / kPlanes;

  std::byte planes[kPlanes][kPlaneBytes];
};

template <typename Format, int kQueries, int kStages>
struct PromptShared {
  // A page's scales come with its first stage and outlive it.
  static constexpr int kScaleSlots = Format::kFloat32 ? kStages / 2 + 1 : 1;

  union {
    struct {
      QueryPlanes<Format> queries[kQueries / kSlabQueries];
      CacheStage<Format> stages[kStages];
    } inputs;
    float results[kQueries][Format::kDim + 8];
  };
  float page_scales[kScaleSlots][Format::kScales];
  float query_scales[kQueries];

  __device__ float* scales_of(int page) { return page_scales[page % kScaleSlots]; }
};

template <typename Format>
struct QueryTile {
  int kv_head;
  Span span;
  int first;  // among the span's queries for this KV head
  int count;
  PageRange pages;
  int widened_shift;  // from an index in the page table to one among the widened pages

  // The latest tokens come first, because they take longest.
  static __device__ QueryTile of_block(const AttentionJob& job, int queries) {
    const Span* spans = job.step.spans + job.step.generated_spans;
    const int kv_heads = job.layer.shape.kv_heads;
    const PieceFinder::Place place =
        PieceFinder().find((gridDim.x - 1 - blockIdx.x) / kv_heads, job.step.prompt_spans.size(),
                           [&](int i) { return ceil_div(spans[i].rows * job.group_heads, queries); });
    const Span span = spans[place.owner];
    const int first = place.piece * queries;
    const int count = min(queries, span.rows * job.group_heads - first);
    const auto position = [&](int query) { return span.position + (first + query) / job.group_heads; };
    int widened_shift = 0;
    if (job.layer.shape.fp8_cache) {
      widened_shift = sum_below(place.owner, [&](int i) { return job.window.pages(spans[i]).count(); }) -
                      job.window.pages(span).first;
    }
    return {static_cast<int>(blockIdx.x % kv_heads),
            span,
            first,
            count,
            job.window.pages(position(0), position(count - 1)),
            widened_shift};
  }

  __device__ const std::byte* cached_page(const AttentionJob& job, int page) const {
    const CachedHead<Format> cached(job, span, kv_head);
    return cached.page(job.layer.shape.fp8_cache ? page + widened_shift : cached.page_id(page * kPageTokens));
  }
};

// One warp's 16 queries.
template <typename Format, typename Cores>
struct PromptWarp {
  using Sums = PlaneSums[Format::kGroups];
  using PageScales = ColumnScales<Format, kPageTokens / kOctet>;
  static constexpr int kHeadsAtOnce = kWarp / kHeadLanes<Format>;

  const AttentionJob& job;
  const QueryTile<Format>& tile;
  Cores& cores;
  typename Cores::Shared& shared;

  int lane = threadIdx.x % kWarp;
  int first_query = shuffle(threadIdx.x / kWarp, 0) * kWarpQueries;
  // Lane l knows the warp's query l % 16. Spare queries repeat the tile's last.
  int span_query = tile.first + min(first_query + lane % kWarpQueries, tile.count - 1);
  int lane_row = tile.span.first_row + span_query / job.group_heads;
  int lane_head = tile.kv_head * job.group_heads + span_query % job.group_heads;

  __device__ void prefetch_inputs(int first_column) const {
    const float* head = job.query(lane_row, lane_head) + first_column;
    constexpr int kLineFloats = kLineBytes / sizeof(float);
#pragma unroll
    for (int first = 0; first < Format::kDim; first += 2 * kLineFloats) {
      const int column = first + lane / kWarpQueries * kLineFloats;
      if (column < job.layer.shape.head_dim) prefetch(head + column);
    }
  }

  // Calls start(query) for up to kMostInFlight of a lane's queries, then end(query, what start returned) for each.
  template <int kMostInFlight, typename Start, typename End>
  __device__ void for_each_query(Start start, End end) const {
    constexpr int kInFlight = std::min(kMostInFlight, kWarpQueries / kHeadsAtOnce);
#pragma unroll 1
    for (int first = 0; first < kWarpQueries; first += kInFlight * kHeadsAtOnce) {
      const int query = first + lane / kHeadLanes<Format>;
      decltype(start(0)) started[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) started[i] = start(query + i * kHeadsAtOnce);
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) end(query + i * kHeadsAtOnce, started[i]);
    }
  }

  template <int kInFlight>
  __device__ void prepare_queries(const AttentionJob& known) const {
    const HeadTurner<Format> turner = query_turner<Format>(known.layer);
    std::byte* planes = shared.inputs.queries[first_query / kSlabQueries][0];
    prefetch_inputs(0);
    for_each_query<kInFlight>(
        [&](int query) {
          const int row = shuffle(lane_row, query);
          return turner.load(known.query(row, shuffle(lane_head, query)), row);
        },
        [&](int query, auto& head) {
          turner.turn(head);
          const EncodedHead<Format> encoded(head.values);
          encoded.template store<kSlabQueries>(planes, first_query % kSlabQueries + query,
                                               shared.query_scales + first_query + query);
        });
  }

  __device__ RunningSoftmax<Format> softmax_of(int query) const {
    const int position = tile.span.position + shuffle(lane_row, query) - tile.span.first_row;
    return RunningSoftmax<Format>(job.window.from(position));
  }

  // In float32 the small products come first, and each group's chain is summed outside the tensor cores.
  template <typename Plane>
  __device__ void score(const Plane (&queries)[Format::kPlanes], PlaneSums& scores) const {
    if constexpr (Format::kFloat32) {
#pragma unroll
      for (int group = 0; group < Format::kGroups; ++group) {
        const auto& keys = cores.acquire().planes;
        PlaneSums fresh;
        PlaneSums& chain = group == 0 ? scores : fresh;
        cores.multiply(chain, [&] {
          cores.score(chain, queries[2 * group], keys[1], Chain::kStart);
          cores.score(chain, queries[2 * group + 1], keys[0], Chain::kContinue);
          cores.score(chain, queries[2 * group], keys[0], Chain::kContinue);
        });
        cores.release();
#pragma unroll
        for (int i = 0; group > 0 && i < kGroup / 2; ++i) scores[i / 4][i % 4] += fresh[i / 4][i % 4];
      }
    } else {
      const auto& keys = cores.acquire().planes;
      cores.multiply(scores, [&] {
#pragma unroll
        for (int group = 0; group < Format::kGroups; ++group) {
          cores.score(scores, queries[group], keys[group], group == 0 ? Chain::kStart : Chain::kContinue);
        }
      });
      cores.release();
    }
  }

  __device__ void mix(PlaneSums& weights, const float (&factors)[2], Sums& sums) const {
    PlaneTiles terms[Format::kTerms];
#pragma unroll
    for (PlaneTiles& term : terms) {
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        const auto pair = [&](int i) {
          float* two = weights[2 * step + i / 2] + i % 2 * 2;
          return take_term<typename Format::Element>(two[0], two[1]);
        };
        term[step] = {pair(0), pair(1), pair(2), pair(3)};
      }
    }
    if constexpr (Format::kFloat32) {
#pragma unroll
      for (PlaneSums& group : sums) {
        const auto& values = cores.acquire().planes;
        PlaneSums fresh;
        cores.multiply(fresh, [&] {
          cores.mix(fresh, terms[0], values[1], Chain::kStart);
          cores.mix(fresh, terms[1], values[0], Chain::kContinue);
          cores.mix(fresh, terms[0], values[0], Chain::kContinue);
        });
        cores.release();
#pragma unroll
        for (int i = 0; i < kGroup / 2; ++i) {
          group[i / 4][i % 4] = fmaf(group[i / 4][i % 4], factors[i / 2 % 2], fresh[i / 4][i % 4]);
        }
      }
    } else {
      if (count_lanes(factors[0] != 1 || factors[1] != 1) > 0) {
#pragma unroll
        for (int i = 0; i < Format::kDim / 2; ++i) sums[i / 32][i / 4 % 8][i % 4] *= factors[i / 2 % 2];
      }
      const auto& values = cores.acquire().planes;
      cores.multiply(sums, [&] {
#pragma unroll
        for (int group = 0; group < Format::kGroups; ++group) {
          cores.mix(sums[group], terms[0], values[group], Chain::kContinue);
        }
      });
      cores.release();
    }
  }

  // Through shared memory, so that a lane has consecutive columns.
  __device__ void stage_results(const Sums& sums, const RunningSoftmax<Format> (&softmax)[2]) const {
    auto* results = shared.results + first_query;
    cores.await_all_warps();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float factor = softmax[half].unit() * reciprocal_fast(softmax[half].total());
#pragma unroll
      for (int i = 0; i < Format::kDim / 8; ++i) {
        const float* pair = sums[i / 8][i % 8] + 2 * half;
        reinterpret_cast<float2&>(results[half * 8 + lane / 4][i * 8 + lane % 4 * 2]) = {pair[0] * factor,
                                                                                         pair[1] * factor};
      }
    }
    sync_warp();
  }

  template <int kInFlight>
  __device__ void write_results(const AttentionJob& known) const {
    const int column = lane_column<Format>();
    for_each_query<kInFlight>(
        [&](int query) {
          return Outlet<kLaneDims>(known, shuffle(lane_row, query), shuffle(lane_head, query), column);
        },
        [&](int query, const auto& outlet) {
          float values[kLaneDims];
          load_dims(values, shared.results[first_query + query] + column, 0, kLaneDims);
          outlet.write(known, values, first_query + query < tile.count);
        });
  }

  __device__ void run() const {
    constexpr int kPagesToPrefetchGates = 4;
    specialize<Format>(job, [&](const AttentionJob& known, auto usual) { prepare_queries<usual ? 4 : 1>(known); });
    const auto& queries = cores.publish_queries(shared.inputs.queries[first_query / kSlabQueries]);
    RunningSoftmax<Format> softmax[] = {softmax_of(lane / 4), softmax_of(lane / 4 + 8)};
    const float query_scales[] = {shared.query_scales[first_query + lane / 4],
                                  shared.query_scales[first_query + lane / 4 + 8]};
    Sums sums = {};
#pragma unroll 1
    for (int page = tile.pages.first; page < tile.pages.end; ++page) {
      if (job.layer.shape.gated && page == max(tile.pages.first, tile.pages.end - kPagesToPrefetchGates)) {
        prefetch_inputs(job.layer.shape.head_dim);
      }
      PlaneSums scores;
      score(queries, scores);
      const PageScales key_scales(shared.scales_of(page));
      key_scales.apply(scores, 0, query_scales[0]);
      key_scales.apply(scores, 1, query_scales[1]);
      const PageScales value_scales(shared.scales_of(page) + kPageTokens);
      const float factors[] = {softmax[0].advance(scores, 0, page * kPageTokens, value_scales),
                               softmax[1].advance(scores, 1, page * kPageTokens, value_scales)};
      mix(scores, factors, sums);
    }
    stage_results(sums, softmax);
    specialize<Format>(job, [&](const AttentionJob& known, auto usual) { write_results<usual ? 8 : 1>(known); });
  }
};

inline int count_prompt_blocks(const AttentionJob& job, int tile_queries) {
  int tiles = 0;
  for (const Span& span : job.step.prompt_spans) tiles += ceil_div(span.rows * job.group_heads, tile_queries);
  return tiles * job.layer.shape.kv_heads;
}

}  // namespace isobit::gpu
