// Quantised experts with few rows each, on every GPU. Backward is rare there, and takes the large tiles.
#include "packed/packed_gemm.cuh"

namespace moecore::sm80 {

int run_packed_decode(Launcher& launcher, const RowGemm& problem) {
  if (!problem.k_major()) return run_packed(launcher, problem);
  if (problem.plan.tile_rows > kShortTileRows) {
    return packed::launch<packed::Shape<2, 2, 55 * 1024, false>, 16, kDecodeTileRows, 4>(launcher, problem);
  }
  // One token's experts may give a multiprocessor only one block or two, so their tiles are cut narrower and deeper.
  const int64_t blocks = int64_t(problem.plan.max_tiles) * ceil_div(problem.b_width(), kDecodeTileColumns);
  constexpr int kRows = kShortTileRows;
  if (blocks <= 2 * launcher.attribute(cudaDevAttrMultiProcessorCount)) {
    return packed::launch<packed::Shape<1, 4, 44 * 1024, false>, kRows, kRows, 5>(launcher, problem);
  }
  return packed::launch<packed::Shape<2, 2, 36 * 1024, false>, kRows, kRows, 6>(launcher, problem);
}

}  // namespace moecore::sm80
