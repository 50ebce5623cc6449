// Quantised experts with many rows each. Two blocks share a multiprocessor, so one multiplies while the other stores.
#include "packed/packed_gemm.cuh"
#include "sm90/wgmma.cuh"

namespace moecore::sm90 {

// Half of a step runs on the tensor cores while the warps decode the next half.
template <class T, int kRows>
struct WgmmaEngine {
  static constexpr int kStagesInUse = 2;
  float sums[2][kRows / 2] = {};

  __device__ __forceinline__ void multiply(float (&sums)[2][kRows / 2], packed::Fragments& weights, uint32_t panel,
                                           int half) {
#pragma unroll
    for (int i = 0; i < 16; ++i) asm volatile("" : "+r"(weights[i / 8][i / 4 % 2][i % 4]));
    begin_products();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      start_from_registers<T>(sums[i % 2], weights[i % 2][i / 2],
                              describe_slice<true>(descriptor_start(panel), 2 * half + i / 2));
    }
    commit_products();
    wait_for_products<1>();  // Anywhere later, ptxas would wait after every product.
  }

  __device__ __forceinline__ void settle() {
    wait_for_products<0>();
    pin(sums[0]);
    pin(sums[1]);
  }
};

template <bool kTransposed>
static int launch_packed(Launcher& launcher, const RowGemm& problem) {
  using S = packed::Shape<4, 1, 113 * 1024, kTransposed, true>;
  return packed::launch<S, WgmmaEngine, kTileRows / 2, kTileRows, 2>(launcher, problem);
}

int run_packed(Launcher& launcher, const RowGemm& problem) {
  return problem.k_major() ? launch_packed<false>(launcher, problem) : launch_packed<true>(launcher, problem);
}

int run_packed_decode(Launcher& launcher, const RowGemm& problem) {
  return problem.k_major() ? sm80::run_packed_decode(launcher, problem) : run_packed(launcher, problem);
}

}  // namespace moecore::sm90
