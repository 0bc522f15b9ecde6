// Puts a step's keys and values in the cache.
#include "backend/gpu/attention/heads.cuh"
#include "backend/gpu/attention/launches.cuh"

namespace isobit::gpu {
namespace {

constexpr int kThreads = 256;

// A run of lanes takes one head of one row. The grid's y is the side.
template <typename Format>
__global__ void __launch_bounds__(kThreads) append(const __grid_constant__ AttentionJob job, int first_row) {
  allow_next_kernel();
  const Step& step = job.step;
  const int kv_heads = job.layer.shape.kv_heads;
  const auto side = static_cast<Side>(blockIdx.y);
  // Spare lanes repeat the last head, since they take part in shuffles.
  const int index =
      min(first_row * kv_heads + static_cast<int>(blockIdx.x * kThreads + threadIdx.x) / kHeadLanes<Format>,
          step.rows * kv_heads - 1);
  const int row = index / kv_heads;
  const int kv_head = index % kv_heads;
  const Token token = step.tokens[row];
  const Span span = step.spans[token.span];
  std::byte* page = CachedHead<Format>(job, span, kv_head).page_of(token.position);
  const HeadTurner<Format> turner(job.layer, job.layer.key_norm, 1);
  await_previous_kernel();

  cache_entry(job, turner, side, row, kv_head).store_in_page(side, page, token.position);

  // The prompt kernel reads whole pages, and a weight of zero does not hide a value that is NaN. FP8 pages are
  // cleared as they are widened.
  if (!Format::kFp8 && side == Side::kValues && row >= step.generated_rows && row == span.first_row + span.rows - 1) {
    const int first_byte = (token.position % kPageTokens + 1) * kGroupBytes;
    for (int plane = Format::kPlanes; plane < 2 * Format::kPlanes; ++plane) {
      for (int byte = first_byte + lane_column<Format>() * 2; byte < kPlaneBytes; byte += Format::kDim * 2) {
        *reinterpret_cast<uint4*>(page + plane * kPlaneBytes + byte) = {};
      }
    }
  }
}

}  // namespace

void append_to_cache(const Device& device, const AttentionJob& job, int first_row) {
  with_cache_format(device, job.layer.shape, [&]<typename Format>(Format) {
    const int heads = (job.step.rows - first_row) * job.layer.shape.kv_heads;
    launch(device, append<Format>, {dim3(ceil_div(heads, kThreads / kHeadLanes<Format>), 2), kThreads}, job, first_row);
  });
}

}  // namespace isobit::gpu
