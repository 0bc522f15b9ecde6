// Chooses a matmul kernel. The choice changes the speed and never the bits.
#include <algorithm>
#include <array>
#include <cmath>

#include "backend/gpu/matmul/matmul.cuh"
#include "backend/gpu/ops.h"

namespace isobit::gpu {
namespace {

struct KernelSet {
  void (*narrow)(const Device&, const Matmul&);
  std::vector<MatmulKernel> tiled;
};

template <typename Math>
KernelSet kernels_of() {
  KernelSet kernels{multiply_narrow<Math>, portable_kernels<Math>()};
  std::ranges::copy(hopper_kernels<Math>(), std::back_inserter(kernels.tiled));
  return kernels;
}

const KernelSet& kernels_for(const Matmul& job) {
  static const std::array kPlain = {kernels_of<PlainBfloat>(), kernels_of<PlainHalf>(), kernels_of<PlainTwoHalves>()};
  static const std::array kCoded = {kernels_of<CodedBfloat>(), kernels_of<CodedHalf>(), kernels_of<CodedTwoHalves>()};
  return (job.weight.coded ? kCoded : kPlain)[static_cast<int>(job.x.encoding)];
}

bool can_run(const MatmulKernel& kernel, const Device& device, const Matmul& job) {
  constexpr size_t kReservedBytes = 1024;  // for each block but the first, which the limit allows for
  const size_t shared_bytes = kernel.residents * (kernel.shared_bytes(job.weight) + kReservedBytes) - kReservedBytes;
  const WeightLayout& weight = job.weight;
  const bool suits_hopper =
      device.hopper && (!weight.coded || (weight.is_uniform() && weight.rows[0].format >= kFirstPackedFormat));
  return (suits_hopper || !kernel.hopper) && shared_bytes <= device.max_shared_bytes &&
         job.weight.blocks % kernel.blocks_per_stage == 0 &&
         (job.ending != Ending::kGate || kernel.rows % kGatedRows == 0);
}

// If routing is uniform.
double likely_experts(const Routing& routing) {
  return -routing.experts * std::expm1(-1.0 * routing.picks / routing.experts);
}

int likely_token_tiles(const Matmul& job, int tile_tokens) {
  if (!job.is_routed()) return ceil_div(job.tokens, tile_tokens);
  const double experts = likely_experts(job.routing);
  const double mean = job.routing.picks / experts;
  const auto tiles = [&](double deviations) {
    return std::max(1.0, std::ceil((mean + deviations * std::sqrt(mean)) / tile_tokens));
  };
  return static_cast<int>(std::ceil(experts * (tiles(-1) + tiles(1)) / 2));
}

// Roughly, in cycles for each block of K. The constants fit timings of every kernel on an H100.
double tile_cycles(const MatmulKernel& kernel, const Matmul& job) {
  if (job.weight.coded) {
    // For a slab: unpacking, and then each token. By encoding.
    constexpr std::array kUnpacking = {310.0, 330.0, 480.0};
    constexpr std::array kForToken = {1.15, 3.0, 6.5};
    const auto encoding = static_cast<int>(job.x.encoding);
    const double slab = kUnpacking[encoding] + kForToken[encoding] * kernel.tokens;
    return kernel.rows / 64.0 * slab * (kernel.hopper ? 1 : 2.5) + 70.0 / kernel.residents;
  }
  const int terms = terms_of(job.x.encoding);
  const double multiplying = 1.0 * kernel.rows * kernel.tokens * terms / (kernel.hopper ? 32 : 12);
  const double copying = (kernel.rows + kernel.tokens * terms) * kGroupBytes / 57.0;
  const bool many_small_copies = kernel.blocks_per_stage > 1 && terms > 1 && kernel.tokens != job.x.padded_rows;
  const double waiting = 170.0 / kernel.blocks_per_stage / kernel.residents + (many_small_copies ? 80 : 0);
  return std::max(multiplying, copying) + waiting;
}

double cost(const MatmulKernel& kernel, const Device& device, const Matmul& job) {
  const double one_tile = tile_cycles(kernel, job);
  const int tiles = ceil_div(job.weight.strips * kStripRows, kernel.rows) * likely_token_tiles(job, kernel.tokens);
  const double strips = job.weight.strips * (job.is_routed() ? likely_experts(job.routing) : 1);
  const double reading_memory = strips * job.weight.block_bytes / (16.6 * device.multiprocessors);
  // Where memory is the limit, small tiles leave it idle for less time at the end.
  return std::max(ceil_div(tiles, device.multiprocessors) * one_tile, reading_memory) + one_tile / 6;
}

void multiply(const Device& device, Matmul job) {
  if (job.tokens <= kOctet && job.weight.is_uniform() && job.gated.groups <= kCounters) {
    kernels_for(job).narrow(device, job);
    return;
  }
  constexpr int kHandoverBytes = 8 << 20;
  job.handover_block = std::max(0, job.weight.blocks - 1 - kHandoverBytes / job.weight.block_bytes / job.weight.strips);
  choose_kernel(device, job).launch(device, job);
}

void multiply_segments(const Device& device, Operand x, const Weight& weight, Ending ending, const float* bias,
                       Matrix out) {
  for (const Segment& segment : packed(weight).segments) multiply(device, linear_job(x, segment, ending, bias, out));
}

}  // namespace

Matmul linear_job(Operand x, const Segment& weight, Ending ending, const float* bias, Matrix out) {
  return {.weight = weight.layout,
          .x = OperandLayout(x),
          .tokens = x.rows,
          .ending = ending,
          .bias = bias == nullptr ? nullptr : bias + weight.first_output,
          .out = {out.data + weight.first_output, out.rows, out.columns},
          .outputs = weight.outputs,
          .gated = OperandLayout(Operand{})};
}

Matmul gated_job(Operand x, const Weight& gate_up, Operand out) {
  Matmul job = linear_job(x, packed(gate_up).segments.front(), Ending::kGate, nullptr, {});
  job.activation = packed(gate_up).activation;
  job.gated = OperandLayout(out);
  return job;
}

const MatmulKernel& choose_kernel(const Device& device, const Matmul& job) {
  return *std::ranges::min_element(kernels_for(job).tiled, {}, [&](const MatmulKernel& kernel) {
    return can_run(kernel, device, job) ? cost(kernel, device, job) : INFINITY;
  });
}

void linear(const Device& device, Operand x, const Weight& weight, const float* bias, Matrix out) {
  multiply_segments(device, x, weight, Ending::kStore, bias, out);
}

void linear_add(const Device& device, Operand x, const Weight& weight, const float* bias, Matrix residual) {
  multiply_segments(device, x, weight, Ending::kAdd, bias, residual);
}

void linear_gated(const Device& device, Operand x, const Weight& gate_up, Operand out) {
  multiply(device, gated_job(x, gate_up, out));
}

}  // namespace isobit::gpu
