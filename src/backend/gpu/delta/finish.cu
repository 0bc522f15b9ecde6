// From the scan's outputs to the op's: the norm and its gate.
#include "backend/gpu/delta/chunked.cuh"
#include "backend/gpu/delta/convolution.cuh"

namespace isobit::gpu::delta {
namespace {

// A run of lanes takes one head of one row, eight values to a lane.
constexpr int kThreads = 256;
constexpr int kHeadLanes = 16;
constexpr int kRows = kThreads / kHeadLanes;
constexpr int kColumns = 8 * kHeadLanes;

// The last rows go first, while they are still in the L2 cache.
template <typename Math, bool kUsual>
__global__ void __launch_bounds__(kThreads) norm_and_gate(const Call call, const Chunks<Math> chunks, int first_row) {
  allow_next_kernel();
  const DeltaShape& shape = call.layer.shape;
  const int head = blockIdx.x;
  const int own_row = first_row + (gridDim.y - 1 - blockIdx.y) * kRows + threadIdx.x / kHeadLanes;
  const int row = min(own_row, call.projected.rows - 1);
  const int first_column = threadIdx.x % kHeadLanes * 8;
  const float* head_z = call.projected.row(row) + shape.z_column() + head * shape.value_dim;
  const auto load_eight = [&](const float* from, int column, float (&to)[8]) {
    load_floats<kUsual, 4>(from + column, shape.value_dim - column, to);
    load_floats<kUsual, 4>(from + column + 4, shape.value_dim - column - 4, to + 4);
  };
  const auto load_outputs = [&](int column, float (&to)[8]) {
    if (column < shape.value_dim) Packed<typename Math::Value, 8>::load(chunks.outputs(head, row) + column, to);
#pragma unroll
    for (int i = 0; i < 8; ++i) to[i] = column + i < shape.value_dim ? to[i] : 0;
  };
  await_previous_kernel();

  float z[8];
  float outputs[8];
  load_eight(head_z, first_column, z);
  float squares = 0;
  // Backwards, so that the first outputs are at hand afterwards.
  for (int first = (shape.value_dim - 1) / kColumns * kColumns; first >= 0; first -= kColumns) {
    load_outputs(first + first_column, outputs);
#pragma unroll
    for (const float output : outputs) squares = fmaf(output, output, squares);
  }
  const float inverse_rms = call.inverse_rms(lane_sum<kHeadLanes>(squares));
  for (int first = 0; first < shape.value_dim; first += kColumns) {
    const int column = first + first_column;
    if (first > 0) {
      load_eight(head_z, column, z);
      load_outputs(column, outputs);
    }
    float scales[8];
    load_eight(call.layer.output_norm.scale, column, scales);
#pragma unroll
    for (int i = 0; i < 8; ++i) outputs[i] *= inverse_rms * scales[i] * silu_fast(z[i]);
    call.out.store(row, head, column, outputs, row == own_row);
  }
}

}  // namespace

template <typename Math>
void finish(const Device& device, const Call& call, const Step& step, const Chunks<Math>& chunks) {
  const dim3 blocks(call.layer.shape.value_heads, ceil_div(step.rows - step.generated_rows, kRows));
  launch(device, is_usual(call) ? norm_and_gate<Math, true> : norm_and_gate<Math, false>, {blocks, kThreads}, call,
         chunks, step.generated_rows);
}

template void finish(const Device&, const Call&, const Step&, const Chunks<Rounded>&);
template void finish(const Device&, const Call&, const Step&, const Chunks<Exact>&);

}  // namespace isobit::gpu::delta
