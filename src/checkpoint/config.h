// One description of a model's architecture, whichever file it came from.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace isobit {

enum class LayerKind : uint8_t { kAttention, kWindowedAttention, kGatedDelta };

struct RopeConfig {
  std::vector<double> frequencies;  // radians per position, one per turning pair, with any scaling applied
  double amplitude = 1;             // multiplies cosines and sines (YaRN)
};

struct DeltaConfig {
  int key_heads = 0;
  int value_heads = 0;
  int key_dim = 0;
  int value_dim = 0;
  int conv_taps = 0;
  bool tiled_output = false;  // out_proj's columns are in GGUF's order; see DeltaShape
};

struct MixtureConfig {
  int experts = 0;  // 0 in a dense model
  int top_k = 0;
  int width = 0;
  int shared_width = 0;  // 0 if there is no shared expert
  bool renormalize = false;
  std::vector<int> dense_layers;  // those that have a plain MLP instead, in order
};

// What the config says of storage. Each tensor's own type decides how it is read; this shapes dummy weights.
struct QuantizationConfig {
  std::string scheme;  // empty, "FP8", or a name of llama-quantize's such as "Q4_K_M"
  // The tiles of FP8 scales, which a ragged matrix's grid does not tell.
  int tile_rows = 128;
  int tile_columns = 128;
};

struct ModelConfig {
  std::string family;  // transformers' model_type, less any "_text": "llama", "qwen3_5_moe", "gemma3"
  int vocab_size = 0;
  int hidden_size = 0;
  int intermediate_size = 0;
  int heads = 0;
  int kv_heads = 0;
  int head_dim = 0;
  int max_positions = 0;
  float norm_epsilon = 0;
  float norm_offset = 0;  // 1 if the files hold each norm's scale less one
  float embedding_scale = 1;
  float score_scale = 0;  // of attention
  bool gelu = false;      // the MLP's gate is tanh GELU, not SiLU
  bool tied_embeddings = false;
  bool attention_bias = false;  // the config's own key; Qwen2 has biases that it does not mention
  bool mlp_bias = false;
  std::vector<LayerKind> layers;
  RopeConfig rope;
  // These two are set if any layer is kWindowedAttention.
  int window = 0;
  RopeConfig window_rope;
  DeltaConfig delta;  // set if any layer is kGatedDelta
  MixtureConfig mixture;
  QuantizationConfig quantization;
};

// What the checkpoint's authors recommend, from generation_config.json and config.json.
struct GenerationConfig {
  std::vector<int32_t> stop_tokens;  // the union of both files'
  std::optional<float> temperature;
  std::optional<float> top_p;
  std::optional<int> top_k;
  std::optional<float> min_p;
  std::optional<float> repetition_penalty;
};

}  // namespace isobit
