// What happens to one head of one token, before attention (norm, rope, encoding) and after it (gate, encoding).
#pragma once

#include <numbers>

#include "backend/gpu/attention/cache.cuh"

namespace isobit::gpu {

constexpr float kLog2E = std::numbers::log2e_v<float>;

// Before attention a run of lanes holds a head, and each lane this many of its dimensions.
constexpr int kLaneDims = 8;
template <typename Format>
constexpr int kHeadLanes = Format::kDim / kLaneDims;

template <typename Format>
__device__ inline int lane_column() {
  return threadIdx.x % kHeadLanes<Format> * kLaneDims;
}

// Where the first term of a lane's dimensions lies in [group][term] planes of kRows rows.
template <typename Format, int kRows>
__device__ inline int lane_offset(int row) {
  const int column = lane_column<Format>();
  return column / kGroup * Format::kTerms * kRows * Format::kRowBytes + Format::offset(row, column % kGroup);
}

// Calls visit(job, whether it is usual). Real models' jobs get a copy of the code in which these facts are constants,
// so that it has no branches and several heads overlap.
template <typename Format, typename Visit>
__device__ inline void specialize(const AttentionJob& job, Visit visit) {
  constexpr Encoding kEncoding = Format::kFloat32 ? Encoding::kTwoHalves : Encoding::kBfloat;
  constexpr int kLaneRotations = 2 * kLaneDims;
  if (job.layer.shape.head_dim == Format::kDim && job.layer.rotations.columns % kLaneRotations == 0 &&
      job.out.encoding == kEncoding) {
    AttentionJob usual = job;
    usual.layer.shape.head_dim = Format::kDim;
    usual.layer.rotations.columns &= -kLaneRotations;
    usual.out.encoding = kEncoding;
    usual.unencoded = nullptr;
    visit(usual, std::true_type());
  } else {
    visit(job, std::false_type());
  }
}

// Gives zeros from `dim` on, or throughout unless `present`.
template <int kCount>
__device__ inline void load_dims(float (&values)[kCount], const float* head, int column, int dim, bool present = true) {
  if (dim % 4 == 0) {
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      const float4 four = present && column + i < dim ? *reinterpret_cast<const float4*>(head + column + i) : float4{};
      values[i] = four.x, values[i + 1] = four.y, values[i + 2] = four.z, values[i + 3] = four.w;
    }
  } else {
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = present && column + i < dim ? head[column + i] : 0;
  }
}

// Norms and turns heads. Loading is a step of its own, so that a caller can have several heads in flight.
template <typename Format>
class HeadTurner {
 public:
  struct Head {
    const float* source;
    const float* rotation;
    float values[kLaneDims];
    float cosines[kLaneDims];
    float sines[kLaneDims];
  };

  // Reads only weights.
  __device__ HeadTurner(const Attention& layer, const Norm& norm, float gain)
      : layer_(layer), norm_(norm), gain_(gain) {
#pragma unroll
    for (int i = 0; i < kLaneDims; ++i) scales_[i] = scale(column_ + i);
  }

  __device__ Head load(const float* source, int row) const {
    Head head{source, layer_.rotations.row(row)};
    load_dims(head.values, source, column_, dim());
    if (turns_whole_lanes() && column_ < 2 * pairs()) {
      const int pair = column_ < pairs() ? column_ : column_ - pairs();
      load_dims(head.cosines, head.rotation + pair, 0, kLaneDims);
      load_dims(head.sines, head.rotation + pairs() + pair, 0, kLaneDims);
    }
    return head;
  }

  // The whole warp calls this.
  __device__ void turn(Head& head) const {
    float squares = 0;
#pragma unroll
    for (int i = 0; i < kLaneDims; ++i) squares = fmaf(head.values[i], head.values[i], squares);
    squares = lane_sum<kHeadLanes<Format>>(squares);
    const float inverse = gain_ * rsqrtf(fmaf(squares, inverse_dim_, epsilon_));
#pragma unroll
    for (int i = 0; i < kLaneDims; ++i) head.values[i] = head.values[i] * inverse * scales_[i];

    if (turns_whole_lanes()) {
      const int other_lane = threadIdx.x % kWarp + (partner(column_) - column_) / kLaneDims;
#pragma unroll
      for (int i = 0; i < kLaneDims; ++i) {
        const float other = shuffle(head.values[i], other_lane);
        if (column_ < 2 * pairs()) rotate(head.values[i], other, column_, head.cosines[i], head.sines[i]);
      }
    } else {
#pragma unroll
      for (int i = 0; i < kLaneDims; ++i) {
        const int own = column_ + i;
        if (own >= 2 * pairs()) continue;
        const float* cosine = head.rotation + min(own, partner(own));
        rotate(head.values[i], head.source[partner(own)] * inverse * scale(partner(own)), own, *cosine,
               cosine[pairs()]);
      }
    }
  }

 private:
  __device__ int dim() const { return layer_.shape.head_dim; }
  __device__ int pairs() const { return layer_.rotations.columns >> 1; }
  __device__ bool turns_whole_lanes() const { return pairs() % kLaneDims == 0; }
  __device__ int partner(int column) const { return column < pairs() ? column + pairs() : column - pairs(); }
  __device__ float scale(int column) const { return norm_.scale && column < dim() ? norm_.scale[column] : 1; }

  __device__ void rotate(float& value, float other, int column, float cosine, float sine) const {
    value = fmaf(value, cosine, other * (column < pairs() ? -sine : sine));
  }

