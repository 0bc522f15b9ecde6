// The text model of Gemma 3: most layers see a window of keys, and each block's output has a norm of its own.
#include "models/family.h"
#include "models/layers.h"

namespace isobit {
namespace {

void add_layer(const Scope& layer, int index, Blocks& blocks) {
  const bool bias = layer.config().attention_bias;
  blocks.push_back(self_attention(layer, {.qkv_bias = bias,
                                          .output_bias = bias,
                                          .qk_norm = true,
                                          .windowed = layer.config().layers[index] == LayerKind::kWindowedAttention,
                                          .output_norm = "post_attention_layernorm"}));
  blocks.push_back(
      gated_mlp(layer, {.input_norm = "pre_feedforward_layernorm", .output_norm = "post_feedforward_layernorm"}));
}

}  // namespace

const Family kGemma3{.name = "gemma3", .add_layer = add_layer};

}  // namespace isobit
