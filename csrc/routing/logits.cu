// The router's product, with float32 results.
#include "routing/router.h"
#include "sm80/operands.cuh"

namespace moecore {

template <class T>
__device__ inline void store_logit(const Logits& problem, int token, int expert, float sum) {
  if (token >= problem.tokens || expert >= problem.experts) return;
  const float bias = problem.bias ? unpack<T>(uint32_t(problem.bias[expert])).x : 0.0f;
  problem.out[int64_t(token) * problem.experts + expert] = sum + bias;
}

constexpr int kFewWarps = 8, kFewTokens = 16, kFewExperts = 8;

// For few tokens the time is that of one trip to memory, so the warps share out the sum and ask for all of it at once.
// A lane's vectors go straight to the tensor cores: both operands have their columns in the same wrong order.
template <class T>
__global__ void __launch_bounds__(32 * kFewWarps) few_logits_kernel(const __grid_constant__ Logits problem) {
  constexpr int kBatch = 8, kStep = 32 * kFewWarps;
  __shared__ float parts[kFewWarps][4][32];
  const int expert_tiles = ceil_div(problem.experts, kFewExperts), warp = threadIdx.x / 32, lane = lane_index();
  const int token = blockIdx.x / expert_tiles * kFewTokens + lane / 4,
            first_expert = blockIdx.x % expert_tiles * kFewExperts;
  const Element* weights = problem.weight + int64_t(min(first_expert + lane / 4, problem.experts - 1)) * problem.hidden;
  const int first_column = 32 * warp + lane % 4 * kVector;
  for (int column = first_column; column < problem.hidden; column += kStep) prefetch_to_l2(weights + column, true);
  wait_for_previous_kernel();

  float sums[4] = {};
  for (int first = first_column; first - lane % 4 * kVector < problem.hidden; first += kBatch * kStep) {
    uint4 w[kBatch], x[kBatch][2];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int column = first + i * kStep;
      w[i] = column < problem.hidden ? load_vector(weights + column) : uint4{};
#pragma unroll
      for (int lower = 0; lower < 2; ++lower) {
        const bool exists = column < problem.hidden && token + 8 * lower < problem.tokens;
        x[i][lower] = exists ? load_vector(problem.x + (token + 8 * lower) * problem.x_stride + column) : uint4{};
      }
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      sm80::mma<T>(sums, {x[i][0].x, x[i][1].x, x[i][0].y, x[i][1].y}, w[i].x, w[i].y);
      sm80::mma<T>(sums, {x[i][0].z, x[i][1].z, x[i][0].w, x[i][1].w}, w[i].z, w[i].w);
    }
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) parts[warp][i][lane] = sums[i];
  __syncthreads();
  if (warp >= 4) return;
  float sum = 0.0f;
#pragma unroll
  for (int i = 0; i < kFewWarps; ++i) sum += parts[i][warp][lane];
  store_logit<T>(problem, token + warp / 2 * 8, first_expert + lane % 4 * 2 + warp % 2, sum);
}

template <class T, class S>
__global__ void __launch_bounds__(S::kThreads, 2) logits_kernel(const __grid_constant__ Logits problem) {
  extern __shared__ __align__(128) unsigned char shared[];
  const int expert_tiles = ceil_div(problem.experts, S::kN), steps = ceil_div(problem.hidden, S::kK);
  const int first_token = blockIdx.x / expert_tiles * S::kM, first_expert = blockIdx.x % expert_tiles * S::kN;
  const auto x = sm80::rows_operand<S, S::kM>(problem.x, problem.x_stride, problem.hidden,
                                              {0, first_token, problem.tokens - first_token}, nullptr);
  const auto weight = sm80::rows_operand<S, S::kN>(problem.weight, problem.hidden, problem.hidden,
                                                   {0, first_expert, problem.experts - first_expert}, nullptr);
  const auto request = [&](uint32_t stage, int step, sm80::Part part) {
    x.request(stage, step, part);
    weight.request(stage + S::kABytes, step, part);
  };
  wait_for_previous_kernel();
  sm80::Product<T, S> product(shared);
  product.request_first_steps(steps, request);
  product.template accumulate<true, true>(steps, request);
  product.finish([&](sm80::Result<S> result, int top) {
#pragma unroll 8
    for (int i = threadIdx.x; i < S::kResultRows * S::kN; i += S::kThreads) {
      store_logit<T>(problem, first_token + top + i / S::kN, first_expert + i % S::kN,
                     result.values[result.place(i / S::kN, i % S::kN)]);
    }
  });
}

// The largest tiles that still give most multiprocessors a block.
void run(Launcher& launcher, const Logits& problem) {
  using Large = sm80::Shape<128, 128, 64, 2, 2, 3>;
  using Middle = sm80::Shape<32, 64, 64, 1, 4, 6>;
  const char* name = "the router's product";
  const auto blocks = [&](int rows, int columns) {
    return int64_t(ceil_div(problem.tokens, rows)) * ceil_div(problem.experts, columns);
  };
  const int multiprocessors = launcher.attribute(cudaDevAttrMultiProcessorCount);
  launcher.with_element_type([&](auto type) {
    using T = decltype(type);
    const auto launch_tiles = [&](auto shape) {
      using S = decltype(shape);
      launcher.launch<logits_kernel<T, S>>(name, {blocks(S::kM, S::kN), S::kThreads, S::kSharedBytes}, problem);
    };
    if (problem.experts > Middle::kN && 2 * blocks(Large::kM, Large::kN) >= multiprocessors - 8)
      return launch_tiles(Large{});
    if (blocks(kFewTokens, kFewExperts) > 4 * multiprocessors) return launch_tiles(Middle{});
    launcher.launch<few_logits_kernel<T>>(name, {blocks(kFewTokens, kFewExperts), 32 * kFewWarps}, problem);
  });
}

}  // namespace moecore
