#pragma once

#include <string_view>

#include "formats/quantized.h"

namespace isobit {

struct Iq4Xs : QuantizedBlock<Iq4Xs> {
  static constexpr std::string_view kName = "IQ4_XS";
  static constexpr int kValues = 256;
  static constexpr Coding kCoding{.bits = 4, .nonlinear = true, .factor_bits = 6};

  F16 scale;
  uint8_t high_factors[2];
  uint8_t low_factors[4];
  uint8_t codes[128];

  constexpr int code(int i) const { return striped_field<4, 16>(codes, i); }
  constexpr int factor(int g) const {
    return (striped_field<4, 1>(low_factors, g) | striped_field<2, 1>(high_factors, g) << 4) - 32;
  }
};
static_assert(sizeof(Iq4Xs) == 136);

}  // namespace isobit
