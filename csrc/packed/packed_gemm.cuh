// A block multiplies one tile of an expert's rows by one tile of its quantised matrix, for every format and GPU.
//
// The weights are the tensor cores' left operand, which alone may come from registers, so they are decoded there and
// never stored. An Engine<T, kRows> multiplies them by the rows in shared memory, with mma.sync or with wgmma.
#pragma once

#include "packed/stage.cuh"
#include "sm80/row_gemm.cuh"

namespace moecore::packed {

// A warp's left operands for half of a step: [16 columns of the output][16 summed columns].
using Fragments = uint32_t[2][2][4];

// For each strip of 16 output columns, a lane has in sums[4b + 2l + c] column lane / 4 + 8l of row 8b + lane % 4 * 2 + c.
template <class T, int kRows>
struct MmaEngine {
  static constexpr int kStagesInUse = 1;
  float sums[2][kRows / 2] = {};
  const uint32_t offset = opaque(swizzled<8>(lane_index() % 8, lane_index() / 8));

  // Before and after a run of products: no sum is still being worked on.
  __device__ void settle() {}

  __device__ __forceinline__ void multiply(const Fragments& weights, uint32_t panel, int half) {
#pragma unroll
    for (int block = 0; block < kRows / 8; ++block) {
      uint32_t rows[4];
      sm80::load_matrices<false>(rows, panel + (offset ^ 64 * half) + block * 1024);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        sm80::mma<T>(sums[i % 2] + 4 * block, weights[i % 2][i / 2], rows[i / 2 * 2], rows[i / 2 * 2 + 1]);
      }
    }
  }
};

// Adds k summed columns to the engine's sums. make_rows() comes after the first weights have been asked for.
template <class S, class F, int kRows, class Engine, class MakeRows>
__device__ __forceinline__ void accumulate(Engine& engine, uint32_t ring, const RowGemm& problem, const Weights& b, int k,
                                           int expert, int column_tile, MakeRows make_rows) {
  using Layout = Stage<S, F, kRows>;
  constexpr int kAhead = Layout::kCount - Engine::kStagesInUse;
  static_assert(kAhead >= 1);
  const int steps = ceil_div(k, S::kK);
  const WeightCopies<S, F, kRows> weights(problem, b, k, expert, column_tile);
#pragma unroll 1
  for (int step = 0; step < min(steps, kAhead); ++step) weights.request(ring + step * Layout::kBytes, step);
  const auto rows = make_rows();
  const Layout layout;
#pragma unroll 1
  for (int step = 0; step < kAhead; ++step) {
    if (step < steps) rows.request(ring + step * Layout::kBytes, step);
    commit_copies();
  }

  engine.settle();
  uint32_t reading = ring, writing = ring + kAhead * Layout::kBytes;
  const auto advance = [&](uint32_t& stage) {
    stage = stage == ring + (Layout::kCount - 1) * Layout::kBytes ? ring : stage + Layout::kBytes;
  };
#pragma unroll 1
  for (int step = 0; step < steps; ++step, advance(reading), advance(writing)) {
    wait_for_copies<kAhead - 1>();
    __syncthreads();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      uint32_t squares[4][4];
      layout.decode(reading, half, weights.corner(step), problem.packing, squares);
      Fragments fragments;
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const int strip = i / 8, slice = i / 4 % 2, own = 2 * strip + i % 2, summed = 2 * slice + i / 2 % 2;
        fragments[strip][slice][i % 4] = S::kTransposed ? squares[summed][own] : squares[own][summed];
      }
      engine.multiply(fragments, reading + S::deep() * Layout::kPanelBytes, half);
      if (half == 0 && step + kAhead < steps) weights.request(writing, step + kAhead);
      if (half == 1 && step + kAhead < steps) rows.request(writing, step + kAhead);
    }
    commit_copies();
  }
  engine.settle();
  __syncthreads();
}

