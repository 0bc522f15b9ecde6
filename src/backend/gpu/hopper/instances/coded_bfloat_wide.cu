#include "backend/gpu/hopper/matmul.cuh"

namespace isobit::gpu {

std::vector<MatmulKernel> wide_coded_bfloat_kernels() {
  using T = HopperTile;
  return hopper_kernels_of<CodedBfloat, T{2, 1, 128, 2, 4, 1}, T{2, 1, 160, 1, 6, 1}, T{2, 1, 256, 1, 4, 1}>();
}

}  // namespace isobit::gpu
