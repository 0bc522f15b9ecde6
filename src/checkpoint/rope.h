// Rotary frequencies and their long-context scalings, as transformers defines them but in float64.
#pragma once

#include "checkpoint/config.h"
#include "checkpoint/fields.h"

namespace isobit {

constexpr int kMaxPositions = 1 << 30;

struct RopeBasis {
  int turning_dims;  // the first of each head
  double default_theta;
  int max_positions;
};

struct ScaledRope {
  RopeConfig rope;
  int max_positions;  // raised to what linear scaling or YaRN reaches
};

// Reads a `rope_parameters` object.
ScaledRope read_rope(const Fields& parameters, const RopeBasis& basis);

}  // namespace isobit
