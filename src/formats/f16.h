#pragma once

#include <bit>
#include <cstdint>
#include <string_view>

namespace isobit {

struct F16 {
  static constexpr std::string_view kName = "F16";
  static constexpr int kValues = 1;

  uint16_t bits;

  constexpr float decode(int /*index*/ = 0) const {
    const uint32_t magnitude = (bits & 0x7FFFU) << 13;
    const bool finite = (bits & 0x7C00) != 0x7C00;
    // Multiplying moves the exponent's bias and normalizes subnormals at once.
    const float value =
        finite ? std::bit_cast<float>(magnitude) * 0x1p112F : std::bit_cast<float>(magnitude | 0x7F800000);
    return (bits & 0x8000) != 0 ? -value : value;
  }

  // Rounds a value within range to nearest.
  static constexpr F16 nearest(float value) {
    const auto wide = std::bit_cast<uint32_t>(value * 0x1p-112F);
    return {static_cast<uint16_t>((wide >> 16 & 0x8000) | ((wide & 0x7FFFFFFF) + 0x1000) >> 13)};
  }
};

}  // namespace isobit
