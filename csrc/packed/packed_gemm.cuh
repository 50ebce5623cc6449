// A block multiplies one tile of an expert's rows by one tile of its quantised matrix, for every format.
#pragma once

#include "packed/mainloop.cuh"
#include "sm80/row_gemm.cuh"

namespace moecore::packed {

// Leaves the product of a tile of at most kRows rows in shared memory. A short tile has no room for an adapter.
template <class T, class S, int kRows>
__device__ __forceinline__ void multiply(unsigned char* shared, const RowGemm& problem, const sm80::EarlyTile& early,
                                         sm80::TilePlace place) {
  static_assert(4 * kRows * S::kResultStride <= S::kSharedBytes);
  const uint32_t ring = shared_address(shared);
  const int expert = early.expert, column = 32 * S::across() + lane_index() / 4;
  Sums<kRows> sums = {};
  float shortfalls[4];
  formats::with_format<T, S::kTransposed, !S::kTransposed && kRows <= 32, false>(
      problem.packing, [&](auto choice) MOECORE_INLINE {
        const auto format = choice.make(problem.packing);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int row = min(problem.b_column<S::kN>(place.across, column + 8 * i), problem.b_width() - 1);
          shortfalls[i] = format.shortfall(problem.packing, expert, row);
        }
        accumulate<T, S, kRows>(sums, format, ring, problem, problem.b.parts[0], problem.k, expert, place.across, [&] {
          early.wait();
          const RowTile tile = problem.plan.tiles[place.down];
          if (S::kTransposed) sm80::RowEpilogue<T, S>{problem, tile, place.across}.prefetch();
          return sm80::rows_operand<S, kRows>(problem.a, problem.a_stride, problem.k, tile, problem.tokens());
        });
      });
#pragma unroll
  for (int i = 0; i < kRows; ++i) sums[i % 2][i / 2] *= shortfalls[i % 2 * 2 + i / 4 % 2];
  if constexpr (kRows > sm80::kShortTileRows) {
    if (const Adapter& adapter = problem.adapter; adapter.rank > 0) {
      accumulate<T, S, kRows>(sums, formats::Plain{}, ring, problem, adapter.b, adapter.rank, expert, place.across,
                              [&] {
                                return sm80::rows_operand<S, kRows>(adapter.rows, adapter.rank, adapter.rank,
                                                                    problem.plan.tiles[place.down], nullptr);
                              });
    }
  }

  float* corner = reinterpret_cast<float*>(shared) + sm80::Result<S>::place(lane_index() % 4 * 2, column);
#pragma unroll
  for (int deep = 0; deep < S::kK / 64; ++deep) {
    if (S::deep() == deep) {
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        const int strip = i % 2, sum = i / 2;
        float& place = corner[(sum / 4 * 8 + sum % 2) * S::kResultStride + 16 * strip + sum / 2 % 2 * 8];
        place = deep ? place + sums[strip][sum] : sums[strip][sum];
      }
    }
    __syncthreads();
  }
}

// A tile has at most kRows rows, and costs less with kFewRows.
template <class T, class S, int kFewRows, int kRows, int kBlocksAtOnce>
__global__ void __launch_bounds__(S::kThreads, kBlocksAtOnce)
    packed_gemm_kernel(const __grid_constant__ RowGemm problem) {
  extern __shared__ __align__(1024) unsigned char ring[];
  const int tiles_across = ceil_div(problem.b_width(), S::kN);
  const sm80::TilePlace place = sm80::place_in_bands(blockIdx.x, problem.plan.max_tiles, tiles_across);
  const sm80::EarlyTile early(problem, place.down);
  if (early.expert < 0) return early.wait();
  if (kFewRows < kRows && early.rows <= kFewRows) {
    multiply<T, S, kFewRows>(ring, problem, early, place);
  } else {
    multiply<T, S, kRows>(ring, problem, early, place);
  }
  const sm80::Result<S> result{reinterpret_cast<const float*>(ring)};
  const sm80::RowEpilogue<T, S> epilogue{problem, problem.plan.tiles[place.down], place.across, result};
  epilogue.template run_in_pass<S::kTransposed>();
}

template <class S, int kFewRows, int kRows, int kBlocksAtOnce>
int launch(Launcher& launcher, const RowGemm& problem) {
  const Grid grid{int64_t(problem.plan.max_tiles) * ceil_div(problem.b_width(), S::kN), S::kThreads, S::kSharedBytes};
  launcher.with_element_type([&](auto type) {
    launcher.launch<packed_gemm_kernel<decltype(type), S, kFewRows, kRows, kBlocksAtOnce>>(
        "a product with quantised weights", grid, problem);
  });
  return S::kN;
}

}  // namespace moecore::packed
