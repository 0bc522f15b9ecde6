// Runs a test on every back end, instruction set and arithmetic.
#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <optional>
#include <string>

#include "ops/rig.h"

namespace isobit::testing {

struct Target {
  std::string name;
  Dtype dtype;
  std::function<std::unique_ptr<Backend>(int threads)> make;
  bool needs_gpu = false;
};

// The largest relative error of any row, or NaN.
double worst_row_error(const Floats& actual, const Floats& expected, size_t columns);

class OpTest : public ::testing::TestWithParam<Target> {
 protected:
  void SetUp() override;
  void TearDown() override;

  Rig& rig() { return rigs_.front(); }
  // The same target with another thread count.
  Rig& other_rig();
  Rig& reference() { return reference_; }

  // In auto, inputs may be int8. normal_values stay within 3 deviations, so a step of 3 / 127 leaves an RMS error of
  // 3 / 127 / sqrt(12) = 6.8e-3, which is four times the 1.7e-3 of rounding to bfloat16.
  static double tolerance(double in_float32, double in_16_bits) {
    if (GetParam().dtype == Dtype::kAuto) return 4 * in_16_bits;
    return GetParam().dtype == Dtype::kFloat32 ? in_float32 : in_16_bits;
  }

 private:
  static Rig make_reference();

  std::deque<Rig> rigs_;
  Rig reference_ = make_reference();
};

}  // namespace isobit::testing
