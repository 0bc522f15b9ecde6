// Chooses a matmul kernel. The choice changes the speed and never the bits.
#include <algorithm>
#include <array>

#include "backend/gpu/matmul/matmul.cuh"
#include "backend/gpu/ops.h"

namespace isobit::gpu {
namespace {

template <Encoding kEncoding>
std::vector<MatmulKernel> kernels_for() {
  std::vector<MatmulKernel> kernels = portable_kernels<kEncoding>();
  std::ranges::copy(hopper_kernels<kEncoding>(), std::back_inserter(kernels));
  return kernels;
}

bool can_run(const MatmulKernel& kernel, const Device& device, const Matmul& job) {
  return (device.hopper || !kernel.hopper) && kernel.shared_bytes <= device.max_shared_bytes &&
         job.weight.blocks % kernel.blocks_per_stage == 0 &&
         (job.ending != Ending::kGate || kernel.rows % kGatedRows == 0);
}

// Roughly, in cycles for each block of K. The constants fit timings of every kernel on an H100.
double cost(const MatmulKernel& kernel, const Device& device, const Matmul& job) {
  const int terms = terms_of(job.x.encoding);
  const double multiplying = 1.0 * kernel.rows * kernel.tokens * terms / (kernel.hopper ? 32 : 12);
  const double copying = (kernel.rows + kernel.tokens * terms) * kGroupBytes / 57.0;
  const bool many_small_copies = kernel.blocks_per_stage > 1 && terms > 1 && kernel.tokens != job.x.padded_rows;
  const double waiting = 170.0 / kernel.blocks_per_stage / kernel.residents + (many_small_copies ? 80 : 0);
  const double one_tile = std::max(multiplying, copying) + waiting;

  const int tiles = ceil_div(job.weight.strips * kStripRows, kernel.rows) * ceil_div(job.tokens, kernel.tokens);
  const double reading_memory = job.weight.strips * kBlockBytes / (16.6 * device.multiprocessors);
  // Where memory is the limit, small tiles leave it idle for less time at the end.
  return std::max(ceil_div(tiles, device.multiprocessors) * one_tile, reading_memory) + one_tile / 6;
}

void multiply(const Device& device, Matmul job) {
  if (is_narrow(job)) {
    multiply_narrow(device, job);
    return;
  }
  constexpr int kHandoverBytes = 8 << 20;
  job.handover_block = std::max(0, job.weight.blocks - 1 - kHandoverBytes / kBlockBytes / job.weight.strips);
  static const std::array kKernels = {kernels_for<Encoding::kBfloat>(), kernels_for<Encoding::kHalf>(),
                                      kernels_for<Encoding::kTwoHalves>()};
  const auto best = std::ranges::min_element(
      kKernels[static_cast<int>(job.x.encoding)], {},
      [&](const MatmulKernel& kernel) { return can_run(kernel, device, job) ? cost(kernel, device, job) : INFINITY; });
  best->launch(device, job);
}

}  // namespace

void linear(const Device& device, Operand x, const Weight& weight, const float* bias, Matrix out) {
  multiply(device, {layout_of(weight), OperandLayout(x), x.rows, Ending::kStore, bias, out, OperandLayout(Operand{})});
}

void linear_add(const Device& device, Operand x, const Weight& weight, const float* bias, Matrix residual) {
  multiply(device,
           {layout_of(weight), OperandLayout(x), x.rows, Ending::kAdd, bias, residual, OperandLayout(Operand{})});
}

void linear_gated(const Device& device, Operand x, const Weight& gate_up, Operand out) {
  multiply(device, {layout_of(gate_up), OperandLayout(x), x.rows, Ending::kGate, nullptr, {}, OperandLayout(out)});
}

}  // namespace isobit::gpu
