// Experts with few rows each, on every GPU. The time is that of reading the weights, so the tiles are narrow, to
// spread even one token over the whole GPU, and deep, to keep many bytes in flight.
#include "sm80/row_gemm.cuh"

namespace moecore::sm80 {

template <int kStages>
using DecodeShape = Shape<kDecodeTileRows, kDecodeTileColumns, 64, 1, 4, kStages>;

template <int kStages, bool kStreams = false>
static int launch_decode(Launcher& launcher, const RowGemm& problem) {
  return with_layout(problem, [&](auto k_major) {
    return launch_row_gemm<DecodeShape<kStages>, decltype(k_major)::value, kStreams>(launcher, "a decode product",
                                                                                     problem);
  });
}

int run_decode(Launcher& launcher, const RowGemm& problem) {
  const int64_t blocks = int64_t(problem.plan.max_tiles) * ceil_div(problem.b_width(), kDecodeTileColumns);
  if (blocks > 2 * launcher.attribute(cudaDevAttrMultiProcessorCount)) {
    return launch_decode<5>(launcher, problem);
  }
  // With too few blocks to put three on each multiprocessor, each must keep more in flight. And a short read should
  // not pay for writing back what L2 held before; over a long one, sparing that costs more than it saves.
  const int64_t bytes = blocks * kDecodeTileColumns * problem.k * sizeof(Element);
  const bool streams = bytes <= 2 * int64_t(launcher.attribute(cudaDevAttrL2CacheSize));
  return streams ? launch_decode<8, true>(launcher, problem) : launch_decode<8>(launcher, problem);
}

}  // namespace moecore::sm80
