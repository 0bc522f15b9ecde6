#include <fmt/core.h>

#include <cmath>

#include "ops/op_test.h"

namespace isobit::testing {
namespace {

struct Case {
  MixtureShape shape;
  Format gate;
  Format up;
  Format down;
  bool renormalize = true;
  bool has_shared = false;
};

struct Result {
  Floats added;
  std::vector<int32_t> chosen;
};

class Layer {
 public:
  Layer(Rig& rig, const Case& spec) : rig_(rig), spec_(spec) {
    const MixtureShape& shape = spec.shape;
    const auto matrix = [&](int rows, int columns, const Format& format, int seed) {
      return rig.random_matrix(rows, columns, format, seed, 1 / std::sqrt(static_cast<float>(columns)));
    };
    WeightSource gate_up{.join = WeightSource::Join::kGateUp, .experts = shape.experts};
    WeightSource down{.experts = shape.experts};
    for (int i = 0; i < shape.experts; ++i) {
      gate_up.parts.push_back(matrix(shape.width, shape.hidden, spec.gate, 9 * i));
      gate_up.parts.push_back(matrix(shape.width, shape.hidden, spec.up, 9 * i + 3));
      down.parts.push_back(matrix(shape.hidden, shape.width, spec.down, 9 * i + 6));
    }
    gate_up_ = rig.ops().pack(gate_up);
    down_ = rig.ops().pack(down);
  }

  // Runs the first rows of one endless input. `adjust` may change each row's router logits.
  Result run(int rows, const std::function<void(std::span<float>)>& adjust = [](std::span<float>) {}) {
    const MixtureShape& shape = spec_.shape;
    const size_t columns = shape.experts + (spec_.has_shared ? 1 : 0);
    Floats logits = normal_values(rows * columns, 1);
    for (int row = 0; row < rows; ++row) adjust(std::span(logits).subspan(row * columns, shape.experts));
    // Small beside what is added to it, which the norm makes up for.
    const Matrix residual = rig_.matrix(normal_values(size_t{1} * rows * shape.hidden, 2, 0.01F), shape.hidden);
    const size_t pairs = size_t{1} * rows * shape.top_k;
    const Mixture layer{
        .shape = shape,
        .renormalize = spec_.renormalize,
        .norm = {rig_.upload(normal_values(shape.hidden, 3, 0.3F, 1)), 1e-6F},
        .gate_up = gate_up_.get(),
        .down = down_.get(),
        .shared = spec_.has_shared ? rig_.upload(normal_values(size_t{1} * rows * shape.hidden, 4, 0.3F)) : nullptr,
        .chosen = reinterpret_cast<int32_t*>(rig_.poisoned(pairs * sizeof(int32_t))),
        .workspace = rig_.poisoned(rig_.ops().workspace_bytes(shape, {rows, rows, 1}))};
    rig_.ops().mix_experts(layer, rig_.matrix(logits, static_cast<int>(columns)), residual);
    return {rig_.read(residual), rig_.download(layer.chosen, pairs)};
  }

 private:
  Rig& rig_;
  Case spec_;
  std::unique_ptr<Weight> gate_up_;
  std::unique_ptr<Weight> down_;
};

const std::vector<Case> kCases = {
    {{90, 37, 7, 3}, Bf16{}, Bf16{}, Bf16{}},       {{72, 130, 5, 5}, F16{}, F32{}, F32{}, false, true},
    {{200, 140, 3, 1}, Fp8{}, Fp8{}, Fp8{}, false}, {{256, 96, 150, 8}, Q4K{}, Q4K{}, Q50{}, true, true},
    {{512, 256, 4, 2}, Iq4Xs{}, Q3K{}, Q6K{}},
};

TEST_P(OpTest, ExpertsMatchTheReferenceWithTheSameBitsInAnyBatch) {
  const int most_rows = GetParam().needs_gpu ? 700 : 100;
  for (const Case& spec : kCases) {
    SCOPED_TRACE(fmt::format("{} experts of {}", spec.shape.experts, format_name(spec.gate)));
    const Result all = Layer(other_rig(), spec).run(most_rows);
    const Result expected = Layer(reference(), spec).run(most_rows);
    EXPECT_EQ(all.chosen, expected.chosen);
    EXPECT_LT(worst_row_error(all.added, expected.added, spec.shape.hidden), tolerance(2e-6, 2e-2));
    Layer layer(rig(), spec);
    for (const int rows : {1, 2, 9, 31, 70, 200}) {
      if (rows > most_rows) break;
      const Floats some = layer.run(rows).added;
      EXPECT_TRUE(std::equal(some.begin(), some.end(), all.added.begin())) << rows;
    }
  }
}

TEST_P(OpTest, ExpertsThatTieGoByIdEvenIfAllRowsTakeTheSameOnes) {
  const auto tie = [](std::span<float> logits) { std::fill(logits.begin() + 2, logits.end(), 9.0F); };
  const Result actual = Layer(rig(), kCases[0]).run(300, tie);
  const Result expected = Layer(reference(), kCases[0]).run(300, tie);
  EXPECT_EQ(actual.chosen, expected.chosen);
  EXPECT_LT(worst_row_error(actual.added, expected.added, kCases[0].shape.hidden), tolerance(2e-6, 2e-2));
}

TEST_P(OpTest, RouterLogitsThatAreNotNumbersStillChooseRealExperts) {
  const auto spoil = [](std::span<float> logits) { std::ranges::fill(logits, NAN); };
  EXPECT_EQ(Layer(rig(), kCases[0]).run(2, spoil).chosen, (std::vector{0, 1, 2, 0, 1, 2}));
}

}  // namespace
}  // namespace isobit::testing
