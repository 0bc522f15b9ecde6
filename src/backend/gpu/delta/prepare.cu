// From the input to solved chunks. A block takes one key head of one chunk.
#include "backend/gpu/delta/chunked.cuh"
#include "backend/gpu/delta/convolution.cuh"
#include "backend/gpu/delta/solve.cuh"

namespace isobit::gpu::delta {
namespace {

// A warp convolves half of the queries or half of the keys.
constexpr int kStripTokens = kChunk / 2;
constexpr int kLaneChannels = kKeys / kWarp;
constexpr int kThreads = kSolveWarps * kWarp;
constexpr int kResidentBlocks = 4;  // on a multiprocessor

// Chunks are numbered with gaps, so that a block can find its own with no table of them.
struct PromptSpans {
  const Span* spans;
  int count;
  int first_row;

  constexpr int first_chunk(int index, int row) const { return (row - first_row) / kChunk + index; }

  __device__ int span_of(int chunk) const {
    int low = 0;
    for (int high = count; high - low > 1;) {
      const int middle = (low + high) / 2;
      (first_chunk(middle, spans[middle].first_row) <= chunk ? low : high) = middle;
    }
    return low;
  }
};

// A token's gates, loaded some time before they are wanted.
class GateInputs {
 public:
  __device__ GateInputs(const GatedDelta& layer, const float* row, int head)
      : rate_(layer, head), a_(row[layer.shape.a_column() + head]), b_(row[layer.shape.b_column() + head]) {}

  __device__ float log_decay() const { return rate_.log_decay(a_); }
  __device__ float beta() const { return sigmoid(b_); }

 private:
  DecayRate rate_;
  float a_;
  float b_;
};

template <typename Math>
__device__ void store_terms(const float (&vector)[4], float factor, uint4* to, bool present = true) {
  using Element = typename Math::Element;
  factor *= Math::kUnit;
  float x[] = {vector[0] * factor, vector[1] * factor, vector[2] * factor, vector[3] * factor};
#pragma unroll
  for (int term = 0; term < Math::kTerms; ++term) {
    const uint2 bits{take_term<Element>(x[0], x[1]), take_term<Element>(x[2], x[3])};
    if (present) reinterpret_cast<uint2*>(to)[term * kWarp + threadIdx.x % kWarp] = bits;
  }
}

template <typename Math, bool kUsual>
__global__ void __launch_bounds__(kThreads, kUsual ? kResidentBlocks : kResidentBlocks - 1)
    prepare_chunks(const Call call, const Chunks<Math> chunks, const PromptSpans prompts, int rows_at_once) {
  __shared__ QueriesAndKeys<ProductMath<Math>> vectors;
  __shared__ Products products;
  allow_next_kernel();
  const DeltaShape& shape = call.layer.shape;
  const int lane = threadIdx.x % kWarp;
  const int warp = shuffle(threadIdx.x / kWarp, 0);  // which tells the compiler that the lanes agree
  const int key_head = blockIdx.x % shape.key_heads;
  const int first_head = key_head * call.heads_per_key;
  // The last chunks go first: the L2 cache holds their inputs now, and will hold the first chunks for the scan.
  const int chunk = (gridDim.x - 1 - blockIdx.x) / shape.key_heads;
  const int span_index = prompts.span_of(chunk);
  const Span span = prompts.spans[span_index];
  const int first_token = (chunk - prompts.first_chunk(span_index, span.first_row)) * kChunk;
  const int first_row = span.first_row + first_token;
  const int count = min(span.rows - first_token, kChunk);
  const int kind = warp / 2 == 0 ? Part::kQuery : Part::kKey;
  const int strip = warp % 2 * kStripTokens;
  const Part part(shape, kind, key_head, first_head);
  const Convolution<kUsual, kLaneChannels, kStripTokens> convolution(call, span, part, kLaneChannels * lane,
                                                                     first_head);
  await_previous_kernel();
  if (count <= 0) return;

  // Queries and keys.
  const auto inputs = convolution.load(first_token + strip);
  const float* gate_row = call.projected.row(first_row + min(lane, count - 1));
  if (warp < 2) prefetch(gate_row + (warp == 0 ? shape.a_column() : shape.b_column()) + first_head);
  const int piece = kind * QueriesAndKeys<Math>::kKeyPiece;
  uint4* stored = chunks.queries_and_keys(key_head, first_row + strip) + piece;
  const float length = kind == Part::kQuery ? call.query_scale : 1;
#pragma unroll
  for (int i = 0; i < kStripTokens; ++i) {
    float x[kLaneChannels];
    convolution.get(inputs, i, x);
    const float squares = lane_sum(fmaf(x[3], x[3], fmaf(x[2], x[2], fmaf(x[1], x[1], x[0] * x[0]))));
    const float factor = Call::inverse_length(squares) * length;
    store_terms<ProductMath<Math>>(x, factor, vectors.rows[strip + i] + piece);
    store_terms<Math>(x, factor, stored + i * QueriesAndKeys<Math>::kRowPieces, strip + i < count);
  }
  // Memory would idle from here on, so it fetches for the block that will take this one's place.
  if (const int row = first_row - rows_at_once + lane; row >= 0) {
    constexpr int kLineFloats = 32;
    for (int channel = warp % 2 * kLineFloats; channel < part.width; channel += 2 * kLineFloats) {
      prefetch(call.projected.row(row) + part.input_column + channel);
    }
  }
  if (first_token + strip == 0) convolution.save_history(call.heads_per_key);

  // A warp for each value head. Blocks start at different warps, to share out the multiprocessor's schedulers.
  const int last_head = first_head + call.heads_per_key - 1;
  int head = first_head + (warp + 2 * (chunk + key_head)) % kSolveWarps;
  GateInputs gates(call.layer, gate_row, min(head, last_head));
  __syncthreads();
  products.compute(vectors);
  __syncthreads();
  while (head <= last_head) {
    solve(products, lane < count ? gates.log_decay() : 0, lane < count ? gates.beta() : 0, chunks, head, first_row,
          count);
    head += kSolveWarps;
    if (head <= last_head) gates = {call.layer, gate_row, head};
  }
}

}  // namespace

template <typename Math>
void prepare(const Device& device, const Call& call, const Step& step, const Chunks<Math>& chunks) {
  const PromptSpans prompts{step.spans + step.generated_spans, static_cast<int>(step.prompt_spans.size()),
                            step.generated_rows};
  const Span& last = step.prompt_spans.back();
  const int chunk_count = prompts.first_chunk(prompts.count - 1, last.first_row) + ceil_div(last.rows, kChunk);
  const int key_heads = call.layer.shape.key_heads;
  const int rows_at_once = ceil_div(kResidentBlocks * device.multiprocessors, key_heads) * kChunk;
  launch(device, is_usual(call) ? prepare_chunks<Math, true> : prepare_chunks<Math, false>,
         {dim3(key_heads * chunk_count), kThreads}, call, chunks, prompts, rows_at_once);
}

template void prepare(const Device&, const Call&, const Step&, const Chunks<Rounded>&);
template void prepare(const Device&, const Call&, const Step&, const Chunks<Exact>&);

}  // namespace isobit::gpu::delta
