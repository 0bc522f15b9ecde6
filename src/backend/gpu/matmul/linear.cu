// Chooses a matmul kernel. The choice changes the speed and never the bits.
#include <algorithm>
#include <array>
#include <cstdlib>

#include "backend/gpu/matmul/matmul.cuh"
#include "backend/gpu/ops.h"
#include "base/error.h"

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
         job.weight.blocks % kernel.blocks_per_stage == 0 && (job.ending != Ending::kGate || kernel.rows % kGatedRows == 0);
}

// Roughly, in cycles for each block of K.
double cost(const MatmulKernel& kernel, const Device& device, const Matmul& job) {
  const int terms = terms_of(job.x.encoding);
  const int tiles = ceil_div(job.weight.strips * kStripRows, kernel.rows) * ceil_div(job.tokens, kernel.tokens);
  const double multiplying = 1.0 * kernel.rows * kernel.tokens * terms / (kernel.hopper ? 32 : 16);
  const double copying = (kernel.rows + std::min(kernel.tokens, job.tokens) * terms) * kGroupBytes / 40.0;
  return ceil_div(tiles, device.multiprocessors) * (std::max(multiplying, copying) + 30);
}

void multiply(const Device& device, const Matmul& job) {
  static const std::array kKernels = {kernels_for<Encoding::kBfloat>(), kernels_for<Encoding::kHalf>(),
                                      kernels_for<Encoding::kTwoHalves>()};
  const auto& kernels = kKernels[static_cast<int>(job.x.encoding)];
  if (const char* forced = getenv("TILE")) {  // TEMPORARY
    const size_t index = atoi(forced);
    require(index < kernels.size() && can_run(kernels[index], device, job), "no");
    require(kernels[index].tokens < 2 * std::max(job.tokens, 8) && kernels[index].tokens * 16 >= job.tokens, "no");
    return kernels[index].launch(device, job);
  }
  const auto best = std::ranges::min_element(kernels, {}, [&](const MatmulKernel& kernel) {
    return can_run(kernel, device, job) ? cost(kernel, device, job) : INFINITY;
  });
  best->launch(device, job);
}

}  // namespace

void linear(const Device& device, Operand x, const Weight& weight, const float* bias, Matrix out) {
  multiply(device, {layout_of(weight), OperandLayout(x), x.rows, Ending::kStore, bias, out, OperandLayout(Operand{})});
}

void linear_add(const Device& device, Operand x, const Weight& weight, const float* bias, Matrix residual) {
  multiply(device, {layout_of(weight), OperandLayout(x), x.rows, Ending::kAdd, bias, residual, OperandLayout(Operand{})});
}

void linear_gated(const Device& device, Operand x, const Weight& gate_up, Operand out) {
  multiply(device, {layout_of(gate_up), OperandLayout(x), x.rows, Ending::kGate, nullptr, {}, OperandLayout(out)});
}

}  // namespace isobit::gpu
