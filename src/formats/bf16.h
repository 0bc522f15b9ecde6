#pragma once

#include <bit>
#include <cstdint>
#include <string_view>

namespace isobit {

struct Bf16 {
  static constexpr std::string_view kName = "BF16";
  static constexpr int kValues = 1;

  uint16_t bits;

  constexpr float decode(int /*index*/ = 0) const { return std::bit_cast<float>(uint32_t{bits} << 16); }

  // Rounds a finite value to nearest, ties to even.
  static constexpr Bf16 nearest(float value) {
    const auto wide = std::bit_cast<uint32_t>(value);
    return {static_cast<uint16_t>((wide + 0x7FFF + (wide >> 16 & 1)) >> 16)};
  }
};

}  // namespace isobit
