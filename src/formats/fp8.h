#pragma once

#include <cstdint>
#include <string_view>

#include "formats/f16.h"

namespace isobit {

// E4M3, with no infinity. A tensor of these may come with ScaleGrid.
struct Fp8 {
  static constexpr std::string_view kName = "F8_E4M3";
  static constexpr int kValues = 1;
  static constexpr float kLargest = 448;

  uint8_t bits;

  constexpr float decode(int /*index*/ = 0) const {
    const bool is_nan = (bits & 0x7F) == 0x7F;
    return F16{static_cast<uint16_t>(is_nan ? 0x7E00 : (bits & 0x80) << 8 | (bits & 0x7F) << 7)}.decode() * 256;
  }
};

}  // namespace isobit