  const Attention& layer_;
  const Norm& norm_;
  float gain_;
  int column_ = lane_column<Format>();
  // With no norm, these make every head's mean square 1.
  float inverse_dim_ = norm_.scale ? reciprocal_fast(dim()) : 0;
  float epsilon_ = norm_.scale ? norm_.epsilon : 1;
  float scales_[kLaneDims];
};

// Queries carry the score's scale, and log2(e) so that the softmax can use powers of two.
template <typename Format>
__device__ inline HeadTurner<Format> query_turner(const Attention& layer) {
  return {layer, layer.query_norm, layer.score_scale * kLog2E};
}

// The E4M3 number nearest to a value whose magnitude is at most 256, with ties to even.
__device__ inline uint32_t nearest_fp8(float value) {
  constexpr int kDroppedBits = 20;
  constexpr uint32_t kExponentMask = 0x7F800000;
  const float magnitude = fabsf(value);
  // The last bit of this number is worth the last bit of the result, so adding it rounds.
  const float rounder =
      __uint_as_float(__float_as_uint(fmaxf(magnitude, 0x1p-6F)) & kExponentMask) * (1 << kDroppedBits);
  const float rebiased = (magnitude + rounder - rounder) * 0x1p-120F;
  return (__float_as_uint(value) >> 24 & 0x80) | (__float_as_uint(rebiased) >> kDroppedBits & 0x7F);
}

// A lane's part of a head, as the terms of the cache.
template <typename Format>
class EncodedHead {
 public:
  // The whole warp calls this.
  __device__ explicit EncodedHead(float (&values)[kLaneDims]) {
    if constexpr (Format::kScaled) {
      constexpr float kBelowHalf = Format::kFp8 ? 128 : 1;
      float largest = 0;
#pragma unroll
      for (const float value : values) largest = fmaxf(largest, fabsf(value));
      const HalfScale scaling(lane_max<kHeadLanes<Format>>(largest));
      scale_ = scaling.from_half * kBelowHalf;
#pragma unroll
      for (float& value : values) value *= scaling.to_half * (1 / kBelowHalf);
    }
    if constexpr (Format::kFp8) {
      terms_[0] = {};
#pragma unroll
      for (int i = 0; i < kLaneDims; ++i) (i < 4 ? terms_[0].x : terms_[0].y) |= nearest_fp8(values[i]) << (i % 4 * 8);
    } else {
      const auto pair = [&](int i) { return take_term<typename Format::Element>(values[i], values[i + 1]); };
#pragma unroll
      for (int term = 0; term < Format::kTerms; ++term) terms_[term] = {pair(0), pair(2), pair(4), pair(6)};
    }
  }

  // Into [group][term] planes of kRows rows.
  template <int kRows>
  __device__ void store(std::byte* planes, int row, float* scale) const {
    std::byte* first = planes + lane_offset<Format, kRows>(row);
#pragma unroll
    for (int term = 0; term < Format::kTerms; ++term) {
      *reinterpret_cast<Term*>(first + term * kRows * Format::kRowBytes) = terms_[term];
    }
    if (Format::kScaled && lane_column<Format>() == 0) *scale = scale_;
  }

  __device__ void store_in_page(Side side, std::byte* page, int position) const {
    const int row = position % kPageTokens;
    store<kPageTokens>(page + Format::planes_offset(side), row,
                       reinterpret_cast<float*>(page + Format::scales_offset(side)) + row);
  }

 private:
  using Term = std::conditional_t<Format::kFp8, uint2, uint4>;

  Term terms_[Format::kTerms];
  float scale_ = 1;
};

// A row's key or value. The whole warp calls this with one side.
template <typename Format>
__device__ inline EncodedHead<Format> cache_entry(const AttentionJob& job, const HeadTurner<Format>& key_turner,
                                                  Side side, int row, int kv_head) {
  const AttentionShape& shape = job.layer.shape;
  const float* input = job.projected.row(row) + kv_head * shape.head_dim;
  typename HeadTurner<Format>::Head head{};
  if (side == Side::kKeys) {
    head = key_turner.load(input + shape.key_column(), row);
    key_turner.turn(head);
  } else {
    load_dims(head.values, input + shape.value_column(), lane_column<Format>(), shape.head_dim);
  }
  return EncodedHead<Format>(head.values);
}

// Where kCount results of one head go. Loads their gates when it is made.
template <int kCount>
class Outlet {
 public:
  Outlet() = default;

  __device__ Outlet(const AttentionJob& job, int row, int head, int column) : row_(row), head_(head), column_(column) {
    const int dim = job.layer.shape.head_dim;
    load_dims(gates_, job.query(row, head) + dim, column, dim, job.layer.shape.gated);
  }

  // The whole warp calls this, as OperandLayout::store asks.
  __device__ void write(const AttentionJob& job, float (&values)[kCount], bool present) const {
    const AttentionShape& shape = job.layer.shape;
    if (shape.gated) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) values[i] *= reciprocal_fast(1 + exp2_fast(gates_[i] * -kLog2E));
    }
    const int column = head_ * shape.head_dim + column_;
    if (job.unencoded == nullptr) {
      job.out.store(row_, column, values, present && column_ < shape.head_dim);
    } else if (present) {
      float* out = job.unencoded + int64_t{row_} * shape.output_columns() + column;
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        if (column_ + i < shape.head_dim) out[i] = values[i];
      }
    }
  }

 private:
  int row_;
  int head_;
  int column_;
  float gates_[kCount];
};

}  // namespace isobit::gpu
