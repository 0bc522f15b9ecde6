// The whole op, token by token, in one launch and all in float32. A block takes one value head of one span.
//
// A slot was last written in an earlier step, so it is read, and the convolution all but finished, while the previous
// kernel still runs. What remains after the wait is one load for each input and two barriers.
#include "backend/gpu/delta/layer.cuh"

namespace isobit::gpu::delta {
namespace {

constexpr int kThreads = 256;
// A head of up to this many keys and values stays in registers. Larger ones are taken in tiles.
constexpr int kTile = 128;
// A row of the state is shared by a few lanes, which take turns at its pieces of four numbers.
constexpr int kRowLanes = 8;
constexpr int kRowsAtOnce = kThreads / kRowLanes;
constexpr int kOwnRows = kTile / kRowsAtOnce;
constexpr int kOwnInputs = 4 * kTile / kThreads;

// One token, in shared memory: [q | k | v | gate | read | read times gate], each padded with zeros to whole tiles.
struct Staged {
  int keys;
  int values;
  float* data;

  constexpr int inputs() const { return 2 * keys + 2 * values; }
  constexpr float* query() const { return data; }
  constexpr float* key() const { return data + keys; }
  constexpr float* value() const { return data + 2 * keys; }
  constexpr float* gate() const { return value() + values; }
  constexpr float* read() const { return data + inputs(); }
  constexpr float* gated_read() const { return read() + values; }
  constexpr size_t bytes() const { return sizeof(float) * (inputs() + 2 * values); }
};

constexpr Staged staged_for(const DeltaShape& shape, float* data) {
  return {round_up(shape.key_dim, kTile), round_up(shape.value_dim, kTile), data};
}

struct Head {
  int slot;
  int key_head;
  int value_head;
};

// A staged input is silu(earlier + weight * x) * factor, where x comes from the token's row. That fits the convolution,
// the gate (silu(z) times the norm's scale) and the padding alike.
class Input {
 public:
  template <int kMaxTaps>
  __device__ void begin(const Call& call, const Staged& token, const Head& head, int index, int position) {
    const int past_keys = index - 2 * token.keys;
    const bool is_second = past_keys < 0 ? index >= token.keys : past_keys >= token.values;
    const int kind = (past_keys < 0 ? Part::kQuery : Part::kValue) + is_second;
    const int channel = past_keys < 0 ? index - is_second * token.keys : past_keys - is_second * token.values;
    const Part part(call.layer.shape, kind, head.key_head, head.value_head);
    const bool is_gate = channel < part.width && kind == Part::kGate;
    const int taps = channel < part.width && !is_gate ? call.layer.shape.conv_taps : 0;
    const auto history = [&](int back) {
      return call.slots.history(head.slot, head.value_head, position - back) + part.history_column + channel;
    };

    column_ = part.input_column + min(channel, part.width - 1);
    const float* last_weight = call.layer.conv + (column_ + 1) * taps - 1;
    weight_ = taps > 0 ? *last_weight : is_gate ? 1 : 0;
    factor_ = is_gate ? call.layer.output_norm.scale[channel] : 1;
    keep_ = taps > 0 ? history(0) : nullptr;
    earlier_ = 0;
#pragma unroll
    for (int back = kMaxTaps - 1; back > 0; --back) {
      const bool present = back < taps && back <= position;
      earlier_ = fmaf(present ? *history(back) : 0, present ? last_weight[-back] : 0, earlier_);
    }
  }

  __device__ float load(const float* row) const { return row[column_]; }

  __device__ float finish(float x) const {
    if (keep_ != nullptr) *keep_ = x;
    return silu_fast(fmaf(weight_, x, earlier_)) * factor_;
  }

 private:
  int column_;
  float earlier_;
  float weight_;
  float factor_;
  float* keep_;
};

// This thread's pieces of kOwnRows rows of the state, in global memory. Pieces that the head lacks read as zeros.
class StateInMemory {
 public:
  static constexpr int kMaxTaps = kMaxConvTaps;

  __device__ static Staged staged(const DeltaShape& shape, float* data) { return staged_for(shape, data); }

  __device__ StateInMemory(const States& states, const Head& head, bool /*fresh*/)
      : first_(reinterpret_cast<float4*>(states.row(head.slot, head.value_head, own_row())) + own_piece()),
        row_pieces_(states.key_stride / 4),
        rows_(states.value_dim) {}

