// Ops that treat each row on its own.
#include "backend/gpu/norm.cuh"
#include "backend/gpu/operand.cuh"
#include "backend/gpu/ops.h"

namespace isobit::gpu {
namespace {

template <int kHeld>
__global__ void __launch_bounds__(kRowThreads) normalize(Matrix x, const int32_t* rows, Norm norm, OperandLayout out) {
  allow_next_kernel();
  RowNorm<kHeld> row_norm(norm, x.columns);
  await_previous_kernel();
  row_norm.apply(x.row(rows != nullptr ? rows[blockIdx.x] : blockIdx.x),
                 [&](int column, Run& run) { out.store(blockIdx.x, column, run, column < out.groups * kGroup); });
}

__global__ void __launch_bounds__(kRowThreads) normalize_and_add(Matrix x, Norm norm, Matrix residual) {
  allow_next_kernel();
  RowNorm<6> row_norm(norm, x.columns);
  await_previous_kernel();
  row_norm.apply(x.row(blockIdx.x),
                 [&](int column, Run& run) { add_run(residual.row(blockIdx.x), column, x.columns, run); });
}

__global__ void rotations(Step step, Rope rope, Matrix out) {
  allow_next_kernel();
  await_previous_kernel();
  const int index = blockIdx.x * kRowThreads + threadIdx.x;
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
  launch(device, kernel, {dim3(out.rows), kRowThreads}, x, rows, norm, OperandLayout(out));
}

void add_normed(const Device& device, Matrix x, const Norm& norm, Matrix residual) {
  launch(device, normalize_and_add, {dim3(x.rows), kRowThreads}, x, norm, residual);
}

void rope_rotations(const Device& device, const Step& step, const Rope& rope, Matrix out) {
  launch(device, rotations, {dim3(ceil_div(step.rows * rope.pairs, kRowThreads)), kRowThreads}, step, rope, out);
}

}  // namespace isobit::gpu
