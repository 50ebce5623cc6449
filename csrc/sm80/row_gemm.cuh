// A block multiplies one tile of an expert's rows by one tile of its matrix.
#pragma once

#include "sm80/operands.cuh"
#include "sm80/row_epilogues.cuh"

namespace moecore::sm80 {

template <class S, bool kKMajor, bool kStreams>
__device__ inline auto weights_operand(const RowGemm& problem, const Weights& b, int k, int index, int column_tile) {
  const Element* matrix = b.data + index * b.expert_stride;
  if constexpr (kKMajor) {
    // A column past the edge repeats the last one. What it makes is never stored.
    return KMajorOperand<S, S::kN, kStreams>(matrix, b.stride, k, S::kN, [&](int column) {
      return min(problem.b_column<S::kN>(column_tile, column), problem.b_width() - 1);
    });
  } else {
    using Operand = NMajorOperand<S, kStreams>;
    const int column = problem.b_column<S::kN>(column_tile, Operand::Copy::column());
    return Operand(matrix + column, b.stride, column < problem.b_width() ? k : 0);
  }
}

// The weights do not depend on the kernel before, so where a tile's expert is known they stream while that one runs.
struct EarlyTile {
  bool is_early;
  int expert, rows;  // -1 past the last tile; at least the tile's

  __device__ EarlyTile(const RowGemm& problem, int tile) : is_early(problem.plan_is_settled || problem.few_ids.data) {
    if (!is_early) wait_for_previous_kernel();
    if (!problem.few_ids.data) {
      expert = problem.plan.tiles[tile].expert, rows = problem.plan.tiles[tile].rows;
      return;
    }
    // The tiles come in the experts' order.
    const int own = problem.few_ids.of_slot(lane_index()), tile_rows = problem.plan.tile_rows;
    expert = -1, rows = 0;
    for (int i = 0; i <= tile && expert < INT_MAX; ++i) {
      if ((rows -= tile_rows) > 0) continue;
      expert = __reduce_min_sync(kWholeWarp, own > expert ? own : INT_MAX);
      rows = __popc(__ballot_sync(kWholeWarp, own == expert));
    }
    if (expert == INT_MAX) expert = -1;
  }

  __device__ void wait() const {
    if (is_early) wait_for_previous_kernel();
  }
};

// kIsThin leaves out all but storing the product.
template <class T, class S, bool kBKMajor, bool kStreamsB, bool kIsThin>
__global__ void __launch_bounds__(S::kThreads, S::kBlocksAtOnce)
    row_gemm_kernel(const __grid_constant__ RowGemm problem) {
  extern __shared__ __align__(128) unsigned char shared[];
  const TilePlace place = place_in_bands(blockIdx.x, problem.plan.max_tiles, ceil_div(problem.b_width(), S::kN));
  const uint32_t ring = shared_address(shared);

  const EarlyTile early(problem, place.down);
  const int expert = early.expert;
  int steps = expert < 0 ? 0 : ceil_div(problem.k, S::kK);
  auto b = weights_operand<S, kBKMajor, kStreamsB>(problem, problem.b.of(expert), problem.k, problem.b.index_of(expert),
                                                   place.across);
#pragma unroll 1
  for (int step = 0; step < min(steps, S::kStages - 1); ++step) {
    b.request(ring + step * S::kStageBytes + S::kABytes, step);
  }
  early.wait();
  if (expert < 0) return;

  const RowTile tile = problem.plan.tiles[place.down];
  auto a = rows_operand<S, S::kM>(problem.a, problem.a_stride, problem.k, tile, problem.tokens());
  Product<T, S> product(shared);
  product.request_first_steps(steps, [&](uint32_t stage, int step, Part) { a.request(stage, step); });
  if (!kIsThin) RowEpilogue<T, S>{problem, tile, place.across}.prefetch();
  // An adapter's columns go through the same loop, after the weights' own.
#pragma unroll 1
  for (int rank = kIsThin ? 0 : problem.adapter.rank;; rank = 0) {
    const auto request = [&](uint32_t stage, int step, Part part) {
      b.request(stage + S::kABytes, step, part);
      a.request(stage, step, part);
    };
    product.template accumulate<true, kBKMajor>(steps, request);
    if (rank == 0) break;
    a = rows_operand<S, S::kM>(problem.adapter.rows, rank, rank, problem.plan.tiles[place.down], nullptr);
    b = weights_operand<S, kBKMajor, kStreamsB>(problem, problem.adapter.b, rank, expert, place.across);
    steps = ceil_div(rank, S::kK);
    product.request_first_steps(steps, request);
  }
  product.finish([&](Result<S> result, int top) {
    const RowTile part{expert, tile.first_row + top, min(S::kResultRows, tile.rows - top)};
    const RowEpilogue<T, S> epilogue{problem, part, place.across, result};
    kIsThin ? epilogue.store_product() : epilogue.run();
  });
}

template <class S, bool kBKMajor, bool kStreamsB = false, bool kIsThin = false>
int launch_row_gemm(Launcher& launcher, const char* name, const RowGemm& problem) {
  const Grid grid{int64_t(problem.plan.max_tiles) * ceil_div(problem.b_width(), S::kN), S::kThreads, S::kSharedBytes};
  launcher.with_element_type([&](auto type) {
    launcher.launch<row_gemm_kernel<decltype(type), S, kBKMajor, kStreamsB, kIsThin>>(name, grid, problem);
  });
  return S::kN;
}

}  // namespace moecore::sm80
