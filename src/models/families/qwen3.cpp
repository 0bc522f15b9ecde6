// Qwen3, which norms each head's query and key, and its mixture of experts.
#include "models/family.h"
#include "models/layers.h"

namespace isobit {
namespace {

void add_layer(const Scope& layer, int index, Blocks& blocks) {
  const bool bias = layer.config().attention_bias;
  blocks.push_back(self_attention(layer, {.qkv_bias = bias, .output_bias = bias, .qk_norm = true}));
  blocks.push_back(mlp_or_experts(layer, index));
}

}  // namespace

const Family kQwen3{.name = "qwen3", .add_layer = add_layer};
const Family kQwen3Moe{.name = "qwen3_moe", .add_layer = add_layer};

}  // namespace isobit
