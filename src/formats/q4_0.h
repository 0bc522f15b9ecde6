#pragma once

#include <string_view>

#include "formats/quantized.h"

namespace isobit {

struct Q40 : QuantizedBlock<Q40> {
  static constexpr std::string_view kName = "Q4_0";
  static constexpr int kValues = 32;
  static constexpr Coding kCoding{.bits = 4, .zero = 8};

  F16 scale;
  uint8_t codes[16];

  constexpr int code(int i) const { return striped_field<4, 16>(codes, i); }
};
static_assert(sizeof(Q40) == 18);

}  // namespace isobit
