#pragma once

#include <memory>
#include <optional>
#include <string>

#include "ops/backend.h"

namespace isobit {

// Why make_gpu_backend would fail, or nothing if it would not.
std::optional<std::string> gpu_obstacle();

enum class GpuKernels : uint8_t {
  kBest,
  kPortable,  // none that are particular to one architecture; for tests
};

std::unique_ptr<Backend> make_gpu_backend(Dtype dtype, GpuKernels kernels = GpuKernels::kBest);

}  // namespace isobit
