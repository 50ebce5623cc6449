// What the passes ask of the kernels.
#pragma once

#include <cstdint>
#include <type_traits>

#include "common/launch.cuh"
#include "common/plan.h"
#include "common/weights.h"

namespace moecore {

enum class Function : int { kIdentity, kSilu, kGelu, kRelu, kRelu2 };

enum class ActivationKind { kSwiglu, kGated, kUngated };

struct Activation {
  Function function;
  bool gated, interleaved, clamped;
  float alpha, limit, up_offset;

  __host__ __device__ ActivationKind kind() const {
    if (function == Function::kSilu && has_halves() && !clamped && alpha == 1) return ActivationKind::kSwiglu;
    return gated ? ActivationKind::kGated : ActivationKind::kUngated;
  }

  // The same, with what its kind settles known to the compiler.
  template <ActivationKind kKind>
  __device__ Activation of_kind() const {
    if (kKind == ActivationKind::kSwiglu) return {Function::kSilu, true, false, false, 1.0f};
    if (kKind == ActivationKind::kUngated) return {function, false, false, false, alpha};
    return {function, true, interleaved, clamped, alpha, limit, up_offset};
  }

  __host__ __device__ bool has_halves() const { return gated && !interleaved; }
  __host__ __device__ int inputs_for(int outputs) const { return gated ? 2 * outputs : outputs; }

  // The column of z behind a tile's column. With gate and up in halves, a tile takes as much of each.
  template <int kTileColumns>
  __host__ __device__ int input_column(int column_tile, unsigned column, int outputs) const {
    constexpr int kHalf = kTileColumns / 2;
    if (has_halves()) return column_tile * kHalf + column % kHalf + column / kHalf * outputs;
    return column_tile * kTileColumns + column;
  }
};

// Calls body with the activation's kind as a constant, for kernels with no branches or registers for the other kinds.
template <class Body>
void with_kind(const Activation& activation, Body body) {
  using Kind = ActivationKind;
  if (activation.kind() == Kind::kSwiglu) return body(std::integral_constant<Kind, Kind::kSwiglu>{});
  if (activation.kind() == Kind::kGated) return body(std::integral_constant<Kind, Kind::kGated>{});
  body(std::integral_constant<Kind, Kind::kUngated>{});
}

enum class Epilogue : int {
  kStore,       // out = product + bias
  kActivate,    // z = product + bias, out = activation(z), from gathered rows
  kActivateVjp  // the product of gathered rows is the gradient of activation(z), before the routing weight
};

// An expert's matrix is ready when its count has reached `whole`.
struct Progress {
  static constexpr int kStride = 32;  // Each count has a line of the cache.
  const int* counts;
  int whole;
};

// Each expert's rows times its matrix.
struct RowGemm {
  Epilogue epilogue;
  Plan plan;
  int n, k;  // out is [rows, n]; z and dz are twice as wide when gated
  const Element* a;
  int64_t a_stride;
  bool gathers;  // a has a row for each token, not for each slot
  ByExpert<Weights> b;
  Packing packing;
  Adapter adapter;
  const Element* bias;
  Activation activation;
  Element *out, *z, *dz;    // kActivateVjp's out is the weighted activation
  float* dots;              // kActivateVjp: [column tiles, rows], parts of the routing weights' gradient
  int* work_counter;        // zero at the start
  bool plan_is_settled;     // the kernel before this one did not write the plan
  ExpertIds few_ids;        // where it did, and the slots are no more than a warp has lanes
  Progress decoded;         // for Hopper's plain product, where the kernel before it is still writing b
  bool z_shares_exponents;  // see common/shared_exponent.cuh; so do kActivateVjp's sums if they wait in 16 bits

  // kStore's options. Hopper's plain product has only the first three, and no other has the second.
  bool adds;                  // to what out holds
  int depth_parts = 1;        // the sum is cut into so many, and out has all the rows once for each
  bool out_shares_exponents;  // see common/shared_exponent.cuh
  float scale = 1.0f;
  Element* weighted_out;  // out times the routing weights

  __device__ const Row* tokens() const { return gathers ? plan.rows : nullptr; }
  __host__ __device__ bool k_major() const { return b.parts[0].k_major; }
  __host__ __device__ bool makes_gate_and_up() const { return epilogue == Epilogue::kActivate && activation.gated; }
  __host__ __device__ int z_width() const { return activation.inputs_for(n); }
  __host__ __device__ int b_width() const { return makes_gate_and_up() ? 2 * n : n; }

  template <int kTileColumns>
  __host__ __device__ int b_column(int column_tile, int column) const {
    if (makes_gate_and_up()) return activation.input_column<kTileColumns>(column_tile, column, n);
    return column_tile * kTileColumns + column;
  }
};

// Calls body with a constant: whether the product's weights are k-major.
template <class Body>
auto with_layout(const RowGemm& problem, Body body) {
  return problem.k_major() ? body(std::true_type{}) : body(std::false_type{});
}

// out = some experts' quantised matrices in 16 bits, with their rows padded to 32 columns.
struct Dequantize {
  Packing packing;
  Weights codes;
  int first_expert, experts, rows, columns;
  const int* offsets;  // of those experts' rows in the product, which tell how fast the decoding has to be
  Element* out;
  int* counts;  // of the progress: zero at the start
};

constexpr int kFp8Group = 128;

// Rows of FP8, in the order of packed weights' columns, padded with zeros to whole groups. Each group has a scale.
struct Fp8Rows {
  uint8_t* codes;
  float* scales;
  int groups;
};

// Both projections on FP8 weights, with their rows rounded to FP8 too.
struct Fp8Experts {
  RowGemm up, down;
  int tokens;
  Fp8Rows x, activations;

