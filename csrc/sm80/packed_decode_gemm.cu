// Quantised experts with few rows each, on every GPU. Backward is rare there, and takes the large tiles.
#include "packed/packed_gemm.cuh"

namespace moecore::sm80 {

int run_packed_decode(Launcher& launcher, const RowGemm& problem) {
  if (!problem.k_major()) return run_packed(launcher, problem);
  // One token's experts may give a multiprocessor only one block or two, so their tiles are cut narrower and deeper
  // still.
  constexpr int kFewSlots = 16;
  const int64_t blocks = int64_t(problem.plan.max_tiles) * ceil_div(problem.b_width(), kDecodeTileColumns);
  if (problem.plan.slots <= kFewSlots && blocks <= 2 * launcher.attribute(cudaDevAttrMultiProcessorCount)) {
    return packed::launch<packed::Shape<1, 4, 55 * 1024, false>, packed::MmaEngine, kFewSlots, kFewSlots, 4>(launcher,
                                                                                                             problem);
  }
  using S = packed::Shape<kDecodeTileColumns / 32, 2, 55 * 1024, false>;
  return packed::launch<S, packed::MmaEngine, 8, kDecodeTileRows, 4>(launcher, problem);
}

}  // namespace moecore::sm80