  __device__ static int own_row() { return threadIdx.x / kRowLanes; }
  __device__ static int own_piece() { return threadIdx.x % kRowLanes; }

  __device__ float4 get(int turn, int piece, bool fresh) const {
    return has(turn, piece) && !fresh ? at(turn, piece) : float4{};
  }
  __device__ void set(int turn, int piece, const float4& numbers) const {
    if (has(turn, piece)) at(turn, piece) = numbers;
  }
  __device__ void save() const {}

 private:
  __device__ bool has(int turn, int piece) const {
    return turn * kRowsAtOnce + own_row() < rows_ && piece * kRowLanes + own_piece() < row_pieces_;
  }
  __device__ float4& at(int turn, int piece) const {
    return first_[turn * kRowsAtOnce * row_pieces_ + piece * kRowLanes];
  }

  float4* first_;
  int row_pieces_;
  int rows_;
};

// Likewise, but read once and written once, however many tokens the span has.
class StateInRegisters {
 public:
  static constexpr int kMaxTaps = 4;

  __device__ static Staged staged(const DeltaShape& /*shape*/, float* data) { return {kTile, kTile, data}; }

  __device__ StateInRegisters(const States& states, const Head& head, bool fresh) : memory_(states, head, fresh) {
#pragma unroll
    for (int i = 0; i < kOwnRows * kPieces; ++i) held_[i] = memory_.get(i / kPieces, i % kPieces, fresh);
  }

  __device__ float4 get(int turn, int piece, bool /*fresh*/) const { return held_[turn * kPieces + piece]; }
  __device__ void set(int turn, int piece, const float4& numbers) { held_[turn * kPieces + piece] = numbers; }
  __device__ void save() const {
#pragma unroll
    for (int i = 0; i < kOwnRows * kPieces; ++i) memory_.set(i / kPieces, i % kPieces, held_[i]);
  }

 private:
  static constexpr int kPieces = kTile / 4 / kRowLanes;

  StateInMemory memory_;
  float4 held_[kOwnRows * kPieces];
};

__device__ float add_dot(float sum, const float4& a, const float4& b) {
  return fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, fmaf(a.x, b.x, sum))));
}

struct Gates {
  float decay;
  float beta;
};

// The rule, for a tile of rows. Queries and keys are scaled to their lengths on the way.
template <typename State>
__device__ __forceinline__ void advance(const Call& call, const Staged& token, Gates gates, State& state, int tile,
                                        bool fresh) {
  const auto* queries = reinterpret_cast<const float4*>(token.query()) + StateInMemory::own_piece();
  const auto* keys = reinterpret_cast<const float4*>(token.key()) + StateInMemory::own_piece();
  const int pieces = token.keys / 4 / kRowLanes;
  const int first_turn = tile * kOwnRows;
  const auto value_of = [&](int row) { return (first_turn + row) * kRowsAtOnce + StateInMemory::own_row(); };

  float key_squares = 0;
  float recalled[kOwnRows] = {};
#pragma unroll 4
  for (int i = 0; i < pieces; ++i) {
    const float4 k = keys[i * kRowLanes];
    key_squares = add_dot(key_squares, k, k);
#pragma unroll
    for (int row = 0; row < kOwnRows; ++row) {
      recalled[row] = add_dot(recalled[row], k, state.get(first_turn + row, i, fresh));
    }
  }
  const float key_scale = Call::inverse_length(lane_sum<kRowLanes>(key_squares));
  float updates[kOwnRows];
#pragma unroll
  for (int row = 0; row < kOwnRows; ++row) {
    const float error =
        fmaf(-gates.decay * key_scale, lane_sum<kRowLanes>(recalled[row]), token.value()[value_of(row)]);
    updates[row] = gates.beta * key_scale * error;
  }

  float query_squares = 0;
  float reads[kOwnRows] = {};
#pragma unroll 4
  for (int i = 0; i < pieces; ++i) {
    const float4 k = keys[i * kRowLanes];
    const float4 q = queries[i * kRowLanes];
    query_squares = add_dot(query_squares, q, q);
#pragma unroll
    for (int row = 0; row < kOwnRows; ++row) {
      const auto next = [&](float old, float key) { return fmaf(gates.decay, old, updates[row] * key); };
      const float4 old = state.get(first_turn + row, i, fresh);
      const float4 now{next(old.x, k.x), next(old.y, k.y), next(old.z, k.z), next(old.w, k.w)};
      state.set(first_turn + row, i, now);
      reads[row] = add_dot(reads[row], q, now);
    }
  }
  const float query_scale = Call::inverse_length(lane_sum<kRowLanes>(query_squares)) * call.query_scale;
  float read = 0;
#pragma unroll
  for (int row = 0; row < kOwnRows; ++row) {
    const float sum = lane_sum<kRowLanes>(reads[row]);
    if (row == StateInMemory::own_piece()) read = sum * query_scale;
  }
  if (StateInMemory::own_piece() < kOwnRows) {
    const int value = value_of(StateInMemory::own_piece());
    token.read()[value] = read;
    token.gated_read()[value] = read * token.gate()[value];
  }
}

