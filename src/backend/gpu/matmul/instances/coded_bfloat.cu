#include "backend/gpu/matmul/narrow.cuh"
#include "backend/gpu/matmul/portable.cuh"

namespace isobit::gpu {
template void multiply_narrow<CodedBfloat>(const Device&, const Matmul&);
template std::vector<MatmulKernel> portable_kernels<CodedBfloat>();
}  // namespace isobit::gpu
