// Attention for generated rows, in one launch. A block streams a piece of one row's keys (generated_plan.cuh). For each
// tile, a warp computes an eighth of the scores, and then mixes an eighth of the dimensions. If a row has several
// pieces, the last block to end folds their segments' results.
//
// FP8 becomes float16 in registers. In every dtype it meets two terms of queries and weights, as the float32 cache
// does: the second terms fill rows of the tensor cores' tiles that would be empty.
#include "backend/gpu/attention/generated_plan.cuh"
#include "backend/gpu/attention/generated_stream.cuh"
#include "backend/gpu/attention/heads.cuh"
#include "backend/gpu/attention/launches.cuh"

namespace isobit::gpu {
namespace {

constexpr int kWarps = kGeneratedWarps;
constexpr int kThreads = kWarps * kWarp;

template <typename Format>
struct Launch {
  GeneratedPlan<Format> plan;
  int first_row;
  int rows;
  int stages;
  bool appended;
  int* counters;
};

// Some columns of a head's result over the segments so far.
template <int kCount>
struct Folded {
  float sums[kCount] = {};
  float peak = kNoPeak;
  float total = 0;

  __device__ void add(const Folded& next) {
    const float highest = fmaxf(peak, next.peak);
    const float own = exp2_fast(peak - highest);
    const float other = exp2_fast(next.peak - highest);
    peak = highest;
    total = fmaf(total, own, next.total * other);
#pragma unroll
    for (int i = 0; i < kCount; ++i) sums[i] = fmaf(sums[i], own, next.sums[i] * other);
  }
};

template <typename Format>
struct PieceBlock {
  using Element = Format::Element;
  using QueryFormat = Format::Queries;
  using Shared = GeneratedShared<Format>;
  using Stage = Shared::Stage;
  static constexpr int kKeys = Shared::kKeys;
  static constexpr int kTerms = QueryFormat::kTerms;  // of queries and weights
  static constexpr int kWarpOctets = Format::kDim / kWarps / kOctet;
  static constexpr int kLaneResults = std::max(4, Format::kDim* kUnitHeads / kThreads);
  static constexpr int kResultLanes = Format::kDim / kLaneResults;
  static constexpr int kScoreGroups = Format::kGroups / Shared::kScoreParts;
  static constexpr int kPartWarps = kWarps / Shared::kScoreParts;
  static constexpr int kScoreOctets = kKeys / kOctet / kPartWarps;
  // A tiles. The upper rows are the unit's heads; the lower are their second terms or else their next 16 dimensions.
  using GroupQueries = uint4[2][kTerms];
  using Queries = GroupQueries[kScoreGroups];
  using LaneFolded = Folded<2 * kWarpOctets>;

  const AttentionJob& job;
  const Launch<Format>& launch;
  Shared& shared;
  Piece piece;

  int lane = threadIdx.x % kWarp;
  int warp = shuffle(threadIdx.x / kWarp, 0);
  int row = launch.first_row + piece.row;
  Token token = job.step.tokens[row];
  Span span = job.step.spans[token.span];
  VisibleKeys visible = job.window.from(token.position);
  int segments = launch.plan.segments(launch.plan.tiles(visible));
  int segment_keys = launch.plan.segment_tiles(launch.plan.tiles(visible)) * kKeys;
  int first_segment = quotient(piece.index * segments, piece.count);
  int first_key = launch.plan.first_key(visible) + first_segment * segment_keys;
  int end_key = min(visible.end,
                    first_key + (quotient((piece.index + 1) * segments, piece.count) - first_segment) * segment_keys);
  int kv_head = quotient(piece.unit, launch.plan.head_units);
  int first_head = kv_head * job.group_heads + (piece.unit - kv_head * launch.plan.head_units) * kUnitHeads;
  int heads = min(kUnitHeads, (kv_head + 1) * job.group_heads - first_head);
  CachedHead<Format> cached{job, span, kv_head};

