// A block multiplies one tile of an expert's rows by one tile of its quantised matrix, for every format and GPU.
#pragma once

#include "packed/mainloop.cuh"
#include "sm80/row_gemm.cuh"

namespace moecore::packed {

// Leaves the product of a tile of at most kRows rows in shared memory. A short tile has no room for an adapter.
template <Role kRole, class T, class S, int kRows, class Engine>
__device__ __forceinline__ void multiply(unsigned char* shared, const RowGemm& problem, const sm80::EarlyTile& early,
                                         sm80::TilePlace place) {
  static_assert(4 * kRows * S::kResultStride <= S::kSharedBytes);
  const uint32_t ring = shared_address(shared);
  const int expert = early.expert, column = 32 * S::across() + lane_index() / 4;
  Engine engine;
  float shortfalls[4];
  formats::with_format<T, S::kTransposed, !S::kTransposed && kRows <= 32, S::kCopiers>(
      problem.packing, [&](auto format) MOECORE_INLINE {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int row = min(problem.b_column<S::kN>(place.across, column + 8 * i), problem.b_width() - 1);
          shortfalls[i] = format.shortfall(problem.packing, expert, row);
        }
        accumulate<kRole, S, kRows>(
            engine, format, ring, problem, problem.b.parts[0], problem.k, expert, place.across, [&] {
              early.wait();
              const RowTile tile = problem.plan.tiles[place.down];
              if (S::kTransposed) sm80::RowEpilogue<T, S>{problem, tile, place.across}.prefetch();
              return sm80::rows_operand<S, kRows>(problem.a, problem.a_stride, problem.k, tile, problem.tokens());
            });
      });
#pragma unroll
  for (int i = 0; i < kRows; ++i) engine.sums[i % 2][i / 2] *= shortfalls[i % 2 * 2 + i / 4 % 2];
  if constexpr (kRows > sm80::kShortTileRows) {
    if (const Adapter& adapter = problem.adapter; adapter.rank > 0) {
      accumulate<kRole, S, kRows>(engine, formats::Plain{}, ring, problem, adapter.b, adapter.rank, expert,
                                  place.across, [&] {
                                    return sm80::rows_operand<S, kRows>(adapter.rows, adapter.rank, adapter.rank,
                                                                        problem.plan.tiles[place.down], nullptr);
                                  });
    }
  }

  float* corner = reinterpret_cast<float*>(shared) + sm80::Result<S>::place(lane_index() % 4 * 2, column);
#pragma unroll
  for (int deep = 0; deep < S::kK / 64; ++deep) {
    if (kRole & kMultiplies && S::deep() == deep) {
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        const int strip = i % 2, sum = i / 2;
        float& place = corner[(sum / 4 * 8 + sum % 2) * S::kResultStride + 16 * strip + sum / 2 % 2 * 8];
        place = deep ? place + engine.sums[strip][sum] : engine.sums[strip][sum];
      }
    }
    sync_block();
  }
}

// A tile has at most kRows rows, and costs less with kFewRows.
template <class T, class S, template <class, int> class Engine, int kFewRows, int kRows, int kBlocksAtOnce>
__global__ void __launch_bounds__(S::Block::kThreads, kBlocksAtOnce)
    packed_gemm_kernel(const __grid_constant__ RowGemm problem) {
  extern __shared__ __align__(1024) unsigned char ring[];
  const int tiles_across = ceil_div(problem.b_width(), S::kN);
  const sm80::TilePlace place = sm80::place_in_bands(blockIdx.x, problem.plan.max_tiles, tiles_across);
  const sm80::EarlyTile early(problem, place.down);
  if (early.expert < 0) return early.wait();
  const auto take_role = [&](auto role) MOECORE_INLINE {
    if (kFewRows < kRows && early.rows <= kFewRows) {
      multiply<decltype(role)::value, T, S, kFewRows, Engine<T, kFewRows>>(ring, problem, early, place);
    } else {
      multiply<decltype(role)::value, T, S, kRows, Engine<T, kRows>>(ring, problem, early, place);
    }
  };
  if constexpr (!S::kCopiers) {
    take_role(std::integral_constant<Role, kDoesBoth>{});
  } else if (threadIdx.x < S::kThreads) {  // The copiers lend their registers for the length of the product.
    asm volatile("setmaxnreg.dec.sync.aligned.u32 48;");
    take_role(std::integral_constant<Role, kCopies>{});
    asm volatile("setmaxnreg.inc.sync.aligned.u32 128;");
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 208;");
    take_role(std::integral_constant<Role, kMultiplies>{});
    asm volatile("setmaxnreg.dec.sync.aligned.u32 128;");
    early.wait();
  }
  const sm80::Result<typename S::Block> result{reinterpret_cast<const float*>(ring)};
  const sm80::RowEpilogue<T, typename S::Block> epilogue{problem, problem.plan.tiles[place.down], place.across, result};
  epilogue.template run_in_pass<S::kTransposed>();
}

template <class S, template <class, int> class Engine, int kFewRows, int kRows, int kBlocksAtOnce>
int launch(Launcher& launcher, const RowGemm& problem) {
  const Grid grid{int64_t(problem.plan.max_tiles) * ceil_div(problem.b_width(), S::kN), S::Block::kThreads,
                  S::kSharedBytes};
  launcher.with_element_type([&](auto type) {
    launcher.launch<packed_gemm_kernel<decltype(type), S, Engine, kFewRows, kRows, kBlocksAtOnce>>(
        "a product with quantised weights", grid, problem);
  });
  return S::kN;
}

}  // namespace moecore::packed
