#include "backend/gpu/matmul/narrow.cuh"
#include "backend/gpu/matmul/portable.cuh"

namespace isobit::gpu {
template void multiply_narrow<PlainHalf>(const Device&, const Matmul&);
template std::vector<MatmulKernel> portable_kernels<PlainHalf>();
}  // namespace isobit::gpu