  // Starts the stream and readies the queries. The last two warps append the row's key and value, also to a stage that
  // was requested without them.
  __device__ void prepare(TileStream<Format>& stream, bool awaits) const {
    const bool appends = !launch.appended && end_key == visible.end;
    const int fresh_stage = (token.position - first_key) / kKeys * 2;
    std::byte* page = cached.page_of(token.position);
    const HeadTurner<Format> queries = query_turner<Format>(job.layer);
    const HeadTurner<Format> keys(job.layer, job.layer.key_norm, 1);
    // Earlier steps have ended, so what they cached can be read without waiting.
    if (awaits && launch.appended && end_key > span.position) await_previous_kernel();
    stream.start();
    if (appends && fresh_stage < launch.stages - 1) {
      await_copies<0>();
      __syncthreads();
    }
    if (awaits) await_previous_kernel();

    if (warp * kWarp / kHeadLanes<Format> < heads) {
      const int index = threadIdx.x / kHeadLanes<Format>;
      auto head = queries.load(job.query(row, first_head + min(index, heads - 1)), row);
      queries.turn(head);
      EncodedHead<QueryFormat>(head.values)
          .template store<kUnitHeads>(shared.queries[0], index, shared.query_scales + index);
    }
    if (appends && warp >= kWarps - 2) {
      const int side = warp % 2;
      const EncodedHead<Format> head = cache_entry(job, keys, static_cast<Side>(side), row, kv_head);
      head.store_in_page(static_cast<Side>(side), page, token.position);
      if (fresh_stage + side < launch.stages - 1) {
        Stage& stage = shared.stages[fresh_stage + side];
        head.template store<kKeys>(stage.planes[0], token.position % kKeys,
                                   stage.scales + token.position % kPageTokens);
      }
    }
  }

  // Four matrices of 8 rows; each lane names the first column of its own.
  __device__ uint4 load_octets(const std::byte* rows, int column) const {
    return load_matrices(rows + lane % 8 * kGroupBytes + OperandLayout::swizzled(lane, column * 2));
  }

  __device__ int score_part() const { return Shared::kScoreParts > 1 ? warp / kPartWarps : 0; }

  __device__ void load_queries(Queries& queries) const {
#pragma unroll
    for (int i = 0; i < 2 * kTerms * kScoreGroups; ++i) {
      const int group = i / (2 * kTerms);
      const auto* terms = shared.queries + (score_part() * kScoreGroups + group) * kTerms;
      const int column = i % (2 * kTerms) * (32 / kTerms);
      uint4& tile = queries[group][i / kTerms % 2][i % kTerms];
      if constexpr (Format::kFp8) {
        // A lane gets four consecutive dimensions of a key, so it takes the same four of the query.
        // Merged loads would put the tile in the wrong registers, to be moved at every use.
        const int offset = QueryFormat::offset(lane / 4, column + lane % 4 * 4);
        const auto* upper = reinterpret_cast<const volatile uint32_t*>(terms[0] + offset);
        const auto* lower = reinterpret_cast<const volatile uint32_t*>(terms[1] + offset);
        tile = {upper[0], lower[0], upper[1], lower[1]};
      } else {
        const int lower = lane / 8 % 2;
        tile = load_octets(terms[Format::kFloat32 ? lower : 0],
                           column + lane / 16 * 8 + (Format::kFloat32 ? 0 : lower * 16));
      }
    }
  }

  // Of 8 keys over one group of dimensions. In each chain the small terms come first.
  __device__ float2 products(const GroupQueries& queries, const Stage& keys, int group, int first) const {
    float upper[4] = {};
    float apart[4] = {};
    auto& lower = Format::kScaled ? upper : apart;
    if constexpr (Format::kFp8) {
      const uint4 key = load_matrices(keys.planes[group] + first * kGroup + Format::offset(lane % 8, lane / 8 * 16));
      const uint32_t fours[] = {key.x, key.y, key.z, key.w};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        mma<Element>(upper, queries[i / 2][i % 2], {fp8_pair_to_halves(fours[i]), fp8_pair_to_halves(fours[i] >> 16)});
      }
    } else {
#pragma unroll
      for (int i = 0; i < 2 * kTerms; ++i) {
        const std::byte* plane = keys.planes[(group + 1) * kTerms - 1 - i / 2];
        const uint4 key = load_octets(plane + first * kGroupBytes, i % 2 * 32 + lane / 8 * 8);
        mma<Element>(upper, queries[i % 2][0], {key.x, key.y});
        mma<Element>(lower, queries[i % 2][kTerms - 1], {key.z, key.w});
      }
    }
    return {upper[0] + lower[2], upper[1] + lower[3]};
  }

