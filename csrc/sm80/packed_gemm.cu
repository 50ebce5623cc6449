// Quantised experts with many rows each. Two blocks fit a multiprocessor of sm_80.
#include "packed/packed_gemm.cuh"

namespace moecore::sm80 {

template <bool kTransposed>
static int launch_packed(Launcher& launcher, const RowGemm& problem) {
  using S = packed::Shape<4, 1, 80 * 1024, kTransposed>;
  constexpr int kFewRows = kTransposed ? kTileRows : 48;
  return packed::launch<S, kFewRows, kTileRows, 2>(launcher, problem);
}

int run_packed(Launcher& launcher, const RowGemm& problem) {
  return problem.k_major() ? launch_packed<false>(launcher, problem) : launch_packed<true>(launcher, problem);
}

}  // namespace moecore::sm80
