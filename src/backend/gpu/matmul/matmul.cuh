// What the matmul kernels share: the problem, the arithmetic and the ways to store a result.
//
// An output is one walk over K from first column to last, with no split, so every tile size gives the same bits.
// A bfloat16 walk stays inside the tensor core. A float16 walk starts afresh at each block, small term first, and
// adds block * scale to a float32 register.
#pragma once

#include <vector>

#include "backend/gpu/device.h"
#include "backend/gpu/operand.cuh"
#include "backend/gpu/weights.h"

namespace isobit::gpu {

enum class Ending : int { kStore, kAdd, kGate };

struct Matmul {
  WeightLayout weight;
  OperandLayout x;
  int tokens;
  Ending ending;
  const float* bias;
  Matrix out;           // unless kGate
  OperandLayout gated;  // for kGate

  // Memory idles between two matmuls unless the second starts to read just as the first runs dry. So the next kernel
  // is let in only when the copying reaches `handover_block`.
  int handover_block = 0;
};

// A kernel, by the part of the output that one block of threads computes at a time.
struct MatmulKernel {
  int rows;
  int tokens;
  int blocks_per_stage;
  int residents;  // on a multiprocessor
  size_t shared_bytes;
  bool hopper;
  void (*launch)(const Device&, const Matmul&);
};

bool is_narrow(const Matmul& job);
void multiply_narrow(const Device& device, const Matmul& job);

template <Encoding kEncoding>
std::vector<MatmulKernel> portable_kernels();
template <Encoding kEncoding>
std::vector<MatmulKernel> hopper_kernels();

constexpr int kOctet = 8;  // the tokens of one C tile
// A gated tile must yield whole groups of the next operand.
constexpr int kGatedRows = 2 * kGroup;

template <Encoding kEncoding>
struct Arithmetic {
  static constexpr bool kScaled = kEncoding != Encoding::kBfloat;
  static constexpr int kTerms = terms_of(kEncoding);
  using Element = std::conditional_t<kScaled, Half, Bfloat>;

  // A block is a chain of kTerms * kTilesPerBlock products.
  static constexpr int term_of(int link) { return kTerms - 1 - link / kTilesPerBlock; }
};

// One step of a pipeline in shared memory.
template <Encoding kEncoding, int kRows, int kTokens, int kBlocks>
struct MatmulStage {
  static constexpr int kStrips = kRows / kStripRows;
  static constexpr int kInner = kStrips < kSlabStrips ? kStrips : kSlabStrips;

  alignas(1024) std::byte terms[kBlocks][terms_of(kEncoding)][kTokens][kGroupBytes];
  uint4 weights[kStrips / kInner][kBlocks][kInner][kTilesPerBlock][kWarp];

  __device__ void load_weights(unsigned strip, int block, uint4 (&tiles)[kTilesPerBlock]) const {
#pragma unroll
    for (int i = 0; i < kTilesPerBlock; ++i)
      tiles[i] = weights[strip / kInner][block][strip % kInner][i][threadIdx.x % kWarp];
  }
};

// The scales of this lane's two tokens.
__device__ inline float2 lane_scales(const float* octet) {
  return reinterpret_cast<const float2*>(octet)[threadIdx.x % 4];
}

__device__ inline void add_scaled(float (&sums)[4], const float (&block)[4], float2 scales) {
#pragma unroll
  for (int i = 0; i < 4; ++i) sums[i] = fmaf(block[i], i % 2 == 0 ? scales.x : scales.y, sums[i]);
}

// One strip's C tiles in a warp, from the token `first_token` on.
template <Encoding kEncoding, int kOctets>
class StripResult {
 public:
  __device__ StripResult(const Matmul& job, int strip, int first_token, const float (&sums)[kOctets][4])
      : job_(job),
        sums_(sums),
        row_(strip * kStripRows + threadIdx.x % kWarp / 4 * 2),
        token_(first_token + threadIdx.x % 4 * 2) {
    // An overhanging strip yields zeros, which are the next operand's padding.
    present_ = strip < job.weight.strips;
    if (kScaled && present_) scales_ = *reinterpret_cast<const float2*>(job.weight.row_scales + row_);
  }

  __device__ void store() const {
    const int columns = job_.out.columns;
    if (row_ >= columns) return;
    const bool has_second = row_ + 1 < columns;
    const float2 bias = job_.bias == nullptr ? float2{} : float2{job_.bias[row_], job_.bias[row_ + has_second]};
    const auto for_each_pair = [&](auto write) {
#pragma unroll
      for (int i = 0; i < 2 * kOctets; ++i) {
        const int token = token_ + i / 2 * kOctet + i % 2;
        const float2 pair = outputs(i / 2, i % 2);
        if (token < job_.tokens) write(job_.out.row(token) + row_, float2{pair.x + bias.x, pair.y + bias.y});
      }
    };
    if (columns % 2 != 0) {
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

  // Writes silu(gate) * up for kCount octets into the rows of `staging` from `staging_token` on.
  template <int kCount, int kColumns>
  __device__ void stage_gated(int first_octet, float (*staging)[kColumns], int staging_token, int first_row) const {
#pragma unroll
    for (int i = 0; i < 2 * kCount; ++i) {
      if (first_octet + i / 2 >= kOctets) break;
      const auto [gate, up] = outputs(first_octet + i / 2, i % 2);
      const float activated = kEncoding == Encoding::kTwoHalves ? silu(gate) : __fdividef(gate, 1 + __expf(-gate));
      staging[staging_token + i / 2 * kOctet + threadIdx.x % 4 * 2 + i % 2][(row_ - first_row) / 2] =
          present_ ? activated * up : 0;
    }
  }

 private:
  static constexpr bool kScaled = Arithmetic<kEncoding>::kScaled;

  __device__ float2 outputs(int octet, int token) const {
    const float2 pair{sums_[octet][token], sums_[octet][2 + token]};
    return kScaled ? float2{pair.x * scales_.x, pair.y * scales_.y} : pair;
  }

  const Matmul& job_;
  const float (&sums_)[kOctets][4];
  int row_;
  int token_;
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
                            int first_token, int first_row) {
  constexpr int kRun = 4;
  constexpr int kRunsPerToken = kRows / 2 / kRun;
  for (int index = threadIdx.x % kThreads; index < tokens * kRunsPerToken; index += kThreads) {
    const int token = first_token + index / kRunsPerToken;
    const int column = first_row / 2 + index % kRunsPerToken * kRun;
    const float4 run = reinterpret_cast<const float4*>(staging[index / kRunsPerToken])[index % kRunsPerToken];
    float values[kRun] = {run.x, run.y, run.z, run.w};
    job.gated.store(token, column, values, token < job.tokens && column < job.gated.groups * kGroup);
  }
}

}  // namespace isobit::gpu
