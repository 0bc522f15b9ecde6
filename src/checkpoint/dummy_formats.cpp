#include "checkpoint/dummy_formats.h"

#include <fmt/ranges.h>

#include <charconv>

#include "base/error.h"

namespace isobit {
namespace {

constexpr std::string_view kLayers = "layers.";

bool is_router(std::string_view name) {
  return name.ends_with("mlp.gate.weight") || name.ends_with("shared_expert_gate.weight");
}

bool is_mixed(std::string_view scheme) { return scheme == "Q4_K_M" || scheme == "Q5_K_M"; }

Format usual_format(std::string_view scheme) {
  const auto format = find_format(is_mixed(scheme) ? scheme.substr(0, 4) : scheme);
  if (format && !std::holds_alternative<Fp8>(*format)) return *format;
  std::vector<std::string_view> names{"Q4_K_M", "Q5_K_M"};
  for (const Format& known : kFormats) {
    if (!std::holds_alternative<Fp8>(known)) names.push_back(format_name(known));
  }
  fail("there are no dummy weights of the type {:?}; choose one of {}", scheme, fmt::join(names, ", "));
}

// Whether llama-quantize's medium mixes spend more bits on this matrix.
bool is_favoured(std::string_view name, int layers) {
  if (!name.ends_with("v_proj.weight") && !name.ends_with("down_proj.weight")) return false;
  int layer = 0;
  std::from_chars(name.data() + kLayers.size(), name.data() + name.size(), layer);
  return layer < layers / 8 || layer >= 7 * layers / 8 || (layer - layers / 8) % 3 == 2;
}

Format with_short_blocks(const Format& format) {
  if (std::holds_alternative<Q6K>(format)) return Q80{};
  if (std::holds_alternative<Q5K>(format)) return Q51{};
  if (std::holds_alternative<Q4K>(format)) return Q50{};
  return Iq4Nl{};
}

Format gguf_format(const ModelConfig& config, std::string_view name, int64_t columns) {
  const std::string& scheme = config.quantization.scheme;
  Format format = usual_format(scheme);
  if (is_router(name)) return F32{};
  const bool is_head = name == (config.tied_embeddings ? "embed_tokens.weight" : "lm_head.weight");
  const bool is_coarse = stored_bytes(format, Q6K::kValues) < sizeof(Q6K);
  if (is_head ? is_coarse : is_mixed(scheme) && is_favoured(name, static_cast<int>(config.layers.size())))
    format = Q6K{};
  if (columns % Q80::kValues != 0 && block_values(format) > 1) return F16{};
  return columns % block_values(format) == 0 ? format : with_short_blocks(format);
}

}  // namespace

Format dummy_format(const ModelConfig& config, std::string_view name, int64_t columns) {
  const std::string& scheme = config.quantization.scheme;
  if (scheme.empty()) return Bf16{};
  if (scheme != "FP8") return gguf_format(config, name, columns);
  const bool is_tiny = is_router(name) || name.ends_with("in_proj_a.weight") || name.ends_with("in_proj_b.weight");
  return name.starts_with(kLayers) && !is_tiny ? Format(Fp8{}) : Bf16{};
}

}  // namespace isobit
