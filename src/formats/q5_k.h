#pragma once

#include <string_view>

#include "formats/q4_k.h"

namespace isobit {

struct Q5K : QuantizedBlock<Q5K> {
  static constexpr std::string_view kName = "Q5_K";
  static constexpr int kValues = 256;
  static constexpr Coding kCoding{.bits = 5, .factor_bits = 6, .has_offset = true};

  F16 scale;
  F16 offset;
  FactorPairs factors;
  uint8_t high[32];
  uint8_t low[128];

  constexpr int code(int i) const { return striped_field<4, 32>(low, i) | striped_field<1, 32>(high, i) << 4; }
  constexpr int factor(int g) const { return factors.get(g, 0); }
  constexpr int offset_factor(int g) const { return -factors.get(g, 1); }
};
static_assert(sizeof(Q5K) == 176);

}  // namespace isobit
