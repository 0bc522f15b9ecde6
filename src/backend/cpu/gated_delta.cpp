// The gated delta rule, token by token. On vector units the recurrence takes no more arithmetic than the chunked matrix
// form, so prompt and generated tokens share it, and their bits agree. Results replace their inputs in `projected`.
#include <hwy/cache_control.h>

#include "backend/cpu/kernels.h"
#include "backend/cpu/mixer_memory.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/gated_delta.cpp"
#include <hwy/foreach_target.h>

#include "backend/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace isobit::cpu::HWY_NAMESPACE {
namespace {

constexpr int kConvChannels = 128;  // convolved at a time

struct Gates {
  float decay;
  float beta;
};

// What a panel of a head's memory gives back for a key or a query.
struct Reading {
  Floats left;
  Floats right;

  HWY_INLINE Reading() : left(splat(0)), right(left) {}
  HWY_INLINE void add(float weight, Floats left_memory, Floats right_memory) {
    left = hn::MulAdd(splat(weight), left_memory, left);
    right = hn::MulAdd(splat(weight), right_memory, right);
  }
};

// What one token does to a panel.
struct Update {
  const float* key;
  const float* query;
  const float* next_key;
  Floats decay;
  Floats left_change;
  Floats right_change;
};

// The hardware cannot guess the next row, which is too far away, nor the moment to start on the next panel.
HWY_INLINE void prefetch(const float* values, int count) {
  for (int i = 0; i < count; i += kLineBytes / sizeof(float)) hwy::Prefetch(values + i);
}

// One pass writes to the memory, answers the query, and recalls for the next token's key. Inlined, it spills registers.
HWY_NOINLINE void sweep(float* panel, int key_dim, const Update& update, Reading& answer, Reading& next_recalled) {
  const auto [key, query, next_key, decay, left_change, right_change] = update;
  Reading for_query;
  Reading for_next_key;
  for (int k = 0; k < key_dim; ++k, panel += kPanelWidth) {
    // With one token, reading the memory takes longer than the arithmetic.
    prefetch(panel + key_dim * kPanelWidth, kPanelWidth);
    const Floats left = hn::MulAdd(load(panel), decay, hn::Mul(splat(key[k]), left_change));
    const Floats right = hn::MulAdd(load(panel + kLanes), decay, hn::Mul(splat(key[k]), right_change));
    for_query.add(query[k], left, right);
    for_next_key.add(next_key[k], left, right);
    store(left, panel);
    store(right, panel + kLanes);
  }
  answer = for_query;
  next_recalled = for_next_key;
}

// The part of the op that belongs to one span.
class Recurrence {
 public:
  Recurrence(const GatedDelta& layer, const Span& span, Matrix projected)
      : layer_(layer),
        shape_(layer.shape),
        span_(span),
        projected_(projected),
        layout_(shape_, kPanelWidth),
        slot_(reinterpret_cast<float*>(layer.states) + span.slot * layout_.floats) {}

  // Heads are counted through the queries, the keys and the values.
  void convolve_head(int head) const {
    const int key_heads = 2 * shape_.key_heads;
    const bool is_value = head >= key_heads;
    const int dim = is_value ? shape_.value_dim : shape_.key_dim;
    const int column = is_value ? shape_.value_column() + (head - key_heads) * dim : head * dim;
    for (int i = 0; i < dim; i += kConvChannels) convolve(column + i, std::min(kConvChannels, dim - i));
    if (is_value) return;
    const double length = head < shape_.key_heads ? 1 / std::sqrt(dim) : 1;
    for (int token = 0; token < span_.rows; ++token) {
      float* values = row(token) + column;
      const double now = std::sqrt(sum_of_squares(values, dim) + GatedDelta::kUnitLengthEpsilon);
      scale(values, dim, static_cast<float>(length / now));
    }
  }

  // A panel of the memory stays in the first-level cache for a whole chunk, whose keys stay in the second.
  void mix_head(int head, Operand out) const {
    if (span_.position == 0) std::fill_n(memory(head), layout_.head_floats, 0.0F);
    for (int first = 0; first < span_.rows; first += kChunkTokens) {
      const int tokens = std::min(kChunkTokens, span_.rows - first);
      Gates gates[kChunkTokens];
      for (int i = 0; i < tokens; ++i) gates[i] = gates_of(first + i, head);
      for (int column = 0; column < shape_.value_dim; column += kPanelWidth)
        advance(head, column, first, tokens, gates);
      for (int i = 0; i < tokens; ++i) finish(first + i, head, out);
    }
  }

 private:
  float* row(int token) const { return projected_.row(span_.first_row + token); }
  float* memory(int head) const { return slot_ + head * layout_.head_floats; }

