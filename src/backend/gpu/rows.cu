// Ops that treat each row on its own.
#include "backend/gpu/operand.cuh"
#include "backend/gpu/ops.h"

namespace isobit::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kRun = 4;  // adjacent columns in a thread
constexpr int kSweep = kThreads * kRun;

// Zeros past the end.
__device__ void load_run(const float* row, int column, int columns, float (&out)[kRun]) {
  if (columns % kRun == 0) {
    const float4 run = column < columns ? *reinterpret_cast<const float4*>(row + column) : float4{};
    out[0] = run.x, out[1] = run.y, out[2] = run.z, out[3] = run.w;
    return;
  }
#pragma unroll
  for (int i = 0; i < kRun; ++i) out[i] = column + i < columns ? row[column + i] : 0;
}

// One block per row. The first kHeld sweeps stay in registers, so a decode step waits for memory only once.
template <int kHeld>
__global__ void __launch_bounds__(kThreads) normalize(Matrix x, const int32_t* rows, Norm norm, OperandLayout out) {
  allow_next_kernel();
  const int first = threadIdx.x * kRun;
  const bool has_norm = norm.scale != nullptr;
  float scales[kHeld][kRun];
#pragma unroll
  for (int i = 0; i < kHeld; ++i) load_run(norm.scale, first + i * kSweep, has_norm ? x.columns : 0, scales[i]);
  await_previous_kernel();

  const float* row = x.row(rows != nullptr ? rows[blockIdx.x] : blockIdx.x);
  float values[kHeld][kRun];
#pragma unroll
  for (int i = 0; i < kHeld; ++i) load_run(row, first + i * kSweep, x.columns, values[i]);
  float factor = 1;
  if (has_norm) {
    float squares = 0;
    const auto add_squares = [&](const float (&run)[kRun]) {
      for (const float value : run) squares = fmaf(value, value, squares);
    };
#pragma unroll
    for (int i = 0; i < kHeld; ++i) add_squares(values[i]);
    for (int column = first + kHeld * kSweep; column < x.columns; column += kSweep) {
      float run[kRun];
      load_run(row, column, x.columns, run);
      add_squares(run);
    }
    factor = 1 / sqrtf(block_sum<kThreads>(squares) / x.columns + norm.epsilon);
  }

  const auto store = [&](int column, float (&run)[kRun], const float (&scale)[kRun]) {
#pragma unroll
    for (int i = 0; i < kRun; ++i) run[i] = has_norm ? run[i] * factor * scale[i] : run[i];
    out.store(blockIdx.x, column, run, column < out.groups * kGroup);
  };
#pragma unroll
  for (int i = 0; i < kHeld; ++i) store(first + i * kSweep, values[i], scales[i]);
  for (int start = kHeld * kSweep; start < x.columns; start += kSweep) {
    load_run(row, start + first, x.columns, values[0]);
    load_run(norm.scale, start + first, has_norm ? x.columns : 0, scales[0]);
    store(start + first, values[0], scales[0]);
  }
}

__global__ void rotations(Step step, Rope rope, Matrix out) {
  allow_next_kernel();
  await_previous_kernel();
  const int index = blockIdx.x * kThreads + threadIdx.x;
  const int row = index / rope.pairs;
  const int pair = index % rope.pairs;
  if (row >= step.rows) return;
  double sine;
  double cosine;
  sincos(step.tokens[row].position * rope.frequencies[pair], &sine, &cosine);
  out.row(row)[pair] = static_cast<float>(cosine * rope.amplitude);
  out.row(row)[rope.pairs + pair] = static_cast<float>(sine * rope.amplitude);
}

}  // namespace

size_t operand_bytes(int rows, int columns) { return OperandLayout::max_bytes(rows, columns); }

void rms_norm(const Device& device, Matrix x, const int32_t* rows, const Norm& norm, Operand out) {
  const auto kernel = x.columns <= kSweep ? normalize<1> : x.columns <= 3 * kSweep ? normalize<3> : normalize<6>;
  launch(device, kernel, {dim3(out.rows), kThreads}, x, rows, norm, OperandLayout(out));
}

void rope_rotations(const Device& device, const Step& step, const Rope& rope, Matrix out) {
  launch(device, rotations, {dim3(ceil_div(step.rows * rope.pairs, kThreads)), kThreads}, step, rope, out);
}

}  // namespace isobit::gpu
