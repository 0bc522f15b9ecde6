#pragma once

#include <string_view>

#include "formats/quantized.h"

namespace isobit {

struct Q51 : QuantizedBlock<Q51> {
  static constexpr std::string_view kName = "Q5_1";
  static constexpr int kValues = 32;
  static constexpr Coding kCoding{.bits = 5, .has_offset = true};

  F16 scale;
  F16 offset;
  uint8_t high[4];
  uint8_t low[16];

  constexpr int code(int i) const { return striped_field<4, 16>(low, i) | striped_field<1, 1>(high, i) << 4; }
};
static_assert(sizeof(Q51) == 24);

}  // namespace isobit
