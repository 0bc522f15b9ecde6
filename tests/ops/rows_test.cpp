#include <cmath>

#include "ops/op_test.h"

namespace isobit::testing {
namespace {

TEST_P(OpTest, RmsNormMatchesTheReference) {
  for (const int columns : {1, 37, 64, 200, 1027, 2560, 4100}) {
    for (const std::vector<int32_t>& picked : {std::vector<int32_t>{}, {4, 0, 4}}) {
      const auto run = [&](Rig& rig) {
        const auto consumer = rig.ops().pack({.parts = {rig.random_matrix(48, columns, Bf16{}, 3, 1)}});
        const Matrix x = rig.matrix(normal_values(size_t{5} * columns, 1, 0.01F), columns);
        const Norm norm{rig.upload(normal_values(columns, 2, 0.5F, 1)), 1e-5F};
        const Operand out = rig.operand(picked.empty() ? x.rows : static_cast<int>(picked.size()), *consumer);
        rig.ops().rms_norm(x, picked.empty() ? nullptr : rig.upload(picked), norm, out);
        return rig.product(out, *consumer);
      };
      EXPECT_LT(worst_row_error(run(rig()), run(reference()), 48), tolerance(1e-6, 4e-3)) << columns;
    }
  }
}

TEST_P(OpTest, AddNormedMatchesTheReference) {
  for (const int columns : {1, 37, 1027, 5376, 7001}) {
    const auto run = [&](Rig& rig) {
      const Matrix x = rig.matrix(normal_values(size_t{5} * columns, 1, 1e5F), columns);
      const Matrix residual = rig.matrix(normal_values(size_t{5} * columns, 4, 1, 9), columns);
      rig.ops().add_normed(x, {rig.upload(normal_values(columns, 2, 0.5F, 1)), 1e-5F}, residual);
      return rig.read(residual);
    };
    EXPECT_LT(worst_row_error(run(rig()), run(reference()), columns), 2e-7) << columns;
  }
}

TEST_P(OpTest, RopeIsAccurateAtFarPositions) {
  const auto run = [](Rig& rig) {
    std::vector<double> frequencies(19);
    for (size_t j = 0; j < frequencies.size(); ++j) frequencies[j] = std::pow(1e7, -static_cast<double>(j) / 19);
    const Step step = rig.step({{.position = 262'100, .rows = 3, .generated = true}, {.rows = 5}});
    const Matrix out = rig.matrix(step.rows, 38);
    rig.ops().rope_rotations(step, {rig.upload(frequencies), 19, 1.25F}, out);
    return rig.read(out);
  };
  EXPECT_LT(worst_row_error(run(rig()), run(reference()), 38), 2e-7);
}

}  // namespace
}  // namespace isobit::testing
