// One description of a model's architecture, whichever file it came from.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace isobit {

enum class LayerKind : uint8_t { kAttention, kGatedDelta };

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
};

struct ModelConfig {
  std::string family;  // transformers' model_type, less any "_text": "llama", "qwen2", "qwen3", "qwen3_5"
  int vocab_size = 0;
  int hidden_size = 0;
  int intermediate_size = 0;
  int heads = 0;
  int kv_heads = 0;
  int head_dim = 0;
  int max_positions = 0;
  float norm_epsilon = 0;
  bool tied_embeddings = false;
  bool attention_bias = false;  // the config's own key; Qwen2 has biases that it does not mention
  bool mlp_bias = false;
  std::vector<LayerKind> layers;
  RopeConfig rope;
  DeltaConfig delta;  // set if any layer is kGatedDelta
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
