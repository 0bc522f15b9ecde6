#pragma once

#include "formats/format.h"

namespace isobit {

// Fills `out` with whole blocks whose values have a mean near zero and about this RMS. A longer run starts with the
// blocks of a shorter one. FP8 ignores `rms` and has kRandomFp8Rms, since its scales lie outside the blocks.
void fill_random_blocks(const Format& format, double rms, uint64_t seed, std::span<std::byte> out);

constexpr double kRandomFp8Rms = 77;

}  // namespace isobit
