// Sums each token's rows, in the order of its slots. A thread makes one vector of the output.
#include "common/memory.cuh"
#include "common/shared_exponent.cuh"

namespace moecore {

constexpr int kCombineThreads = 128;

// kBatch rows are requested before the first is used.
template <class T, int kBatch, bool kSharedExponents>
__global__ void __launch_bounds__(kCombineThreads, 8) combine_kernel(const __grid_constant__ Combine problem) {
  const int64_t index = int64_t(blockIdx.x) * kCombineThreads + threadIdx.x;
  const int vectors = problem.width / kVector;
  const int64_t token = index / vectors;
  const int column = int(index - token * vectors) * kVector;
  wait_for_previous_kernel();
  if (token >= problem.tokens) return;

  const int* row_of_choice = problem.plan.row_of_slot + token * problem.top_k;
  Floats sum{};
  const Element* part = problem.rows + column;
  for (int first = 0, parts_left = problem.depth_parts; first < problem.top_k;) {
    int rows[kBatch];
    uint4 terms[kBatch];
    float weights[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) rows[i] = first + i < problem.top_k ? row_of_choice[first + i] : -1;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      terms[i] = rows[i] < 0 ? uint4{} : load_last_time(part + int64_t(rows[i]) * problem.width);
      weights[i] = rows[i] < 0 || !problem.weighted ? 1.0f : problem.plan.rows[rows[i]].weight;
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      add_scaled(sum, unpack<T>(terms[i], kSharedExponents), weights[i]);
    }
    if ((first += kBatch) >= problem.top_k && --parts_left > 0)
      first = 0, part += int64_t(problem.plan.most_rows) * problem.width;
  }
  store_last_time(problem.out + index * kVector, pack<T>(sum));
}

template <bool kSharedExponents>
void launch_combine(Launcher& launcher, const Combine& problem) {
  const Grid grid{ceil_div(int64_t(problem.tokens) * (problem.width / kVector), kCombineThreads), kCombineThreads};
  launcher.with_element_type([&](auto type) {
    if (problem.top_k <= 2) {
      launcher.launch<combine_kernel<decltype(type), 2, kSharedExponents>>("combining rows", grid, problem);
    } else {
      launcher.launch<combine_kernel<decltype(type), 8, kSharedExponents>>("combining rows", grid, problem);
    }
  });
}

void run(Launcher& launcher, const Combine& problem) {
  problem.rows_share_exponents ? launch_combine<true>(launcher, problem) : launch_combine<false>(launcher, problem);
}

}  // namespace moecore
