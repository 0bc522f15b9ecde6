// What attention and the delta rule keep in their caches and workspaces. `width` is that of a panel.
#pragma once

#include <algorithm>
#include <cstddef>

#include "backend/cpu/layouts.h"
#include "ops/mixers.h"
#include "ops/step.h"

namespace isobit::cpu {

// A page holds, for each head, its keys and then its values, both as panels. The columns of a key panel are tokens;
// those of a value panel are dimensions. An FP8 head ends in the scales of its keys and of its values, each as the
// exponent field of a float32.
struct KvPage {
  Layout layout;
  size_t step_bytes;
  size_t key_panel_bytes;
  size_t value_panel_bytes;
  size_t values_offset;
  size_t scales_offset;
  size_t head_bytes;
  size_t bytes;

  KvPage(const AttentionShape& shape, int width, bool float32)
      : layout(shape.fp8_cache ? Plain<Fp8>{} : (float32 ? Layout(Plain<F32>{}) : Bf16Halves{})),
        step_bytes(std::visit([]<typename L>(L) { return sizeof(typename L::Block); }, layout) * width),
        key_panel_bytes(step_bytes * shape.head_dim),
        value_panel_bytes(step_bytes * kPageTokens),
        values_offset(key_panel_bytes * (kPageTokens / width)),
        scales_offset(values_offset + value_panel_bytes * ceil_div(shape.head_dim, width)),
        head_bytes(scales_offset + (shape.fp8_cache ? 2 * kPageTokens : 0)),
        bytes(head_bytes * shape.kv_heads) {}
};

// Keys are split at multiples of this position. Each split has a softmax of its own, and they are merged in order.
constexpr int kSplitTokens = 4 * kPageTokens;

// The highest score and the total weight of some keys. The weighted sum of their values goes with it.
struct Softmax {
  float highest;
  float total;
};

// A step with no more rows than this cannot keep the threads busy, so its splits run as tasks of their own.
constexpr int max_rows_to_spread(const AttentionShape& shape, int threads) { return 8 * threads / shape.kv_heads; }

// Spread splits leave this much in the workspace for each query.
constexpr size_t partial_bytes(const AttentionShape& shape) { return sizeof(Softmax) + sizeof(float) * shape.head_dim; }

// A slot holds each value head's memory as float32 panels whose columns are value dimensions. After them come the
// convolution's latest inputs, as [conv_taps - 1][conv_channels], oldest first.
struct DeltaSlot {
  size_t head_floats;
  size_t history_offset;
  size_t floats;

  DeltaSlot(const DeltaShape& shape, int width)
      : head_floats(size_t{1} * shape.key_dim * round_up(shape.value_dim, width)),
        history_offset(head_floats * shape.value_heads),
        floats(round_up(history_offset + (shape.conv_taps - 1) * shape.conv_channels(), kAlignment / sizeof(float))) {}
};

}  // namespace isobit::cpu
