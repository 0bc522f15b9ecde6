// What the two forms of the op share: a slot's layout, the gates and the way out.
#pragma once

#include <algorithm>
#include <bit>

#include "backend/gpu/delta/states.cuh"
#include "backend/gpu/device.h"
#include "backend/gpu/operand.cuh"
#include "ops/mixers.h"
#include "ops/step.h"

namespace isobit::gpu::delta {

// A slot holds the state matrices, then the convolution's latest inputs as [value head][position % ring][q | k | v].
// Each value head has its own copy of its key head's inputs, so that no two blocks of a decode step share a word.
struct Slots : States {
  int ring;
  int head_channels;
  int64_t history_offset;

  Slots(const DeltaShape& shape, std::byte* slots)
      : States{reinterpret_cast<float*>(slots), 0, shape.value_dim, round_up(shape.key_dim, 4)},
        ring(static_cast<int>(std::bit_ceil(static_cast<unsigned>(std::max(shape.conv_taps - 1, 1))))),
        head_channels(2 * shape.key_dim + shape.value_dim),
        history_offset(int64_t{shape.output_columns()} * key_stride) {
    slot_floats = round_up(history_offset + shape.value_heads * ring * head_channels, kAlignment / sizeof(float));
  }

  constexpr int ring_offset(int position) const { return (position & (ring - 1)) * head_channels; }
  constexpr float* history(int slot, int head, int position) const {
    return data + slot * slot_floats + history_offset + head * ring * head_channels + ring_offset(position);
  }
};

// The queries, keys, values or gates that one value head reads.
struct Part {
  enum Kind : int { kQuery, kKey, kValue, kGate };

  int input_column;
  int history_column;
  int width;

  constexpr Part(const DeltaShape& shape, int kind, int key_head, int value_head)
      : input_column(kind < kValue
                         ? (kind * shape.key_heads + key_head) * shape.key_dim
                         : shape.value_column() + ((kind - kValue) * shape.value_heads + value_head) * shape.value_dim),
        history_column(kind * shape.key_dim),
        width(kind < kValue ? shape.key_dim : shape.value_dim) {}
};

class DecayRate {
 public:
  __device__ DecayRate(const GatedDelta& layer, int head) : log_rate_(layer.a_log[head]), bias_(layer.dt_bias[head]) {}

  __device__ float log_decay(float a) const {
    const float x = a + bias_;
    return -expf(log_rate_) * (fmaxf(x, 0) + log1pf(expf(-fabsf(x))));
  }

 private:
  float log_rate_;
  float bias_;
};

// Takes the finished heads: straight into the operand if they are whole groups of it, or else into a matrix that the
// caller encodes afterwards.
struct Output {
  OperandLayout operand;
  Matrix unencoded;
  DeltaShape shape;

  static constexpr bool is_direct(int value_dim) { return value_dim % kGroup == 0; }

  // Called as OperandLayout::store is, but with a column of the head, which may lie past its end.
  template <int kCount>
  __device__ void store(int row, int head, int column, float (&values)[kCount], bool present = true) const {
    const int value_dim = shape.value_dim;
    const int first = shape.output_head(head) * value_dim + column;
    if (is_direct(value_dim)) {
      operand.store(row, first, values, present && column < value_dim);
      return;
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (present && column + i < value_dim) unencoded.row(row)[first + i] = values[i];
    }
  }
};

// One call of the op, as its kernels receive it.
struct Call {
  GatedDelta layer;
  Slots slots;
  Matrix projected;
  Output out;
  int heads_per_key;
  float query_scale;

  __device__ static float inverse_length(float squares) { return rsqrtf(squares + GatedDelta::kUnitLengthEpsilon); }

  __device__ float inverse_rms(float squares) const {
    return rsqrtf(__fdividef(squares, static_cast<float>(layer.shape.value_dim)) + layer.output_norm.epsilon);
  }
};

// recurrent.cu: token by token, for any shape.
size_t recurrent_shared_bytes(const DeltaShape& shape);
void run_recurrent(const Device& device, const Call& call, const Span* spans, int span_count);

// chunked.cu: the step's prompt spans, on tensor cores.
bool has_chunked_form(const DeltaShape& shape);
size_t chunked_workspace_bytes(const Device& device, const DeltaShape& shape, int rows);
void run_chunked(const Device& device, const Call& call, const Step& step);

}  // namespace isobit::gpu::delta