  __device__ void score(const Queries& queries, int key, TileStream<Format>& stream) const {
    const Stage& keys = stream.acquire();
    const int first = warp % kPartWarps * kScoreOctets * kOctet;
    const ColumnScales<Format, kScoreOctets> scales(scales_of(keys, key) + first);
    float scores[kScoreOctets][4] = {};
#pragma unroll
    for (int i = 0; i < kScoreOctets * kScoreGroups; ++i) {
      const int octet = i / kScoreGroups;
      const int group = i % kScoreGroups;
      const float2 pair = products(queries[group], keys, score_part() * kScoreGroups + group, first + octet * kOctet);
      scores[octet][0] += pair.x;
      scores[octet][1] += pair.y;
    }
    scales.apply(scores, 0, shared.query_scales[lane / 4]);
    stream.refill();
#pragma unroll
    for (int i = 0; i < kScoreOctets; ++i) lane_scores(score_part(), first + i * kOctet) = {scores[i][0], scores[i][1]};
  }

  static __device__ const float* scales_of(const Stage& tile, int key) {
    return tile.scales + (kKeys < kPageTokens ? key % kPageTokens : 0);
  }

  __device__ float2& lane_scores(int part, int first) const {
    return reinterpret_cast<float2*>(shared.scores[part][lane / 4] + first)[lane % 4];
  }

  // Two B tiles: 32 values from `first`, which counts on through their terms, by one octet of dimensions. An octet of
  // FP8 is the even or the odd ones of 16 dimensions, so `bytes` keeps what was loaded for the next.
  __device__ uint4 load_values(const Stage& values, int first, int own_octet, uint4& bytes) const {
    const int octet = warp * kWarpOctets + own_octet;
    if constexpr (Format::kFp8) {
      if (own_octet % 2 == 0) {
        bytes =
            load_matrices<true>(values.planes[octet / 8] + first * kGroup + Format::offset(lane, octet % 8 / 2 * 16));
      }
      const auto pair = [&](uint32_t four) {
        return fp8_pair_to_halves(permute_bytes(four, 0, octet % 2 == 0 ? 0x20 : 0x31));
      };
      return {pair(bytes.x), pair(bytes.y), pair(bytes.z), pair(bytes.w)};
    } else {
      const std::byte* plane = values.planes[(octet / 8 + 1) * kTerms - 1 - first / kKeys];
      return load_matrices<true>(plane + first % kKeys * kGroupBytes + Format::offset(lane, octet % 8 * kOctet));
    }
  }

  // Every warp works out all the weights, which is quicker than sharing them.
  __device__ void mix(RunningSoftmax<Format>& softmax, int key, TileStream<Format>& stream, LaneFolded& result) const {
    const Stage& values = stream.acquire();
    float weights[kKeys / kOctet][4];
#pragma unroll
    for (int i = 0; i < kKeys / kOctet * Shared::kScoreParts; ++i) {
      const int part = i % Shared::kScoreParts;
      const float2 scores = lane_scores(part, i / Shared::kScoreParts * kOctet);
      float* pair = weights[i / Shared::kScoreParts];
      pair[0] = part == 0 ? scores.x : pair[0] + scores.x;
      pair[1] = part == 0 ? scores.y : pair[1] + scores.y;
    }
    const ColumnScales<Format, kKeys / kOctet> scales(scales_of(values, key));
    stream.refill();
    const float factor = softmax.advance(weights, 0, key, scales);
    uint32_t terms[kKeys / kOctet][2] = {};
#pragma unroll
    for (int i = 0; i < kKeys / kOctet * kTerms; ++i) {
      terms[i / kTerms][i % kTerms] = take_term<Element>(weights[i / kTerms][0], weights[i / kTerms][1]);
    }
    const auto tile = [&](int i) { return uint4{terms[i][0], terms[i][1], terms[i + 1][0], terms[i + 1][1]}; };

    uint4 bytes[kKeys / kWarp];
#pragma unroll
    for (int octet = 0; octet < kWarpOctets; ++octet) {
      float fresh[4] = {};
#pragma unroll
      for (int i = 0; i < kKeys * Format::kTerms; i += kWarp) {
        const uint4 value = load_values(values, i, octet, bytes[i % kKeys / kWarp]);
        mma<Element>(fresh, tile(i % kKeys / kOctet), {value.x, value.y});
        mma<Element>(fresh, tile(i % kKeys / kOctet + 2), {value.z, value.w});
      }
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        float& sum = result.sums[2 * octet + i];
        sum = fmaf(sum, factor, Format::kScaled ? fresh[i] + fresh[2 + i] : fresh[i]);
      }
    }
  }

