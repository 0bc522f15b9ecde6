// What GGUF's quantized formats share. A block is cut into groups, and its value i, in group g, is
//
//   scale * factor(g) * level(code(i)) + offset * offset_factor(g)
//
// Back ends repack blocks through these parts alone, so they name no format.
#pragma once

#include <cstdint>

#include "formats/f16.h"

namespace isobit {

struct Coding {
  int bits;  // of a code, which is unsigned
  int zero = 0;
  bool nonlinear = false;  // levels come from a table, in place of code - zero
  int group = 32;          // values
  int factor_bits = 0;     // 0 if both factors are 1. factor(g) has a sign unless there is an offset
  bool has_offset = false;

  constexpr int level(int code) const {
    constexpr int8_t kLevels[] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
    return nonlinear ? kLevels[code] : code - zero;
  }
};

template <typename Block>
concept Quantized = requires { Block::kCoding; };

// The base of a quantized block, which declares kCoding, `scale`, code() and whichever other parts it has.
template <typename Block>
struct QuantizedBlock {
  static constexpr int factor(int /*group*/) { return 1; }
  static constexpr int offset_factor(int /*group*/) { return 1; }

  constexpr float decode(int index) const {
    constexpr Coding kCoding = Block::kCoding;
    const auto& block = static_cast<const Block&>(*this);
    const int group = index / kCoding.group;
    const float value = block.scale.decode() * block.factor(group) * kCoding.level(block.code(index));
    if constexpr (kCoding.has_offset) return value + block.offset.decode() * block.offset_factor(group);
    return value;
  }
};

// Field `index` of kBits bits. Each run of kRun bytes gives its lowest fields, then the next ones, and so on.
template <int kBits, int kRun>
constexpr int striped_field(const uint8_t* bytes, int index) {
  constexpr int kFields = 8 / kBits;
  const int byte = index / (kRun * kFields) * kRun + index % kRun;
  return bytes[byte] >> (index / kRun % kFields * kBits) & ((1 << kBits) - 1);
}

}  // namespace isobit
