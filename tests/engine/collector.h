#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <future>

#include "engine/engine.h"

namespace isobit {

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
      output.cached_tokens = event.cached_tokens;
      output.routed_experts = event.routed_experts;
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

inline std::vector<std::pair<int32_t, float>> scored(const std::vector<OutputToken>& tokens) {
  std::vector<std::pair<int32_t, float>> pairs(tokens.size());
  std::ranges::transform(tokens, pairs.begin(),
                         [](const OutputToken& token) { return std::pair{token.id, token.logprob}; });
  return pairs;
}

}  // namespace isobit
