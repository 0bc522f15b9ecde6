// What rounding the inputs of a quantized weight to integers could get wrong.
#include <algorithm>
#include <cmath>
#include <cstring>

#include "ops/op_test.h"

namespace isobit::testing {
namespace {

constexpr int kInputs = 512;
constexpr int kOutputs = 64;

std::vector<Format> quantized_formats() {
  std::vector<Format> formats;
  std::ranges::copy_if(kFormats, std::back_inserter(formats), [](const Format& f) { return block_values(f) > 1; });
  return formats;
}

Floats product(Rig& rig, const StoredTensor& stored, const Floats& x, bool exact = false) {
  const auto weight = rig.ops().pack({.parts = {stored}, .exact = exact});
  return rig.product(rig.operand(x, *weight), *weight);
}

// llama.cpp's finest rounding of inputs.
Floats rounded_as_q8_0(Floats values) {
  for (size_t first = 0; first < values.size(); first += 32) {
    const std::span group = std::span(values).subspan(first, 32);
    const float step = std::abs(std::ranges::max(group, {}, [](float x) { return std::abs(x); })) / 127;
    for (float& x : group) x = std::nearbyint(x / step) * step;
  }
  return values;
}

TEST_P(OpTest, QuantizedWeightsLoseNoMoreThanWithQ80Inputs) {
  // Heavy tails, like those behind a gate.
  Floats x = normal_values(64 * kInputs, 1);
  std::ranges::transform(x, normal_values(x.size(), 2), x.begin(), std::multiplies());
  for (const Format& format : quantized_formats()) {
    const StoredTensor stored = rig().random_matrix(kOutputs, kInputs, format, 3, 0.05F);
    const Floats expected = product(reference(), stored, x);
    const auto error = [&](const Floats& actual) { return worst_row_error(actual, expected, expected.size()); };
    // With 32-bit sums of bytes, the rounding is that very one.
    EXPECT_LT(error(product(rig(), stored, x)), 1.001 * error(product(reference(), stored, rounded_as_q8_0(x))))
        << format_name(format);
    EXPECT_LT(error(product(rig(), stored, x, true)), 1e-6) << format_name(format);
  }
}

TEST_P(OpTest, TheHighestCodesTimesInputsOfOneSignDoNotOverflow) {
  Floats x = normal_values(6 * kInputs, 1, 0.05F, 1);
  std::fill_n(x.begin(), kInputs, 1.0F);
  std::ranges::transform(x.begin(), x.begin() + 3 * kInputs, x.begin() + 3 * kInputs, std::negate());
  for (const Format& format : quantized_formats()) {
    StoredTensor stored = rig().random_matrix(kOutputs, kInputs, format, 3, 1);
    std::vector<std::byte> bytes(stored.bytes.size());
    std::visit(
        [&]<typename Block>(Block block) {
          if constexpr (Quantized<Block>) {
            std::ranges::fill(std::as_writable_bytes(std::span(&block, 1)),
                              std::byte{Block::kCoding.bits == 8 ? 0x7F : 0xFF});
            block.scale = F16::nearest(0.5F);
            if constexpr (Block::kCoding.has_offset) block.offset = {};
            for (size_t at = 0; at < bytes.size(); at += sizeof(block)) std::memcpy(&bytes[at], &block, sizeof(block));
          }
        },
        format);
    stored.bytes = bytes;
    // Equal inputs all round the same way, in auto by up to half of one of their 31 or more steps.
    EXPECT_LT(worst_row_error(product(rig(), stored, x), product(reference(), stored, x), kOutputs),
              tolerance(1e-6, 0.5 / 31 / 4))
        << format_name(format);
  }
}

TEST_P(OpTest, QuantizedWeightsTakeInputsOfAnySizeAndPassOnNan) {
  Floats x = normal_values(5 * kInputs, 1);
  for (size_t i = 0; i < x.size(); ++i)
    x[i] *= std::array{1e20F, 1e-20F, 0.0F, i % kInputs == 7 ? 1e5F : 1, 1.0F}[i / kInputs];
  x[4 * kInputs + 77] = NAN;
  for (const Format& format : quantized_formats()) {
    const StoredTensor stored = rig().random_matrix(kOutputs, kInputs, format, 3, 0.05F);
    Floats actual = product(rig(), stored, x);
    Floats expected = product(reference(), stored, x);
    EXPECT_TRUE(std::all_of(actual.end() - kOutputs, actual.end(), [](float y) { return std::isnan(y); }))
        << format_name(format);
    for (Floats* values : {&actual, &expected}) values->resize(4 * kOutputs);
    EXPECT_LT(worst_row_error(actual, expected, kOutputs), tolerance(1e-6, 5e-3)) << format_name(format);
  }
}

}  // namespace
}  // namespace isobit::testing
