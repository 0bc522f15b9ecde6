#pragma once

#include <string_view>

#include "formats/quantized.h"

namespace isobit {

struct Q80 : QuantizedBlock<Q80> {
  static constexpr std::string_view kName = "Q8_0";
  static constexpr int kValues = 32;
  static constexpr Coding kCoding{.bits = 8, .zero = 128};

  F16 scale;
  int8_t levels[32];

  constexpr int code(int i) const { return levels[i] + 128; }
};
static_assert(sizeof(Q80) == 34);

}  // namespace isobit
