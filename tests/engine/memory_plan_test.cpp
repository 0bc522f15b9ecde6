#include "engine/memory_plan.h"

#include <gtest/gtest.h>

#include "base/error.h"
#include "base/sizes.h"
#include "engine/setup.h"

namespace isobit {
namespace {

// A real model's cache beside light weights. Nothing is loaded.
class Planner {
 public:
  explicit Planner(const EngineOptions& options)
      : backend_(make_backend(options)),
        checkpoint_(Checkpoint::open(checkpoint_source(options))),
        model_(*checkpoint_, *backend_, model_options(options)) {}

  MemoryPlan plan(EngineOptions options, size_t budget) const {
    options.gpu_memory_utilization = static_cast<double>(budget) / static_cast<double>(backend_->memory().total);
    return plan_memory(options, checkpoint_->config(), model_, *backend_);
  }
  size_t weight_bytes() const { return model_.parameters().bytes(); }

 private:
  std::unique_ptr<Backend> backend_;
  std::unique_ptr<Checkpoint> checkpoint_;
  Model model_;
};

EngineOptions options_for(const char* model) {
  return {.model = model,
          .load_format = "dummy",
          .hf_overrides = R"({"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32})",
          .device = "cpu",
          .threads = 1,
          .max_num_seqs = 16};
}

TEST(MemoryPlan, FitsItsBudgetAndHoldsTheLongestRequest) {
  for (const char* model : {"Qwen/Qwen3-0.6B", "Qwen/Qwen3.5-0.8B", "google/gemma-3-4b-it"}) {
    EngineOptions options = options_for(model);
    const Planner planner(options);
    for (const std::optional<int> asked : {std::optional<int>(), std::optional(100), std::optional(3000)}) {
      options.max_model_len = asked;
      bool has_fitted = false;
      for (size_t budget = 1 << 20; budget < size_t{1} << 30; budget += budget / 16) {
        SCOPED_TRACE(fmt::format("{} in {}, with {} asked for", model, format_bytes(budget), asked.value_or(0)));
        try {
          const MemoryPlan plan = planner.plan(options, budget);
          has_fitted = true;
          const int pages = ceil_div(plan.step.context, kPageTokens);
          const int window_pages = plan.needs.window > 0 ? ceil_div(plan.needs.window - 1, kPageTokens) + 1 : 0;
          EXPECT_LT(planner.weight_bytes() + plan.needs.scratch_bytes + plan.cache_bytes(), budget);
          EXPECT_GE(plan.step.context, asked.value_or(kPageTokens));
          EXPECT_GE(plan.counts.pages, pages);
          EXPECT_GE(plan.counts.window_pages, std::min(pages, window_pages));
          EXPECT_GE(plan.counts.slots, plan.scheduler.seats);
        } catch (const Error& error) {
          EXPECT_FALSE(has_fitted) << "less memory was enough: " << error.what();
        }
      }
      EXPECT_TRUE(has_fitted);
    }
  }
}

TEST(MemoryPlan, WindowedLayersPayOnlyForTheirWindow) {
  EngineOptions options = options_for("google/gemma-3-1b-it");
  options.max_model_len = 32768;
  const MemoryPlan plan = Planner(options).plan(options, size_t{400} << 20);
  EXPECT_GT((plan.needs.page_bytes + plan.needs.window_page_bytes) * 32768 / kPageTokens, 2 * plan.cache_bytes());
}

TEST(MemoryPlan, AnFp8CacheHoldsNearlyTwiceTheTokens) {
  EngineOptions options = options_for("Qwen/Qwen3-0.6B");
  const int before = Planner(options).plan(options, size_t{1} << 30).counts.pages;
  options.kv_cache_dtype = "fp8";
  EXPECT_GT(Planner(options).plan(options, size_t{1} << 30).counts.pages, 1.9 * before);
}

}  // namespace
}  // namespace isobit
