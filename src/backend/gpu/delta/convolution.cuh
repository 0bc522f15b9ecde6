// The causal convolution and SiLU of a prompt span, a strip of tokens at a time.
#pragma once

#include "backend/gpu/delta/layer.cuh"

namespace isobit::gpu::delta {

// The usual layer has this many taps, and rows that can be read 16 bytes at a time.
constexpr int kUsualTaps = 4;

inline bool is_usual(const Call& call) {
  const DeltaShape& shape = call.layer.shape;
  const auto address = [](const float* pointer) { return reinterpret_cast<uintptr_t>(pointer); };
  return shape.conv_taps == kUsualTaps && (shape.key_dim | shape.value_dim | call.projected.columns) % 4 == 0 &&
         (address(call.layer.conv) | address(call.layer.output_norm.scale) | address(call.projected.data)) % 16 == 0;
}

// Zeros stand in for all but the first `present` numbers.
template <bool kUsual, int kCount>
__device__ void load_floats(const float* from, int present, float* to) {
  struct alignas(sizeof(float) * kCount) Floats {
    float at[kCount];
  } floats{};
  if (kUsual && present > 0) floats = *reinterpret_cast<const Floats*>(from);
#pragma unroll
  for (int i = 0; i < kCount; ++i) to[i] = kUsual ? floats.at[i] : i < present ? from[i] : 0;
}

// One thread's kChannels channels of a part, from `channel` on. Those past the part's end come out as zeros.
template <bool kUsual, int kChannels, int kTokens>
class Convolution {
 public:
  static constexpr int kTaps = kUsual ? kUsualTaps : kMaxConvTaps;
  static_assert(kTokens >= kTaps - 1, "only the first strip may reach back into the history");

  // The inputs of kTokens tokens, after those that the first reaches back to.
  struct Strip {
    float inputs[kTaps - 1 + kTokens][kChannels];
  };

  __device__ Convolution(const Call& call, const Span& span, const Part& part, int channel, int head)
      : call_(call), span_(span), present_(part.width - channel) {
    if (present_ <= 0) channel = 0;
    first_input_ = call.projected.row(span.first_row) + part.input_column + channel;
    history_ = call.slots.history(span.slot, head, 0) + part.history_column + channel;
#pragma unroll
    for (int i = 0; i < kChannels; ++i) {
      const float* from = call.layer.conv + (part.input_column + channel + i + 1) * taps() - kTaps;
      if constexpr (kUsual) {
        load_floats<true, kTaps>(from, present_, weights_[i]);
      } else {
#pragma unroll
        for (int tap = 0; tap < kTaps; ++tap) weights_[i][tap] = i < present_ && tap >= kTaps - taps() ? from[tap] : 0;
      }
    }
  }

  __device__ void prefetch_token(int token) const {
    if (token < span_.rows) prefetch(input(token));
  }

  // The strip from the span's token `first` on. Tokens past the span's end repeat its last input.
  __device__ __forceinline__ Strip load(int first) const {
    // In the usual layer, zero weights alone see to the missing channels.
    const int present = kUsual ? kChannels : present_;
    Strip strip;
    if (kUsual && first > 0 && first + kTokens <= span_.rows) {
      const float* start = input(first - (kTaps - 1));
#pragma unroll
      for (int i = 0; i < kTaps - 1 + kTokens; ++i) {
        load_floats<kUsual, kChannels>(start + i * call_.projected.columns, present, strip.inputs[i]);
      }
      return strip;
    }
#pragma unroll
    for (int i = 0; i < kTaps - 1 + kTokens; ++i) {
      const int token = first + i - (kTaps - 1);
      const bool is_history = i < kTaps - 1 && token < 0;
      const float* from =
          is_history ? history_ + call_.slots.ring_offset(span_.position + token) : input(min(token, span_.rows - 1));
      const bool counts = i >= kTaps - taps() && !(is_history && span_.position + token < 0);
      load_floats<kUsual, kChannels>(from, counts ? present : 0, strip.inputs[i]);
    }
    return strip;
  }

  __device__ __forceinline__ void get(const Strip& strip, int token, float (&out)[kChannels]) const {
#pragma unroll
    for (int i = 0; i < kChannels; ++i) {
      float sum = strip.inputs[token][i] * weights_[i][0];
#pragma unroll
      for (int tap = 1; tap < kTaps; ++tap) sum = fmaf(strip.inputs[token + tap][i], weights_[i][tap], sum);
      out[i] = silu_fast(sum);
    }
  }

  // Copies the span's last inputs to the histories of `heads` value heads. This falls to the thread that has loaded
  // the span's first strip, which is the old history's only reader.
  __device__ void save_history(int heads) const {
    const int kept = min(taps() - 1, span_.rows);
    float latest[kTaps - 1][kChannels];
#pragma unroll
    for (int back = 0; back < kTaps - 1; ++back) {
      load_floats<kUsual, kChannels>(input(span_.rows - 1 - back), back < kept ? present_ : 0, latest[back]);
    }
#pragma unroll 1
    for (int head = 0; head < heads; ++head) {
      float* history = history_ + head * call_.slots.ring * call_.slots.head_channels;
#pragma unroll
      for (int back = 0; back < kTaps - 1; ++back) {
        float* to = history + call_.slots.ring_offset(span_.position + span_.rows - 1 - back);
#pragma unroll
        for (int i = 0; i < kChannels; ++i) {
          if (back < kept && i < present_) to[i] = latest[back][i];
        }
      }
    }
  }

 private:
  __device__ int taps() const { return kUsual ? kUsualTaps : call_.layer.shape.conv_taps; }
  __device__ const float* input(int token) const { return first_input_ + int64_t{token} * call_.projected.columns; }

  const Call& call_;
  Span span_;
  int present_;
  const float* first_input_;
  float* history_;
  float weights_[kChannels][kTaps];
};

}  // namespace isobit::gpu::delta
