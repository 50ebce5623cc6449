// Quantised experts, backward. These kernels are apart from the forward ones so that two cores can compile them.
#include "sm90/packed/kernel.cuh"

namespace moecore::sm90 {

int run_packed_backward(Launcher& launcher, const RowGemm& problem) {
  return packed::launch<packed::Tall, true>(launcher, problem);
}

}  // namespace moecore::sm90
