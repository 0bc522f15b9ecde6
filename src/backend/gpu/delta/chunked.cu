// The op for prompt spans, in three launches: convolve and solve every chunk, scan, then norm and gate.
#include "backend/gpu/delta/layer.cuh"
#include "backend/gpu/delta/solve.cuh"

namespace isobit::gpu::delta {
namespace {

// A warp convolves a strip of this many tokens and channels, four channels to a lane.
constexpr int kStripTokens = 16;
constexpr int kStripChannels = 4 * kWarp;
constexpr int kPrepareThreads = kSolveWarps * kWarp;
static_assert(kStripChannels == kKeys && 2 * kStripTokens == kChunk && kStripTokens >= kMaxConvTaps);

// The usual layer has this many taps, and rows that can be read 16 bytes at a time.
constexpr int kUsualTaps = 4;

bool is_usual(const Call& call) {
  const DeltaShape& shape = call.layer.shape;
  const auto address = [](const float* pointer) { return reinterpret_cast<uintptr_t>(pointer); };
  return shape.conv_taps == kUsualTaps && (shape.key_dim | shape.value_dim | call.projected.columns) % 4 == 0 &&
         (address(call.layer.conv) | address(call.layer.output_norm.scale) | address(call.projected.data)) % 16 == 0;
}

// Zeros stand in for all but the first `present` numbers.
template <bool kUsual>
__device__ void load_four(const float* from, int present, float* to) {
  if constexpr (kUsual) {
    const float4 four = present > 0 ? *reinterpret_cast<const float4*>(from) : float4{};
    to[0] = four.x, to[1] = four.y, to[2] = four.z, to[3] = four.w;
  } else {
#pragma unroll
    for (int i = 0; i < 4; ++i) to[i] = i < present ? from[i] : 0;
  }
}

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

// A lane's share of a strip.
struct Strip {
  Span span;
  int first_token;  // in the span
  int input_column;
  int history_column;
  int channels;  // from this lane's first to the part's end
  int head;
  int heads;  // how many value heads, from `head` on, keep these inputs
};

// Tokens past the span's end repeat its last input, and channels past the part's end come out as zeros.
template <bool kUsual>
__device__ __forceinline__ void convolve(const Call& call, const Strip& strip, float (&out)[kStripTokens][4]) {
  constexpr int kTaps = kUsual ? kUsualTaps : kMaxConvTaps;
  const int taps = kUsual ? kUsualTaps : call.layer.shape.conv_taps;
  const Span& span = strip.span;
  const int first_token = min(strip.first_token, span.rows - 1);
  const float* first_input = call.projected.row(span.first_row + first_token) + strip.input_column;
  // In the usual layer, zero weights alone see to the missing channels.
  const int channels = kUsual ? 4 : strip.channels;

  float weights[4][kTaps];
#pragma unroll
  for (int channel = 0; channel < 4; ++channel) {
    const float* from = call.layer.conv + (strip.input_column + channel + 1) * taps - kTaps;
    if constexpr (kUsual) {
      load_four<true>(from, strip.channels, weights[channel]);
    } else {
#pragma unroll
      for (int i = 0; i < kTaps; ++i) weights[channel][i] = channel < channels && i >= kTaps - taps ? from[i] : 0;
    }
  }
  float inputs[kTaps - 1 + kStripTokens][4];
  const float* history = call.slots.history(span.slot, strip.head, 0) + strip.history_column;
#pragma unroll
  for (int back = kTaps - 1; back > 0; --back) {
    const int position = span.position + first_token - back;
    const float* from =
        back <= first_token ? first_input - back * call.projected.columns : history + call.slots.ring_offset(position);
    load_four<kUsual>(from, back < taps && position >= 0 ? channels : 0, inputs[kTaps - 1 - back]);
  }
#pragma unroll
  for (int i = 0; i < kStripTokens; ++i) {
    const int offset = min(i, span.rows - 1 - first_token) * call.projected.columns;
    load_four<kUsual>(first_input + offset, channels, inputs[kTaps - 1 + i]);
  }

#pragma unroll
  for (int token = 0; token < kStripTokens; ++token) {
#pragma unroll
    for (int channel = 0; channel < 4; ++channel) {
      float sum = inputs[token][channel] * weights[channel][0];
#pragma unroll
      for (int i = 1; i < kTaps; ++i) sum = fmaf(inputs[token + i][channel], weights[channel][i], sum);
      out[token][channel] = silu_fast(sum);
    }
  }
}

// Copies the span's last inputs to the history. This falls to the span's first strip, the old history's only reader.
template <bool kUsual>
__device__ void save_history(const Call& call, const Strip& strip) {
  constexpr int kMaxKept = (kUsual ? kUsualTaps : kMaxConvTaps) - 1;
  const Span& span = strip.span;
  const int kept = min(call.layer.shape.conv_taps - 1, span.rows);
  float inputs[kMaxKept][4];
#pragma unroll
  for (int i = 0; i < kMaxKept; ++i) {
    const float* from = call.projected.row(span.first_row + span.rows - 1 - i) + strip.input_column;
    load_four<kUsual>(from, i < kept ? strip.channels : 0, inputs[i]);
  }
#pragma unroll 1
  for (int head = strip.head; head < strip.head + strip.heads; ++head) {
    float* history = call.slots.history(span.slot, head, 0) + strip.history_column;
#pragma unroll
    for (int i = 0; i < kMaxKept; ++i) {
      float* to = history + call.slots.ring_offset(span.position + span.rows - 1 - i);
#pragma unroll
      for (int channel = 0; channel < 4; ++channel) {
        if (i < kept && channel < strip.channels) to[channel] = inputs[i][channel];
      }
    }
  }
}

template <typename Math>
__device__ void store_terms(const float (&vector)[4], float factor, uint4* to) {
  using Element = typename Math::Element;
  factor *= Math::kUnit;
  float x[] = {vector[0] * factor, vector[1] * factor, vector[2] * factor, vector[3] * factor};
#pragma unroll
  for (int term = 0; term < Math::kTerms; ++term) {
    reinterpret_cast<uint2*>(to)[term * kWarp + threadIdx.x % kWarp] = {take_term<Element>(x[0], x[1]),
                                                                        take_term<Element>(x[2], x[3])};
  }
}

// Row y of the grid takes one chunk. Each of its first blocks takes a key head, and each of the rest two strips' width
// of values. The last chunks go first, so that the scan finds the first ones in the L2 cache.
template <typename Math, bool kUsual>
__global__ void __launch_bounds__(kPrepareThreads, kUsual ? 4 : 3)
    prepare(const Call call, const Chunks<Math> chunks, const PromptSpans prompts) {
  __shared__ QueriesAndKeys<ProductMath<Math>> vectors;
  __shared__ Products products;
  allow_next_kernel();
  const DeltaShape& shape = call.layer.shape;
  const int lane = threadIdx.x % kWarp;
  const int warp = threadIdx.x / kWarp;
  const int chunk = gridDim.y - 1 - blockIdx.y;
  const int span_index = prompts.span_of(chunk);
  const Span span = prompts.spans[span_index];
  const int first_token = (chunk - prompts.first_chunk(span_index, span.first_row)) * kChunk;
  const int first_row = span.first_row + first_token;
  const int count = min(span.rows - first_token, kChunk);

  const int key_head = blockIdx.x;
  const bool has_values = key_head >= shape.key_heads;
  const int strips_per_head = ceil_div(shape.value_dim, kStripChannels);
  const int value_strip = 2 * (key_head - shape.key_heads) + warp / 2;
  const int head = has_values ? value_strip / strips_per_head : key_head * call.heads_per_key;
  const int channel = (has_values ? value_strip % strips_per_head * kStripChannels : 0) + 4 * lane;
  const int kind = has_values ? Part::kValue : warp / 2;
  const Part part(shape, kind, key_head, head);
  const int strip_token = warp % 2 * kStripTokens;
  const Strip strip{.span = span,
                    .first_token = first_token + strip_token,
                    .input_column = part.input_column + (channel < part.width ? channel : 0),
                    .history_column = part.history_column + (channel < part.width ? channel : 0),
                    .channels = part.width - channel,
                    .head = head,
                    .heads = has_values ? 1 : call.heads_per_key};
  await_previous_kernel();
  if (count <= 0 || head >= shape.value_heads) return;

  const float* gates = call.projected.row(first_row + min(lane, count - 1));
  if (!has_values && warp < 2) prefetch(gates + (warp == 0 ? shape.a_column() : shape.b_column()) + head);
  float convolved[kStripTokens][4];
  convolve<kUsual>(call, strip, convolved);
  if (has_values) {
#pragma unroll
    for (int i = 0; i < kStripTokens; ++i) {
      if (strip_token + i >= count || strip.channels <= 0) break;
      Packed<typename Math::Value, 4>::store(chunks.values(head, first_row + strip_token + i) + channel, convolved[i]);
    }
  } else {
    const int piece = kind * QueriesAndKeys<Math>::kKeyPiece;
    const float length = kind == Part::kQuery ? call.query_scale : 1;
#pragma unroll
    for (int i = 0; i < kStripTokens; ++i) {
      const int token = strip_token + i;
      const float (&x)[4] = convolved[i];
      const float squares = lane_sum(fmaf(x[3], x[3], fmaf(x[2], x[2], fmaf(x[1], x[1], x[0] * x[0]))));
      const float factor = Call::inverse_length(squares) * length;
      store_terms<ProductMath<Math>>(x, factor, vectors.rows[token] + piece);
      if (token < count) store_terms<Math>(x, factor, chunks.queries_and_keys(key_head, first_row + token) + piece);
    }
  }
  if (strip.first_token == 0) save_history<kUsual>(call, strip);
  if (has_values) return;

  __syncthreads();
  products.compute(vectors);
  __syncthreads();
  // Neighbouring blocks start at different warps, to spread the work over the multiprocessor's four quarters.
  for (int solved = head + (warp + 2 * (chunk + key_head)) % kSolveWarps; solved < head + call.heads_per_key;
       solved += kSolveWarps) {
    const float log_decay = DecayRate(call.layer, solved).log_decay(gates[shape.a_column() + solved]);
    const float beta = sigmoid(gates[shape.b_column() + solved]);
    solve(products, lane < count ? log_decay : 0, lane < count ? beta : 0, chunks, solved, first_row, count);
  }
}

// A run of lanes takes one head of one row, eight values to a lane.
constexpr int kFinishThreads = 256;
constexpr int kFinishLanes = 16;
constexpr int kFinishRows = kFinishThreads / kFinishLanes;
constexpr int kFinishColumns = 8 * kFinishLanes;

// The last rows go first, while they are still in the L2 cache.
template <typename Math, bool kUsual>
__global__ void __launch_bounds__(kFinishThreads) finish(const Call call, const Chunks<Math> chunks, int first_row) {
  allow_next_kernel();
  const DeltaShape& shape = call.layer.shape;
  const int head = blockIdx.x;
  const int own_row = first_row + (gridDim.y - 1 - blockIdx.y) * kFinishRows + threadIdx.x / kFinishLanes;
  const int row = min(own_row, call.projected.rows - 1);
  const int first_column = threadIdx.x % kFinishLanes * 8;
  const float* head_z = call.projected.row(row) + shape.z_column() + head * shape.value_dim;
  const auto load_floats = [&](const float* from, int column, float (&to)[8]) {
    load_four<kUsual>(from + column, shape.value_dim - column, to);
    load_four<kUsual>(from + column + 4, shape.value_dim - column - 4, to + 4);
  };
  const auto load_outputs = [&](int column, float (&to)[8]) {
    if (column < shape.value_dim) Packed<typename Math::Value, 8>::load(chunks.values(head, row) + column, to);
#pragma unroll
    for (int i = 0; i < 8; ++i) to[i] = column + i < shape.value_dim ? to[i] : 0;
  };
  await_previous_kernel();

  float z[8];
  float outputs[8];
  load_floats(head_z, first_column, z);
  float squares = 0;
  // Backwards, so that the first outputs are at hand afterwards.
  for (int first = (shape.value_dim - 1) / kFinishColumns * kFinishColumns; first >= 0; first -= kFinishColumns) {
    load_outputs(first + first_column, outputs);
#pragma unroll
    for (const float output : outputs) squares = fmaf(output, output, squares);
  }
  const float inverse_rms = call.inverse_rms(lane_sum<kFinishLanes>(squares));
  for (int first = 0; first < shape.value_dim; first += kFinishColumns) {
    const int column = first + first_column;
    if (first > 0) {
      load_floats(head_z, column, z);
      load_outputs(column, outputs);
    }
    float scales[8];
    load_floats(call.layer.output_norm.scale, column, scales);
#pragma unroll
    for (int i = 0; i < 8; ++i) outputs[i] *= inverse_rms * scales[i] * silu_fast(z[i]);
    call.out.store(row, head, column, outputs, row == own_row);
  }
}

template <typename Math>
Chunks<Math> chunks_in(std::byte* workspace, const DeltaShape& shape, int rows) {
  return {workspace, rows, shape.key_heads, shape.value_heads, shape.value_dim};
}

template <typename Math>
void run_in(const Device& device, const Call& call, const Step& step) {
  const DeltaShape& shape = call.layer.shape;
  const Chunks<Math> chunks = chunks_in<Math>(call.layer.workspace, shape, step.rows);
  const PromptSpans prompts{step.spans + step.generated_spans, static_cast<int>(step.prompt_spans.size()),
                            step.generated_rows};
  const Span& last = step.prompt_spans.back();
  const int chunk_count = prompts.first_chunk(prompts.count - 1, last.first_row) + ceil_div(last.rows, kChunk);
  const int value_strips = shape.value_heads * ceil_div(shape.value_dim, kStripChannels);
  const bool usual = is_usual(call);

  launch(device, usual ? prepare<Math, true> : prepare<Math, false>,
         {dim3(shape.key_heads + ceil_div(value_strips, 2), chunk_count), kPrepareThreads}, call, chunks, prompts);
  scan(device, chunks, call.slots, prompts.spans, {shape.value_heads, call.heads_per_key, prompts.count});
  launch(device, usual ? finish<Math, true> : finish<Math, false>,
         {dim3(shape.value_heads, ceil_div(step.rows - prompts.first_row, kFinishRows)), kFinishThreads}, call, chunks,
         prompts.first_row);
}

}  // namespace

bool has_chunked_form(const DeltaShape& shape) { return shape.key_dim <= kKeys; }

size_t chunked_workspace_bytes(const Device& device, const DeltaShape& shape, int rows) {
  if (!has_chunked_form(shape)) return 0;
  return device.dtype == Dtype::kFloat32 ? chunks_in<Exact>(nullptr, shape, rows).bytes()
                                         : chunks_in<Rounded>(nullptr, shape, rows).bytes();
}

void run_chunked(const Device& device, const Call& call, const Step& step) {
  (device.dtype == Dtype::kFloat32 ? run_in<Exact> : run_in<Rounded>)(device, call, step);
}

}  // namespace isobit::gpu::delta
