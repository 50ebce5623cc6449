// Barriers in shared memory, and the rings of buffers that they guard.
#pragma once

#include "common/memory.cuh"

namespace moecore::sm90 {

__device__ inline uint32_t rank_in_cluster() {
  uint32_t rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

__device__ inline uint32_t address_in_block(const void* local, uint32_t rank) {
  uint32_t address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(local)), "r"(rank));
  return address;
}

// True in one lane of a whole warp. ptxas knows that, and needs no loop over the lanes for the copy engine.
__device__ inline bool is_elected() {
  uint32_t elected;
  asm volatile("{.reg .pred on;\n elect.sync _|on, 0xffffffff;\n selp.b32 %0, 1, 0, on;}" : "=r"(elected));
  return elected;
}

// Orders no memory accesses.
__device__ inline void sync_cluster() {
  __syncwarp();
  asm volatile("barrier.cluster.arrive.relaxed.aligned;\n barrier.cluster.wait.aligned;" ::: "memory");
}

__device__ inline void sync_warpgroup() { asm volatile("bar.sync %0, 128;" ::"r"(threadIdx.x / 128) : "memory"); }

// At a barrier anywhere in the cluster. It says only that this thread has finished reading.
// The condition is no branch, which would make the compiler treat the whole loop around it as divergent.
__device__ inline void arrive_at(uint32_t address, bool condition = true) {
  asm volatile("{.reg .pred on;\n setp.ne.b32 on, %1, 0;\n @on mbarrier.arrive.shared::cluster.b64 _, [%0];}"
               :
               : "r"(address), "r"(int(condition))
               : "memory");
}

class Barrier {
 public:
  __device__ uint32_t address() const { return shared_address(&state_); }

  __device__ void expect_arrivals(int count) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(count) : "memory");
  }

  __device__ void arrive() { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory"); }

  __device__ void arrive_expecting_bytes(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes) : "memory");
  }

  __device__ void arrive_when_copies_land() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address()) : "memory");
  }

  __device__ void arrive_in_block(uint32_t rank) { arrive_at(address_in_block(this, rank)); }

  __device__ void wait(uint32_t parity) {
    asm volatile(
        "{.reg .pred done;\n again:\n mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n @!done bra again;}"
        :
        : "r"(address()), "r"(parity)
        : "memory");
  }

 private:
  uint64_t state_;
};

// A writer and its readers each count the buffers that they have passed; `turn` is that count.
template <int kSize>
struct Ring {
  static_assert((kSize & (kSize - 1)) == 0, "turns wrap around");
  Barrier full_barriers[kSize], empty_barriers[kSize];

  __device__ void expect_arrivals(int writers, int readers) {
    for (int i = 0; i < kSize; ++i) {
      full_barriers[i].expect_arrivals(writers);
      empty_barriers[i].expect_arrivals(readers);
    }
  }

  __device__ Barrier& full(uint32_t turn) { return full_barriers[turn % kSize]; }
  __device__ Barrier& empty(uint32_t turn) { return empty_barriers[turn % kSize]; }
  __device__ void wait_until_full(uint32_t turn) { full(turn).wait(turn / kSize % 2); }
  __device__ void wait_until_empty(uint32_t turn) { empty(turn).wait(turn / kSize % 2 ^ 1); }
};

}  // namespace moecore::sm90
