#include "engine/engine.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <future>
#include <set>

#include "backend/reference/reference_backend.h"
#include "base/error.h"
#include "engine/step_loop.h"

namespace isobit {
namespace {

// So few tokens that the top logprobs are the whole distribution.
constexpr int kVocabulary = 19;
constexpr const char* kModel = "Qwen/Qwen3.5-0.8B";
constexpr const char* kTinyShape = R"({"vocab_size": 19, "hidden_size": 24, "intermediate_size": 40, "head_dim": 16,
    "num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"], "max_position_embeddings": 512,
    "num_attention_heads": 2, "num_key_value_heads": 1, "linear_num_key_heads": 1, "linear_num_value_heads": 2,
    "linear_key_head_dim": 8, "linear_value_head_dim": 8, "tie_word_embeddings": false})";

EngineOptions tiny_options() {
  return {.model = kModel, .load_format = "dummy", .hf_overrides = kTinyShape, .device = "cpu", .threads = 1};
}

// Joins a request's events, choice by choice.
class Collector {
 public:
  explicit Collector(int choices = 1) : outputs_(choices), unfinished_(choices) {}

  OutputCallback callback() {
    return [this](const Output& event) {
      Output& output = outputs_.at(event.choice);
      EXPECT_FALSE(output.finish) << "an event came after the last";
      std::ranges::copy(event.tokens, std::back_inserter(output.tokens));
      std::ranges::copy(event.prompt_tokens, std::back_inserter(output.prompt_tokens));
      output.finish = event.finish;
      output.stop_token = event.stop_token;
      if (event.finish && --unfinished_ == 0) done_.set_value();
    };
  }

  std::vector<Output> wait() {
    done_.get_future().wait();
    return outputs_;
  }

 private:
  std::vector<Output> outputs_;
  int unfinished_;
  std::promise<void> done_;
};

std::vector<Output> generate(Engine& engine, const SamplingParams& sampling, std::vector<int32_t> prompt = {3, 1, 4}) {
  Collector collector(sampling.n);
  engine.submit({std::move(prompt), sampling}, collector.callback());
  return collector.wait();
}

std::vector<std::pair<int32_t, float>> scored(const std::vector<OutputToken>& tokens) {
  std::vector<std::pair<int32_t, float>> pairs(tokens.size());
  std::ranges::transform(tokens, pairs.begin(),
                         [](const OutputToken& token) { return std::pair{token.id, token.logprob}; });
  return pairs;
}

TEST(Engine, SeededChoicesDifferAndRepeat) {
  Engine engine(tiny_options());
  const SamplingParams sampling{.n = 4, .max_tokens = 20, .seed = 7};
  const std::vector<Output> first = generate(engine, sampling);
  const std::vector<Output> second = generate(engine, sampling);
  std::set<std::vector<std::pair<int32_t, float>>> distinct;
  for (int choice = 0; choice < sampling.n; ++choice) {
    EXPECT_EQ(scored(first[choice].tokens), scored(second[choice].tokens));
    distinct.insert(scored(first[choice].tokens));
  }
  EXPECT_EQ(distinct.size(), 4);
  EXPECT_NE(scored(generate(engine, {.max_tokens = 40})[0].tokens),
            scored(generate(engine, {.max_tokens = 40})[0].tokens));
}

TEST(Engine, DrawsFollowTheModelsDistribution) {
  Engine engine(tiny_options());
  constexpr int kDraws = 1000;
  const std::vector<Output> outputs =
      generate(engine, {.n = kDraws, .max_tokens = 1, .seed = 1, .logprobs = kVocabulary});
  double chi_squared = 0;
  for (const auto& [id, logprob] : outputs[0].tokens[0].top) {
    const auto count = std::ranges::count(outputs, id, [](const Output& output) { return output.tokens[0].id; });
    chi_squared += std::pow(static_cast<double>(count) - kDraws * std::exp(logprob), 2) / (kDraws * std::exp(logprob));
  }
  EXPECT_LT(chi_squared, 42.3);  // the 0.999 quantile for 18 degrees of freedom
}

