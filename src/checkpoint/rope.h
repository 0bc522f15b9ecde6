// Rotary frequencies and their long-context scalings, as transformers defines them but in float64.
#pragma once

#include "checkpoint/config.h"
#include "checkpoint/fields.h"

namespace isobit {

constexpr int kMaxPositions = 1 << 30;

// Sets config.rope from a `rope_parameters` object, and raises config.max_positions to what YaRN reaches. The first
// `turning_dims` of each head rotate.
void read_rope(const Fields& parameters, int turning_dims, ModelConfig& config);

}  // namespace isobit
