#include "backend/gpu/matmul/portable.cuh"

namespace isobit::gpu {
template std::vector<MatmulKernel> portable_kernels<Encoding::kBfloat>();
}  // namespace isobit::gpu
