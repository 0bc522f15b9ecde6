#include "backend/gpu/hopper/matmul.cuh"

namespace isobit::gpu {
template std::vector<MatmulKernel> hopper_kernels<PlainBfloat>();
}  // namespace isobit::gpu
