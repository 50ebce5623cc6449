// The gradients of the biases and of the routing weights, and the last step of a gradient in shares: sums in a fixed
// order.
#include "common/memory.cuh"

namespace moecore {

constexpr int kSumThreads = 256;
constexpr int kBiasVectors = kBiasColumns / kVector, kBiasRows = kSumThreads / kBiasVectors, kBiasBatch = 6;

template <class T>
__global__ void __launch_bounds__(kSumThreads, kBiasBlocksPerMultiprocessor)
    bias_gradient_kernel(const __grid_constant__ BiasGradient problem) {
  __shared__ Floats parts[kSumThreads / 32][kBiasVectors];
  const Plan& plan = problem.plan;
  const Summed& source = problem.source;
  const int column_tiles = ceil_div(source.width, kBiasColumns);
  const int vector = threadIdx.x % kBiasVectors, part = threadIdx.x / kBiasVectors;
  const int column = blockIdx.x % column_tiles * kBiasColumns + vector * kVector;
  wait_for_previous_kernel();
  const Share share = plan.share_at(blockIdx.x / column_tiles, problem.shares);
  const int end = column < source.width ? share.first_row + share.rows : 0;

  Floats sum{};
  for (int first = share.first_row + part; first < end; first += kBiasBatch * kBiasRows) {
    Row sources[kBiasBatch];
    uint4 terms[kBiasBatch];
#pragma unroll
    for (int i = 0; i < kBiasBatch; ++i) {
      const int row = first + i * kBiasRows;
      sources[i] = row >= end ? Row{-1, 0.0f} : source.by_token ? plan.rows[row] : Row{row, 1.0f};
    }
#pragma unroll
    for (int i = 0; i < kBiasBatch; ++i) {
      terms[i] = sources[i].token < 0 ? uint4{} : load_vector(source.data + sources[i].token * source.stride + column);
    }
#pragma unroll
    for (int i = 0; i < kBiasBatch; ++i) add_scaled(sum, unpack<T>(terms[i]), sources[i].weight);
  }
#pragma unroll
  for (int i = 0; i < kVector; ++i) sum[i] = sum_over_lanes<32, kBiasVectors>(sum[i]);
  if (lane_index() < kBiasVectors) parts[threadIdx.x / 32][vector] = sum;
  __syncthreads();
  if (part > 0 || column >= source.width) return;
  for (int i = 1; i < kSumThreads / 32; ++i) add_scaled(sum, parts[i][vector], 1.0f);
  store_sums<T>(problem.out, share.index, column, sum);
}

__device__ inline int expert_of_row(const Plan& plan, int row) {
  int low = 0, high = plan.experts;
  while (high - low > 1) {
    const int middle = (low + high) / 2;
    (plan.offsets[middle] <= row ? low : high) = middle;
  }
  return low;
}

// kLanes threads share a slot: one without a bias, a warp for the long product with it.
template <class T, int kLanes>
__global__ void __launch_bounds__(kSumThreads)
    routing_gradient_kernel(const __grid_constant__ RoutingGradient problem) {
  const Plan& plan = problem.plan;
  const int64_t slot = (int64_t(blockIdx.x) * kSumThreads + threadIdx.x) / kLanes;
  const int lane = threadIdx.x % kLanes;
  wait_for_previous_kernel();
  if (slot >= plan.slots) return;
  const int row = plan.row_of_slot[slot];
  float sum = 0.0f;
  if (row >= 0) {
    for (int part = lane; part < problem.parts; part += kLanes)
      sum += problem.dots[int64_t(part) * plan.most_rows + row];
    if constexpr (kLanes > 1) {
      const Element* dy = problem.dy + slot / problem.top_k * problem.dy_stride;
      const Element* bias = problem.bias + int64_t(expert_of_row(plan, row)) * problem.width;
      for (int column = lane * kVector; column < problem.width; column += kLanes * kVector) {
        const Floats a = unpack<T>(load_vector(dy + column)), b = unpack<T>(load_vector(bias + column));
#pragma unroll
        for (int i = 0; i < kVector; ++i) sum = fmaf(a[i], b[i], sum);
      }
    }
  }
  sum = sum_over_lanes<kLanes>(sum);
  if (lane == 0) problem.out[slot] = sum;
}

template <class T>
__global__ void __launch_bounds__(kSumThreads) sum_of_shares_kernel(const __grid_constant__ SumOfShares problem) {
  const int size = problem.lines * problem.length, index = (blockIdx.x * kSumThreads + threadIdx.x) * kVector;
  const int expert = index / size, place = index % size;
  wait_for_previous_kernel();
  if (expert >= problem.experts) return;
  const float* first = problem.sums + expert * problem.shares * size + place;
  Floats sum{};
#pragma unroll 8
  for (int share = 0; share < problem.shares; ++share) add_scaled(sum, load_floats(first + share * size), 1.0f);
  const Gradient& out = problem.out.of(expert);
  store_sums<T>(out, problem.out.index_of(expert), place / problem.length * out.stride + place % problem.length, sum);
}

void run(Launcher& launcher, const SumOfShares& problem) {
  if (problem.shares == 1) return;
  const Grid grid{ceil_div(problem.experts * problem.lines * problem.length, kSumThreads * kVector), kSumThreads};
  launcher.with_element_type([&](auto type) {
    launcher.launch<sum_of_shares_kernel<decltype(type)>>("adding up a gradient's shares", grid, problem);
  });
}

void run(Launcher& launcher, const BiasGradient& problem) {
  const int64_t shares = problem.plan.experts * problem.shares;
  const Grid grid{shares * ceil_div(problem.source.width, kBiasColumns), kSumThreads};
  launcher.with_element_type(
      [&](auto type) { launcher.launch<bias_gradient_kernel<decltype(type)>>("a bias's gradient", grid, problem); });
}

void run(Launcher& launcher, const RoutingGradient& problem) {
  const char* name = "the routing weights' gradient";
  const Grid grid{ceil_div(int64_t(problem.plan.slots) * (problem.bias ? 32 : 1), kSumThreads), kSumThreads};
  launcher.with_element_type([&](auto type) {
    if (problem.bias) {
      launcher.launch<routing_gradient_kernel<decltype(type), 32>>(name, grid, problem);
    } else {
      launcher.launch<routing_gradient_kernel<decltype(type), 1>>(name, grid, problem);
    }
  });
}

}  // namespace moecore
