#include "engine/checks.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <ranges>

#include "base/error.h"
#include "ops/sampling.h"
#include "ops/step.h"

namespace isobit {
namespace {

constexpr int kMaxChoices = 1024;
constexpr size_t kMaxStopStrings = 256;
constexpr size_t kMaxStopStringBytes = 4096;
constexpr size_t kMaxSaltBytes = 1024;
constexpr int kMaxStepTokens = 1 << 17;

// Each dtype's own name comes first.
constexpr std::array<std::pair<std::string_view, Dtype>, 9> kDtypeNames = {{{"auto", Dtype::kAuto},
                                                                            {"float32", Dtype::kFloat32},
                                                                            {"bfloat16", Dtype::kBfloat16},
                                                                            {"float16", Dtype::kFloat16},
                                                                            {"float", Dtype::kFloat32},
                                                                            {"fp32", Dtype::kFloat32},
                                                                            {"bf16", Dtype::kBfloat16},
                                                                            {"half", Dtype::kFloat16},
                                                                            {"fp16", Dtype::kFloat16}}};

template <typename T>
void check_range(std::string_view name, T value, std::type_identity_t<T> low, std::type_identity_t<T> high) {
  require(value >= low && value <= high, "{} must be from {} to {}, not {}", name, low, high, value);
}

void check_choice(std::string_view name, std::string_view value, std::initializer_list<std::string_view> choices) {
  require(std::ranges::count(choices, value) > 0, "{} must be one of {}, not {:?}", name, fmt::join(choices, ", "),
          value);
}

void check_sampling(const SamplingParams& sampling, const EngineInfo& info) {
  check_range("n", sampling.n, 1, kMaxChoices);
  check_range("max_tokens", sampling.max_tokens.value_or(0), 0, INT32_MAX);
  check_range("min_tokens", sampling.min_tokens, 0, sampling.max_tokens.value_or(INT32_MAX));
  check_range("temperature", sampling.temperature, 0, 1000);
  require(sampling.top_p > 0 && sampling.top_p <= 1, "top_p must be above 0 and at most 1, not {}", sampling.top_p);
  check_range("top_k", sampling.top_k, -1, INT32_MAX);
  check_range("min_p", sampling.min_p, 0, 1);
  check_range("presence_penalty", sampling.presence_penalty, -2, 2);
  check_range("frequency_penalty", sampling.frequency_penalty, -2, 2);
  check_range("repetition_penalty", sampling.repetition_penalty, 0.001F, 1000);
  const int most_logprobs = std::min(kMaxTopLogprobs, info.vocab_size);
  check_range("the number of logprobs", sampling.logprobs, 0, most_logprobs);
  check_range("prompt_logprobs", sampling.prompt_logprobs.value_or(0), 0, most_logprobs);
  for (const auto& [token, bias] : sampling.logit_bias) {
    check_token_ids({&token, 1}, "logit_bias", info);
    check_range("a logit_bias", bias, -100, 100);
  }
  check_token_ids(sampling.stop_token_ids, "stop_token_ids", info);
  check_range("the number of stop strings", sampling.stop.size(), 0, kMaxStopStrings);
  for (const std::string& stop : sampling.stop)
    check_range("a stop string's length", stop.size(), 1, kMaxStopStringBytes);
  require(sampling.stop.empty() || (info.has_tokenizer && sampling.detokenize),
          "stop strings need text, which needs a tokenizer and detokenize; use stop_token_ids");
  require(!sampling.constraint || info.has_tokenizer, "structured output needs a tokenizer; start with --tokenizer");
}

}  // namespace

void check_options(const EngineOptions& options) {
  require(!options.model.empty(), "no model was given; name a folder, a GGUF file or a Hugging Face model");
  check_choice("--load-format", options.load_format, {"auto", "safetensors", "gguf", "dummy"});
  check_choice("--kv-cache-dtype", options.kv_cache_dtype, {"auto", "fp8", "fp8_e4m3"});
  check_choice("--logprobs-mode", options.logprobs_mode, {"raw_logprobs", "processed_logprobs"});
  check_choice("--generation-config", options.generation_config, {"auto", "vllm"});
  check_choice("--device", options.device, {"auto", "cpu", "cuda"});
  check_range("--threads", options.threads.value_or(1), 1, 1024);
  check_range("--max-model-len", options.max_model_len.value_or(1), 1, INT32_MAX);
  check_range("--max-num-seqs", options.max_num_seqs, 1, kMaxStepTokens);
  check_range("--max-num-batched-tokens", options.max_num_batched_tokens.value_or(1), 1, kMaxStepTokens);
  check_range("--max-total-tokens", options.max_total_tokens.value_or(kPageTokens), kPageTokens, INT32_MAX);
  check_range("--gpu-memory-utilization", options.gpu_memory_utilization, 0, 1);
}

void check_token_ids(std::span<const int32_t> ids, std::string_view what, const EngineInfo& info) {
  for (const int32_t id : ids) {
    require(id >= 0 && id < info.vocab_size, "{} holds the token id {}, but the model's ids are 0 to {}", what, id,
            info.vocab_size - 1);
  }
}

void check_request(const Request& request, const EngineInfo& info) {
  require(!request.prompt.empty(), "the prompt is empty; give at least one token");
  const int to_generate = request.sampling.max_tokens == 0 ? 0 : 1;
  require(std::ssize(request.prompt) + to_generate <= info.max_model_len,
          "the prompt has {} tokens, but the model's maximum context length is {} tokens, output included; shorten it",
          request.prompt.size(), info.max_model_len);
  check_token_ids(request.prompt, "the prompt", info);
  check_sampling(request.sampling, info);
  check_range("the length of cache_salt", request.cache_salt.size(), 0, kMaxSaltBytes);
  require(!request.return_routed_experts || info.expert_layers > 0,
          "return_routed_experts is set, but this model is not a mixture of experts; leave it out");
}

Dtype parse_dtype(std::string_view name) {
  for (const auto& [spelling, dtype] : kDtypeNames) {
    if (spelling == name) return dtype;
  }
  fail("--dtype must be one of auto, float32, bfloat16, float16, not {:?}", name);
}

std::string_view dtype_name(Dtype dtype) {
  return std::ranges::find(kDtypeNames, dtype, [](const auto& entry) { return entry.second; })->first;
}

}  // namespace isobit