// Leaves the product of a tile of at most kRows rows in shared memory.
template <class T, class S, int kRows, class Engine>
__device__ __forceinline__ void multiply(unsigned char* shared, const RowGemm& problem, const sm80::EarlyTile& early,
                                         sm80::TilePlace place) {
  static_assert(4 * kRows * S::kResultStride <= S::kSharedBytes);
  const uint32_t ring = shared_address(shared);
  Engine engine;
  float shortfall;
  formats::with_format<T>(problem.packing, [&](auto format) {
    using F = decltype(format);
    shortfall = F::kShortfall;
    accumulate<S, F, kRows>(engine, ring, problem, problem.b.parts[0], problem.k, early.expert, place.across, [&] {
      early.wait();
      return sm80::rows_operand<S, kRows>(problem.a, problem.a_stride, problem.k, problem.plan.tiles[place.down],
                                 problem.tokens());
    });
  });
  const RowTile tile = problem.plan.tiles[place.down];
  if (S::kTransposed) sm80::RowEpilogue<T, S>{problem, tile, place.across}.prefetch();
#pragma unroll
  for (int i = 0; i < kRows; ++i) engine.sums[i % 2][i / 2] *= shortfall;
  if (const Adapter& adapter = problem.adapter; adapter.rank > 0) {
    accumulate<S, formats::Plain<T>, kRows>(engine, ring, problem, adapter.b, adapter.rank, early.expert, place.across, [&] {
      return sm80::rows_operand<S, kRows>(adapter.rows, adapter.rank, adapter.rank, tile, nullptr);
    });
  }

  float* corner = reinterpret_cast<float*>(shared) + lane_index() % 4 * 2 * S::kResultStride + 32 * S::across() + lane_index() / 4;
#pragma unroll
  for (int deep = 0; deep < S::kK / 64; ++deep) {
    if (S::deep() == deep) {
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        const int strip = i % 2, sum = i / 2;
        float& place = corner[(sum / 4 * 8 + sum % 2) * S::kResultStride + 16 * strip + sum / 2 % 2 * 8];
        place = deep ? place + engine.sums[strip][sum] : engine.sums[strip][sum];
      }
    }
    __syncthreads();
  }
}

// A tile has at most kRows rows, and costs less with kFewRows.
template <class T, class S, template <class, int> class Engine, int kFewRows, int kRows, int kBlocksAtOnce>
__global__ void __launch_bounds__(S::kThreads, kBlocksAtOnce) packed_gemm_kernel(const __grid_constant__ RowGemm problem) {
  extern __shared__ __align__(1024) unsigned char ring[];
  const int tiles_across = ceil_div(problem.b_width(), S::kN);
  const sm80::TilePlace place = sm80::place_in_bands(blockIdx.x, problem.plan.max_tiles, tiles_across);
  const sm80::EarlyTile early(problem, place.down);
  if (early.expert < 0) return early.wait();
  if (kFewRows < kRows && early.rows <= kFewRows) {
    multiply<T, S, kFewRows, Engine<T, kFewRows>>(ring, problem, early, place);
  } else {
    multiply<T, S, kRows, Engine<T, kRows>>(ring, problem, early, place);
  }
  const sm80::Result<S> result{reinterpret_cast<const float*>(ring)};
  const sm80::RowEpilogue<T, S> epilogue{problem, problem.plan.tiles[place.down], place.across, result};
  if (problem.epilogue == Epilogue::kStore) {
    epilogue.store_product();
  } else if constexpr (S::kTransposed) {
    epilogue.activate_vjp();
  } else {
    epilogue.activate();
  }
}

template <class S, template <class, int> class Engine, int kFewRows, int kRows, int kBlocksAtOnce>
int launch(Launcher& launcher, const RowGemm& problem) {
  const Grid grid{int64_t(problem.plan.max_tiles) * ceil_div(problem.b_width(), S::kN), S::kThreads, S::kSharedBytes};
  launcher.with_element_type([&](auto type) {
    launcher.launch<packed_gemm_kernel<decltype(type), S, Engine, kFewRows, kRows, kBlocksAtOnce>>(
        "a product with quantised weights", grid, problem);
  });
  return S::kN;
}

}  // namespace moecore::packed
