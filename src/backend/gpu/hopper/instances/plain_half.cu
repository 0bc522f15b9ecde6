#include "backend/gpu/hopper/matmul.cuh"

namespace isobit::gpu {
template std::vector<MatmulKernel> hopper_kernels<PlainHalf>();
}  // namespace isobit::gpu
