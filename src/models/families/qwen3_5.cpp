// The text model of Qwen3.5: gated delta nets, with gated attention in every few layers.
#include "models/family.h"
#include "models/layers.h"

namespace isobit {
namespace {

void add_layer(const Scope& layer, LayerKind kind, Blocks& blocks) {
  const bool bias = layer.config().attention_bias;
  blocks.push_back(
      kind == LayerKind::kGatedDelta
          ? gated_delta_net(layer)
          : self_attention(layer, {.qkv_bias = bias, .output_bias = bias, .qk_norm = true, .gated = true}));
  blocks.push_back(gated_mlp(layer));
}

}  // namespace

const Family kQwen35{.name = "qwen3_5", .norm_offset = 1, .add_layer = add_layer};

}  // namespace isobit
