#pragma once

#include <string_view>

#include "formats/quantized.h"

namespace isobit {

struct Q2K : QuantizedBlock<Q2K> {
  static constexpr std::string_view kName = "Q2_K";
  static constexpr int kValues = 256;
  static constexpr Coding kCoding{.bits = 2, .group = 16, .factor_bits = 4, .has_offset = true};

  uint8_t factors[16];
  uint8_t codes[64];
  F16 scale;
  F16 offset;

  constexpr int code(int i) const { return striped_field<2, 32>(codes, i); }
  constexpr int factor(int g) const { return factors[g] & 15; }
  constexpr int offset_factor(int g) const { return -(factors[g] >> 4); }
};
static_assert(sizeof(Q2K) == 84);

}  // namespace isobit
