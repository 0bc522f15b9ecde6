// The ways to store a matmul's result.
#pragma once

#include "backend/gpu/matmul/matmul.cuh"

namespace isobit::gpu {

// One strip's C tiles in a warp, from the first of `tokens` on.
template <typename Math, int kOctets>
class StripResult {
 public:
  __device__ StripResult(const Matmul& job, int strip, const TokenTile& tokens, const float (&sums)[kOctets][4])
      : job_(job),
        sums_(sums),
        row_(strip * kStripRows + threadIdx.x % kWarp / 4 * 2),
        token_(tokens.first + threadIdx.x % 4 * 2),
        end_(tokens.end) {
    // An overhanging strip yields zeros, which are the next operand's padding.
    present_ = strip < job.weight.strips;
    if (kScaled && present_) scales_ = lane_row_scales(job.weight, strip, tokens.expert);
  }

  __device__ void store() const {
    const int columns = job_.outputs;
    if (row_ >= columns) return;
    const bool has_second = row_ + 1 < columns;
    const float2 bias = job_.bias == nullptr ? float2{} : float2{job_.bias[row_], job_.bias[row_ + has_second]};
    const auto for_each_pair = [&](auto write) {
#pragma unroll
      for (int i = 0; i < 2 * kOctets; ++i) {
        const int token = token_ + i / 2 * kOctet + i % 2;
        const float2 pair = outputs(i / 2, i % 2);
        if (token < end_) write(job_.out.row(token) + row_, float2{pair.x + bias.x, pair.y + bias.y});
      }
    };
    if ((columns | job_.out.columns) % 2 != 0 || reinterpret_cast<uintptr_t>(job_.out.data) % sizeof(float2) != 0) {
      for_each_pair([&](float* out, float2 pair) {
        out[0] = job_.ending == Ending::kAdd ? out[0] + pair.x : pair.x;
        if (has_second) out[1] = job_.ending == Ending::kAdd ? out[1] + pair.y : pair.y;
      });
    } else if (job_.ending == Ending::kAdd) {
      for_each_pair([](float* out, float2 pair) { add_without_waiting(out, pair); });
    } else {
      for_each_pair([](float* out, float2 pair) { *reinterpret_cast<float2*>(out) = pair; });
    }
  }

  // Writes activation(gate) * up for kCount octets into the rows of `staging` from `staging_token` on.
  template <int kCount, int kColumns>
  __device__ void stage_gated(int first_octet, float (*staging)[kColumns], int staging_token, int first_row) const {
#pragma unroll
    for (int i = 0; i < 2 * kCount; ++i) {
      if (first_octet + i / 2 >= kOctets) break;
      const auto [gate, up] = outputs(first_octet + i / 2, i % 2);
      staging[staging_token + i / 2 * kOctet + threadIdx.x % 4 * 2 + i % 2][(row_ - first_row) / 2] =
          present_ ? activate(gate) * up : 0;
    }
  }

 private:
  static constexpr bool kScaled = Math::kScaled;

  // Both activations are x times a sigmoid.
  __device__ float activate(float x) const {
    const float logit = job_.activation == Activation::kSilu ? x : x * fmaf(x * x, 0.0713548163F, 1.5957691216F);
    return Math::kTerms > 1 ? x * sigmoid(logit) : __fdividef(x, 1 + __expf(-logit));
  }

  __device__ float2 outputs(int octet, int token) const {
    const float2 pair{sums_[octet][token], sums_[octet][2 + token]};
    return kScaled ? float2{pair.x * scales_.x, pair.y * scales_.y} : pair;
  }

  const Matmul& job_;
  const float (&sums_)[kOctets][4];
  int row_;
  int token_;
  int end_;
  bool present_;
  float2 scales_{};
};

// Gated outputs pass through shared memory, since a group's scale needs all its columns. The padding spreads a C
// tile over the banks.
template <int kRows>
constexpr int kStagingColumns = kRows / 2 + 4;

// An aligned run of kThreads threads moves `tokens` rows of `staging` into the next operand.
template <int kThreads, int kRows>
__device__ void flush_gated(const Matmul& job, const float (*staging)[kStagingColumns<kRows>], int tokens,
                            int first_token, int end_token, int first_row) {
  constexpr int kColumns = 4;
  constexpr int kRunsPerToken = kRows / 2 / kColumns;
  for (int index = threadIdx.x % kThreads; index < tokens * kRunsPerToken; index += kThreads) {
    const int token = first_token + index / kRunsPerToken;
    const int column = first_row / 2 + index % kRunsPerToken * kColumns;
    const float4 run = reinterpret_cast<const float4*>(staging[index / kRunsPerToken])[index % kRunsPerToken];
    float values[kColumns] = {run.x, run.y, run.z, run.w};
    job.gated.store(token, column, values, token < end_token && column < job.gated.groups * kGroup);
  }
}

}  // namespace isobit::gpu
