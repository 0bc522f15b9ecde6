#include "checkpoint/gguf/gguf_config.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "checkpoint/fields.h"
#include "checkpoint/flat_config.h"

namespace isobit {
namespace {

constexpr const char* kRopeDivisors = "rope_freqs.weight";

struct Key {
  const char* in_gguf;
  const char* in_json;
};

// The metadata under one prefix.
class Metadata {
 public:
  Metadata(const GgufFile& file, std::string_view prefix) : file_(file), prefix_(fmt::format("{}.", prefix)) {}

  std::optional<std::string_view> text(const char* key) const { return file_.text(prefix_ + key); }
  std::optional<double> number(const char* key) const { return file_.number(prefix_ + key); }
  std::vector<double> numbers(const char* key) const { return file_.numbers(prefix_ + key); }

  double required(const char* key) const {
    const std::optional<double> value = number(key);
    if (!value) file_.fail_damaged(fmt::format("its metadata has no {}{}", prefix_, key));
    return *value;
  }

  void copy(std::initializer_list<Key> keys, Json& json) const {
    for (const Key& key : keys) json[key.in_json] = required(key.in_gguf);
  }

  void copy_if_present(std::initializer_list<Key> keys, Json& json) const {
    for (const Key& key : keys) {
      if (const auto value = number(key.in_gguf)) json[key.in_json] = *value;
    }
  }

