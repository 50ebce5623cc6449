// Experts with few rows each, on every GPU. The time is that of reading the weights, so the tiles are narrow, to
// spread even one token over the whole GPU, and deep, to keep many bytes in flight.
#include "sm80/row_gemm.cuh"

namespace moecore::sm80 {

template <int kStages>
using DecodeShape = Shape<kDecodeTileRows, kDecodeTileColumns, 64, 1, 4, kStages>;

int run_decode(Launcher& launcher, const RowGemm& problem) {
  const char* name = "a decode product";
  const int64_t blocks = int64_t(problem.plan.max_tiles) * ceil_div(problem.b_width(), kDecodeTileColumns);
  if (blocks > 2 * launcher.attribute(cudaDevAttrMultiProcessorCount)) {
    return launch_row_gemm<DecodeShape<5>>(launcher, name, problem);
  }
  // With too few blocks to put three on each multiprocessor, each must keep more in flight. And a short read should
  // not pay for writing back what L2 held before; over a long one, sparing that costs more than it saves.
  const int64_t bytes = blocks * kDecodeTileColumns * problem.k * sizeof(Element);
  const bool streams = bytes <= 2 * int64_t(launcher.attribute(cudaDevAttrL2CacheSize));
  return streams ? launch_row_gemm<DecodeShape<8>, true>(launcher, name, problem)
                 : launch_row_gemm<DecodeShape<8>>(launcher, name, problem);
}

}  // namespace moecore::sm80