  __device__ LaneFolded attend_segment(const Queries& queries, TileStream<Format>& stream, int first) const {
    RunningSoftmax<Format> softmax(visible);
    LaneFolded result;
#pragma unroll 1
    for (int key = first; key < min(end_key, first + segment_keys); key += kKeys) {
      score(queries, key, stream);
      mix(softmax, key, stream, result);
    }
#pragma unroll
    for (int i = 0; i < 2 * kWarpOctets; ++i) result.sums[i] *= softmax.unit();
    result.peak = softmax.peak();
    result.total = softmax.total();
    return result;
  }

  __device__ void store(const LaneFolded& result, Partial<Format>* of_heads) const {
    if (lane / 4 >= heads) return;
    Partial<Format>& partial = of_heads[lane / 4];
#pragma unroll
    for (int i = 0; i < kWarpOctets; ++i) {
      const int octet = warp * kWarpOctets + i;
      if constexpr (Format::kFp8) {
        float* first = partial.sums + octet / 2 * 16 + octet % 2 + lane % 4 * 4;
        first[0] = result.sums[2 * i];
        first[2] = result.sums[2 * i + 1];
      } else {
        reinterpret_cast<float2*>(partial.sums + octet * kOctet)[lane % 4] = {result.sums[2 * i],
                                                                              result.sums[2 * i + 1]};
      }
    }
    if (warp == 0 && lane % 4 == 0) partial.peak = result.peak, partial.total = result.total;
  }

  // Lanes past the last head repeat it.
  __device__ int result_head() const { return min(static_cast<int>(threadIdx.x) / kResultLanes, heads - 1); }
  __device__ int result_column() const { return threadIdx.x % kResultLanes * kLaneResults; }
  __device__ bool has_results() const { return warp * kWarp < heads * kResultLanes; }

  // As [segment][head], where the stages were.
  __device__ Partial<Format>* staged() const { return reinterpret_cast<Partial<Format>*>(shared.stages); }

  __device__ Partial<Format>* in_workspace(int segment) const {
    const int first = (segment * launch.rows + piece.row) * job.layer.shape.heads + first_head;
    return reinterpret_cast<Partial<Format>*>(job.layer.workspace) + first;
  }

  __device__ void fold_staged(int count, Folded<kLaneResults>& result) const {
    if (!has_results()) return;
#pragma unroll 4
    for (int i = 0; i < count; ++i) {
      const Partial<Format>& partial = staged()[i * heads + result_head()];
      Folded<kLaneResults> next{.peak = partial.peak, .total = partial.total};
      load_dims(next.sums, partial.sums + result_column(), 0, kLaneResults);
      result.add(next);
    }
  }

