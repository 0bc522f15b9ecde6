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
// With memory to spare, the cache has room for this many finished sequences beside the running ones.
constexpr int kRememberedSequences = 64;
constexpr int kPagesPerSnapshot = 2;
// A host's memory is shared with other programs, so a pool does not grow past this part of it for idle entries' sake.
constexpr size_t kHostIdleDivisor = 16;

size_t less(size_t bytes, size_t taken) { return bytes - std::min(bytes, taken); }

int count_in(size_t room, size_t unit_bytes, int most) {
  return unit_bytes == 0 ? most : static_cast<int>(std::min<size_t>(room / unit_bytes, most));
}

size_t budget_of(const Backend& backend, double utilization) {
  const MemoryInfo memory = backend.memory();
  const auto share = static_cast<size_t>(utilization * static_cast<double>(memory.total));
  if (!backend.is_asynchronous()) return std::min(share, memory.free);
  return less(std::min(less(share, kGpuContextBytes), memory.free), kGpuRuntimeBytes);
}

int sequences_to_hold(const SchedulerLimits& limits) {
  return limits.seats + (limits.caches_prefixes ? kRememberedSequences : 0);
}

// More than this would never be used, or is not wanted.
int most_pages(const EngineOptions& options, const MemoryPlan& plan) {
  const int64_t tokens = sequences_to_hold(plan.scheduler) * round_up<int64_t>(plan.step.context, kPageTokens);
  return static_cast<int>(std::min(tokens, options.max_total_tokens.value_or(INT32_MAX)) / kPageTokens);
}

// Running sequences' recurrent state may take half of the room, and snapshots a quarter of what is left.
void plan_slots(const EngineOptions& options, size_t room, MemoryPlan& plan) {
  SchedulerLimits& limits = plan.scheduler;
  const size_t slot_bytes = plan.needs.slot_bytes;
  if (const int fit = std::max(1, count_in(room / 2, slot_bytes, limits.seats)); fit < limits.seats) {
    limits.seats = fit;
    plan.notices.push_back(fmt::format("memory holds the state of {} sequences at once; others will wait", fit));
  }
  plan.counts.slots = limits.seats;
  if (!limits.recurrent || !limits.caches_prefixes) return;
  const int wanted = std::min(sequences_to_hold(limits), most_pages(options, plan) / kPagesPerSnapshot);
  room -= slot_bytes * limits.seats;
  // A context that was asked for comes first.
  const size_t context_bytes = plan.needs.page_bytes * ceil_div(options.max_model_len.value_or(1), kPageTokens);
  plan.counts.slots += count_in(std::min(room / 4, less(room, context_bytes)), slot_bytes, wanted);
}

// Window pages come one for two full pages, which suits sequences of two windows. They give way to the full context if
// it was asked for, and otherwise only until they are left with half of the room.
void plan_pages(const EngineOptions& options, size_t room, MemoryPlan& plan) {
  const ModelNeeds& needs = plan.needs;
  StateCounts& counts = plan.counts;
  const int most = most_pages(options, plan);
  if (needs.window == 0) {
    counts.pages = count_in(room, needs.page_bytes, most);
    return;
  }
  const int one_window = ceil_div(needs.window - 1, kPageTokens) + 1;
  const int one_step = ceil_div(plan.scheduler.step_tokens, kPageTokens);
  const size_t context_bytes = needs.page_bytes * std::min(ceil_div(plan.step.context, kPageTokens), most);
  const size_t reserved = options.max_model_len ? context_bytes : std::min(context_bytes, room / 2);

  int window_pages =
      static_cast<int>(std::min<int64_t>(int64_t{one_window} * sequences_to_hold(plan.scheduler) + one_step, most));
  window_pages = count_in(room, needs.window_page_bytes + 2 * needs.page_bytes, window_pages);
  window_pages = count_in(less(room, reserved), needs.window_page_bytes, window_pages);
  const int least = count_in(room, needs.window_page_bytes + needs.page_bytes, std::min(one_window, most));
  counts.window_pages = std::max(window_pages, least);
  counts.pages = count_in(room - needs.window_page_bytes * counts.window_pages, needs.page_bytes,
                          counts.window_pages < one_window ? counts.window_pages : most);
}

void fit_context(const EngineOptions& options, MemoryPlan& plan) {
  int& context = plan.step.context;
  const int fits = plan.counts.pages * kPageTokens;
  if (fits >= context) return;
  const bool is_capped = options.max_total_tokens && *options.max_total_tokens < round_up(context, kPageTokens);
  require(!options.max_model_len,
          "too little memory for --max-model-len {}: the cache holds {} tokens; lower it, or raise {}", context, fits,
          is_capped ? "--max-total-tokens" : "--gpu-memory-utilization");
  plan.notices.push_back(
      fmt::format("the cache holds {} tokens, so requests are limited to that, not the model's {}", fits, context));
  context = fits;
}

}  // namespace

MemoryPlan plan_memory(const EngineOptions& options, const ModelConfig& config, const Model& model,
                       const Backend& backend) {
  const int context = options.max_model_len.value_or(config.max_positions);
  require(context <= config.max_positions,
          "--max-model-len is {}, but this model was made for {} tokens; lower it, or scale rope with --rope-scaling",
          context, config.max_positions);

  const bool on_gpu = backend.is_asynchronous();
  const int step_tokens = options.max_num_batched_tokens.value_or(on_gpu ? 2048 : 512);
  MemoryPlan plan{.scheduler = {.step_tokens = step_tokens,
                                .seats = std::min(options.max_num_seqs, step_tokens),
                                .page_tokens = kPageTokens,
                                .recurrent = std::ranges::count(config.layers, LayerKind::kGatedDelta) > 0,
                                .two_forms = on_gpu,
                                .caches_prefixes = options.enable_prefix_caching}};
  static_assert(kChunkTokens == kPageTokens, "the scheduler cuts a recurrent model's prompts where pages end");
  SchedulerLimits& limits = plan.scheduler;
  plan.step = {.rows = limits.max_rows(), .spans = limits.seats, .context = context};
  const ModelNeeds needs = plan.needs = model.needs(plan.step);
  limits.window = needs.window;

  const size_t weights = model.parameters().bytes();
  const size_t fixed = weights + needs.scratch_bytes + Runner::bytes_needed(plan.step, config.vocab_size);
  const size_t least = fixed + needs.slot_bytes + 2 * (needs.page_bytes + needs.window_page_bytes);
  const size_t budget = budget_of(backend, options.gpu_memory_utilization);
  require(least <= budget,
          "too little memory: this model needs {} ({} of weights), but {} is available on {} at "
          "--gpu-memory-utilization {}; raise that, free some memory or choose a smaller model",
          format_bytes(least), format_bytes(weights), format_bytes(budget), backend.description(),
          options.gpu_memory_utilization);

  plan_slots(options, budget - fixed, plan);
  plan_pages(options, budget - fixed - needs.slot_bytes * plan.counts.slots, plan);
  fit_context(options, plan);
  plan.step.rows = limits.max_rows();
  plan.step.spans = limits.seats;

  const auto pool = [&](int units, size_t unit_bytes) {
    return PoolSize{units, on_gpu ? units : count_in(budget / kHostIdleDivisor, unit_bytes, units)};
  };
  limits.pools = {pool(plan.counts.pages, needs.page_bytes), pool(plan.counts.window_pages, needs.window_page_bytes),
                  pool(plan.counts.slots, needs.slot_bytes)};
  return plan;
}

}  // namespace isobit
