// Llama 2 and 3, and models that borrow their architecture, such as SmolLM2.
#include "models/family.h"
#include "models/layers.h"

namespace isobit {
namespace {

void add_layer(const Scope& layer, int /*index*/, Blocks& blocks) {
  const bool bias = layer.config().attention_bias;
  blocks.push_back(self_attention(layer, {.qkv_bias = bias, .output_bias = bias}));
  blocks.push_back(gated_mlp(layer));
}

}  // namespace

const Family kLlama{.name = "llama", .add_layer = add_layer};

}  // namespace isobit
