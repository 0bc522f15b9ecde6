#pragma once

#include <string_view>

#include "formats/quantized.h"

namespace isobit {

struct Iq4Nl : QuantizedBlock<Iq4Nl> {
  static constexpr std::string_view kName = "IQ4_NL";
  static constexpr int kValues = 32;
  static constexpr Coding kCoding{.bits = 4, .nonlinear = true};

  F16 scale;
  uint8_t codes[16];

  constexpr int code(int i) const { return striped_field<4, 16>(codes, i); }
};
static_assert(sizeof(Iq4Nl) == 18);

}  // namespace isobit
