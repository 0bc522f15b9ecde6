// The GPU as the code that launches kernels sees it.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>

#include "ops/tensors.h"

namespace isobit::gpu {

constexpr int kCounters = 4096;

struct Device {
  cudaStream_t stream;
  Dtype dtype;
  int multiprocessors;
  size_t max_shared_bytes;  // for one block
  bool overlaps_launches;   // programmatic dependent launch
  bool hopper;              // the kernels in hopper/ may be used
  int* counters;  // kCounters of them, zero between kernels: a kernel that counts its blocks in resets what it used
};

struct Grid {
  dim3 blocks;
  int threads;
  size_t shared_bytes = 0;
  int cluster_blocks = 1;  // along x; Hopper only
};

// Raises Error, naming `action`, unless the status is success.
void check(cudaError_t status, const char* action);

Buffer allocate(size_t bytes);
Buffer allocate_pinned(size_t bytes);

void launch_untyped(const Device& device, const void* kernel, const Grid& grid, void** arguments);

// The kernel may start before the previous one has ended, so every block of it must call await_previous_kernel.
template <typename... Parameters>
void launch(const Device& device, void (*kernel)(Parameters...), const Grid& grid,
            std::type_identity_t<Parameters>... arguments) {
  void* addresses[] = {&arguments...};
  launch_untyped(device, reinterpret_cast<const void*>(kernel), grid, addresses);
}

}  // namespace isobit::gpu
