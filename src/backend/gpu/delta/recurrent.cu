// The whole op, token by token, in one launch and all in float32. A block takes one value head of one span.
#include "backend/gpu/delta/layer.cuh"

namespace isobit::gpu::delta {
namespace {

constexpr int kThreads = 512;
// A row of the state is shared by a few lanes, which take turns at its pieces of four numbers.
constexpr int kRowLanes = 8;
constexpr int kRowsAtOnce = kThreads / kRowLanes;
// A head of up to this many keys and values stays in registers.
constexpr int kTile = 128;

// One token, in shared memory. Each array is padded with zeros to whole tiles.
struct Staged {
  int keys;
  int values;
  float* data;

  constexpr int inputs() const { return 2 * keys + 2 * values; }
  constexpr float* query() const { return data; }
  constexpr float* key() const { return data + keys; }
  constexpr float* value() const { return data + 2 * keys; }
  constexpr float* gate() const { return value() + values; }  // silu(z) times the norm's scale
  constexpr float* read() const { return data + inputs(); }
  constexpr float* gated_read() const { return read() + values; }
  constexpr float& decay() const { return gated_read()[values]; }
  constexpr float& beta() const { return gated_read()[values + 1]; }
  constexpr size_t bytes() const { return sizeof(float) * (inputs() + 2 * values + 2); }
};

constexpr Staged staged_for(const DeltaShape& shape, float* data) {
  return {round_up(shape.key_dim, kTile), round_up(shape.value_dim, kTile), data};
}

__device__ float add_dot(float sum, const float4& a, const float4& b) {
  return fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, fmaf(a.x, b.x, sum))));
}

__device__ void prefetch_floats(const float* first, int count, int stride) {
  for (int i = threadIdx.x * stride; i < count; i += kThreads * stride) prefetch(first + i);
}

// Nothing may be read yet, but everything can be on its way to the L2 cache.
__device__ void prefetch_head(const Call& call, const Span& span, int key_head, int head, int stride) {
  const DeltaShape& shape = call.layer.shape;
  const Slots& slots = call.slots;
  prefetch_floats(slots.row(span.slot, head, 0), shape.value_dim * slots.key_stride, stride);
  prefetch_floats(slots.history(span.slot, head, 0), slots.ring * slots.head_channels, stride);
#pragma unroll
  for (const int kind : {Part::kQuery, Part::kKey, Part::kValue}) {
    const Part part(shape, kind, key_head, head);
    prefetch_floats(call.layer.conv + part.input_column * shape.conv_taps, part.width * shape.conv_taps, stride);
  }
  prefetch_floats(call.layer.output_norm.scale, shape.value_dim, stride);
  prefetch_floats(call.layer.a_log + head, 1, stride);
  prefetch_floats(call.layer.dt_bias + head, 1, stride);
}

// Also adds the input to the history.
template <int kMaxTaps>
__device__ float convolve(const Call& call, const float* input, const Part& part, int channel, int slot, int head,
                          int position) {
  const int taps = call.layer.shape.conv_taps;
  const float* last_weight = call.layer.conv + (part.input_column + channel + 1) * taps - 1;
  const auto history = [&](int back) -> float& {
    return call.slots.history(slot, head, position - back)[part.history_column + channel];
  };
  float inputs[kMaxTaps];
  float weights[kMaxTaps];
#pragma unroll
  for (int back = 0; back < kMaxTaps; ++back) {
    const bool present = back < taps && back <= position;
    inputs[back] = back == 0 ? input[part.input_column + channel] : present ? history(back) : 0;
    weights[back] = present ? last_weight[-back] : 0;
  }
  float sum = 0;
#pragma unroll
  for (int back = kMaxTaps - 1; back >= 0; --back) sum = fmaf(inputs[back], weights[back], sum);
  history(0) = inputs[0];
  return silu(sum);
}

