// The RMS norm of one row by one block, whatever becomes of the result.
#pragma once

#include "backend/gpu/math.cuh"
#include "ops/tensors.h"

namespace isobit::gpu {

constexpr int kRowThreads = 256;
constexpr int kRun = 4;  // adjacent columns in a thread
constexpr int kSweep = kRowThreads * kRun;
using Run = float[kRun];

// Zeros past the end.
__device__ inline void load_run(const float* row, int column, int columns, Run& out) {
  if (columns % kRun == 0) {
    const float4 run = column < columns ? *reinterpret_cast<const float4*>(row + column) : float4{};
    out[0] = run.x, out[1] = run.y, out[2] = run.z, out[3] = run.w;
    return;
  }
#pragma unroll
  for (int i = 0; i < kRun; ++i) out[i] = column + i < columns ? row[column + i] : 0;
}

// Only one thread may add to a place.
__device__ inline void add_run(float* row, int column, int columns, const Run& run) {
#pragma unroll
  for (int i = 0; i < kRun; i += 2) {
    if (column + i >= columns) return;
    if (columns % 2 == 0) {
      add_without_waiting(row + column + i, {run[i], run[i + 1]});
    } else {
      row[column + i] += run[i];
      if (column + i + 1 < columns) row[column + i + 1] += run[i + 1];
    }
  }
}

// The first kHeld sweeps stay in registers, so a decode step waits for memory only once.
template <int kHeld>
class RowNorm {
 public:
  // Reads only weights.
  __device__ RowNorm(const Norm& norm, int columns) : norm_(norm), columns_(columns) {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) load_scales(i * kSweep, scales_[i]);
  }

  // Every thread calls take(column, run) once for each sweep.
  template <typename Take>
  __device__ void apply(const float* row, Take take) {
    Run values[kHeld];
#pragma unroll
    for (int i = 0; i < kHeld; ++i) load_run(row, first() + i * kSweep, columns_, values[i]);
    const float factor = has_norm() ? inverse_rms(row, values) : 1;
    const auto finish = [&](int start, Run& run, const Run& scales) {
#pragma unroll
      for (int i = 0; i < kRun; ++i) run[i] = has_norm() ? run[i] * factor * scales[i] : run[i];
      take(start + first(), run);
    };
#pragma unroll
    for (int i = 0; i < kHeld; ++i) finish(i * kSweep, values[i], scales_[i]);
    for (int start = kHeld * kSweep; start < columns_; start += kSweep) {
      load_run(row, start + first(), columns_, values[0]);
      load_scales(start, scales_[0]);
      finish(start, values[0], scales_[0]);
    }
  }

 private:
  __device__ static int first() { return threadIdx.x * kRun; }
  __device__ bool has_norm() const { return norm_.scale != nullptr; }
  __device__ void load_scales(int start, Run& out) const {
    load_run(norm_.scale, start + first(), has_norm() ? columns_ : 0, out);
  }

  __device__ float inverse_rms(const float* row, const Run (&held)[kHeld]) const {
    float squares = 0;
    const auto add_squares = [&](const Run& run) {
      for (const float value : run) squares = fmaf(value, value, squares);
    };
#pragma unroll
    for (int i = 0; i < kHeld; ++i) add_squares(held[i]);
    for (int column = first() + kHeld * kSweep; column < columns_; column += kSweep) {
      Run run;
      load_run(row, column, columns_, run);
      add_squares(run);
    }
    return 1 / sqrtf(block_sum<kRowThreads>(squares) / columns_ + norm_.epsilon);
  }

  Norm norm_;
  int columns_;
  Run scales_[kHeld];
};

}  // namespace isobit::gpu
