#include "backend/cpu/cpu_backend.h"

#include <sys/mman.h>

#include <algorithm>
#include <cmath>

#include "backend/cpu/kernels.h"
#include "backend/cpu/mixer_memory.h"
#include "backend/cpu/mixture_memory.h"
#include "base/error.h"
#include "ops/host_backend.h"

namespace isobit::cpu {
namespace {

constexpr size_t kHugePageBytes = size_t{2} << 20;
constexpr size_t kWeightMappingBytes = size_t{256} << 20;

class CpuBackend final : public HostBackend {
 public:
  CpuBackend(const Kernels& kernels, Dtype dtype, int threads) : pool_(threads), kernels_(kernels), dtype_(dtype) {}

  std::string description() const override {
    return fmt::format("CPU ({}, {} thread{})", kernels_.instruction_set, pool_.threads(),
                       pool_.threads() == 1 ? "" : "s");
  }

  // On huge pages where the system allows, but for the last part of one, which would waste memory.
  Buffer allocate(size_t bytes) override {
    if (bytes < kHugePageBytes) return HostBackend::allocate(bytes);
    Buffer padded = HostBackend::allocate(bytes + kHugePageBytes);
    std::byte* aligned = padded.get() + -reinterpret_cast<uintptr_t>(padded.get()) % kHugePageBytes;
    madvise(aligned, bytes / kHugePageBytes * kHugePageBytes, MADV_HUGEPAGE);
    return {std::move(padded), aligned};
  }

  WeightPlan plan(const WeightSource& source) const override {
    const PackedWeight weight(source, kernels_.unit, dtype_);
    return {weight.bytes(), weight.describe_kernels()};
  }

  std::unique_ptr<Weight> pack(const WeightSource& source) override {
    auto weight = std::make_unique<PackedWeight>(source, kernels_.unit, dtype_);
    weight->fill(source, take_weight_memory(weight->bytes()), pool_);
    return weight;
  }

  size_t operand_bytes(int rows, int columns) const override { return cpu::operand_bytes(rows, columns); }

  size_t kv_page_bytes(const AttentionShape& shape) const override {
    return KvPage(shape, kernels_.unit.panel_width, is_float32()).bytes;
  }

  size_t delta_state_bytes(const DeltaShape& shape) const override {
    return sizeof(float) * DeltaSlot(shape, kernels_.unit.panel_width).floats;
  }

  size_t workspace_bytes(const AttentionShape& shape, const StepLimits& limits) const override {
    const int rows = std::min(limits.rows, max_rows_to_spread(shape, pool_.threads()));
    return partial_bytes(shape) * rows * shape.heads * ceil_div(limits.context, kSplitTokens);
  }

  size_t workspace_bytes(const DeltaShape& /*shape*/, const StepLimits& /*limits*/) const override { return 0; }

  size_t workspace_bytes(const MixtureShape& shape, const StepLimits& limits) const override {
    return MixtureMemory(shape, limits.rows, nullptr).bytes;
  }

  void embed(const Step& step, const int32_t* last_sampled, const Weight& table, float scale, Matrix out) override {
    pool_.run(step.rows, [&](int row, int /*thread*/) {
      packed(table).decode_column(step.token_id(row, last_sampled), out.row(row));
      for (float& value : std::span(out.row(row), out.columns)) value *= scale;
    });
  }

  void rms_norm(Matrix x, const int32_t* rows, const Norm& norm, Operand out) override {
    kernels_.rms_norm(pool_, x, rows, norm, out);
  }

  void add_normed(Matrix x, const Norm& norm, Matrix residual) override {
    kernels_.add_normed(pool_, x, norm, residual);
  }

  void linear(Operand x, const Weight& weight, const float* bias, Matrix out) override {
    kernels_.linear(pool_, {x, packed(weight), Linear::Ending::kStore, bias, out});
  }

  void linear_add(Operand x, const Weight& weight, const float* bias, Matrix residual) override {
    kernels_.linear(pool_, {x, packed(weight), Linear::Ending::kAdd, bias, residual});
  }