template <int kMaxTaps>
__device__ void stage_input(const Call& call, const Staged& token, int index, const float* input, int slot,
                            int key_head, int head, int position) {
  const DeltaShape& shape = call.layer.shape;
  const int column = index - (2 * token.keys + token.values);
  if (column < 0) {
    const int kind = (index >= token.keys) + (index >= 2 * token.keys);
    const int channel = index - kind * token.keys;
    const Part part(shape, kind, key_head, head);
    token.data[index] = channel < part.width ? convolve<kMaxTaps>(call, input, part, channel, slot, head, position) : 0;
    return;
  }
  const bool present = column < shape.value_dim;
  const float z = present ? input[shape.z_column() + head * shape.value_dim + column] : 0;
  const float scale = present ? call.layer.output_norm.scale[column] : 0;
  const float beta = sigmoid(input[shape.b_column() + head]);
  const float decay = decay_of(call.log_decay(head, input[shape.a_column() + head]));
  token.data[index] = silu(z) * scale;
  if (column == 0) {
    token.beta() = beta;
    token.decay() = decay;
  }
}

// The rule, for the row of the state that belongs to `value`. This lane has `pieces` pieces of it, `stride` apart.
__device__ __forceinline__ float advance_row(const Staged& token, int value, float4* state, int stride, int pieces) {
  const auto* query = reinterpret_cast<const float4*>(token.query()) + threadIdx.x % kRowLanes;
  const auto* key = reinterpret_cast<const float4*>(token.key()) + threadIdx.x % kRowLanes;
  float key_squares = 0;
  float recalled = 0;
#pragma unroll 4
  for (int i = 0; i < pieces; ++i) {
    key_squares = add_dot(key_squares, key[i * kRowLanes], key[i * kRowLanes]);
    recalled = add_dot(recalled, key[i * kRowLanes], state[i * stride]);
  }
  const float key_scale = Call::inverse_length(lane_sum<kRowLanes>(key_squares));
  const float decay = token.decay();
  const float error = fmaf(-decay * key_scale, lane_sum<kRowLanes>(recalled), token.value()[value]);
  const float update = token.beta() * key_scale * error;

  float query_squares = 0;
  float read = 0;
#pragma unroll 4
  for (int i = 0; i < pieces; ++i) {
    const float4 k = key[i * kRowLanes];
    float4& s = state[i * stride];
    s = {fmaf(decay, s.x, update * k.x), fmaf(decay, s.y, update * k.y), fmaf(decay, s.z, update * k.z),
         fmaf(decay, s.w, update * k.w)};
    query_squares = add_dot(query_squares, query[i * kRowLanes], query[i * kRowLanes]);
    read = add_dot(read, query[i * kRowLanes], s);
  }
  return lane_sum<kRowLanes>(read) * Call::inverse_length(lane_sum<kRowLanes>(query_squares));
}

// This thread's share of one head's state in global memory.
struct StateView {
  float4* first;
  int row_pieces;
  int rows;

  __device__ StateView(const States& states, int slot, int head)
      : first(reinterpret_cast<float4*>(states.row(slot, head, 0)) + threadIdx.x % kRowLanes),
        row_pieces(states.key_stride / 4),
        rows(states.value_dim) {}

  __device__ static int value(int turn) { return turn * kRowsAtOnce + threadIdx.x / kRowLanes; }
  __device__ float4* row(int turn) const { return first + value(turn) * row_pieces; }
  __device__ int pieces(int turn) const {
    return value(turn) < rows ? (row_pieces + kRowLanes - 1 - threadIdx.x % kRowLanes) / kRowLanes : 0;
  }
};

// Read once and written once, however many tokens the span has.
class StateInRegisters {
 public:
  static constexpr int kMaxTaps = 4;

  __device__ static Staged staged(const DeltaShape& /*shape*/, float* data) { return {kTile, kTile, data}; }

  __device__ StateInRegisters(const StateView& view, bool fresh) : view_(view) {
    for_each_piece([&](float4& held, const float4& stored, bool present) {
      held = {};
      if (present && !fresh) held = stored;
    });
  }

  __device__ float advance(const Staged& token, int turn) {
    return advance_row(token, StateView::value(turn), held_[turn], 1, kPieces);
  }

  __device__ void save() {
    for_each_piece([](const float4& held, float4& stored, bool present) {
      if (present) stored = held;
    });
  }

 private:
  static constexpr int kTurns = kTile / kRowsAtOnce;
  static constexpr int kPieces = kTile / 4 / kRowLanes;

