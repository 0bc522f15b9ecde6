#pragma once

#include <string_view>

#include "formats/quantized.h"

namespace isobit {

struct Q41 : QuantizedBlock<Q41> {
  static constexpr std::string_view kName = "Q4_1";
  static constexpr int kValues = 32;
  static constexpr Coding kCoding{.bits = 4, .has_offset = true};

  F16 scale;
  F16 offset;
  uint8_t codes[16];

  constexpr int code(int i) const { return striped_field<4, 16>(codes, i); }
};
static_assert(sizeof(Q41) == 20);

}  // namespace isobit
