// The gradient of the router's logits, with a warp for each token.
#include <algorithm>

#include "common/memory.cuh"
#include "routing/scores.cuh"

namespace moecore {

constexpr int kGradientWarps = 8;

__device__ inline void plan_for_one_expert(const Plan& plan) {
  const int first = blockIdx.x * blockDim.x + threadIdx.x, threads = gridDim.x * blockDim.x;
  for (int token = first; token < plan.slots; token += threads) plan.rows[token] = {token, 1.0f};
  for (int tile = first; tile < plan.max_tiles; tile += threads) {
    const int row = tile * plan.tile_rows;
    plan.tiles[tile] = {row < plan.slots ? 0 : -1, row, min(plan.tile_rows, plan.slots - row)};
  }
  if (first == 0) plan.offsets[0] = 0, plan.offsets[1] = plan.slots, plan.by_size[0] = 0;
}

// Adds the gradient of the balance loss, given what it is for each slot that an expert was chosen for.
template <int kCount>
__device__ inline void add_balance(const Scoring& scoring, const float (&logits)[kCount], const Softmax& softmax,
                                   float per_slot, float (&gradient)[kCount]) {
  float logs[kCount], shares[kCount], counts[kCount], mean = 0.0f;
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    counts[i] = 32 * i + lane_index() < scoring.experts ? int(scoring.counts[32 * i + lane_index()]) : 0;
    logs[i] = log_score(scoring.score, logits[i]);
  }
  const Softmax share_of = scoring.score == Score::kSoftmax ? softmax : Softmax(logs);
#pragma unroll
  for (int i = 0; i < kCount; ++i) shares[i] = share_of(logs[i]), mean += shares[i] * counts[i];
  mean = sum_over_lanes(mean);
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    gradient[i] += per_slot * shares[i] * (counts[i] - mean) * slope_of_log_score(scoring.score, logits[i], logs[i]);
  }
}

template <int kCount>
__global__ void __launch_bounds__(32 * kGradientWarps)
    logit_gradient_kernel(const __grid_constant__ LogitGradient problem) {
  __shared__ __align__(16) float rows[kGradientWarps][32 * kCount];
  const Scoring& scoring = problem.scoring;
  const int token = blockIdx.x * kGradientWarps + threadIdx.x / 32, lane = lane_index(), experts = scoring.experts;
  float* const row = rows[threadIdx.x / 32];
  wait_for_previous_kernel();
  plan_for_one_expert(problem.plan);
  if (token >= scoring.tokens) return;

  const int64_t first_logit = int64_t(token) * experts;
  const int expert = lane < scoring.top_k ? scoring.chosen[int64_t(token) * scoring.top_k + lane] : -1;
  const float d_weight =
      lane < scoring.top_k ? problem.d_weights[int64_t(token) * scoring.choices + lane] * scoring.scale : 0.0f;
  float logits[kCount], gradient[kCount], of_choice = 0.0f;
  load_logits(scoring, token, logits);
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    gradient[i] = problem.d_logits && 32 * i + lane < experts ? problem.d_logits[first_logit + 32 * i + lane] : 0.0f;
  }
  if (__any_sync(kWholeWarp, expert >= 0)) {
    const bool balances = problem.d_loss && scoring.balance_loss != 0, has_z = problem.d_loss && scoring.z_loss != 0;
    const bool weights_share_all = scoring.score == Score::kSoftmax && !scoring.renormalize;
    const bool needs_softmax = has_z || weights_share_all || (balances && scoring.score == Score::kSoftmax);
    const Softmax softmax = needs_softmax ? Softmax(logits) : Softmax();
    const float logit = expert < 0 ? -INFINITY : scoring.logits[first_logit + expert];
    const float weight = weight_of_choice(scoring, logit, softmax), mean = sum_over_lanes(weight * d_weight);
    of_choice = weight * (scoring.renormalize ? d_weight - mean : d_weight) *
                slope_of_log_score(scoring.score, logit, log_score(scoring.score, logit));

    const float tokens = problem.d_loss ? scoring.counts[2 * experts] : 1,
                per_token = problem.d_loss ? *problem.d_loss / tokens : 0;
    const float by_softmax =
        (has_z ? 2 * scoring.z_loss * per_token * softmax.log_sum() : 0) - (weights_share_all ? mean : 0);
    if (has_z || weights_share_all) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) gradient[i] += by_softmax * softmax(logits[i]);
    }
    if (balances) {
      add_balance(scoring, logits, softmax, per_token * scoring.balance_loss * experts / (tokens * scoring.top_k),
                  gradient);
    }
  }

#pragma unroll
  for (int i = 0; i < kCount; ++i) row[32 * i + lane] = 32 * i + lane < experts ? gradient[i] : 0.0f;
  __syncwarp();
  if (expert >= 0) row[expert] += of_choice;
  __syncwarp();
  if (problem.wide_out) {
    for (int i = lane; i < experts; i += 32) problem.wide_out[first_logit + i] = row[i];
    return;
  }
  for (int i = lane * kVector; i < experts; i += 32 * kVector) {
    const Floats values = load_floats(row + i);
    store_vector(problem.narrow_out + int64_t(token) * round_up(experts, kVector) + i,
                 problem.is_bfloat16 ? pack<Bfloat16>(values) : pack<Float16>(values));
  }
}

void run(Launcher& launcher, const LogitGradient& problem) {
  const Grid grid{std::max(1, ceil_div(problem.scoring.tokens, kGradientWarps)), 32 * kGradientWarps};
  with_experts_per_lane(problem.scoring.experts, [&](auto count) {
    launcher.launch<logit_gradient_kernel<decltype(count)::value>>("the logits' gradient", grid, problem);
  });
}

}  // namespace moecore
