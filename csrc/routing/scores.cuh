// A token's scores, with a warp for each token: lane l holds the experts l, l + 32 and so on.
#pragma once

#include <cmath>

#include "common/vector.cuh"
#include "routing/router.h"

namespace moecore {

// Calls body with a constant: the experts for each lane.
template <class Body>
void with_experts_per_lane(int experts, Body body) {
  if (experts <= 64) return body(std::integral_constant<int, 2>{});
  if (experts <= 128) return body(std::integral_constant<int, 4>{});
  if (experts <= 256) return body(std::integral_constant<int, 8>{});
  if (experts <= 512) return body(std::integral_constant<int, 16>{});
  body(std::integral_constant<int, 32>{});
}

// Orders as torch's sort does, with NaN above all. No value has the key zero.
__device__ inline uint32_t key_of(float value) {
  const uint32_t bits = __float_as_uint(value + 0.0f);
  return value != value ? ~0u : bits >> 31 ? ~bits : bits | 1u << 31;
}

__device__ inline float value_of(uint32_t key) { return __uint_as_float(key >> 31 ? key ^ 1u << 31 : ~key); }

__device__ inline float max_over_lanes(float value) { return value_of(__reduce_max_sync(kWholeWarp, key_of(value))); }

__device__ inline float sigmoid(float logit) { return 1.0f / (1.0f + expf(-logit)); }

// Up to a constant for each token. Not inlined, since the kernels unroll their loops over experts.
static __device__ __noinline__ float log_score_apart(Score score, float logit) {
  const float log_sigmoid_part = log1pf(expf(-fabsf(logit)));
  if (score == Score::kSigmoid) return fminf(logit, 0.0f) - log_sigmoid_part;
  return 0.5f * (logit < -20.0f ? logit : logf(fmaxf(logit, 0.0f) + log_sigmoid_part));
}

__device__ inline float log_score(Score score, float logit) {
  return score == Score::kSoftmax ? logit : log_score_apart(score, logit);
}

__device__ inline float slope_of_log_score(Score score, float logit, float its_log_score) {
  if (score == Score::kSoftmax) return 1.0f;
  const float sigmoid_of = __frcp_rn(1.0f + __expf(score == Score::kSigmoid ? logit : -logit));
  return score == Score::kSigmoid ? sigmoid_of : logit < -20.0f ? 0.5f : 0.5f * sigmoid_of * __expf(-2 * its_log_score);
}

// The softmax of values that the warp holds between its lanes.
struct Softmax {
  float largest, sum;

  template <int kCount>
  __device__ explicit Softmax(const float (&values)[kCount]) : largest(values[0]), sum(0.0f) {
#pragma unroll
    for (int i = 1; i < kCount; ++i) largest = fmaxf(largest, values[i]);
    largest = max_over_lanes(largest);
#pragma unroll
    for (int i = 0; i < kCount; ++i) sum += expf(values[i] - largest);
    sum = sum_over_lanes(sum);
  }

  __device__ Softmax() : largest(0.0f), sum(1.0f) {}
  __device__ float operator()(float value) const { return expf(value - largest) * (1.0f / sum); }
  __device__ float log_sum() const { return largest + logf(sum); }
};

__device__ inline float score_of(Score score, float logit, const Softmax& softmax) {
  return score == Score::kSoftmax   ? softmax(logit)
         : score == Score::kSigmoid ? sigmoid(logit)
                                    : expf(log_score(score, logit));
}

// Past the last expert it is minus infinity, whose every score is zero.
template <int kCount>
__device__ inline void load_logits(const Scoring& scoring, int token, float (&logits)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const int expert = 32 * i + lane_index();
    logits[i] = expert < scoring.experts ? scoring.logits[int64_t(token) * scoring.experts + expert] : -INFINITY;
  }
}

// Of the chosen expert that this lane holds, before the router's scale. The other lanes give minus infinity.
__device__ inline float weight_of_choice(const Scoring& scoring, float logit, const Softmax& softmax) {
  if (!scoring.renormalize) return score_of(scoring.score, logit, softmax);
  const float own[] = {log_score(scoring.score, logit)};
  return Softmax(own)(own[0]);
}

}  // namespace moecore