  __device__ void fold_workspace(Folded<kLaneResults>& result) const {
    const int bytes = heads * sizeof(Partial<Format>);
    const int most = quotient(launch.stages * sizeof(Stage), bytes);
#pragma unroll 1
    for (int first = 0; first < segments; first += most) {
      const int count = min(most, segments - first);
      if (first > 0) __syncthreads();
#pragma unroll 1
      for (int i = warp; i < count; i += kWarps) {
        auto* to = reinterpret_cast<std::byte*>(staged() + i * heads);
        const auto* from = reinterpret_cast<const std::byte*>(in_workspace(first + i));
#pragma unroll 2
        for (int byte = lane * 16; byte < bytes; byte += kWarp * 16) copy_async(to + byte, from + byte);
      }
      commit_copies();
      await_copies<0>();
      __syncthreads();
      fold_staged(count, result);
    }
  }

  __device__ void run(bool is_first) const {
    if (!is_first) __syncthreads();
    TileStream<Format> stream(shared, launch.stages, cached, first_key, end_key);
    prepare(stream, is_first);
    __syncthreads();
    Queries queries;
    load_queries(queries);

    LaneFolded whole;
#pragma unroll 1
    for (int segment = first_segment, key = first_key; key < end_key; ++segment, key += segment_keys) {
      const LaneFolded result = attend_segment(queries, stream, key);
      if (piece.count == 1) {
        whole.add(result);
      } else {
        store(result, in_workspace(segment));
      }
    }
    const Outlet<kLaneResults> outlet(job, row, first_head + result_head(), result_column());
    __syncthreads();

    Folded<kLaneResults> result;
    if (piece.count == 1) {
      store(whole, staged());
      __syncthreads();
      fold_staged(1, result);
    } else {
      int* counter = launch.counters + piece.unit * launch.rows + piece.row;
      if (threadIdx.x == 0) shared.ends_row = arrives_last(counter, piece.count);
      __syncthreads();
      if (!shared.ends_row) return;
      fold_workspace(result);
    }
    if (!has_results()) return;
    const float inverse = reciprocal_fast(result.total);
#pragma unroll
    for (int i = 0; i < kLaneResults; ++i) result.sums[i] *= inverse;
    outlet.write(job, result.sums, threadIdx.x < heads * kResultLanes);
  }
};

// A block with no piece ends without waiting, to make room for the next kernel; the first block always has one.
template <typename Format>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    attend(const __grid_constant__ AttentionJob job, const __grid_constant__ Launch<Format> launch) {
  extern __shared__ __align__(1024) std::byte shared_memory[];
  auto& shared = *reinterpret_cast<GeneratedShared<Format>*>(shared_memory);
  allow_next_kernel();
  for_each_piece(launch.plan, job.window, job.step.tokens + launch.first_row, launch.rows,
                 [&](Piece piece, bool is_first) { PieceBlock<Format>{job, launch, shared, piece}.run(is_first); });
}

}  // namespace

size_t generated_workspace_bytes(const Device& device, const AttentionShape& shape, const StepLimits& limits) {
  return with_cache_format(device, shape, [&]<typename Format>(Format) {
    const GeneratedPlan<Format> plan(device, shape);
    return sizeof(Partial<Format>) * shape.heads * std::min(plan.most_rows, limits.rows) *
           std::min(plan.most_segments, ceil_div(limits.context, plan.kTileKeys));
  });
}

void attend_generated(const Device& device, const AttentionJob& job, bool appended) {
  with_cache_format(device, job.layer.shape, [&]<typename Format>(Format) {
    using Shared = GeneratedShared<Format>;
    const GeneratedPlan<Format> plan(device, job.layer.shape);
    const int stages = sizeof(Shared) <= device.max_shared_bytes ? Shared::kMostStages : Shared::kLeastStages;
    const size_t shared_bytes = sizeof(Shared) - (Shared::kMostStages - stages) * sizeof(typename Shared::Stage);
    for (int first_row = 0; first_row < job.step.generated_rows; first_row += plan.most_rows) {
      const int rows = std::min(plan.most_rows, job.step.generated_rows - first_row);
      const dim3 blocks(std::min(rows * plan.units * plan.most_segments, kResidentBlocks * device.multiprocessors));
      launch(device, attend<Format>, {blocks, kThreads, shared_bytes}, job,
             Launch<Format>{plan, first_row, rows, stages, appended, device.counters});
    }
  });
}

}  // namespace isobit::gpu
