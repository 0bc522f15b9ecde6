// Counter-based randomness: a value depends on its key alone, never on what was drawn before it.
#pragma once

#include <cstdint>

namespace isobit {

// The `counter`th output of SplitMix64 seeded with `key`. Nest calls to key by several numbers.
constexpr uint64_t random_bits(uint64_t key, uint64_t counter) {
  uint64_t bits = key + (counter + 1) * 0x9E3779B97F4A7C15;
  bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9;
  bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB;
  return bits ^ (bits >> 31);
}

// In [0, 1).
constexpr double to_uniform(uint64_t bits) { return static_cast<double>(bits >> 11) * 0x1p-53; }

}  // namespace isobit
