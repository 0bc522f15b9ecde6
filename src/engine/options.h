// Everything that configures an engine. Each option is declared once, here, for every front end.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>

namespace isobit {

struct OptionInfo {
  std::initializer_list<std::string_view> names;  // ours first, then other engines' spellings
  std::string_view help;
};

struct EngineOptions {
  std::string model;
  std::string revision = "main";
  std::string tokenizer;
  std::string chat_template;
  std::string served_model_name;
  std::string load_format = "auto";
  std::string hf_overrides;
  std::string rope_scaling;
  std::string generation_config = "auto";
  std::string logprobs_mode = "raw_logprobs";
  bool language_model_only = false;
  std::string dtype = "auto";
  std::string kv_cache_dtype = "auto";
  std::string device = "auto";
  std::optional<int> threads;
  std::optional<int> max_model_len;
  int max_num_seqs = 256;
  std::optional<int> max_num_batched_tokens;
  std::optional<int64_t> max_total_tokens;
  double gpu_memory_utilization = 0.9;
  bool enable_prefix_caching = true;
  bool enforce_eager = false;
  std::optional<int64_t> seed;

  // Calls visit(member, OptionInfo) for each option. The engine checks the values.
  template <typename Visitor>
  void for_each(const Visitor& visit) {
    visit(model, {{"model", "model-path"}, "A folder, a GGUF file or a Hugging Face name"});
    visit(revision, {{"revision"}, "A branch, tag or commit on the hub"});
    visit(tokenizer, {{"tokenizer", "tokenizer-path"}, "Take the tokenizer from this folder or hub name"});
    visit(chat_template, {{"chat-template"}, "A Jinja file that replaces the model's chat template"});
    visit(served_model_name, {{"served-model-name"}, "The model's name in the API"});
    visit(load_format, {{"load-format"}, "auto, safetensors, gguf, or dummy for random weights"});
    visit(hf_overrides, {{"hf-overrides", "json-model-override-args"}, "A JSON object merged over config.json"});
    visit(rope_scaling, {{"rope-scaling"}, "A JSON object that replaces the config's rope_scaling"});
    visit(generation_config,
          {{"generation-config"}, "auto takes sampling defaults from the checkpoint; vllm ignores them"});
    visit(logprobs_mode, {{"logprobs-mode"}, "raw_logprobs, or processed_logprobs: after temperature and truncation"});
    visit(language_model_only, {{"language-model-only"}, "Skip the vision tower"});
    visit(dtype, {{"dtype"}, "auto, float32, bfloat16 or float16"});
    visit(kv_cache_dtype, {{"kv-cache-dtype"}, "auto, or fp8 to halve the KV cache"});
    visit(device, {{"device"}, "auto, cpu or cuda"});
    visit(threads, {{"threads"}, "CPU threads (default: one per core)"});
    visit(max_model_len, {{"max-model-len", "context-length"}, "Tokens in a request (default: as many as fit)"});
    visit(max_num_seqs, {{"max-num-seqs", "max-running-requests"}, "Sequences that run at once"});
    visit(max_num_batched_tokens, {{"max-num-batched-tokens", "chunked-prefill-size"},
                                   "Tokens in a step (default: 2048 on a GPU, 512 on a CPU)"});
    visit(max_total_tokens, {{"max-total-tokens"}, "Cap on the tokens in the KV cache"});
    visit(gpu_memory_utilization,
          {{"gpu-memory-utilization", "mem-fraction-static"}, "Share of the device's memory to use"});
    visit(enable_prefix_caching, {{"enable-prefix-caching"}, "Reuse what earlier prompts computed (default: on)"});
    visit(enforce_eager, {{"enforce-eager", "disable-cuda-graph"}, "Launch kernels one by one, without graphs"});
    visit(seed, {{"seed", "random-seed"}, "Seeds the requests that bring no seed"});
  }
};

}  // namespace isobit
