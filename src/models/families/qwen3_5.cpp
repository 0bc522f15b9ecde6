// The text model of Qwen3.5, dense or with experts: gated delta nets, with gated attention in every few layers.
#include "models/family.h"
#include "models/layers.h"

namespace isobit {
namespace {

void add_layer(const Scope& layer, int index, Blocks& blocks) {
  const bool bias = layer.config().attention_bias;
  blocks.push_back(
      layer.config().layers[index] == LayerKind::kGatedDelta
          ? gated_delta_net(layer)
          : self_attention(layer, {.qkv_bias = bias, .output_bias = bias, .qk_norm = true, .gated = true}));
  blocks.push_back(mlp_or_experts(layer, index));
}

}  // namespace

const Family kQwen35{.name = "qwen3_5", .add_layer = add_layer};
const Family kQwen35Moe{.name = "qwen3_5_moe", .add_layer = add_layer};

}  // namespace isobit
