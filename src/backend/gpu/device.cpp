#include "backend/gpu/device.h"

#include <array>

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

Buffer allocate_pinned(size_t bytes) {
  void* data = nullptr;
  check(cudaMallocHost(&data, bytes), "pin host memory");
  return {static_cast<std::byte*>(data), cudaFreeHost};
}

void launch_untyped(const Device& device, const void* kernel, const Grid& grid, void** arguments) {
  if (grid.blocks.x == 0 || grid.blocks.y == 0 || grid.blocks.z == 0) return;
  constexpr size_t kSharedBytesWithoutAsking = 32 << 10;
  if (grid.shared_bytes > kSharedBytesWithoutAsking) {
    check(
        cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, static_cast<int>(grid.shared_bytes)),
        "reserve shared memory");
  }
  std::array<cudaLaunchAttribute, 2> attributes{};
  unsigned count = 0;
  if (device.overlaps_launches) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (grid.cluster_blocks > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {static_cast<unsigned>(grid.cluster_blocks), 1, 1};
  }
  const cudaLaunchConfig_t config{.gridDim = grid.blocks,
                                  .blockDim = dim3(grid.threads),
                                  .dynamicSmemBytes = grid.shared_bytes,
                                  .stream = device.stream,
                                  .attrs = attributes.data(),
                                  .numAttrs = count};
  check(cudaLaunchKernelExC(&config, kernel, arguments), "launch a kernel");
}

}  // namespace isobit::gpu
