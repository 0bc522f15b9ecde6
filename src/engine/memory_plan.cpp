#include "engine/memory_plan.h"

#include <algorithm>

#include "base/error.h"
#include "base/sizes.h"
#include "engine/runner.h"

namespace isobit {
namespace {

// A GPU's context, which exists before we look, and its kernels, graphs and rounded-up allocations, which come after.
constexpr size_t kGpuContextBytes = size_t{600} << 20;
constexpr size_t kGpuRuntimeBytes = size_t{600} << 20;

size_t less(size_t bytes, size_t taken) { return bytes - std::min(bytes, taken); }

size_t budget_of(const Backend& backend, double utilization) {
  const MemoryInfo memory = backend.memory();
  const auto share = static_cast<size_t>(utilization * static_cast<double>(memory.total));
  if (!backend.is_asynchronous()) return std::min(share, memory.free);
  return less(std::min(less(share, kGpuContextBytes), memory.free), kGpuRuntimeBytes);
}

}  // namespace

MemoryPlan plan_memory(const EngineOptions& options, const ModelConfig& config, const Model& model,
                       const Backend& backend) {
  int context = options.max_model_len.value_or(config.max_positions);
  require(context <= config.max_positions,
          "--max-model-len is {}, but this model was made for {} tokens; lower it, or scale rope with --hf-overrides",
          context, config.max_positions);

  MemoryPlan plan;
  SchedulerLimits& limits = plan.scheduler;
  const bool recurrent = std::ranges::count(config.layers, LayerKind::kGatedDelta) > 0;
  limits.step_tokens = options.max_num_batched_tokens.value_or(backend.is_asynchronous() ? 2048 : 512);
  limits.slots = std::min(options.max_num_seqs, limits.step_tokens);
  limits.page_tokens = kPageTokens;
  limits.chunk_tokens = recurrent ? kChunkTokens : 1;
  const StepLimits most{.rows = limits.max_rows(), .spans = limits.slots, .context = context};
  const ModelNeeds needs = plan.needs = model.needs(most);

  const size_t weights = model.parameters().bytes();
  const size_t scratch = needs.scratch_bytes + Runner::bytes_needed(most, config.vocab_size);
  const size_t least = weights + scratch + needs.slot_bytes + needs.page_bytes;
  const size_t budget = budget_of(backend, options.gpu_memory_utilization);
  require(least <= budget,
          "too little memory: this model needs {} ({} of weights), but {} is available on {} at "
          "--gpu-memory-utilization {}; raise that, free some memory or choose a smaller model",
          format_bytes(least), format_bytes(weights), format_bytes(budget), backend.description(),
          options.gpu_memory_utilization);

  // Recurrent state may take half of what is left, and the KV cache takes the rest.
  size_t room = budget - weights - scratch;
  if (needs.slot_bytes * limits.slots > room / 2) {
    limits.slots = std::max(1, static_cast<int>(room / 2 / needs.slot_bytes));
    plan.notices.push_back(
        fmt::format("memory holds the state of {} sequences at once; others will wait", limits.slots));
  }
  room -= needs.slot_bytes * limits.slots;
  size_t pages = std::min<size_t>(size_t{1} * limits.slots * ceil_div(context, kPageTokens), INT32_MAX / kPageTokens);
  if (needs.page_bytes > 0) pages = std::min(pages, room / needs.page_bytes);
  if (options.max_total_tokens) pages = std::min<size_t>(pages, *options.max_total_tokens / kPageTokens);
  limits.pages = std::max(1, static_cast<int>(pages));

  if (const int fits = limits.pages * kPageTokens; fits < context) {
    require(!options.max_model_len,
            "too little memory for --max-model-len {}: the cache holds {} tokens; lower it, or raise {}", context, fits,
            options.max_total_tokens ? "--max-total-tokens" : "--gpu-memory-utilization");
    plan.notices.push_back(
        fmt::format("the cache holds {} tokens, so requests are limited to that, not the model's {}", fits, context));
    context = fits;
  }
  plan.step = {.rows = limits.max_rows(), .spans = limits.slots, .context = context};
  return plan;
}

}  // namespace isobit
