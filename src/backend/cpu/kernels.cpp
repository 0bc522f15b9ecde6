#include "backend/cpu/kernels.h"

#include <hwy/highway.h>
#include <hwy/targets.h>

#include <algorithm>

namespace isobit::cpu {

#define ISOBIT_DECLARE_KERNELS(TARGET, NAMESPACE) \
  namespace NAMESPACE {                           \
  int panel_width();                              \
  bool has_bf16_dot();                            \
  ByteProducts byte_products();                   \
  AddNormedKernel add_normed;                     \
  MixtureKernel mix_experts;                      \
  RmsNormKernel rms_norm;                         \
  LinearKernel linear;                            \
  AttentionKernel attention;                      \
  DeltaKernel gated_delta;                        \
  SampleKernel sample;                            \
  }
HWY_VISIT_TARGETS(ISOBIT_DECLARE_KERNELS)

namespace {

std::string_view target_name(int64_t target) {
  if (target == HWY_AVX3_ZEN4) return "AVX512_BF16";
  if (target == HWY_AVX3) return "AVX512";
  if (target == HWY_NEON_WITHOUT_AES) return "NEON";
  return hwy::TargetName(target);
}

#define ISOBIT_RETURN_KERNELS(TARGET, NAMESPACE)                                                       \
  if (target == (TARGET)) {                                                                            \
    return {.instruction_set = target_name(target),                                                    \
            .unit = {NAMESPACE::panel_width(), NAMESPACE::has_bf16_dot(), NAMESPACE::byte_products()}, \
            .rms_norm = NAMESPACE::rms_norm,                                                           \
            .add_normed = NAMESPACE::add_normed,                                                       \
            .linear = NAMESPACE::linear,                                                               \
            .mix_experts = NAMESPACE::mix_experts,                                                     \
            .attention = NAMESPACE::attention,                                                         \
            .gated_delta = NAMESPACE::gated_delta,                                                     \
            .sample = NAMESPACE::sample};                                                              \
  }

Kernels kernels_for(int64_t target) {
  HWY_VISIT_TARGETS(ISOBIT_RETURN_KERNELS)
  return {};
}

}  // namespace

std::vector<Kernels> supported_kernels() {
  std::vector<int64_t> targets = hwy::SupportedAndGeneratedTargets();
  // Highway names the bf16 dot instructions after AMD's CPUs, but Sapphire Rapids has them too.
  const int64_t supported = hwy::SupportedTargets();
  if ((supported & HWY_AVX3_SPR) != 0 && (HWY_TARGETS & ~supported & HWY_AVX3_ZEN4) != 0) {
    targets.push_back(HWY_AVX3_ZEN4);
  }
  std::vector<Kernels> tables(targets.size());
  std::ranges::transform(targets, tables.begin(), kernels_for);
  return tables;
}

}  // namespace isobit::cpu