  void convolve(int first, int channels) const {
    const int taps = shape_.conv_taps;
    HWY_ALIGN float weights[kMaxConvTaps][kConvChannels];
    HWY_ALIGN float window[kMaxConvTaps][kConvChannels];  // the latest inputs, oldest first
    const auto history = [&](int tap) { return slot_ + layout_.history_offset + tap * shape_.conv_channels() + first; };
    for (int tap = 0; tap < taps; ++tap) {
      for (int i = 0; i < channels; ++i) weights[tap][i] = layer_.conv[(first + i) * taps + tap];
    }
    for (int tap = 0; tap + 1 < taps; ++tap) {
      if (span_.position == 0) std::fill_n(history(tap), channels, 0.0F);
      std::copy_n(history(tap), channels, window[tap]);
    }

    for (int token = 0; token < span_.rows; ++token) {
      float* values = row(token) + first;
      prefetch(values + 2 * projected_.columns, channels);
      for (int i = 0; i < channels; i += kLanes) {
        const int left = channels - i;
        store(load(values + i, left), window[taps - 1] + i);
        Floats sum = splat(0);
        for (int tap = 0; tap < taps; ++tap) {
          const Floats input = load(window[tap] + i, left);
          sum = hn::MulAdd(input, load(weights[tap] + i, left), sum);
          if (tap > 0) store(input, window[tap - 1] + i);
        }
        store(silu(sum), values + i, left);
      }
    }
    for (int tap = 0; tap + 1 < taps; ++tap) std::copy_n(window[tap], channels, history(tap));
  }

  Gates gates_of(int token, int head) const {
    const double a = double{row(token)[shape_.a_column() + head]} + layer_.dt_bias[head];
    const double b = row(token)[shape_.b_column() + head];
    const double softplus = std::max(a, 0.0) + std::log1p(std::exp(-std::abs(a)));
    const double log_decay = -std::exp(double{layer_.a_log[head]}) * softplus;
    // Next to nothing becomes nothing, since subnormal products are slow on some CPUs.
    return {.decay = log_decay < -50 ? 0 : static_cast<float>(std::exp(log_decay)),
            .beta = static_cast<float>(1 / (1 + std::exp(-b)))};
  }

  // Takes the panel that starts at `column` through some tokens.
  void advance(int head, int column, int first, int tokens, const Gates* gates) const {
    const int key_dim = shape_.key_dim;
    const int query_column = head / (shape_.value_heads / shape_.key_heads) * key_dim;
    const int key_column = shape_.key_column() + query_column;
    const int left = shape_.value_dim - column;
    float* panel = memory(head) + column * key_dim;

    Reading recalled;
    const float* key = row(first) + key_column;
    for (int k = 0; k < key_dim; ++k) {
      recalled.add(key[k], load(panel + k * kPanelWidth), load(panel + k * kPanelWidth + kLanes));
    }
    for (int i = 0; i < tokens; ++i) {
      const float* query = row(first + i) + query_column;
      const float* next_key = row(first + std::min(i + 1, tokens - 1)) + key_column;
      float* value = row(first + i) + shape_.value_column() + head * shape_.value_dim + column;
      prefetch(query + projected_.columns, key_dim);
      prefetch(next_key + projected_.columns, key_dim);
      prefetch(value + projected_.columns, kPanelWidth);
      const Floats decay = splat(gates[i].decay);
      const Floats beta = splat(gates[i].beta);
      const Floats left_change = hn::Mul(beta, hn::NegMulAdd(decay, recalled.left, load(value, left)));
      const Floats right_change =
          hn::Mul(beta, hn::NegMulAdd(decay, recalled.right, load(value + kLanes, left - kLanes)));

      Reading answer;
      sweep(panel, key_dim, {key, query, next_key, decay, left_change, right_change}, answer, recalled);
      store(answer.left, value, left);
      store(answer.right, value + kLanes, left - kLanes);
      key = next_key;
    }
  }

  void finish(int token, int head, Operand out) const {
    const int dim = shape_.value_dim;
    const float* answer = row(token) + shape_.value_column() + head * dim;
    const float* z = row(token) + shape_.z_column() + head * dim;
    prefetch(z + 2 * projected_.columns, dim);
    const Normalizer normed(layer_.output_norm, answer, dim);
    for (int i = 0; i < dim; i += kLanes) {
      const Floats gated = hn::Mul(normed(answer, i, dim - i), silu(load(z + i, dim - i)));
      store_operand(gated, out, span_.first_row + token, shape_.output_head(head) * dim + i, dim - i);
    }
  }

  const GatedDelta& layer_;
  const DeltaShape& shape_;
  Span span_;
  Matrix projected_;
  DeltaSlot layout_;
  float* slot_;
};

}  // namespace

void gated_delta(ThreadPool& pool, const Step& step, const GatedDelta& layer, Matrix projected, Operand out) {
  const int spans = step.span_count();
  pool.run((2 * layer.shape.key_heads + layer.shape.value_heads) * spans, [&](int index, int /*thread*/) {
    Recurrence(layer, step.spans[index % spans], projected).convolve_head(index / spans);
  });
  pool.run(layer.shape.value_heads * spans, [&](int index, int /*thread*/) {
    Recurrence(layer, step.spans[index % spans], projected).mix_head(index / spans, out);
  });
}

}  // namespace isobit::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
