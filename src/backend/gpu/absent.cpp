// Stands in for the back end in a build without nvcc.
#include "backend/gpu/gpu_backend.h"
#include "base/error.h"

namespace isobit {

constexpr const char* kObstacle = "this build has no CUDA support; put nvcc on the PATH and run `make clean all`";

std::optional<std::string> gpu_obstacle() { return kObstacle; }

std::unique_ptr<Backend> make_gpu_backend(Dtype /*dtype*/, GpuKernels /*kernels*/) { throw Error(kObstacle); }

}  // namespace isobit
