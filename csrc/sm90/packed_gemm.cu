// Quantised experts, forward.
#include "sm90/packed/kernel.cuh"

namespace moecore::sm90 {

// Two blocks on each multiprocessor need enough tiles to go round twice.
static bool takes_low_tiles(Launcher& launcher, const RowGemm& problem) {
  constexpr int kFewestRowsPerExpert = 14, kMostRowsPerExpert = 40;
  const int experts = problem.plan.experts, rows = problem.plan.most_rows;
  if (rows <= kFewestRowsPerExpert * experts || rows > kMostRowsPerExpert * experts) return false;
  const int blocks = packed::Low::kBlocksAtOnce * launcher.attribute(cudaDevAttrMultiProcessorCount);
  return experts * ceil_div(problem.b_width(), kTileColumns) >= 2 * blocks;
}

int run_packed(Launcher& launcher, const RowGemm& problem) {
  if (!problem.k_major()) return run_packed_backward(launcher, problem);
  return takes_low_tiles(launcher, problem) ? packed::launch<packed::Low, false>(launcher, problem)
                                            : packed::launch<packed::Tall, false>(launcher, problem);
}

int run_packed_decode(Launcher& launcher, const RowGemm& problem) {
  if (!problem.k_major()) return run_packed_backward(launcher, problem);
  return takes_low_tiles(launcher, problem) ? packed::launch<packed::Low, false>(launcher, problem)
                                            : sm80::run_packed_decode(launcher, problem);
}

}  // namespace moecore::sm90