 private:
  const GgufFile& file_;
  std::string prefix_;
};

// A flag for each block, of which a prediction head may add some at the end.
void set_layer_types(const std::vector<double>& flags, const char* flagged_type, Json& config) {
  Json& types = config["layer_types"] = Json::array();
  for (const double flag : flags) {
    if (config["num_hidden_layers"] > types.size()) types.push_back(flag != 0 ? flagged_type : "full_attention");
  }
}

void add_sizes(const GgufModel& model, const Metadata& keys, Json& config) {
  keys.copy({{"embedding_length", "hidden_size"},
             {"context_length", "max_position_embeddings"},
             {"attention.head_count", "num_attention_heads"},
             {"attention.layer_norm_rms_epsilon", "rms_norm_eps"}},
            config);
  config["num_hidden_layers"] = keys.required("block_count") - keys.number("nextn_predict_layers").value_or(0);
  const double heads = config["num_attention_heads"];
  config["num_key_value_heads"] = keys.number("attention.head_count_kv").value_or(heads);
  const double hidden = config["hidden_size"];
  config["head_dim"] = keys.number("attention.key_length").value_or(std::floor(hidden / heads));
  config["is_causal"] = keys.number("attention.causal") != 0;

  config["vocab_size"] = model.tensor("token_embd.weight").shape[0];
  config["tie_word_embeddings"] = !model.tensors().contains("output.weight");
  for (const auto& [name, tensor] : model.tensors()) {
    if (!name.ends_with(".bias")) continue;
    if (name.find(".attn_") != std::string::npos) config["attention_bias"] = true;
    if (name.find(".ffn_") != std::string::npos) config["mlp_bias"] = true;
  }
}

void add_mlp(const GgufModel& model, const Metadata& keys, Json& config) {
  if (!model.family().ends_with("_moe")) {
    require(keys.number("expert_count").value_or(0) == 0, "{}: a mixture of experts is not supported for {}",
            model.path(), model.architecture());
    keys.copy({{"feed_forward_length", "intermediate_size"}}, config);
    return;
  }
  keys.copy({{"expert_count", "num_experts"},
             {"expert_used_count", "num_experts_per_tok"},
             {"expert_feed_forward_length", "moe_intermediate_size"}},
            config);
  config["norm_topk_prob"] = true;
  if (model.family() == "qwen3_5_moe") {
    keys.copy({{"expert_shared_feed_forward_length", "shared_expert_intermediate_size"}}, config);
  }
}

void add_rope(const GgufModel& model, const Metadata& keys, Json& config) {
  config["rope_theta"] = keys.number("rope.freq_base").value_or(10'000);
  const double head_dim = config["head_dim"];
  const double turning_dims = keys.number("rope.dimension_count").value_or(head_dim);
  // The half keeps the product from rounding down to one dimension fewer.
  config["partial_rotary_factor"] = turning_dims == head_dim ? 1 : (turning_dims + 0.5) / head_dim;

  const std::string_view type = keys.text("rope.scaling.type").value_or("linear");
  const double factor = keys.number("rope.scaling.factor").value_or(keys.number("rope.scale_linear").value_or(0));
  Json scaling{{"rope_type", "default"}};
  if (type != "none" && (factor != 0 || type != "linear")) {
    scaling = {{"rope_type", excerpt(type)}, {"factor", factor != 0 ? factor : 1}};
    keys.copy_if_present({{"rope.scaling.original_context_length", "original_max_position_embeddings"},
                          {"rope.scaling.yarn_beta_fast", "beta_fast"},
                          {"rope.scaling.yarn_beta_slow", "beta_slow"}},
                         scaling);
  }
  if (model.tensors().contains(kRopeDivisors)) scaling[kRopeDivisors] = true;
  keys.copy_if_present({{"rope.scaling.attn_factor", "attn_factor"}}, scaling);
  config["rope_scaling"] = scaling;
}

void add_delta(const Metadata& keys, Json& config) {
  keys.copy({{"ssm.group_count", "linear_num_key_heads"},
             {"ssm.time_step_rank", "linear_num_value_heads"},
             {"ssm.state_size", "linear_key_head_dim"},
             {"ssm.conv_kernel", "linear_conv_kernel_dim"}},
            config);
  config["linear_value_head_dim"] = keys.required("ssm.inner_size") / keys.required("ssm.time_step_rank");
  keys.copy_if_present({{"full_attention_interval", "full_attention_interval"}}, config);
  const std::vector<double> recurrent = keys.numbers("attention.recurrent_layers");
  if (!recurrent.empty()) set_layer_types(recurrent, "linear_attention", config);
}

void add_gemma(const Metadata& keys, Json& config) {
  keys.copy_if_present(
      {{"rope.freq_base_swa", "rope_local_base_freq"}, {"final_logit_softcapping", "final_logit_softcapping"}}, config);
  const double window = keys.number("attention.sliding_window").value_or(0);
  const std::vector<double> pattern = keys.numbers("attention.sliding_window_pattern");
  config[window == 0 ? "sliding_window_pattern" : "sliding_window"] = window == 0 ? 1 : window;
  if (window != 0 && pattern.size() == 1) config["sliding_window_pattern"] = pattern[0];
  if (window != 0 && pattern.size() > 1) set_layer_types(pattern, "sliding_attention", config);

  // The converter drops the scale of the scores, which only the 27B does not take from head_dim. Knowing that model by
  // its width too covers one with layers cut off.
  const double hidden = config["hidden_size"];
  const bool is_27b = config["num_hidden_layers"] == 62 || hidden == 5376;
  const double scalar =
      is_27b ? std::floor(hidden / keys.required("attention.head_count")) : config["head_dim"].get<double>();
  const double scale = keys.number("attention.scale").value_or(0);
  config["query_pre_attn_scalar"] = scale != 0 ? 1 / (scale * scale) : scalar;
}

// A file names one end of text, where generation_config.json had several, so the others are known by their spelling.
// "</s>" is not among them: to Gemma it is HTML.
Json stop_tokens(const GgufFile& file) {
  constexpr auto kEndings = std::to_array<std::string_view>({"<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>",
                                                             "<|end_of_text|>", "<|end|>", "<end_of_turn>", "<eos>"});
  Json ids = Json::array();
  for (const char* name : {"eos", "eot", "eom"}) {
    if (const auto id = file.token_id(name)) ids.push_back(*id);
  }
  const std::vector<std::string_view> tokens = file.texts("tokenizer.ggml.tokens");
  const std::vector<double> types = file.numbers("tokenizer.ggml.token_type");
  for (size_t id = 0; id < std::min(tokens.size(), types.size()); ++id) {
    if (types[id] != int{kNormalToken} && std::ranges::count(kEndings, tokens[id]) > 0) ids.push_back(id);
  }
  return ids;
}

Json generation_config(const GgufFile& file) {
  Json config = Json::object();
  Metadata(file, "general.sampling")
      .copy_if_present({{"temp", "temperature"},
                        {"top_p", "top_p"},
                        {"top_k", "top_k"},
                        {"min_p", "min_p"},
                        {"penalty_repeat", "repetition_penalty"}},
                       config);
  return config;
}

// Applies what transformers has no key for, unless an override has replaced the scaling that it is part of.
void finish_rope(const GgufModel& model, const Json& config, const CheckpointSource& source, RopeConfig& rope) {
  const Json overrides = parse_json(source.config_overrides.empty() ? "{}" : source.config_overrides, "--hf-overrides");
  const Json flat = flat_config(config, model.path(), overrides);
  const Fields scaling = Fields(flat, model.path()).object(kRopeKey);
  rope.amplitude *= scaling.number("attn_factor", 1e-6, 1e3).value_or(1);
  if (!scaling.has(kRopeDivisors) || source.headers_only) return;
  const StoredTensor& tensor = model.tensor(kRopeDivisors);
  if (tensor.shape != std::vector<int64_t>{std::ssize(rope.frequencies)}) {
    model.metadata().fail_damaged(fmt::format("{} must hold {} numbers", kRopeDivisors, rope.frequencies.size()));
  }
  const std::vector<float> divisors = tensor.decode();
  for (size_t pair = 0; pair < divisors.size(); ++pair) {
    if (!(divisors[pair] >= 1e-6)) model.metadata().fail_damaged(fmt::format("{} must be positive", kRopeDivisors));
    rope.frequencies[pair] /= divisors[pair];
  }
}

}  // namespace

Configs read_gguf_configs(const GgufModel& model, const CheckpointSource& source) {
  const Metadata keys(model.metadata(), model.architecture());
  Json config{{"model_type", model.family()}, {"eos_token_id", stop_tokens(model.metadata())}};
  add_sizes(model, keys, config);
  add_mlp(model, keys, config);
  add_rope(model, keys, config);
  if (model.family().starts_with("qwen3_5")) add_delta(keys, config);
  if (model.family() == "gemma3") add_gemma(keys, config);

  Configs configs = parse_config(config.dump(-1, ' ', false, Json::error_handler_t::replace), model.path(), source);
  require(configs.model.family == model.family(), "--hf-overrides cannot change the model_type of {}", model.path());
  add_generation_config(generation_config(model.metadata()).dump(), model.path(), configs);
  finish_rope(model, config, source, configs.model.rope);
  configs.model.norm_offset = 0;
  configs.model.delta.tiled_output = true;
  return configs;
}

}  // namespace isobit
