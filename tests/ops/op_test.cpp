#include "ops/op_test.h"

#include <cmath>

#include "backend/cpu/cpu_backend.h"
#include "backend/gpu/gpu_backend.h"
#include "backend/reference/reference_backend.h"

namespace isobit::testing {
namespace {

Target cpu_target(const std::string& set, Dtype dtype, const char* suffix) {
  std::string name(set);
  std::erase_if(name, [](char c) { return std::isalnum(c) == 0; });
  return {"cpu_" + name + suffix, dtype, [=](int threads) { return make_cpu_backend(dtype, threads, set); }};
}

std::vector<Target> targets() {
  std::vector<Target> all;
  for (const auto& [dtype, suffix] : {std::pair{Dtype::kFloat32, "_float32"}, {Dtype::kBfloat16, "_bfloat16"}}) {
    for (const auto& set : cpu_instruction_sets()) all.push_back(cpu_target(set, dtype, suffix));
    for (const auto& [kernels, name] :
         {std::pair{GpuKernels::kBest, "cuda"}, {GpuKernels::kPortable, "cuda_portable"}}) {
      all.push_back({std::string(name) + suffix, dtype, [=](int) { return make_gpu_backend(dtype, kernels); }, true});
    }
  }
  for (const auto& set : cpu_instruction_sets()) {
    // The others have no int8 products, and so treat auto as bfloat16.
    if (set.starts_with("AVX")) all.push_back(cpu_target(set, Dtype::kAuto, "_auto"));
  }
  all.push_back({"cuda_float16", Dtype::kFloat16, [](int) { return make_gpu_backend(Dtype::kFloat16); }, true});
  return all;
}

}  // namespace

double worst_row_error(const Floats& actual, const Floats& expected, size_t columns) {
  if (actual.empty() || actual.size() != expected.size()) return NAN;
  double worst = 0;
  for (size_t start = 0; start < actual.size(); start += columns) {
    double error = 0;
    double size = 0;
    for (size_t i = start; i < start + columns; ++i) {
      error += std::pow(double{actual[i]} - expected[i], 2);
      size += std::pow(double{expected[i]}, 2);
    }
    if (std::isnan(error)) return NAN;
    if (error > 0) worst = std::max(worst, std::sqrt(error / size));
  }
  return worst;
}

void OpTest::SetUp() {
  if (GetParam().needs_gpu) {
    if (const auto obstacle = gpu_obstacle()) GTEST_SKIP() << *obstacle;
  }
  rigs_.emplace_back(GetParam().make(2));
}

void OpTest::TearDown() {
  for (Rig& rig : rigs_) EXPECT_TRUE(rig.guards_intact()) << "an op wrote past the end of a buffer";
}

Rig& OpTest::other_rig() { return rigs_.size() > 1 ? rigs_.back() : rigs_.emplace_back(GetParam().make(3)); }

Rig OpTest::make_reference() { return Rig(make_reference_backend()); }

INSTANTIATE_TEST_SUITE_P(, OpTest, ::testing::ValuesIn(targets()), [](const auto& info) { return info.param.name; });

}  // namespace isobit::testing
