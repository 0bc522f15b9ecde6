// The one request type and the one event stream that every protocol maps onto.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/constraint.h"

namespace isobit {

struct SamplingParams {
  int n = 1;
  std::optional<int> max_tokens;  // unset: until the context is full. 0 only scores the prompt
  int min_tokens = 0;
  std::optional<int64_t> seed;
  float temperature = 1;
  float top_p = 1;
  int top_k = 0;  // 0 or -1 keeps all
  float min_p = 0;
  float presence_penalty = 0;
  float frequency_penalty = 0;
  float repetition_penalty = 1;
  std::map<int32_t, float> logit_bias;
  std::vector<std::string> stop;
  std::vector<int32_t> stop_token_ids;
  bool ignore_eos = false;
  bool include_stop_str_in_output = false;
  bool skip_special_tokens = true;
  bool detokenize = true;
  int logprobs = 0;                    // likeliest alternatives to report for each generated token
  std::optional<int> prompt_logprobs;  // if set, prompt tokens are scored, with this many alternatives
  std::optional<Constraint> constraint;
};

struct Request {
  std::vector<int32_t> prompt;
  SamplingParams sampling;
  int priority = 0;        // lower goes first, as in vLLM
  std::string cache_salt;  // only requests with the same salt share cached prefixes
  bool return_routed_experts = false;
};

struct Logprob {
  int32_t id;
  float logprob;  // of the model's own distribution, unless logprobs_mode says otherwise
};

struct OutputToken {
  int32_t id;
  float logprob;
  int rank;  // 1 is the likeliest. Known for prompt tokens, and where alternatives were asked for; otherwise 0
  std::vector<Logprob> top;
};

enum class FinishReason : uint8_t { kStop, kLength, kAbort, kError };

// What is new for one choice of a request. Each choice ends with exactly one event that has a finish reason.
struct Output {
  int choice = 0;
  std::string text;  // valid UTF-8
  std::vector<OutputToken> tokens;
  std::vector<OutputToken> prompt_tokens;  // if asked for, in a choice's first event: all but the prompt's first token
  int cached_tokens = 0;                   // of the prompt, found in the prefix cache; the same in every event
  double queued_seconds = 0;               // from submission to the choice's first step; likewise
  // If asked for, in the last event: [prompt + output - 1][EngineInfo::expert_layers][EngineInfo::experts_per_token],
  // best first. With max_tokens 0 every prompt token has a row. After kAbort or kError, rows may be missing at the end.
  std::vector<int16_t> routed_experts;
  std::optional<FinishReason> finish;
  std::optional<std::string> stop_string;  // what caused kStop, unless it was the model's own end of text
  std::optional<int32_t> stop_token;
  std::string error;  // with kError
};

}  // namespace isobit
