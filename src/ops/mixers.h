// The arguments of the ops that mix tokens. Each op covers everything between a layer's input projection and its
// output projection. backend/reference defines them.
#pragma once

#include <cstddef>

#include "ops/tensors.h"

namespace isobit {

struct Rope {
  const double* frequencies;  // radians per position
  int pairs;                  // dimension j < pairs of a head turns with j + pairs; the rest do not turn
  float amplitude = 1;        // multiplies cosines and sines (YaRN)
};

constexpr int kMaxHeadDim = 256;

struct AttentionShape {
  int heads;
  int kv_heads;  // divides heads
  int head_dim;  // at most kMaxHeadDim
  bool gated;    // each query head is followed by as many gate values
  // If positive, a token sees this many keys, its own included. The page table's entries for pages that no token of the
  // span sees may hold anything.
  int window = 0;
  // Keys and values are cached as FP8, rounded to nearest, and every token sees them so, its own too. Each head of each
  // token is first scaled by the power of two that puts its largest magnitude in [128, 256).
  bool fp8_cache = false;

  constexpr int query_stride() const { return gated ? 2 * head_dim : head_dim; }
  constexpr int key_column() const { return heads * query_stride(); }
  constexpr int value_column() const { return key_column() + kv_heads * head_dim; }
  constexpr int input_columns() const { return value_column() + kv_heads * head_dim; }
  constexpr int output_columns() const { return heads * head_dim; }
};

// Norms and turns queries and keys, appends keys and values to the cache, attends causally and multiplies by
// sigmoid(gate). Input columns are [queries | keys | values].
struct Attention {
  AttentionShape shape;
  Norm query_norm;  // per head; skipped if its scale is null
  Norm key_norm;
  Matrix rotations;  // from Backend::rope_rotations
  float score_scale;
  std::byte* cache;  // pages of Backend::kv_page_bytes. Entries not yet written may hold any bits
  std::byte* workspace;
};

constexpr int kMaxConvTaps = 8;

struct DeltaShape {
  int key_heads;
  int value_heads;  // value head h uses key head h / (value_heads / key_heads)
  int key_dim;
  int value_dim;
  int conv_taps;  // at most kMaxConvTaps
  // Whether the output has each key head's first value head, then each one's second, and so on. GGUF orders the next
  // matmul's columns like that, inside quantized blocks that cannot be taken apart.
  bool tiled_output = false;

  constexpr int output_head(int head) const {
    const int per_key = value_heads / key_heads;
    return tiled_output ? head % per_key * key_heads + head / per_key : head;
  }
  constexpr int key_column() const { return key_heads * key_dim; }
  constexpr int value_column() const { return 2 * key_column(); }
  constexpr int output_columns() const { return value_heads * value_dim; }
  constexpr int conv_channels() const { return value_column() + output_columns(); }
  constexpr int z_column() const { return conv_channels(); }
  constexpr int b_column() const { return z_column() + output_columns(); }
  constexpr int a_column() const { return b_column() + value_heads; }
  constexpr int input_columns() const { return a_column() + value_heads; }
};

// Causal convolution and SiLU, unit-length queries and keys, the gated delta rule, then a norm gated by silu(z).
// Input columns are [queries | keys | values | z | b | a].
struct GatedDelta {
  static constexpr float kUnitLengthEpsilon = 1e-6F;

  DeltaShape shape;
  const float* conv;     // [conv_channels][conv_taps]; the last tap meets the current token
  const float* a_log;    // [value_heads]
  const float* dt_bias;  // [value_heads]
  Norm output_norm;      // per value head
  std::byte* states;     // slots of Backend::delta_state_bytes
  std::byte* workspace;
};

}  // namespace isobit
