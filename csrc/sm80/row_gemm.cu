// Experts with many rows each.
#include "sm80/row_gemm.cuh"

namespace moecore::sm80 {

int run(Launcher& launcher, const RowGemm& problem) {
  return with_layout(problem, [&](auto k_major) {
    return with_large_shape(launcher, [&](auto shape) {
      return launch_row_gemm<decltype(shape), decltype(k_major)::value>(launcher, "an sm80 product", problem);
    });
  });
}

int run_thin(Launcher& launcher, const RowGemm& problem) {
  if (problem.n > kMostThinColumns) return run(launcher, problem);
  return with_layout(problem, [&](auto k_major) {
    return launch_row_gemm<ThinShape, decltype(k_major)::value, false, true>(launcher, "an adapter's product", problem);
  });
}

}  // namespace moecore::sm80
