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
  bool windowed = false;
  const char* output_norm = nullptr;  // its name, if the output is normed before it joins the residual
};

struct MlpOptions {
  const char* input_norm = "post_attention_layernorm";
  const char* output_norm = nullptr;
};

std::unique_ptr<Block> self_attention(const Scope& layer, const AttentionOptions& options);
std::unique_ptr<Block> gated_delta_net(const Scope& layer);
std::unique_ptr<Block> gated_mlp(const Scope& layer, const MlpOptions& options = {});
// A mixture of experts if the config gives this layer one.
std::unique_ptr<Block> mlp_or_experts(const Scope& layer, int index);

}  // namespace isobit
