// Chooses each token's experts and weighs them. Where they are wanted, the blocks also sum what the losses need.
#include <algorithm>

#include "routing/scores.cuh"

namespace moecore {

template <int kCount>
constexpr int kSelectWarps = kCount <= 8    ? 32
                             : kCount <= 16 ? 16
                                            : 8;  // by their registers

// Groups rank by the sum of their two best merits. Those outside the best get minus infinity.
template <int kCount>
__device__ inline void keep_best_groups(const Selection& problem, uint32_t* own_keys, uint32_t (&keys)[kCount]) {
  const int experts = problem.scoring.experts, groups = problem.groups, size = experts / groups;
  const int sharers = 1 << (31 - __clz(32 / groups)), group = lane_index() / sharers;
#pragma unroll
  for (int i = 0; i < kCount; ++i) own_keys[33 * i + lane_index()] = keys[i];
  __syncwarp();
  uint32_t first = 0, second = 0;
  for (int i = lane_index() % sharers; i < size && group < groups; i += sharers) {
    const int expert = group * size + i;
    const uint32_t key = own_keys[expert + expert / 32];
    second = max(second, min(first, key)), first = max(first, key);
  }
  __syncwarp();
  for (int distance = 1; distance < sharers; distance *= 2) {
    const uint32_t best = __shfl_xor_sync(kWholeWarp, first, distance),
                   next = __shfl_xor_sync(kWholeWarp, second, distance);
    second = max(max(second, next), min(first, best)), first = max(first, best);
  }
  const uint32_t merit = key_of(value_of(first) + (size > 1 ? value_of(second) : 0.0f));
  int better = 0;
  for (int other = 0; other < groups; ++other) {
    const uint32_t theirs = __shfl_sync(kWholeWarp, merit, other * sharers);
    better += theirs > merit || (theirs == merit && other < group);
  }
  const unsigned kept = __ballot_sync(kWholeWarp, better < problem.top_groups);
  const float per_expert = 1.0f / size;
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const int expert = 32 * i + lane_index();
    if (expert < experts && !(kept >> int((expert + 0.5f) * per_expert) * sharers & 1)) keys[i] = key_of(-INFINITY);
  }
}

// Lane k gets the expert with the k-th largest key. Of equals, the lowest comes first.
template <int kCount>
__device__ inline int take_best(uint32_t (&keys)[kCount], int top_k) {
  int chosen = -1;
  for (int k = 0; k < top_k; ++k) {
    uint32_t best = keys[0];
    int place = 0;
#pragma unroll
    for (int i = 1; i < kCount; ++i) {
      if (keys[i] > best) best = keys[i], place = 32 * i;
    }
    const bool leads = best == __reduce_max_sync(kWholeWarp, best);
    const int expert = __reduce_min_sync(kWholeWarp, leads ? place + lane_index() : INT_MAX);
    if (lane_index() == k) chosen = expert;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (expert - lane_index() == 32 * i) keys[i] = 0;
    }
  }
  return chosen;
}

template <int kCount>
__global__ void __launch_bounds__(32 * kSelectWarps<kCount>) select_kernel(const __grid_constant__ Selection problem) {
  __shared__ uint32_t of_warps[kSelectWarps<kCount>][33 * kCount + 1];
  __shared__ int counts[32 * kCount + 1];  // and then the tokens
  const Scoring& scoring = problem.scoring;
  const int experts = scoring.experts, warp = threadIdx.x / 32, warps = blockDim.x / 32, lane = lane_index();
  const bool sums_probabilities = problem.loss && scoring.balance_loss != 0,
             sums_z = problem.loss && scoring.z_loss != 0;
  const bool ranks_scores = problem.bias || problem.groups, is_softmax = scoring.score == Score::kSoftmax;
  const bool keeps_scores = problem.capacity.drops_by_score;
  for (int i = threadIdx.x; i <= experts; i += blockDim.x) counts[i] = 0;
  __syncthreads();
  wait_for_previous_kernel();

  float probabilities[kCount] = {}, z = 0.0f;
  for (int token = blockIdx.x * warps + warp; token < scoring.tokens; token += gridDim.x * warps) {
    const bool is_real = !problem.mask || problem.mask[token];
    float logits[kCount], biases[kCount];
    load_logits(scoring, token, logits);
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      biases[i] = problem.bias && 32 * i + lane < experts ? problem.bias[32 * i + lane] : 0.0f;
    const bool needs_softmax =
        sums_z || (is_softmax && (ranks_scores || sums_probabilities || !scoring.renormalize || keeps_scores));
    const Softmax softmax = needs_softmax ? Softmax(logits) : Softmax();

    uint32_t keys[kCount];
    const auto rank_by = [&](auto merit) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) keys[i] = 32 * i + lane < experts ? key_of(merit(i)) : 0;
    };
    if (!ranks_scores) {
      rank_by([&](int i) { return logits[i]; });
    } else if (scoring.score == Score::kSigmoid) {
      rank_by([&](int i) { return sigmoid(logits[i]) + biases[i]; });
    } else {
      rank_by([&](int i) {
        return __fadd_rn(is_softmax ? softmax(logits[i]) : expf(log_score(scoring.score, logits[i])), biases[i]);
      });
    }
    if (problem.groups) keep_best_groups(problem, of_warps[warp], keys);
    const int expert = take_best(keys, scoring.top_k);
    const float logit = expert < 0 ? -INFINITY : scoring.logits[int64_t(token) * experts + expert];
    const float weight = weight_of_choice(scoring, logit, softmax) * scoring.scale;

    if (lane < scoring.top_k) scoring.chosen[int64_t(token) * scoring.top_k + lane] = is_real ? expert : -1;
    if (lane < scoring.choices) {
      const int64_t slot = int64_t(token) * scoring.choices + lane;
      problem.ids[slot] = !is_real ? -1 : expert < 0 ? experts + lane - scoring.top_k : expert;
      problem.weights[slot] = expert < 0 ? 1.0f : weight;
      if (keeps_scores) problem.scores[slot] = score_of(scoring.score, logit, softmax);
    }
    if (!scoring.counts || !is_real) continue;
    if (lane <= scoring.top_k) atomicAdd(counts + (expert < 0 ? experts : expert), 1);
    if (sums_z) z += softmax.log_sum() * softmax.log_sum();
    if (sums_probabilities) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) logits[i] = log_score(scoring.score, logits[i]);
      const Softmax shares = is_softmax ? softmax : Softmax(logits);
