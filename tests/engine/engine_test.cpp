#include "engine/engine.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "base/error.h"
#include "engine/collector.h"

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

std::vector<Output> generate(Engine& engine, const SamplingParams& sampling, std::vector<int32_t> prompt = {3, 1, 4}) {
  Collector collector(sampling.n);
  engine.submit({std::move(prompt), sampling}, collector.callback());
  return collector.wait();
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
  EXPECT_THROW(generate(engine, {.constraint = Constraint{}}), Error);
  EXPECT_THROW(engine.submit({.prompt = {1}, .cache_salt = std::string(2000, 'x')}, {}), Error);
  EXPECT_THROW(engine.submit({.prompt = {1}, .return_routed_experts = true}, {}), Error);
  EXPECT_THROW(generate(engine, {}, {}), Error);
  EXPECT_THROW(generate(engine, {}, {-1}), Error);
  EXPECT_EQ(generate(engine, {.max_tokens = 2})[0].tokens.size(), 2);
}

TEST(Engine, ProcessedLogprobsAreThoseOfTheDraw) {
  EngineOptions options = tiny_options();
  Engine raw(options);
  options.logprobs_mode = "processed_logprobs";
  Engine processed(options);
  const SamplingParams sampling{.max_tokens = 1, .seed = 3, .temperature = 0.5F, .top_k = 2, .logprobs = 5};
  const std::vector<Logprob> before = generate(raw, sampling)[0].tokens[0].top;
  const std::vector<Logprob> after = generate(processed, sampling)[0].tokens[0].top;
  ASSERT_EQ(after.size(), 2);
  EXPECT_NEAR(std::exp(after[0].logprob) + std::exp(after[1].logprob), 1, 1e-5);
  EXPECT_NEAR(after[0].logprob - after[1].logprob, 2 * (before[0].logprob - before[1].logprob), 1e-5);
}

TEST(Engine, CountsPromptsOnceAndSharesThemOnlyWithinASalt) {
  Engine engine(tiny_options());
  const auto cached_tokens = [&](const std::string& salt) {
    Collector collector(3);
    engine.submit({std::vector(300, 1), {.n = 3, .max_tokens = 2}, 0, salt}, collector.callback());
    return collector.wait()[2].cached_tokens;
  };
  EXPECT_EQ(cached_tokens("a"), 0);
  EXPECT_EQ(cached_tokens(""), 0);
  EXPECT_EQ(cached_tokens(std::string("a\0", 2)), 0);
  EXPECT_EQ(cached_tokens("a"), 256);
  const EngineStats stats = engine.stats();
  EXPECT_EQ(stats.prompt_tokens, 4 * 300);
  EXPECT_EQ(stats.cached_tokens, 256);
  EXPECT_EQ(stats.generated_tokens, 4 * 3 * 2);
  EXPECT_EQ(stats.computed_tokens, 4 * (300 + 3) - 256);
  EXPECT_EQ(stats.cache_usage, 0);
}

TEST(Engine, TheUrgentGoFirstAndAnAbortTakesEffectAtOnce) {
  EngineOptions options = tiny_options();
  options.max_num_seqs = 1;
  Engine engine(options);
  std::promise<std::vector<RequestId>> submitted;
  const std::shared_future<std::vector<RequestId>> ids = submitted.get_future();
  std::vector<int> order;
  std::promise<void> done;
  std::vector<Request> requests;
  std::vector<OutputCallback> callbacks;
  for (const int priority : {5, -1, 0}) {
    callbacks.emplace_back([&, number = static_cast<int>(requests.size())](const Output& event) {
      if (!event.finish) engine.abort(ids.get()[number]);
      order.push_back(number);
      if (event.finish && number == 0) done.set_value();
    });
    requests.push_back({.prompt = {1, 2}, .priority = priority});
  }
  submitted.set_value(engine.submit(requests, callbacks));
  done.get_future().wait();
  EXPECT_EQ(order, std::vector({1, 1, 2, 2, 0, 0}));
  EXPECT_EQ(engine.stats().steps, 3);
  EXPECT_EQ(engine.stats().running + engine.stats().cache_usage, 0);
}

TEST(Engine, RopeScalingLengthensTheContext) {
  EngineOptions options = tiny_options();
  options.rope_scaling = R"({"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 512})";
  EXPECT_EQ(Engine(options).info().max_model_len, 2048);
  options.rope_scaling = "4";
  EXPECT_THROW(Engine{options}, Error);
}

}  // namespace
}  // namespace isobit
