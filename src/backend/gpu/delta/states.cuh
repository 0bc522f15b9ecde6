// The recurrent state, which both forms of the rule read and write.
#pragma once

#include <cstdint>

namespace isobit::gpu::delta {

// Float32, as [slot][value head][value dim][key dim].
struct States {
  float* data;
  int64_t slot_floats;
  int value_dim;
  int key_stride;  // a multiple of 4; the numbers past the key dim are zero

  constexpr float* row(int slot, int head, int value) const {
    return data + slot * slot_floats + int64_t{head * value_dim + value} * key_stride;
  }
};

// The factor on the state. Its error compounds over the whole memory, so near 1 it must have no bias, which expf has.
__device__ inline float decay_of(float log_decay) {
  return log_decay > -0.5F ? 1 + expm1f(log_decay) : expf(log_decay);
}

}  // namespace isobit::gpu::delta
