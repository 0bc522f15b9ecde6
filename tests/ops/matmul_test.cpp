#include <fmt/core.h>

#include <cmath>

#include "ops/op_test.h"

namespace isobit::testing {
namespace {

struct Case {
  int inputs;
  std::vector<std::pair<int, Format>> parts;
};

const std::vector<Case> kDenseCases = {
    {72, {{50, Bf16{}}}},
    {37, {{131, F16{}}}},
    {200, {{90, F32{}}}},
    {330, {{33, Bf16{}}, {7, Bf16{}}, {261, Bf16{}}}},
    {136, {{21, Bf16{}}, {40, F32{}}, {19, F16{}}}},
    {2600, {{48, Bf16{}}}},
};

std::vector<Case> all_cases() {
  std::vector<Case> cases = kDenseCases;
  for (const Format& format : kFormats) {
    const int block = block_values(format);
    if (block > 1) cases.push_back({block == 32 ? 352 : 768, {{45, format}}});
  }
  cases.push_back({333, {{150, Fp8{}}, {20, Fp8{}}, {31, Fp8{}}}});
  cases.push_back({512, {{70, Q4K{}}, {24, Q4K{}}, {21, Q6K{}}}});
  cases.push_back({256, {{41, Q5K{}}, {6, F32{}}, {64, Q80{}}, {6, F16{}}}});
  cases.push_back({200, {{130, Fp8{}}, {6, Bf16{}}}});
  cases.push_back({2816, {{48, Q4K{}}}});
  return cases;
}

std::string name_of(const Case& shape) {
  return fmt::format("{} inputs of {}", shape.inputs, format_name(shape.parts[0].second));
}

const std::vector<int> kRowCounts = {1, 3, 8, 9, 17, 40, 70, 150, 301};

std::unique_ptr<Weight> pack(Rig& rig, const Case& shape, WeightSource::Join join = WeightSource::Join::kStack) {
  WeightSource source{.join = join, .activation = shape.inputs % 3 == 0 ? Activation::kGeluTanh : Activation::kSilu};
  for (const auto& [rows, format] : shape.parts) {
    const float deviation = 1 / std::sqrt(static_cast<float>(shape.inputs));
    source.parts.push_back(rig.random_matrix(rows, shape.inputs, format, source.parts.size(), deviation));
  }
  return rig.ops().pack(source);
}

// The first rows of one endless matrix.
Floats activations(int rows, int columns) { return normal_values(size_t{1} * rows * columns, 99); }

Floats linear_then_add(Rig& rig, const Weight& weight, int rows) {
  const Operand x = rig.operand(activations(rows, weight.inputs), weight);
  const Matrix out = rig.matrix(rows, weight.outputs);
  rig.ops().linear(x, weight, rig.upload(normal_values(weight.outputs, 5)), out);
  rig.ops().linear_add(x, weight, nullptr, out);
  rig.ops().linear_add(x, weight, rig.upload(normal_values(weight.outputs, 6)), out);
  return rig.read(out);
}

Floats gated(Rig& rig, const Weight& gate_up, const Weight& consumer, int rows) {
  const Operand out = rig.operand(rows, consumer);
  rig.ops().linear_gated(rig.operand(activations(rows, gate_up.inputs), gate_up), gate_up, out);
  return rig.product(out, consumer);
}

bool starts_with(const Floats& whole, const Floats& start) {
  return std::equal(start.begin(), start.end(), whole.begin());
}

TEST_P(OpTest, LinearMatchesTheReferenceWithTheSameBitsInAnyBatch) {
  for (const Case& shape : all_cases()) {
    SCOPED_TRACE(name_of(shape));
    const auto weight = pack(rig(), shape);
    const Floats all = linear_then_add(other_rig(), *pack(other_rig(), shape), kRowCounts.back());
    const Floats expected = linear_then_add(reference(), *pack(reference(), shape), kRowCounts.back());
    EXPECT_LT(worst_row_error(all, expected, weight->outputs), tolerance(1e-6, 4e-3));
    for (const int rows : kRowCounts) EXPECT_TRUE(starts_with(all, linear_then_add(rig(), *weight, rows))) << rows;
  }
}

TEST_P(OpTest, GatedLinearMatchesTheReferenceWithTheSameBitsInAnyBatch) {
  for (Case shape : all_cases()) {
    SCOPED_TRACE(name_of(shape));
    // A row of very few outputs is often short by chance, which makes its relative error meaningless.
    const int width = std::max(shape.parts.back().first, 19);
    shape.parts = {{width, shape.parts.back().second}, {width, shape.parts.front().second}};
    const auto gate_up = pack(rig(), shape, WeightSource::Join::kGateUp);
    const auto identity = rig().identity(width);
    const Floats all = gated(rig(), *gate_up, *identity, kRowCounts.back());
    const Floats expected = gated(reference(), *pack(reference(), shape, WeightSource::Join::kGateUp),
                                  *reference().identity(width), kRowCounts.back());
    EXPECT_LT(worst_row_error(all, expected, width), tolerance(2e-6, 2e-2));
    for (const int rows : kRowCounts) EXPECT_TRUE(starts_with(all, gated(rig(), *gate_up, *identity, rows))) << rows;
  }
}

// Wide layers take other tiles than narrow ones, and fill a GPU several times over.
TEST_P(OpTest, WideLayersGiveTheSameBitsInAnyBatch) {
  const int most_rows = GetParam().needs_gpu ? 2050 : 70;
  for (const int width : {2560, 9230}) {
    const Case shape{448, {{width, Bf16{}}, {width, Bf16{}}}};
    const Case down{width, {{40, Bf16{}}}};
    const auto weight = pack(rig(), {448, {shape.parts[0]}});
    const auto gate_up = pack(rig(), shape, WeightSource::Join::kGateUp);
    const auto consumer = pack(rig(), down);
    const Floats plain = linear_then_add(rig(), *weight, most_rows);
    const Floats through_gate = gated(rig(), *gate_up, *consumer, most_rows);
    for (const int rows : {1, 12, 30, 60, 100, 200, 500, 1100}) {
      if (rows > most_rows) break;
      EXPECT_TRUE(starts_with(plain, linear_then_add(rig(), *weight, rows))) << width << " " << rows;
      EXPECT_TRUE(starts_with(through_gate, gated(rig(), *gate_up, *consumer, rows))) << width << " " << rows;
    }
    const Floats expected =
        gated(reference(), *pack(reference(), shape, WeightSource::Join::kGateUp), *pack(reference(), down), 3);
    EXPECT_LT(worst_row_error(gated(rig(), *gate_up, *consumer, 3), expected, 40), tolerance(3e-6, 1e-2));
  }
}

TEST_P(OpTest, LinearTakesValuesFarOutsideTheRangeOfFloat16) {
  const auto run = [](Rig& rig) {
    const auto weight = rig.ops().pack({.parts = {rig.random_matrix(40, 130, Bf16{}, 1, 1e6F)}});
    Floats x = activations(4, 130);
    for (size_t i = 0; i < x.size(); ++i) x[i] *= std::array{1e20F, 1e-20F, 0.0F, i % 130 == 7 ? 1e5F : 1}[i / 130];
    return rig.product(rig.operand(x, *weight), *weight);
  };
  EXPECT_LT(worst_row_error(run(rig()), run(reference()), 40), tolerance(1e-6, 5e-3));
}

TEST_P(OpTest, EmbedReturnsTheStoredRows) {
  for (Case shape : all_cases()) {
    shape.parts = {{50, shape.parts[0].second}};
    const auto run = [&](Rig& rig) {
      const Step step = rig.step({{.position = 9, .rows = 1, .slot = 2, .generated = true}, {.rows = 4}},
                                 {kLastSampled, 49, 0, 17, 49});
      const Matrix out = rig.matrix(step.rows, shape.inputs);
      const auto table = pack(rig, shape);
      rig.ops().embed(step, rig.upload(std::vector{1, 2, 33}), *table, 4, out);
      return rig.read(out);
    };
    const bool is_float32 = std::holds_alternative<F32>(shape.parts[0].second);
    EXPECT_LE(worst_row_error(run(rig()), run(reference()), shape.inputs), is_float32 ? 1e-7 : 0) << name_of(shape);
  }
}

}  // namespace
}  // namespace isobit::testing
