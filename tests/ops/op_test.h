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

  static double tolerance(double in_float32, double in_16_bits) {
    return GetParam().dtype == Dtype::kFloat32 ? in_float32 : in_16_bits;
  }

 private:
  static Rig make_reference();

  std::deque<Rig> rigs_;
  Rig reference_ = make_reference();
};

}  // namespace isobit::testing