#pragma unroll
      for (int i = 0; i < kCount; ++i) probabilities[i] += shares(logits[i]);
    }
  }
  if (!scoring.counts) return;

#pragma unroll
  for (int i = 0; i < kCount; ++i) of_warps[warp][32 * i + lane] = __float_as_uint(probabilities[i]);
  __syncwarp();
  if (lane == 0) of_warps[warp][experts] = __float_as_uint(z);
  __syncthreads();
  uint32_t* out = problem.block_sums + blockIdx.x * sums_of_block(experts);
  for (int i = threadIdx.x; i <= experts; i += blockDim.x) {
    float sum = 0.0f;
    for (int other = 0; other < warps; ++other) sum += __uint_as_float(of_warps[other][i]);
    reinterpret_cast<uint2*>(out)[i] = {uint32_t(counts[i]), __float_as_uint(sum)};
  }
}

struct Totals {
  Selection selection;
  int blocks;
};

constexpr int kTotalThreads = 1024;

// One block adds up the blocks' sums, and works out the loss. Where there are threads to spare, several share an
// expert.
__global__ void __launch_bounds__(kTotalThreads) totals_kernel(const __grid_constant__ Totals problem) {
  __shared__ int counts[kTotalThreads + 1];
  __shared__ float sums[kTotalThreads + 1], of_warps[32];
  const Selection& selection = problem.selection;
  const Scoring& scoring = selection.scoring;
  const int experts = scoring.experts, columns = experts + 1, sharers = max(1, kTotalThreads / columns);
  wait_for_previous_kernel();
  for (int i = threadIdx.x; i < sharers * columns; i += kTotalThreads) {
    int count = 0;
    float sum = 0.0f;
#pragma unroll 16
    for (int block = i / columns; block < problem.blocks; block += sharers) {
      const uint2 part = reinterpret_cast<const uint2*>(selection.block_sums)[block * columns + i % columns];
      count += part.x, sum += __uint_as_float(part.y);
    }
    counts[i] = count, sums[i] = sum;
  }
  __syncthreads();
  if (threadIdx.x < columns && sharers > 1) {
    for (int i = 1; i < sharers; ++i) {
      counts[threadIdx.x] += counts[i * columns + threadIdx.x], sums[threadIdx.x] += sums[i * columns + threadIdx.x];
    }
  }
  __syncthreads();

  const int expert = threadIdx.x, tokens = counts[experts];
  if (expert < experts) {
    const Capacity& capacity = selection.capacity;
    const int64_t slots = int64_t(tokens) * scoring.top_k, divisor = capacity.denominator * experts;
    const int64_t room = capacity.numerator ? (capacity.numerator * slots + divisor - 1) / divisor : slots;
    scoring.counts[expert] = counts[expert];
    scoring.counts[experts + expert] = min(int64_t(counts[expert]), room);
  }
  const float term = sum_over_lanes(expert < experts ? counts[expert] * sums[expert] : 0.0f);
  if (lane_index() == 0) of_warps[threadIdx.x / 32] = term;
  __syncthreads();
  const float balance = sum_over_lanes(of_warps[lane_index()]), divisor = max(tokens, 1);
  if (threadIdx.x > 0) return;
  scoring.counts[2 * experts] = tokens;
  if (selection.loss) {
    *selection.loss =
        (scoring.balance_loss * experts * balance / (divisor * scoring.top_k) + scoring.z_loss * sums[experts]) /
        divisor;
  }
}

void run(Launcher& launcher, const Selection& problem) {
  const Scoring& scoring = problem.scoring;
  with_experts_per_lane(scoring.experts, [&](auto count) {
    constexpr int kCount = decltype(count)::value;
    const int warps = std::clamp(ceil_div(scoring.tokens, kMaxRouterBlocks), 1, kSelectWarps<kCount>);
    const int blocks = std::clamp(ceil_div(scoring.tokens, warps), 1, kMaxRouterBlocks);
    launcher.launch<select_kernel<kCount>>("choosing experts", {blocks, 32 * warps}, problem);
    if (scoring.counts)
      launcher.launch<totals_kernel>("the router's totals", {1, kTotalThreads}, Totals{problem, blocks});
  });
  if (problem.capacity.numerator) drop_slots(launcher, problem);
}

}  // namespace moecore
