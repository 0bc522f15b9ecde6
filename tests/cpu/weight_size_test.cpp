#include <gtest/gtest.h>

#include "backend/cpu/cpu_backend.h"

namespace isobit {
namespace {

TEST(CpuWeights, StayAtTheirStoredSize) {
  for (const std::string& set : cpu_instruction_sets()) {
    for (const Dtype dtype : {Dtype::kAuto, Dtype::kFloat32, Dtype::kBfloat16}) {
      const auto backend = make_cpu_backend(dtype, 1, set);
      for (const Format& format : kFormats) {
        const StoredTensor part{.format = format, .shape = {96, 768}};
        const size_t bytes = backend->plan({.parts = {part, part}, .experts = 2}).bytes;
        const size_t stored = stored_bytes(format, 2 * 96 * 768);
        EXPECT_GE(bytes, stored) << format_name(format);
        EXPECT_LE(bytes, stored * 105 / 100) << format_name(format);
      }
    }
  }
}

}  // namespace
}  // namespace isobit
