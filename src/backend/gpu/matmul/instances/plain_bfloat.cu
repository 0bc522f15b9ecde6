#include "backend/gpu/matmul/narrow.cuh"
#include "backend/gpu/matmul/portable.cuh"

namespace isobit::gpu {
template void multiply_narrow<PlainBfloat>(const Device&, const Matmul&);
template std::vector<MatmulKernel> portable_kernels<PlainBfloat>();
}  // namespace isobit::gpu
