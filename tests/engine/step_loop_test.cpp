// The loop as a GPU runs it, one step ahead of its results, here on the CPU.
#include "engine/step_loop.h"

#include <deque>

#include "base/random.h"
#include "engine/collector.h"
#include "engine/memory_plan.h"
#include "engine/setup.h"

namespace isobit {
namespace {

constexpr int kVocabulary = 19;
constexpr int kRequests = 24;

struct Shape {
  const char* name;
  const char* model;
  const char* sizes;
};

void PrintTo(const Shape& shape, std::ostream* out) { *out << shape.name; }

constexpr std::array<Shape, 3> kShapes = {{
    {"experts", "Qwen/Qwen3-30B-A3B", R"("num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 20)"},
    {"windowed", "google/gemma-3-1b-it",
     R"("sliding_window": 70, "layer_types": ["sliding_attention", "full_attention"])"},
    {"hybrid", "Qwen/Qwen3.5-35B-A3B", R"("layer_types": ["linear_attention", "full_attention"], "num_experts": 7,
      "num_experts_per_tok": 3, "moe_intermediate_size": 20, "shared_expert_intermediate_size": 12,
      "linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_key_head_dim": 8, "linear_value_head_dim": 8)"},
}};

// Prompts share beginnings, and between them the requests use everything that needs the last step's results.
Job job_for(int number, bool has_experts) {
  Job job{
      .id = RequestId{4} * number,
      .sampling = {.n = number % 4 == 1 ? 3 : 1, .min_tokens = 50, .repetition_penalty = number % 3 == 0 ? 1.3F : 1},
      .max_new_tokens = 70,
      .seed = static_cast<uint64_t>(number),
      .stop_tokens = {0},
      .returns_experts = has_experts && number % 2 == 1};
  job.salt = {job.returns_experts ? 1 : 0};
  if (number % 5 == 0) job.sampling.prompt_logprobs = 0;
  for (int i = 0; i < 40 + 11 * number; ++i) {
    job.prompt.push_back(static_cast<int32_t>(random_bits(i < 150 ? 0 : number, i) % kVocabulary));
  }
  return job;
}

std::pair<std::vector<Output>, EngineStats> run(const Shape& shape, EngineOptions options, bool as_on_a_gpu) {
  options.model = shape.model;
  options.load_format = "dummy";
  options.hf_overrides = std::string(R"({"vocab_size": 19, "hidden_size": 24, "intermediate_size": 40, "head_dim": 16,
      "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1, "tie_word_embeddings": false, )") +
                         shape.sizes + "}";
  options.device = "cpu";
  options.threads = 1;
  options.max_model_len = 384;
  const auto backend = make_backend(options);
  const auto checkpoint = Checkpoint::open(checkpoint_source(options));
  Model model(*checkpoint, *backend);
  MemoryPlan plan = plan_memory(options, checkpoint->config(), model, *backend);
  plan.scheduler.two_forms = as_on_a_gpu;
  model.load(*checkpoint, plan.step, plan.counts);
  Runner runner(*backend, model, {plan.step, plan.counts, kVocabulary, !options.enforce_eager});

  std::deque<Collector> collectors;
  std::vector<std::shared_ptr<const Job>> jobs;
  for (int number = 0; number < kRequests; ++number) {
    Job job = job_for(number, model.routing().layers > 0);
    job.callback = collectors.emplace_back(job.sampling.n).callback();
    jobs.push_back(std::make_shared<Job>(std::move(job)));
  }
  StepLoop loop(runner, plan.scheduler, as_on_a_gpu);
  loop.submit(jobs);
  std::vector<Output> outputs;
  for (int number = 0; number < kRequests; ++number) {
    for (Output& output : collectors[number].wait()) {
      const size_t rows = jobs[number]->returns_experts ? jobs[number]->prompt.size() + output.tokens.size() - 1 : 0;
      EXPECT_EQ(output.routed_experts.size(), rows * model.routing().layers * model.routing().top_k);
      outputs.push_back(std::move(output));
    }
  }
  return {outputs, loop.stats()};
}

class StepLoopTest : public testing::TestWithParam<Shape> {};

TEST_P(StepLoopTest, RunningAheadCachingForkingAndPreemptionChangeNothing) {
  const auto alone = run(GetParam(), {.max_num_seqs = 1, .enable_prefix_caching = false, .enforce_eager = true}, false);
  EXPECT_EQ(alone.second.cached_tokens + alone.second.preemptions, 0);
  for (const bool as_on_a_gpu : {false, true}) {
    for (const bool is_tight : {false, true}) {
      const EngineOptions tight{.max_num_seqs = 9, .max_num_batched_tokens = 90, .max_total_tokens = 768};
      const auto [outputs, stats] = run(GetParam(), is_tight ? tight : EngineOptions{}, as_on_a_gpu);
      EXPECT_EQ(stats.preemptions > 0, is_tight);
      EXPECT_GT(stats.cached_tokens, 0);
      for (size_t i = 0; i < outputs.size(); ++i) {
        ASSERT_EQ(scored(outputs[i].prompt_tokens), scored(alone.first[i].prompt_tokens)) << i;
        ASSERT_EQ(scored(outputs[i].tokens), scored(alone.first[i].tokens)) << i;
        ASSERT_EQ(outputs[i].routed_experts, alone.first[i].routed_experts) << i;
      }
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Models, StepLoopTest, testing::ValuesIn(kShapes), testing::PrintToStringParamName());

}  // namespace
}  // namespace isobit
