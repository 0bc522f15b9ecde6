// The vectorized ops. Each is written once and compiled for every instruction set; a back end picks one table at load.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "backend/cpu/packed_weight.h"
#include "backend/cpu/thread_pool.h"
#include "ops/backend.h"

namespace isobit::cpu {

// Consecutive rows that meet one expert.
struct RowBlock {
  int first_row;
  int rows;
  int expert;
};

inline const PackedWeight& packed(const Weight& weight) { return static_cast<const PackedWeight&>(weight); }

// out = x W^T + bias, or what the ending makes of it.
struct Linear {
  enum class Ending : uint8_t { kStore, kAdd, kGate };

  Operand x;
  const PackedWeight& weight;
  Ending ending;
  const float* bias = nullptr;
  Matrix out{};
  Operand gated{};                   // in place of `out`, for kGate
  std::span<const RowBlock> blocks;  // only for experts
};

using RmsNormKernel = void(ThreadPool& pool, Matrix x, const int32_t* rows, const Norm& norm, Operand out);
using AddNormedKernel = void(ThreadPool& pool, Matrix x, const Norm& norm, Matrix residual);
using MixtureKernel = void(ThreadPool& pool, const Mixture& layer, Matrix router_logits, Matrix residual);
using LinearKernel = void(ThreadPool& pool, const Linear& op);
using AttentionKernel = void(ThreadPool& pool, const Step& step, const Attention& layer, bool float32_cache,
                             Matrix projected, Operand out);
using DeltaKernel = void(ThreadPool& pool, const Step& step, const GatedDelta& layer, Matrix projected, Operand out);
// `scratch` has a row for each thread, twice as long as a row of logits.
using SampleKernel = void(ThreadPool& pool, Matrix logits, const Sampling& sampling, Matrix scratch);

struct Kernels {
  std::string_view instruction_set;
  VectorUnit unit;
  RmsNormKernel* rms_norm;
  AddNormedKernel* add_normed;
  LinearKernel* linear;
  MixtureKernel* mix_experts;
  AttentionKernel* attention;
  DeltaKernel* gated_delta;
  SampleKernel* sample;
};

// Those that this machine can run, best first.
std::vector<Kernels> supported_kernels();

}  // namespace isobit::cpu
