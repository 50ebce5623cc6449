// Quantised experts with few rows each, on every GPU. Backward is rare there, and takes the large tiles.
#include "packed/packed_gemm.cuh"

namespace moecore::sm80 {

int run_packed_decode(Launcher& launcher, const RowGemm& problem) {
  if (!problem.k_major()) return run_packed(launcher, problem);
  using S = packed::Shape<kDecodeTileColumns / 32, 2, 55 * 1024, false>;
  return packed::launch<S, packed::MmaEngine, 8, kDecodeTileRows, 4>(launcher, problem);
}

}  // namespace moecore::sm80
