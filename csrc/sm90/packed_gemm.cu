// Quantised experts, forward.
#include "sm90/packed/kernel.cuh"

namespace moecore::sm90 {

int run_packed(Launcher& launcher, const RowGemm& problem) {
  return problem.k_major() ? packed::launch<false>(launcher, problem) : run_packed_backward(launcher, problem);
}

int run_packed_decode(Launcher& launcher, const RowGemm& problem) {
  return problem.k_major() ? sm80::run_packed_decode(launcher, problem) : run_packed_backward(launcher, problem);
}

}  // namespace moecore::sm90