TEST(Engine, PenaltiesAndBiasesSteerTheGreedyPick) {
  Engine engine(tiny_options());
  const SamplingParams sampling{.max_tokens = 60,
                                .temperature = 0,
                                .presence_penalty = 0.7F,
                                .frequency_penalty = 0.3F,
                                .logit_bias = {{2, 1.5F}, {5, -100}},
                                .logprobs = kVocabulary};
  std::map<int32_t, float> counts;
  const Output output = generate(engine, sampling)[0];
  for (const OutputToken& token : output.tokens) {
    const auto edited = [&](const Logprob& option) {
      const float bias = sampling.logit_bias.contains(option.id) ? sampling.logit_bias.at(option.id) : 0;
      return option.logprob + bias - (counts[option.id] > 0 ? 0.7F : 0) - 0.3F * counts[option.id];
    };
    EXPECT_EQ(token.id, std::ranges::max(token.top, {}, edited).id);
    EXPECT_EQ(token.top[token.rank - 1].id, token.id);
    ++counts[token.id];
  }
  EXPECT_EQ(output.tokens.size(), 60);
}

TEST(Engine, AStopTokenWaitsForMinTokens) {
  Engine engine(tiny_options());
  const Output output = generate(engine, {.min_tokens = 5, .logit_bias = {{9, 100}}, .stop_token_ids = {9}})[0];
  ASSERT_EQ(output.tokens.size(), 6);
  EXPECT_EQ(output.tokens.back().id, 9);
  EXPECT_EQ(output.finish, FinishReason::kStop);
  EXPECT_EQ(output.stop_token, 9);
}

TEST(Engine, TheContextLimitEndsOrRefusesARequest) {
  Engine engine(tiny_options());
  const Output output = generate(engine, {.max_tokens = 200}, std::vector(500, 1))[0];
  EXPECT_EQ(output.tokens.size(), 12);
  EXPECT_EQ(output.finish, FinishReason::kLength);
  EXPECT_EQ(generate(engine, {.max_tokens = 0, .prompt_logprobs = 0}, std::vector(512, 1))[0].prompt_tokens.size(),
            511);
  EXPECT_THROW(generate(engine, {}, std::vector(512, 1)), Error);
}

TEST(Engine, RefusesBadRequestsAndGoesOn) {
  Engine engine(tiny_options());
  for (const SamplingParams& bad : std::vector<SamplingParams>{{.n = 0},
                                                               {.temperature = NAN},
                                                               {.top_p = 0},
                                                               {.logit_bias = {{kVocabulary, 1}}},
                                                               {.stop = {"needs a tokenizer"}},
                                                               {.logprobs = kVocabulary + 1}}) {
    EXPECT_THROW(generate(engine, bad), Error);
  }
  EXPECT_THROW(generate(engine, {}, {}), Error);
  EXPECT_THROW(generate(engine, {}, {-1}), Error);
  EXPECT_EQ(generate(engine, {.max_tokens = 2})[0].tokens.size(), 2);
}

// The loop that a GPU runs, one step ahead of its results, here on the reference back end.
TEST(StepLoop, RunningAheadAndPreemptionChangeNothing) {
  const auto run = [](bool runs_ahead, const SchedulerLimits& limits) {
    const auto backend = make_reference_backend();
    const auto checkpoint = Checkpoint::open({.model = kModel, .dummy = true, .config_overrides = kTinyShape});
    const StepLimits step{limits.max_rows(), limits.slots, 256};
    Model model(*checkpoint, *backend);
    model.load(*checkpoint, step, limits.pages);
    Runner runner(*backend, model, {step, kVocabulary, true});
    StepLoop loop(runner, limits, runs_ahead);

    std::array<Collector, 12> collectors;
    std::vector<std::shared_ptr<const Job>> jobs;
    jobs.reserve(collectors.size());
    for (int i = 0; i < std::ssize(collectors); ++i) {
      jobs.push_back(std::make_shared<Job>(
          Job{.id = i,
              .prompt = std::vector(40 + 9 * i, i),
              .sampling = {.min_tokens = 50, .repetition_penalty = i == 10 ? 1.3F : 1, .prompt_logprobs = 0},
              .max_new_tokens = 70,
              .seed = static_cast<uint64_t>(i),
              .stop_tokens = {0},
              .callback = collectors[i].callback()}));
    }
    loop.submit(jobs);
    std::vector<std::vector<std::pair<int32_t, float>>> results;
    for (Collector& collector : collectors) {
      const Output output = collector.wait()[0];
      results.push_back(scored(output.prompt_tokens));
      results.push_back(scored(output.tokens));
    }
    EXPECT_EQ(loop.stats().preemptions > 0, limits.slots > 1);
    return results;
  };
  EXPECT_EQ(run(true, {70, 5, 6, kPageTokens, kChunkTokens}), run(false, {256, 1, 4, kPageTokens, kChunkTokens}));
}

}  // namespace
}  // namespace isobit
