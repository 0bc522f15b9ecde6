// A request that has been checked, with its defaults filled in. Its choices share it.
#pragma once

#include <chrono>
#include <memory>
#include <vector>

#include "engine/engine.h"
#include "text/grammar/grammar.h"
#include "text/tokenizer.h"

namespace isobit {

struct Job {
  RequestId id;  // its choices take the sequence ids from this on
  std::vector<int32_t> prompt;
  SamplingParams sampling;
  int max_new_tokens;
  uint64_t seed;
  std::vector<int32_t> stop_tokens;  // sorted: the request's, and the model's unless ignore_eos
  int priority = 0;
  std::vector<int32_t> salt;
  bool returns_experts = false;
  bool processed_logprobs = false;
  const Tokenizer* tokenizer = nullptr;  // null if there is to be no text
  std::shared_ptr<const Grammar> grammar;
  OutputCallback callback;
  std::chrono::steady_clock::time_point submitted = std::chrono::steady_clock::now();
};

}  // namespace isobit
