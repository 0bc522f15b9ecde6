// Hopper's barriers, bulk copies and warpgroup fences. Code that uses them sits inside #if ISOBIT_HOPPER_PASS, since
// the same file is also compiled for other architectures.
#pragma once

#include "backend/gpu/vendor.cuh"

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define ISOBIT_HOPPER_PASS 1
#else
#define ISOBIT_HOPPER_PASS 0
#endif

namespace isobit::gpu {

constexpr int kWarpgroup = 4 * kWarp;

// A barrier in shared memory whose phase ends when all arrivals, and all bytes announced, have come.
class Barrier {
 public:
  // Follow with publish_barriers.
  __device__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals));
  }

  __device__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }

  __device__ void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                 : "memory");
  }

  // Waits for the end of the phase with this parity. A new barrier counts as having just ended a phase of parity 1.
  __device__ void wait(int parity) {
    asm volatile(
        "{.reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra again;}" ::"r"(
            shared_address(this)),
        "r"(parity)
        : "memory");
  }

 private:
  uint64_t state_;
};

__device__ inline void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  __syncthreads();
}

// Lets a bulk copy overwrite what this warp has read. A barrier alone does not order the copy after plain loads that
// are still in flight.
__device__ inline void release_to_copies(Barrier& drained) {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  sync_warp();
  if (threadIdx.x % kWarp == 0) drained.arrive();
}

// Copies a multiple of 16 bytes, and counts them at `done`.
__device__ inline void copy_bulk(void* shared, const void* global, int bytes, Barrier& done) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
                   shared_address(shared)),
               "l"(global), "r"(bytes), "r"(shared_address(&done))
               : "memory");
}

template <int kRegisters>
__device__ inline void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ inline void claim_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

}  // namespace isobit::gpu