// For one warp.
__device__ void write_output(const Call& call, const Staged& token, int row, int head) {
  float squares = 0;
  for (int first = 0; first < token.values; first += kTile) {
    const float4 read = reinterpret_cast<const float4*>(token.read() + first)[threadIdx.x];
    squares = add_dot(squares, read, read);
  }
  const float scale = call.inverse_rms(lane_sum(squares));
  for (int first = 0; first < token.values; first += kTile) {
    const float4 gated = reinterpret_cast<const float4*>(token.gated_read() + first)[threadIdx.x];
    float values[] = {gated.x * scale, gated.y * scale, gated.z * scale, gated.w * scale};
    call.out.store(row, head, first + 4 * threadIdx.x, values);
  }
}

template <typename State>
__global__ void __launch_bounds__(kThreads, 2) recur(const Call call, const Span* spans) {
  extern __shared__ float4 shared[];
  allow_next_kernel();
  const DeltaShape& shape = call.layer.shape;
  const Staged token = State::staged(shape, &shared[0].x);
  const Span span = spans[blockIdx.z];
  const int key_head = blockIdx.y;
  const Head head{span.slot, key_head, key_head * call.heads_per_key + static_cast<int>(blockIdx.x)};

  Input inputs[kOwnInputs];
  const auto index_of = [&](int first, int i) { return first + i * kThreads + static_cast<int>(threadIdx.x); };
  const auto begin_inputs = [&](int first, int position) {
#pragma unroll
    for (int i = 0; i < kOwnInputs; ++i) {
      inputs[i].template begin<State::kMaxTaps>(call, token, head, index_of(first, i), position);
    }
  };
  State state(call.slots, head, span.position == 0);
  begin_inputs(0, span.position);
  const DecayRate rate(call.layer, head.value_head);
  await_previous_kernel();

  for (int done = 0;;) {
    const float* row = call.projected.row(span.first_row + done);
    const float a = row[shape.a_column() + head.value_head];
    const float b = row[shape.b_column() + head.value_head];
    for (int first = 0; first < token.inputs(); first += kOwnInputs * kThreads) {
      if (first > 0) begin_inputs(first, span.position + done);
      float x[kOwnInputs];
#pragma unroll
      for (int i = 0; i < kOwnInputs; ++i) x[i] = inputs[i].load(row);
#pragma unroll
      for (int i = 0; i < kOwnInputs; ++i) {
        if (first + i * kThreads < token.inputs()) token.data[index_of(first, i)] = inputs[i].finish(x[i]);
      }
    }
    const Gates gates{decay_of(rate.log_decay(a)), sigmoid(b)};
    __syncthreads();
    for (int tile = 0; tile < token.values / kTile; ++tile) {
      advance(call, token, gates, state, tile, span.position + done == 0);
    }
    __syncthreads();
    if (threadIdx.x < kWarp) write_output(call, token, span.first_row + done, head.value_head);
    if (++done >= span.rows) break;
    begin_inputs(0, span.position + done);
  }
  state.save();
}

}  // namespace

size_t recurrent_shared_bytes(const DeltaShape& shape) { return staged_for(shape, nullptr).bytes(); }

void run_recurrent(const Device& device, const Call& call, const Span* spans, int span_count) {
  const DeltaShape& shape = call.layer.shape;
  const bool fits = shape.key_dim <= kTile && shape.value_dim <= kTile && shape.conv_taps <= StateInRegisters::kMaxTaps;
  launch(device, fits ? recur<StateInRegisters> : recur<StateInMemory>,
         {dim3(call.heads_per_key, shape.key_heads, span_count), kThreads, recurrent_shared_bytes(shape)}, call, spans);
}

}  // namespace isobit::gpu::delta
