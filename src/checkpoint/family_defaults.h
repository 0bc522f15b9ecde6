#pragma once

#include <optional>
#include <string_view>

#include "checkpoint/config.h"

namespace isobit {

// What transformers assumes for a missing key. The initial values are Llama's.
struct FamilyDefaults {
  int vocab_size = 32000;
  int layers = 32;
  int hidden_size = 4096;
  int intermediate_size = 11008;
  int heads = 32;
  std::optional<int> kv_heads;
  std::optional<int> head_dim;
  int max_positions = 2048;
  double rope_theta = 1e4;
  std::optional<double> rotary_share;  // set if the family can rotate part of a head
  // Layers are of this kind, but for the last of each interval.
  LayerKind usual_layer = LayerKind::kAttention;
  int attention_interval = 1;
  float norm_offset = 0;
  MixtureConfig mixture;
};

FamilyDefaults defaults_of(std::string_view family);

}  // namespace isobit