  // A scale must hold for a whole row of weights, or else for 64 of a tile's columns over a whole group.
  static bool takes(const RowGemm& problem) {
    const Plane& scales = problem.packing.scales;
    const bool is_aligned = !(problem.makes_gate_and_up() && problem.activation.has_halves()) || problem.n % 64 == 0;
    return problem.packing.format == Format::kFp8 &&
           (scales_whole_rows(problem) || (scales.row_shift >= 6 && scales.column_shift >= 7 && is_aligned));
  }

  __host__ __device__ static bool scales_whole_rows(const RowGemm& problem) {
    return (problem.k - 1) >> problem.packing.scales.column_shift == 0;
  }
};

// Rows that a gradient sums over: each slot's own, or its token's.
struct Summed {
  const Element* data;
  int64_t stride;
  int width;
  bool by_token;
};

// A matrix for each expert, whose lines are `stride` apart.
struct Gradient {
  void* data;
  int64_t expert_stride, stride;
  bool is_float32, adds;
};

using Gradients = ByExpert<Gradient>;

// out[expert] = left[its rows]^T right[its rows], stored either way round.
struct WeightGemm {
  Plan plan;
  Summed left, right;  // only the left may be by token
  Gradients out;
  bool transposed;
  int shares = 1;  // With more, each expert's rows are cut up, and out has a matrix for each share.
  int* work_counter;
};

struct Sort {
  Plan plan;
  ExpertIds ids;
  SlotValues weights;
  bool weights_are_float32, ranks_experts;
  int* block_counts;   // [kMaxSortBlocks, experts]
  int* work_counters;  // kWorkCounters of them, which the sort clears
};

// out[token] = the sum of its rows, weighted or not.
struct Combine {
  Plan plan;
  int tokens, top_k, width;
  const Element* rows;
  Element* out;
  bool weighted, rows_share_exponents;
  int depth_parts = 1;  // of the product that made the rows
};

// out[expert] = the sum of its rows; with by_token, of its tokens' rows times their routing weights.
struct BiasGradient {
  Plan plan;
  Summed source;
  Gradient out;
  int shares;
};

// With too few blocks to fill the GPU, each expert's rows are summed in several shares, and those added up after.
struct SumOfShares {
  int shares;
  float* sums;  // a dense matrix of `lines` by `length` for each share
  int experts, lines, length;
  Gradients out;

  // Where the kernel before this one writes.
  Gradients first_target() const {
    return shares > 1 ? Gradients{{Gradient{sums, int64_t(lines) * length, length, true}}} : out;
  }
};

// out[slot] = the sum of its dots, plus dy[token] . bias[expert].
struct RoutingGradient {
  Plan plan;
  int top_k, width, parts;
  const float* dots;
  const Element *dy, *bias;
  int64_t dy_stride;
  float* out;
};

constexpr int kMaxExperts = 4096;
constexpr int kMaxSortBlocks = 128;
constexpr int kWorkCounters = 8;
constexpr int kBiasColumns = 64, kBiasBlocksPerMultiprocessor = 4;

void run(Launcher& launcher, const Sort& problem);
void run(Launcher& launcher, const Combine& problem);
void run(Launcher& launcher, const BiasGradient& problem);
void run(Launcher& launcher, const RoutingGradient& problem);
void run(Launcher& launcher, const SumOfShares& problem);

// A weight gradient also runs the combine `beside`, which is unweighted and may have no tokens.
namespace sm80 {
constexpr int kTileRows = 128;
constexpr int kDecodeTileRows = 32, kDecodeTileColumns = 64, kShortTileRows = 8;
int run(Launcher& launcher, const RowGemm& problem);
int run_decode(Launcher& launcher, const RowGemm& problem);
int run_thin(Launcher& launcher, const RowGemm& problem);
int run_packed(Launcher& launcher, const RowGemm& problem);
int run_packed_decode(Launcher& launcher, const RowGemm& problem);
void run(Launcher& launcher, const WeightGemm& problem, const Combine& beside);
void run_thin(Launcher& launcher, const WeightGemm& problem);
}  // namespace sm80

namespace sm90 {
constexpr int kTileRows = 128, kTileColumns = 256;
int run(Launcher& launcher, const RowGemm& problem);
void run_activate(Launcher& launcher, const RowGemm& problem);
void run_activate_vjp(Launcher& launcher, const RowGemm& problem);
int run_packed(Launcher& launcher, const RowGemm& problem);
int run_packed_backward(Launcher& launcher, const RowGemm& problem);
int run_packed_decode(Launcher& launcher, const RowGemm& problem);
void run(Launcher& launcher, const WeightGemm& problem, const Combine& beside);
void run(Launcher& launcher, const Fp8Experts& problem);
Progress run(Launcher& launcher, const Dequantize& problem);
}  // namespace sm90

}  // namespace moecore
