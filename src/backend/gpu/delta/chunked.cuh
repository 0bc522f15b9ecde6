// The first and the last of the chunked form's three launches.
#pragma once

#include "backend/gpu/delta/chunks.cuh"
#include "backend/gpu/delta/layer.cuh"

namespace isobit::gpu::delta {

// prepare.cu: convolves the prompt spans' queries and keys, and solves every chunk.
template <typename Math>
void prepare(const Device& device, const Call& call, const Step& step, const Chunks<Math>& chunks);

// finish.cu: norms and gates the scan's outputs.
template <typename Math>
void finish(const Device& device, const Call& call, const Step& step, const Chunks<Math>& chunks);

}  // namespace isobit::gpu::delta
