#include "checkpoint/family_defaults.h"

namespace isobit {

FamilyDefaults defaults_of(std::string_view family) {
  FamilyDefaults qwen{.vocab_size = 151936, .intermediate_size = 22016, .kv_heads = 32, .max_positions = 32768};
  if (family == "qwen2") return qwen;
  if (family == "qwen3") {
    qwen.head_dim = 128;
    return qwen;
  }
  if (family == "qwen3_moe") {
    return {.vocab_size = 151936,
            .layers = 24,
            .hidden_size = 2048,
            .intermediate_size = 6144,
            .kv_heads = 4,
            .max_positions = 32768,
            .mixture = {.experts = 128, .top_k = 8, .width = 768}};
  }
  if (family == "gemma3") {
    return {.vocab_size = 262208,
            .layers = 26,
            .hidden_size = 2304,
            .intermediate_size = 9216,
            .heads = 8,
            .kv_heads = 4,
            .head_dim = 256,
            .max_positions = 131072,
            .rope_theta = 1e6,
            .usual_layer = LayerKind::kWindowedAttention,
            .attention_interval = 6,
            .norm_offset = 1};
  }
  FamilyDefaults hybrid{.vocab_size = 248320,
                        .intermediate_size = 12288,
                        .heads = 16,
                        .kv_heads = 4,
                        .head_dim = 256,
                        .max_positions = 32768,
                        .rotary_share = 0.25,
                        .usual_layer = LayerKind::kGatedDelta,
                        .attention_interval = 4,
                        .norm_offset = 1};
  if (family == "qwen3_5") return hybrid;
  if (family != "qwen3_5_moe") return {};
  hybrid.layers = 40;
  hybrid.hidden_size = 2048;
  hybrid.kv_heads = 2;
  hybrid.mixture = {.experts = 256, .top_k = 8, .width = 512, .shared_width = 512, .renormalize = true};
  return hybrid;
}

}  // namespace isobit
