#include "formats/random_blocks.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "base/random.h"

namespace isobit {
namespace {

constexpr uint64_t kEachByte = 0x0101'0101'0101'0101;

// Each word is (random & mask) + base.
void fill_words(uint64_t key, uint64_t mask, uint64_t base, std::span<std::byte> out) {
  const auto word = [&](size_t offset) { return (random_bits(key, offset / sizeof(uint64_t)) & mask) + base; };
  size_t done = 0;
  for (; done + sizeof(uint64_t) <= out.size(); done += sizeof(uint64_t)) {
    const uint64_t next = word(done);
    std::memcpy(&out[done], &next, sizeof(next));
  }
  const uint64_t last = word(done);
  if (done < out.size()) std::memcpy(&out[done], &last, out.size() - done);
}

// A random sign, a random mantissa and one of four exponents. None is zero, and the RMS is seven times the smallest.
template <typename Block>
void fill(Block /*format*/, double rms, uint64_t key, std::span<std::byte> out) {
  constexpr int kBits = 8 * sizeof(Block);
  constexpr uint64_t kEachValue = ~uint64_t{0} / ((uint64_t{1} << kBits) - 1);
  const auto bits_of = [](double value) {
    const Block block = Block::nearest(static_cast<float>(value));
    uint64_t bits = 0;
    std::memcpy(&bits, &block, sizeof(block));
    return bits;
  };
  const uint64_t varying = uint64_t{1} << (kBits - 1) | (bits_of(16) - bits_of(1) - 1);
  fill_words(key, varying * kEachValue, bits_of(rms / 7) * kEachValue, out);
}

void fill(Fp8 /*format*/, double /*rms*/, uint64_t key, std::span<std::byte> out) {
  fill_words(key, 0xBF * kEachByte, 0x38 * kEachByte, out);
}

template <Quantized Block>
void fill(Block block, double rms, uint64_t key, std::span<std::byte> out) {
  constexpr Coding kCoding = Block::kCoding;
  constexpr int kCodes = 1 << kCoding.bits;
  double mean_level = 0;
  double level_squares = 0;
  for (int code = 0; code < kCodes; ++code) {
    mean_level += 1.0 * kCoding.level(code) / kCodes;
    level_squares += std::pow(kCoding.level(code), 2) / kCodes;
  }
  // Unsigned factors are uniform from zero, and signed ones around it.
  const double factor_rms =
      kCoding.factor_bits == 0 ? 1 : (1 << kCoding.factor_bits) / (kCoding.has_offset ? 1.7 : 3.5);
  const double spread =
      level_squares - std::pow(mean_level, 2) * (kCoding.factor_bits == 0 ? 1 : 0.5) * kCoding.has_offset;
  const double usual_scale = rms / factor_rms / std::sqrt(spread);

  fill_words(key, ~uint64_t{0}, 0, out);
  for (size_t at = 0; at < out.size(); at += sizeof(Block)) {
    std::memcpy(&block, &out[at], sizeof(Block));
    const double scale = usual_scale * (0.75 + (block.scale.bits & 1023) / 2048.0) * (block.scale.bits >> 15 ? -1 : 1);
    block.scale = F16::nearest(static_cast<float>(scale));
    if constexpr (kCoding.has_offset) {
      block.offset = F16::nearest(static_cast<float>(scale * mean_level * (kCoding.factor_bits == 0 ? -1 : 1)));
    }
    std::memcpy(&out[at], &block, sizeof(Block));
  }
}

}  // namespace

void fill_random_blocks(const Format& format, double rms, uint64_t seed, std::span<std::byte> out) {
  std::visit([&](const auto& block) { fill(block, rms, random_bits(seed, 0), out); }, format);
}

}  // namespace isobit
