#pragma once

#include <string_view>

#include "formats/quantized.h"

namespace isobit {

struct Q3K : QuantizedBlock<Q3K> {
  static constexpr std::string_view kName = "Q3_K";
  static constexpr int kValues = 256;
  static constexpr Coding kCoding{.bits = 3, .zero = 4, .group = 16, .factor_bits = 6};

  uint8_t high[32];
  uint8_t low[64];
  uint8_t low_factors[8];
  uint8_t high_factors[4];
  F16 scale;

  constexpr int code(int i) const { return striped_field<2, 32>(low, i) | striped_field<1, 32>(high, i) << 2; }
  constexpr int factor(int g) const {
    return (striped_field<4, 8>(low_factors, g) | striped_field<2, 4>(high_factors, g) << 4) - 32;
  }
};
static_assert(sizeof(Q3K) == 110);

}  // namespace isobit