  void linear_gated(Operand x, const Weight& gate_up, Operand out) override {
    kernels_.linear(pool_, {.x = x, .weight = packed(gate_up), .ending = Linear::Ending::kGate, .gated = out});
  }

  void mix_experts(const Mixture& layer, Matrix router_logits, Matrix residual) override {
    kernels_.mix_experts(pool_, layer, router_logits, residual);
  }

  void rope_rotations(const Step& step, const Rope& rope, Matrix out) override {
    pool_.run(step.rows, [&](int row, int /*thread*/) {
      float* cosines = out.row(row);
      float* sines = cosines + rope.pairs;
      for (int j = 0; j < rope.pairs; ++j) {
        const double angle = step.tokens[row].position * rope.frequencies[j];
        cosines[j] = static_cast<float>(std::cos(angle) * rope.amplitude);
        sines[j] = static_cast<float>(std::sin(angle) * rope.amplitude);
      }
    });
  }

  void attention(const Step& step, const Attention& layer, Matrix projected, Operand out) override {
    kernels_.attention(pool_, step, layer, is_float32(), projected, out);
  }

  void gated_delta(const Step& step, const GatedDelta& layer, Matrix projected, Operand out) override {
    kernels_.gated_delta(pool_, step, layer, projected, out);
  }

  void sample(Matrix logits, const Sampling& sampling) override {
    // The vocabulary is not known before the first call.
    const size_t bytes = sizeof(float) * pool_.threads() * 2 * logits.columns;
    if (bytes > sample_scratch_bytes_) {
      sample_scratch_ = allocate(bytes);
      sample_scratch_bytes_ = bytes;
    }
    const Matrix scratch{reinterpret_cast<float*>(sample_scratch_.get()), pool_.threads(), 2 * logits.columns};
    kernels_.sample(pool_, logits, sampling, scratch);
  }

 private:
  bool is_float32() const { return dtype_ == Dtype::kFloat32; }

  // Weights share mappings, so that small ones lie on huge pages too.
  Buffer take_weight_memory(size_t bytes) {
    bytes = round_up(bytes, kAlignment);
    if (bytes > kWeightMappingBytes / 4) return allocate(bytes);
    if (bytes > weight_room_) {
      weight_memory_ = allocate(kWeightMappingBytes);
      weight_room_ = kWeightMappingBytes;
    }
    Buffer taken(weight_memory_, weight_memory_.get() + kWeightMappingBytes - weight_room_);
    weight_room_ -= bytes;
    return taken;
  }

  ThreadPool pool_;
  Kernels kernels_;
  Dtype dtype_;
  Buffer weight_memory_;
  size_t weight_room_ = 0;
  Buffer sample_scratch_;
  size_t sample_scratch_bytes_ = 0;
};

}  // namespace
}  // namespace isobit::cpu

namespace isobit {

std::vector<std::string> cpu_instruction_sets() {
  std::vector<std::string> names;
  for (const cpu::Kernels& kernels : cpu::supported_kernels()) names.emplace_back(kernels.instruction_set);
  return names;
}

std::unique_ptr<Backend> make_cpu_backend(Dtype dtype, int threads, std::string_view instruction_set) {
  require(threads >= 0, "the thread count is {}; give a positive number, or 0 for one per core", threads);
  for (const cpu::Kernels& kernels : cpu::supported_kernels()) {
    if (kernels.instruction_set != instruction_set) continue;
    return std::make_unique<cpu::CpuBackend>(kernels, dtype, threads > 0 ? threads : cpu::usable_cores());
  }
  fail("this CPU cannot run the instruction set {}; its best is {}", instruction_set, cpu_instruction_sets().front());
}

std::unique_ptr<Backend> make_cpu_backend(Dtype dtype, int threads) {
  return make_cpu_backend(dtype, threads, cpu_instruction_sets().front());
}

}  // namespace isobit
