#include "checkpoint/config_json.h"

#include <algorithm>
#include <limits>
#include <nlohmann/json.hpp>
#include <optional>

#include "base/error.h"
#include "base/json.h"
#include "checkpoint/fields.h"
#include "checkpoint/flat_config.h"
#include "checkpoint/rope.h"

namespace isobit {
namespace {

// Far above any real model, and low enough that a width made of heads fits an int.
constexpr int kMaxWidth = 1 << 24;
constexpr int kMaxCount = 1 << 12;

// What transformers assumes for a missing key. The initial values are Llama's.
struct Defaults {
  int vocab_size = 32000;
  int intermediate_size = 11008;
  int heads = 32;
  std::optional<int> kv_heads;
  std::optional<int> head_dim;
  int max_positions = 2048;
  int attention_interval = 1;
  std::optional<double> rotary_share;  // set if the family can rotate part of a head
};

Defaults defaults_of(std::string_view family) {
  Defaults qwen{.vocab_size = 151936, .intermediate_size = 22016, .kv_heads = 32, .max_positions = 32768};
  if (family == "qwen2") return qwen;
  qwen.head_dim = 128;
  if (family == "qwen3") return qwen;
  if (family != "qwen3_5") return {};
  return {.vocab_size = 248320,
          .intermediate_size = 12288,
          .heads = 16,
          .kv_heads = 4,
          .head_dim = 256,
          .max_positions = 32768,
          .attention_interval = 4,
          .rotary_share = 0.25};
}

std::string read_family(const Fields& file, const Fields& overrides) {
  const auto type = (overrides.has("model_type") ? overrides : file).text("model_type");
  if (!type) fail("{} has no model_type, so it is not the config of a transformers model", file.where());
  constexpr std::string_view kSuffix = "_text";
  return type->ends_with(kSuffix) ? type->substr(0, type->size() - kSuffix.size()) : *type;
}

void refuse_unsupported(const Fields& fields) {
  require(!fields.has("quantization_config"),
          "{}: quantized checkpoints (quantization_config) are not supported; use the model's BF16, F16 or F32 weights",
          fields.where());
  const std::string activation = fields.text("hidden_act").value_or("silu");
  require(activation == "silu" || activation == "swish",
          "{}: the activation {:?} (hidden_act) is not supported; silu is", fields.where(), activation);
  require(!fields.flag("use_sliding_window").value_or(false),
          R"({}: use_sliding_window is not supported; --hf-overrides '{{"use_sliding_window": false}}' gives the same )"
          "results within the window",
          fields.where());
  require(fields.flag("is_causal").value_or(true), "{}: bidirectional attention (is_causal: false) is not supported",
          fields.where());
}

std::vector<LayerKind> read_layers(const Fields& fields, const Defaults& defaults) {
  const size_t count = fields.integer("num_hidden_layers", 1, kMaxCount).value_or(32);
  const bool hybrid = defaults.attention_interval > 1;
  std::vector<LayerKind> layers;
  if (!fields.has("layer_types")) {
    const size_t interval =
        hybrid ? fields.integer("full_attention_interval", 1, kMaxCount).value_or(defaults.attention_interval) : 1;
    for (size_t i = 1; i <= count; ++i) {
      layers.push_back(i % interval == 0 ? LayerKind::kAttention : LayerKind::kGatedDelta);
    }
    return layers;
  }
  for (const std::string& type : fields.texts("layer_types")) {
    const bool delta = hybrid && type == "linear_attention";
    require(delta || type == "full_attention", "{}: the layer type {:?} is not supported for this architecture",
            fields.where(), type);
    layers.push_back(delta ? LayerKind::kGatedDelta : LayerKind::kAttention);
  }
  require(layers.size() == count, "{}: layer_types lists {} layers, but num_hidden_layers is {}", fields.where(),
          layers.size(), count);
  return layers;
}

DeltaConfig read_delta(const Fields& fields) {
  const DeltaConfig delta{.key_heads = fields.integer("linear_num_key_heads", 1, kMaxCount).value_or(16),
                          .value_heads = fields.integer("linear_num_value_heads", 1, kMaxCount).value_or(32),
                          .key_dim = fields.integer("linear_key_head_dim", 1, kMaxCount).value_or(128),
                          .value_dim = fields.integer("linear_value_head_dim", 1, kMaxCount).value_or(128),
                          .conv_taps = fields.integer("linear_conv_kernel_dim", 1, kMaxCount).value_or(4)};
  require(delta.value_heads % delta.key_heads == 0,
          "{}: linear_num_value_heads ({}) must be a multiple of linear_num_key_heads ({})", fields.where(),
          delta.value_heads, delta.key_heads);
  return delta;
}

void read_heads(const Fields& fields, const Defaults& defaults, ModelConfig& config) {
  config.heads = fields.integer("num_attention_heads", 1, kMaxCount).value_or(defaults.heads);
  const int kv_heads = fields.is_null("num_key_value_heads") ? config.heads : defaults.kv_heads.value_or(config.heads);
  config.kv_heads = fields.integer("num_key_value_heads", 1, kMaxCount).value_or(kv_heads);
  require(config.heads % config.kv_heads == 0,
          "{}: num_attention_heads ({}) must be a multiple of num_key_value_heads ({})", fields.where(), config.heads,
          config.kv_heads);
  config.head_dim =
      fields.integer("head_dim", 1, kMaxCount).value_or(defaults.head_dim.value_or(config.hidden_size / config.heads));
  require(config.head_dim >= 1 && config.head_dim <= kMaxCount,
          "{}: hidden_size / num_attention_heads must be from 1 to {}, not {}", fields.where(), kMaxCount,
          config.head_dim);
}

int read_turning_dims(const Fields& rope, const Defaults& defaults, int head_dim) {
  const double share = rope.number("partial_rotary_factor", 0, 1).value_or(defaults.rotary_share.value_or(1));
  // transformers ignores the key for the other families and vLLM obeys it, so the model's intent is unknown.
  require(share == 1 || defaults.rotary_share.has_value(),
          "{}: partial_rotary_factor is not supported for this architecture", rope.where());
  const int dims = static_cast<int>(head_dim * share);
  require(dims > 0 && dims % 2 == 0,
          "{}: rope turns pairs, so head_dim x partial_rotary_factor must be even and positive, not {}", rope.where(),
          dims);
  return dims;
}

ModelConfig read_model(const Fields& fields, const std::string& family) {
  refuse_unsupported(fields);
  const Defaults defaults = defaults_of(family);
  ModelConfig config{
      .family = family,
      .vocab_size = fields.integer("vocab_size", 1, kMaxWidth).value_or(defaults.vocab_size),
      .hidden_size = fields.integer("hidden_size", 1, kMaxWidth).value_or(4096),
      .intermediate_size = fields.integer("intermediate_size", 1, kMaxWidth).value_or(defaults.intermediate_size),
      .max_positions = fields.integer("max_position_embeddings", 1, kMaxPositions).value_or(defaults.max_positions),
      .norm_epsilon = static_cast<float>(fields.number("rms_norm_eps", 1e-30, 1).value_or(1e-6)),
      .tied_embeddings = fields.flag("tie_word_embeddings").value_or(false),
      .attention_bias = fields.flag("attention_bias").value_or(false),
      .mlp_bias = fields.flag("mlp_bias").value_or(false),
      .layers = read_layers(fields, defaults)};
  read_heads(fields, defaults, config);
  if (std::ranges::count(config.layers, LayerKind::kGatedDelta) > 0) config.delta = read_delta(fields);
  const Fields rope = fields.object("rope_parameters");
  require(!rope.has("full_attention"), "{}: rope_parameters by layer type are not supported", fields.where());
  read_rope(rope, read_turning_dims(rope, defaults, config.head_dim), config);
  return config;
}

// An id outside the vocabulary can never be generated, so it is dropped.
void add_stop_tokens(const Fields& fields, Configs& configs) {
  auto& tokens = configs.generation.stop_tokens;
  for (const int32_t token : fields.integers("eos_token_id")) {
    if (token >= 0 && token < configs.model.vocab_size) tokens.push_back(token);
  }
  std::ranges::sort(tokens);
  tokens.erase(std::ranges::unique(tokens).begin(), tokens.end());
}

}  // namespace

Configs parse_config(std::string_view text, const std::string& where, const CheckpointSource& source) {
  const Json file = parse_json(text, where);
  const bool overridden = !source.config_overrides.empty();
  const Json overrides = overridden ? parse_json(source.config_overrides, "--hf-overrides") : Json::object();
  const Fields file_fields(file, where);
  const Fields override_fields(overrides, "--hf-overrides");
  const std::string family = read_family(file_fields, override_fields);
  if (source.check_family) source.check_family(family);

  const Json flat = flat_config(file, where, overrides);
  const Fields fields(flat, overridden ? where + " with --hf-overrides" : where);
  Configs configs{.model = read_model(fields, family)};
  add_stop_tokens(fields, configs);
  if (!overrides.contains("eos_token_id")) add_stop_tokens(file_fields, configs);
  return configs;
}

void add_generation_config(std::string_view text, const std::string& where, Configs& configs) {
  const Json file = parse_json(text, where);
  const Fields fields(file, where);
  add_stop_tokens(fields, configs);
  GenerationConfig& generation = configs.generation;
  generation.temperature = fields.number("temperature", 0, 1e6);
  generation.top_p = fields.number("top_p", 0, 1);
  generation.top_k = fields.integer("top_k", -1, std::numeric_limits<int>::max());
  generation.min_p = fields.number("min_p", 0, 1);
  generation.repetition_penalty = fields.number("repetition_penalty", 1e-6, 1e6);
}

}  // namespace isobit
