// The mask and the running softmax, on the C tiles of vendor.cuh: a row is a query, a column is a key.
#pragma once

#include "backend/gpu/attention/cache.cuh"

namespace isobit::gpu {

constexpr int kOctet = 8;  // columns of a C tile
constexpr float kNoPeak = -0x1p127F;

// The scales of the keys, or of the values, in a lane's columns of kTiles tiles.
template <typename Format, int kTiles>
class ColumnScales {
 public:
  // `first` is the scale of the first column.
  __device__ explicit ColumnScales(const float* first) {
    if constexpr (Format::kScaled) {
      const float2* pairs = reinterpret_cast<const float2*>(first) + threadIdx.x % 4;
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) pairs_[tile] = pairs[tile * kOctet / 2];
    }
  }

  // A lane has two columns of each tile.
  __device__ float operator[](int i) const { return i % 2 == 0 ? pairs_[i / 2].x : pairs_[i / 2].y; }

  // Of keys: turns the products in the upper (0) or lower (1) half of the tiles into scores.
  __device__ void apply(float (&tiles)[kTiles][4], int half, float query_scale) const {
    if constexpr (Format::kScaled) {
#pragma unroll
      for (int i = 0; i < 2 * kTiles; ++i) tiles[i / 2][2 * half + i % 2] *= (*this)[i] * query_scale;
    }
  }

 private:
  float2 pairs_[kTiles];
};

// One query's state, which the four lanes of its row share. Keys that it cannot see leave every bit of it as it was.
template <typename Format>
class RunningSoftmax {
 public:
  __device__ explicit RunningSoftmax(VisibleKeys visible) : visible_(visible) {}

  // Turns the scores in the upper (0) or lower (1) half of the tiles into weights for the cached values. Returns the
  // factor for the sum of weighted values so far.
  template <int kTiles>
  __device__ float advance(float (&tiles)[kTiles][4], int half, int first_key,
                           const ColumnScales<Format, kTiles>& value_scales) {
    const auto each = [&](auto visit) {
#pragma unroll
      for (int i = 0; i < 2 * kTiles; ++i) visit(tiles[i / 2][2 * half + i % 2], i);
    };

    if (!visible_.has_all(first_key, kTiles * kOctet)) {
      const int lane_key = first_key + threadIdx.x % 4 * 2;
      each([&](float& score, int i) { score = visible_.has(lane_key + i / 2 * kOctet + i % 2) ? score : -INFINITY; });
    }

    float highs[] = {peak_, peak_};
    each([&](float score, int i) { highs[i % 2] = fmaxf(highs[i % 2], score); });
    const float highest = lane_max<4>(fmaxf(highs[0], highs[1]));
    float factor = 1;
    if (highest > peak_ + kSlack) factor = exp2_fast(peak_ - highest), peak_ = highest;
    float sums[2] = {};
    each([&](float& score, int i) {
      score = exp2_fast(score - peak_);
      sums[i % 2] = i < 2 ? score : sums[i % 2] + score;
    });
    total_ = fmaf(total_, factor, sums[0] + sums[1]);

    if constexpr (Format::kScaled) {
      // A weight takes over its value's scale, and then needs one of its own to become float16 terms.
      largest_ *= factor;
      each([&](float& weight, int i) {
        if (weight != 0) weight *= value_scales[i];
        largest_ = fmaxf(largest_, weight);
      });
      largest_ = lane_max<4>(largest_);
      const HalfScale scaling(largest_);
      each([&](float& weight, int) { weight *= scaling.to_half; });
      factor = factor * unit_ * scaling.to_half;
      unit_ = scaling.from_half;
    }
    return factor;
  }

  // The result is unit * sum / total, in which a key with the score `peak` has the weight 1.
  __device__ float peak() const { return peak_; }
  __device__ float unit() const { return unit_; }
  __device__ float total() const { return lane_sum<4>(total_); }

 private:
  // The peak may trail the highest score by this much, so that most factors are 1 and can be skipped.
  static constexpr float kSlack = Format::kScaled ? 0 : 6;

  VisibleKeys visible_;
  float peak_ = kNoPeak;
  float total_ = 0;  // of this lane's columns
  float largest_ = 0;
  float unit_ = 1;
};

}  // namespace isobit::gpu
