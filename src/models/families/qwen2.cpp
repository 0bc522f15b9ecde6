// Qwen2 and Qwen2.5, whose queries, keys and values have biases that the config never mentions.
#include "models/family.h"
#include "models/layers.h"

namespace isobit {
namespace {

void add_layer(const Scope& layer, int /*index*/, Blocks& blocks) {
  blocks.push_back(self_attention(layer, {.qkv_bias = true}));
  blocks.push_back(gated_mlp(layer));
}

}  // namespace

const Family kQwen2{.name = "qwen2", .add_layer = add_layer};

}  // namespace isobit
