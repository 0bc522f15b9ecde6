#pragma once

#include <string_view>

#include "formats/quantized.h"

namespace isobit {

struct Q50 : QuantizedBlock<Q50> {
  static constexpr std::string_view kName = "Q5_0";
  static constexpr int kValues = 32;
  static constexpr Coding kCoding{.bits = 5, .zero = 16};

  F16 scale;
  uint8_t high[4];
  uint8_t low[16];

  constexpr int code(int i) const { return striped_field<4, 16>(low, i) | striped_field<1, 1>(high, i) << 4; }
};
static_assert(sizeof(Q50) == 22);

}  // namespace isobit
