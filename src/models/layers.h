// The blocks that families are made of. Each takes its layer's scope, and reads tensors by transformers' names.
#pragma once

#include <memory>

#include "models/block.h"

namespace isobit {

struct AttentionOptions {
  bool qkv_bias = false;
  bool output_bias = false;
  bool qk_norm = false;
  bool gated = false;
};

std::unique_ptr<Block> self_attention(const Scope& layer, const AttentionOptions& options);
std::unique_ptr<Block> gated_delta_net(const Scope& layer);
std::unique_ptr<Block> gated_mlp(const Scope& layer);

}  // namespace isobit
