#include "backend/gpu/device.h"

#include "base/error.h"
#include "base/sizes.h"

namespace isobit::gpu {

void check(cudaError_t status, const char* action) {
  if (status != cudaSuccess) fail("the GPU failed to {}: {}", action, cudaGetErrorString(status));
}

Buffer allocate(size_t bytes) {
  void* data = nullptr;
  const cudaError_t status = cudaMalloc(&data, bytes);
  require(status != cudaErrorMemoryAllocation,
          "out of GPU memory: cannot allocate {}; stop other programs on the GPU or lower --gpu-memory-utilization",
          format_bytes(bytes));
  check(status, "allocate memory");
  return {static_cast<std::byte*>(data), cudaFree};
}

void launch_untyped(const Device& device, const void* kernel, const Grid& grid, void** arguments) {
  if (grid.blocks.x == 0 || grid.blocks.y == 0 || grid.blocks.z == 0) return;
  constexpr size_t kSharedBytesWithoutAsking = 32 << 10;
  if (grid.shared_bytes > kSharedBytesWithoutAsking) {
    check(
        cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, static_cast<int>(grid.shared_bytes)),
        "reserve shared memory");
  }
  cudaLaunchAttribute overlap{.id = cudaLaunchAttributeProgrammaticStreamSerialization};
  overlap.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{.gridDim = grid.blocks,
                                  .blockDim = dim3(grid.threads),
                                  .dynamicSmemBytes = grid.shared_bytes,
                                  .stream = device.stream,
                                  .attrs = &overlap,
                                  .numAttrs = device.overlaps_launches ? 1U : 0U};
  check(cudaLaunchKernelExC(&config, kernel, arguments), "launch a kernel");
}

}  // namespace isobit::gpu
