// What the passes ask of the router's kernels. moecore/routing/ does the same in torch, and defines the results.
#pragma once

#include "common/problem.h"

namespace moecore {

constexpr int kMaxRouterBlocks = 128;

// Each expert's count and sum of probabilities, and then the count of tokens and the sum for the z loss.
__host__ __device__ constexpr int sums_of_block(int experts) { return 2 * experts + 2; }

enum class Score : int { kSoftmax, kSigmoid, kSqrtSoftplus };

// logits = x weight^T + bias, in float32.
struct Logits {
  int tokens, experts, hidden;
  const Element* x;
  int64_t x_stride;
  const Element *weight, *bias;
  float* out;
};

// What the router's two passes have in common.
struct Scoring {
  int tokens, experts, top_k;
  int choices;  // top_k and then the shared experts
  Score score;
  bool renormalize;
  float scale, balance_loss, z_loss;
  float* logits;
  int* chosen;      // [tokens, top_k], the best first; -1 for padding
  int64_t* counts;  // each expert's chosen slots, each one's served slots, and the tokens; may be null
};

struct Capacity {
  int64_t numerator, denominator;  // of the factor; zero for no limit
  bool drops_by_score;
};

// From the logits to each slot's expert and weight, with the counts and the loss where they are asked for.
struct Selection {
  Scoring scoring;
  int groups, top_groups;
  const float* bias;
  const uint8_t* mask;
  Capacity capacity;  // needs the counts
  int* ids;           // [tokens, choices]
  float* weights;
  float* scores;  // like the weights, before they are normalised: where slots are dropped by score
  uint32_t* block_sums;
  float* loss;  // needs the counts
};

// The logits' gradient, from those of the routing weights, of the loss, and of the logits themselves.
struct LogitGradient {
  Scoring scoring;
  const float *d_weights, *d_loss, *d_logits;
  float* wide_out;      // [tokens, experts]. Where it is null:
  Element* narrow_out;  // with the experts rounded up to a multiple of 8
  bool is_bfloat16;
  Plan plan;  // is filled in, for one expert that has every token
};

void run(Launcher& launcher, const Logits& problem);
void run(Launcher& launcher, const Selection& problem);
void run(Launcher& launcher, const LogitGradient& problem);

// Empties the slots past each expert's capacity, once the counts are known.
void drop_slots(Launcher& launcher, const Selection& problem);

}  // namespace moecore
