// Experts with many rows each.
#include "sm80/row_gemm.cuh"

namespace moecore::sm80 {

int run(Launcher& launcher, const RowGemm& problem) {
  return with_layout(problem, [&](auto k_major) {
    constexpr bool kKMajor = decltype(k_major)::value;
    return with_large_shape<kKMajor>(launcher, [&](auto shape) {
      return launch_row_gemm<decltype(shape), kKMajor>(launcher, "an sm80 product", problem);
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
