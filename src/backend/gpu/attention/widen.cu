// Prompt rows over an FP8 cache. The pages that they see are first widened, exactly, into the workspace, where the
// prompt kernels read them as they read any cache. Widening inside those kernels would be repeated for every tile of
// queries.
#include "backend/gpu/attention/heads.cuh"
#include "backend/gpu/attention/launches.cuh"
#include "backend/gpu/attention/work.cuh"

namespace isobit::gpu {
namespace {

constexpr int kThreads = 256;
// Spans share a round while their widened pages take no more than this.
constexpr size_t kRoundBytes = 128 << 20;

size_t widened_page_bytes(const Device& device, const AttentionShape& shape) {
  return with_prompt_format(device, shape, [&]<typename Format>(Format) { return page_bytes<Format>(shape); });
}

// The grid is [widened page][KV head][side]. A run of lanes takes one token at a time.
template <typename Wide>
__global__ void __launch_bounds__(kThreads) widen(const __grid_constant__ AttentionJob job) {
  using Narrow = CacheFormat<Wide::kGroups, Storage::kFp8>;
  constexpr int kRowsAtOnce = kThreads / kHeadLanes<Wide>;
  constexpr int kTurns = kPageTokens / kRowsAtOnce;
  allow_next_kernel();
  const Span* spans = job.step.spans + job.step.generated_spans;
  const PieceFinder::Place place = PieceFinder().find(blockIdx.x, job.step.prompt_spans.size(),
                                                      [&](int i) { return job.window.pages(spans[i]).count(); });
  const Span span = spans[place.owner];
  const int first_key = (job.window.pages(span).first + place.piece) * kPageTokens;
  const std::byte* from = CachedHead<Narrow>(job, span, blockIdx.y).page_of(first_key);
  std::byte* to = job.layer.workspace + (size_t{blockIdx.x} * gridDim.y + blockIdx.y) * Wide::kHeadBytes;
  const auto side = static_cast<Side>(blockIdx.z);
  const int first_row = threadIdx.x / kHeadLanes<Wide>;
  await_previous_kernel();

  // Past the span's end the page is filled with zeros.
  uint2 bytes[kTurns] = {};
  float scales[kTurns] = {};
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    const int row = first_row + turn * kRowsAtOnce;
    if (first_key + row >= span.position + span.rows) continue;
    bytes[turn] =
        *reinterpret_cast<const uint2*>(from + Narrow::planes_offset(side) + lane_offset<Narrow, kPageTokens>(row));
    scales[turn] = reinterpret_cast<const float*>(from + Narrow::scales_offset(side))[row];
  }
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    float values[kLaneDims];
#pragma unroll
    for (int i = 0; i < kLaneDims; i += 2) {
      const uint32_t four = i < 4 ? bytes[turn].x : bytes[turn].y;
      const float2 pair = unpack_pair<Half>(fp8_pair_to_halves(four >> (i % 4 * 8)));
      values[i] = pair.x * scales[turn];
      values[i + 1] = pair.y * scales[turn];
    }
    EncodedHead<Wide>(values).store_in_page(side, to, first_row + turn * kRowsAtOnce);
  }
}

}  // namespace

size_t widened_workspace_bytes(const Device& device, const AttentionShape& shape, const StepLimits& limits) {
  const size_t of_span = widened_page_bytes(device, shape) * Window(shape).most_pages(limits);
  return std::max(of_span, std::min(kRoundBytes, of_span * limits.spans));
}

AttentionJob widen_first_prompts(const Device& device, AttentionJob job) {
  const AttentionShape& shape = job.layer.shape;
  const int most_pages = kRoundBytes / widened_page_bytes(device, shape);
  int spans = 0;
  int pages = 0;
  for (const Span& span : job.step.prompt_spans) {
    const int own = job.window.pages(span).count();
    if (spans > 0 && pages + own > most_pages) break;
    ++spans;
    pages += own;
  }
  job.step.prompt_spans = job.step.prompt_spans.first(spans);
  with_prompt_format(device, shape, [&]<typename Wide>(Wide) {
    launch(device, widen<Wide>, {dim3(pages, shape.kv_heads, 2), kThreads}, job);
  });
  job.layer.cache = job.layer.workspace;
  return job;
}

}  // namespace isobit::gpu
