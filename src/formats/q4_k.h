#pragma once

#include <string_view>

#include "formats/quantized.h"

namespace isobit {

// Two 6-bit numbers for each of eight groups. The last four groups' top bits fill out the first four's bytes.
struct FactorPairs {
  uint8_t first[2][4];
  uint8_t last[4];

  constexpr int get(int group, int which) const {
    const int byte = first[which][group % 4];
    return group < 4 ? byte & 63 : (last[group % 4] >> 4 * which & 15) | byte >> 6 << 4;
  }
};

struct Q4K : QuantizedBlock<Q4K> {
  static constexpr std::string_view kName = "Q4_K";
  static constexpr int kValues = 256;
  static constexpr Coding kCoding{.bits = 4, .factor_bits = 6, .has_offset = true};

  F16 scale;
  F16 offset;
  FactorPairs factors;
  uint8_t codes[128];

  constexpr int code(int i) const { return striped_field<4, 32>(codes, i); }
  constexpr int factor(int g) const { return factors.get(g, 0); }
  constexpr int offset_factor(int g) const { return -factors.get(g, 1); }
};
static_assert(sizeof(Q4K) == 144);

}  // namespace isobit
