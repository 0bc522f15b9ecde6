#pragma once

#include <string_view>

#include "formats/quantized.h"

namespace isobit {

struct Q6K : QuantizedBlock<Q6K> {
  static constexpr std::string_view kName = "Q6_K";
  static constexpr int kValues = 256;
  static constexpr Coding kCoding{.bits = 6, .zero = 32, .group = 16, .factor_bits = 8};

  uint8_t low[128];
  uint8_t high[64];
  int8_t factors[16];
  F16 scale;

  constexpr int code(int i) const { return striped_field<4, 64>(low, i) | striped_field<2, 32>(high, i) << 4; }
  constexpr int factor(int g) const { return factors[g]; }
};
static_assert(sizeof(Q6K) == 210);

}  // namespace isobit
