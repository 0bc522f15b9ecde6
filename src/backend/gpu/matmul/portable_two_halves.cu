#include "backend/gpu/matmul/portable.cuh"

namespace isobit::gpu {
template std::vector<MatmulKernel> portable_kernels<Encoding::kTwoHalves>();
}  // namespace isobit::gpu