  template <typename Visit>
  __device__ void for_each_piece(Visit visit) {
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
#pragma unroll
      for (int i = 0; i < kPieces; ++i) visit(held_[turn][i], view_.row(turn)[i * kRowLanes], i < view_.pieces(turn));
    }
  }

  StateView view_;
  float4 held_[kTurns][kPieces];
};

class StateInMemory {
 public:
  static constexpr int kMaxTaps = kMaxConvTaps;

  __device__ static Staged staged(const DeltaShape& shape, float* data) { return staged_for(shape, data); }

  __device__ StateInMemory(const StateView& view, bool fresh) : view_(view) {
    for (int turn = 0; fresh && StateView::value(turn) < view.rows; ++turn) {
      for (int i = 0; i < view.pieces(turn); ++i) view.row(turn)[i * kRowLanes] = {};
    }
  }

  __device__ float advance(const Staged& token, int turn) {
    return advance_row(token, StateView::value(turn), view_.row(turn), kRowLanes, view_.pieces(turn));
  }

  __device__ void save() {}

 private:
  StateView view_;
};

// For one warp.
__device__ void write_output(const Call& call, const Staged& token, int row, int head) {
  float squares = 0;
  for (int tile = 0; tile < token.values; tile += kTile) {
    const float4 read = reinterpret_cast<const float4*>(token.read() + tile)[threadIdx.x];
    squares = add_dot(squares, read, read);
  }
  const float scale = call.inverse_rms(lane_sum(squares));
  for (int tile = 0; tile < token.values; tile += kTile) {
    const float4 gated = reinterpret_cast<const float4*>(token.gated_read() + tile)[threadIdx.x];
    float values[] = {gated.x * scale, gated.y * scale, gated.z * scale, gated.w * scale};
    call.out.store(row, head, tile + 4 * threadIdx.x, values);
  }
}

template <typename State>
__global__ void __launch_bounds__(kThreads, 2) recur(const Call call, const Span* spans, int stride) {
  extern __shared__ float4 shared[];
  allow_next_kernel();
  const Staged token = State::staged(call.layer.shape, &shared[0].x);
  const Span span = spans[blockIdx.z];
  const int key_head = blockIdx.y;
  const int head = key_head * call.heads_per_key + blockIdx.x;
  if (stride > 0 && blockIdx.z < 8) prefetch_head(call, span, key_head, head, stride);
  await_previous_kernel();

  State state(StateView(call.slots, span.slot, head), span.position == 0);
  for (int i = 0; i < span.rows; ++i) {
    const int row = span.first_row + i;
    for (int first = 0; first < token.inputs(); first += kThreads) {
      const int index = first + threadIdx.x % kThreads;
      if (index >= token.inputs()) break;
      stage_input<State::kMaxTaps>(call, token, index, call.projected.row(row), span.slot, key_head, head,
                                   span.position + i);
    }
    __syncthreads();
#pragma unroll 2
    for (int turn = 0; turn < token.values / kRowsAtOnce; ++turn) {
      const int value = StateView::value(turn);
      const float read = state.advance(token, turn) * call.query_scale;
      if (threadIdx.x % kRowLanes == 0) {
        token.read()[value] = read;
        token.gated_read()[value] = read * token.gate()[value];
      }
    }
    if (i == span.rows - 1) state.save();
    __syncthreads();
    if (threadIdx.x < kWarp) write_output(call, token, row, head);
  }
}

}  // namespace

size_t recurrent_shared_bytes(const DeltaShape& shape) { return staged_for(shape, nullptr).bytes(); }

void run_recurrent(const Device& device, const Call& call, const Span* spans, int span_count) {
  const DeltaShape& shape = call.layer.shape;
  const bool fits = shape.key_dim <= kTile && shape.value_dim <= kTile && shape.conv_taps <= StateInRegisters::kMaxTaps;
  launch(device, fits ? recur<StateInRegisters> : recur<StateInMemory>,
         {dim3(call.heads_per_key, shape.key_heads, span_count), kThreads, recurrent_shared_bytes(shape)}, call, spans,
         32);
}

}  // namespace isobit::gpu::delta
