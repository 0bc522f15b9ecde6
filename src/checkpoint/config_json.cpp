#include "checkpoint/config_json.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <nlohmann/json.hpp>
#include <optional>

#include "base/error.h"
#include "base/json.h"
#include "checkpoint/family_defaults.h"
#include "checkpoint/fields.h"
#include "checkpoint/flat_config.h"
#include "checkpoint/quantization_json.h"
#include "checkpoint/rope.h"

namespace isobit {
namespace {

// Far above any real model, and low enough that a width made of heads fits an int.
constexpr int kMaxWidth = 1 << 24;
constexpr int kMaxCount = 1 << 12;

std::string read_family(const Fields& file, const Fields& overrides) {
  const auto type = (overrides.has("model_type") ? overrides : file).text("model_type");
  if (!type) fail("{} has no model_type, so it is not the config of a transformers model", file.where());
  constexpr std::string_view kSuffix = "_text";
  return type->ends_with(kSuffix) ? type->substr(0, type->size() - kSuffix.size()) : *type;
}

void refuse_unsupported(const Fields& fields) {
  for (const char* key : {"attn_logit_softcapping", "final_logit_softcapping"}) {
    require(!fields.has(key), "{}: {} is not supported", fields.where(), key);
  }
  require(!fields.flag("use_sliding_window").value_or(false),
          R"({}: use_sliding_window is not supported; --hf-overrides '{{"use_sliding_window": false}}' gives the same )"
          "results within the window",
          fields.where());
  require(fields.flag("is_causal").value_or(true) && !fields.flag("use_bidirectional_attention").value_or(false),
          "{}: bidirectional attention is not supported", fields.where());
}

bool uses_gelu(const Fields& fields, const char* key, const char* fallback) {
  constexpr std::string_view kGelu = "gelu_pytorch_tanh";
  const std::string activation = fields.text(key).value_or(fallback);
  require(activation == "silu" || activation == "swish" || activation == kGelu,
          "{}: the activation {:?} ({}) is not supported; silu and {} are", fields.where(), activation, key, kGelu);
  return activation == kGelu;
}

std::vector<LayerKind> read_layers(const Fields& fields, const FamilyDefaults& defaults) {
  const size_t count = fields.integer("num_hidden_layers", 1, kMaxCount).value_or(defaults.layers);
  const LayerKind usual = defaults.usual_layer;
  const bool windowed = usual == LayerKind::kWindowedAttention;
  std::vector<LayerKind> layers;
  if (!fields.has("layer_types")) {
    const char* key = windowed ? "sliding_window_pattern" : "full_attention_interval";
    const size_t interval = fields.integer(key, 1, kMaxCount).value_or(defaults.attention_interval);
    for (size_t i = 1; i <= count; ++i) layers.push_back(i % interval == 0 ? LayerKind::kAttention : usual);
    return layers;
  }
  for (const std::string& type : fields.texts("layer_types")) {
    const bool is_usual =
        usual != LayerKind::kAttention && type == (windowed ? "sliding_attention" : "linear_attention");
    require(is_usual || type == "full_attention", "{}: the layer type {:?} is not supported for this architecture",
            fields.where(), type);
    layers.push_back(is_usual ? usual : LayerKind::kAttention);
  }
  require(layers.size() == count, "{}: layer_types lists {} layers, but num_hidden_layers is {}", fields.where(),
          layers.size(), count);
  return layers;
}

MixtureConfig read_mixture(const Fields& fields, MixtureConfig mixture, int layers) {
  mixture.experts = fields.integer(fields.has("num_experts") ? "num_experts" : "num_local_experts", 1, kMaxWidth)
                        .value_or(mixture.experts);
  mixture.top_k = fields.integer("num_experts_per_tok", 1, kMaxCount).value_or(mixture.top_k);
  require(mixture.top_k <= mixture.experts, "{}: num_experts_per_tok ({}) must be at most num_experts ({})",
          fields.where(), mixture.top_k, mixture.experts);
  mixture.width = fields.integer("moe_intermediate_size", 1, kMaxWidth).value_or(mixture.width);
  // The family with a shared expert has experts in every layer, and always renormalizes.
  if (mixture.shared_width > 0) {
    mixture.shared_width =
        fields.integer("shared_expert_intermediate_size", 1, kMaxWidth).value_or(mixture.shared_width);
    return mixture;
  }
  mixture.renormalize = fields.flag("norm_topk_prob").value_or(false);
  const std::vector<int32_t> listed = fields.integers("mlp_only_layers");
  const int step = fields.integer("decoder_sparse_step", 1, kMaxCount).value_or(1);
  for (int layer = 0; layer < layers; ++layer) {
    if ((layer + 1) % step != 0 || std::ranges::count(listed, layer) > 0) mixture.dense_layers.push_back(layer);
  }
  return std::ssize(mixture.dense_layers) < layers ? mixture : MixtureConfig{};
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

void read_heads(const Fields& fields, const FamilyDefaults& defaults, ModelConfig& config) {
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

int read_turning_dims(const Fields& rope, const FamilyDefaults& defaults, int head_dim) {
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

void read_ropes(const Fields& fields, const FamilyDefaults& defaults, ModelConfig& config) {
  const auto read = [&](const char* key, double theta) {
    const Fields parameters = fields.object(key);
    return read_rope(parameters, {.turning_dims = read_turning_dims(parameters, defaults, config.head_dim),
                                  .default_theta = theta,
                                  .max_positions = config.max_positions});
  };
  if (config.window > 0) config.window_rope = read(kWindowRopeKey, 1e4).rope;
  ScaledRope scaled = read(kRopeKey, defaults.rope_theta);
  config.rope = std::move(scaled.rope);
  // Gemma's limit already counts its linear scaling.
  if (config.family != "gemma3" || fields.object(kRopeKey).text("rope_type") != "linear") {
    config.max_positions = scaled.max_positions;
  }
}

ModelConfig read_model(const Fields& fields, const std::string& family) {
  refuse_unsupported(fields);
  const FamilyDefaults defaults = defaults_of(family);
  const bool is_gemma = family == "gemma3";
  ModelConfig config{
      .family = family,
      .vocab_size = fields.integer("vocab_size", 1, kMaxWidth).value_or(defaults.vocab_size),
      .hidden_size = fields.integer("hidden_size", 1, kMaxWidth).value_or(defaults.hidden_size),
      .intermediate_size = fields.integer("intermediate_size", 1, kMaxWidth).value_or(defaults.intermediate_size),
      .max_positions = fields.integer("max_position_embeddings", 1, kMaxPositions).value_or(defaults.max_positions),
      .norm_epsilon = static_cast<float>(fields.number("rms_norm_eps", 1e-30, 1).value_or(1e-6)),
      .norm_offset = defaults.norm_offset,
      .gelu = is_gemma ? uses_gelu(fields, "hidden_activation", "gelu_pytorch_tanh")
                       : uses_gelu(fields, "hidden_act", "silu"),
      .tied_embeddings = fields.flag("tie_word_embeddings").value_or(is_gemma),
      .attention_bias = fields.flag("attention_bias").value_or(false),
      .mlp_bias = fields.flag("mlp_bias").value_or(false),
      .layers = read_layers(fields, defaults),
      .quantization = read_quantization(fields.object("quantization_config"))};
  read_heads(fields, defaults, config);
  const double score_divisor =
      is_gemma ? fields.number("query_pre_attn_scalar", 1e-6, 1e12).value_or(256) : config.head_dim;
  config.score_scale = static_cast<float>(1 / std::sqrt(score_divisor));
  if (is_gemma) config.embedding_scale = static_cast<float>(std::sqrt(config.hidden_size));
  if (std::ranges::count(config.layers, LayerKind::kGatedDelta) > 0) {
    require(!config.gelu, "{}: the gated delta rule is supported with hidden_act silu only", fields.where());
    config.delta = read_delta(fields);
  }
  if (std::ranges::count(config.layers, LayerKind::kWindowedAttention) > 0) {
    config.window = fields.integer("sliding_window", 1, kMaxPositions).value_or(4096);
  }
  if (defaults.mixture.experts > 0) {
    config.mixture = read_mixture(fields, defaults.mixture, static_cast<int>(config.layers.size()));
  }
  read_ropes(fields, defaults, config);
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
