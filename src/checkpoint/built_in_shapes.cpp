#include "checkpoint/built_in_shapes.h"

#include <fmt/format.h>

#include <array>

#include "checkpoint/checkpoint.h"

namespace isobit {
namespace {

struct Shape {
  std::string_view name;
  std::string_view config;  // only the keys that differ from the family's defaults
};

constexpr auto kShapes = std::to_array<Shape>({
    {.name = "Qwen/Qwen3.5-0.8B", .config = R"({
      "model_type": "qwen3_5", "num_hidden_layers": 24, "hidden_size": 1024, "intermediate_size": 3584,
      "num_attention_heads": 8, "num_key_value_heads": 2, "linear_num_value_heads": 16, "tie_word_embeddings": true,
      "max_position_embeddings": 262144, "rope_theta": 1e7})"},
    {.name = "Qwen/Qwen3.5-4B", .config = R"({
      "model_type": "qwen3_5", "hidden_size": 2560, "intermediate_size": 9216, "tie_word_embeddings": true,
      "max_position_embeddings": 262144, "rope_theta": 1e7})"},
    {.name = "Qwen/Qwen3.5-35B-A3B", .config = R"({
      "model_type": "qwen3_5_moe", "max_position_embeddings": 262144, "rope_theta": 1e7})"},
    {.name = "Qwen/Qwen3-0.6B", .config = R"({
      "model_type": "qwen3", "num_hidden_layers": 28, "hidden_size": 1024, "intermediate_size": 3072,
      "num_attention_heads": 16, "num_key_value_heads": 8, "tie_word_embeddings": true,
      "max_position_embeddings": 40960, "rope_theta": 1e6})"},
    {.name = "Qwen/Qwen3-32B", .config = R"({
      "model_type": "qwen3", "num_hidden_layers": 64, "hidden_size": 5120, "intermediate_size": 25600,
      "num_attention_heads": 64, "num_key_value_heads": 8, "max_position_embeddings": 40960, "rope_theta": 1e6})"},
    {.name = "Qwen/Qwen3-30B-A3B", .config = R"({
      "model_type": "qwen3_moe", "num_hidden_layers": 48, "head_dim": 128, "norm_topk_prob": true,
      "max_position_embeddings": 40960, "rope_theta": 1e6})"},
    {.name = "Qwen/Qwen3-30B-A3B-Instruct-2507", .config = R"({
      "model_type": "qwen3_moe", "num_hidden_layers": 48, "head_dim": 128, "norm_topk_prob": true,
      "max_position_embeddings": 262144, "rope_theta": 1e7})"},
    {.name = "google/gemma-3-1b-it", .config = R"({
      "model_type": "gemma3", "hidden_size": 1152, "intermediate_size": 6912, "num_attention_heads": 4,
      "num_key_value_heads": 1, "vocab_size": 262144, "max_position_embeddings": 32768, "sliding_window": 512})"},
    {.name = "google/gemma-3-4b-it", .config = R"({
      "model_type": "gemma3", "num_hidden_layers": 34, "hidden_size": 2560, "intermediate_size": 10240,
      "sliding_window": 1024, "rope_parameters": {"rope_type": "linear", "factor": 8}})"},
    {.name = "google/gemma-3-27b-it", .config = R"({
      "model_type": "gemma3", "num_hidden_layers": 62, "hidden_size": 5376, "intermediate_size": 21504,
      "num_attention_heads": 32, "num_key_value_heads": 16, "head_dim": 128, "query_pre_attn_scalar": 168,
      "sliding_window": 1024, "rope_parameters": {"rope_type": "linear", "factor": 8}})"},
    {.name = "Qwen/Qwen2.5-7B-Instruct", .config = R"({
      "model_type": "qwen2", "num_hidden_layers": 28, "hidden_size": 3584, "intermediate_size": 18944,
      "num_attention_heads": 28, "num_key_value_heads": 4, "vocab_size": 152064, "rope_theta": 1e6})"},
    {.name = "meta-llama/Llama-3.2-1B-Instruct", .config = R"({
      "model_type": "llama", "num_hidden_layers": 16, "hidden_size": 2048, "intermediate_size": 8192,
      "num_key_value_heads": 8, "vocab_size": 128256, "tie_word_embeddings": true, "rms_norm_eps": 1e-5,
      "max_position_embeddings": 131072, "rope_theta": 5e5, "original_max_position_embeddings": 8192,
      "rope_parameters": {"rope_type": "llama3", "factor": 32, "low_freq_factor": 1, "high_freq_factor": 4}})"},
    {.name = "meta-llama/Llama-3.1-8B", .config = R"({
      "model_type": "llama", "intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256,
      "rms_norm_eps": 1e-5,
      "max_position_embeddings": 131072, "rope_theta": 5e5, "original_max_position_embeddings": 8192,
      "rope_parameters": {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}})"},
});

}  // namespace

std::optional<std::string> built_in_config(std::string_view name) {
  const auto strip = [&](std::string_view suffix) {
    const bool found = name.ends_with(suffix);
    if (found) name.remove_suffix(suffix.size());
    return found;
  };
  std::string quantization = "null";
  if (const size_t colon = name.find(':'); colon != std::string_view::npos) {
    quantization = fmt::format(R"({{"quant_method": "gguf", "type": {:?}}})", name.substr(colon + 1));
    name = name.substr(0, colon);
    strip("-GGUF");
  } else if (strip("-FP8")) {
    quantization = R"({"quant_method": "fp8"})";
  }
  for (const Shape& shape : kShapes) {
    if (shape.name == name)
      return fmt::format(R"({{"quantization_config": {},{})", quantization, shape.config.substr(1));
  }
  return std::nullopt;
}

std::vector<std::string_view> built_in_shapes() {
  std::vector<std::string_view> names;
  names.reserve(kShapes.size());
  for (const Shape& shape : kShapes) names.push_back(shape.name);
  return names;
}

}  // namespace isobit
