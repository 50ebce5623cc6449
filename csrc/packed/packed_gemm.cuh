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

// What a thread does. Where warps have one role each, both kinds pass the same barriers.
enum Role { kCopies = 1, kMultiplies = 2, kDoesBoth = 3 };

__device__ inline void sync_block() { asm volatile("barrier.sync 0;" ::: "memory"); }

// Adds k summed columns to the engine's sums. make_rows() comes after the first weights have been asked for.
template <Role kRole, class S, int kRows, class Engine, class F, class MakeRows>
__device__ __forceinline__ void accumulate(Engine& engine, const F& format, uint32_t ring, const RowGemm& problem,
                                           const Weights& b, int k, int expert, int column_tile, MakeRows make_rows) {
  using Layout = Stage<S, F, kRows>;
  constexpr int kAhead = Layout::kCount - Engine::kStagesInUse;
  static_assert(kAhead >= 1);
  const int steps = ceil_div(k, S::kK);
  const auto after = [&](uint32_t stage) { return stage == (Layout::kCount - 1) * Layout::kBytes ? 0 : stage + Layout::kBytes; };

  // The loop is written once, with the copies as its argument, so that a warp that only multiplies holds none of them.
  const auto run_steps = [&](auto request) {
    const Layout layout(problem.packing);
    if (kRole & kMultiplies) engine.settle();
    uint32_t reading = 0, writing = kAhead * Layout::kBytes;
#pragma unroll 1
    for (int step = 0; step < steps; ++step, reading = after(reading), writing = after(writing)) {
      if (kRole & kCopies) wait_for_copies<kAhead - 1>();
      sync_block();
      if constexpr (kRole == kCopies) {
        request(ring + writing, step + kAhead);
      } else {
        uint32_t codes[2][4][Layout::kRunVectors];
        typename Layout::Words words[2][4][2];
        const auto read = [&](int half) {
          layout.read_codes(ring + reading, half, codes[half]);
          if (S::kTransposed || half == 0) layout.read_words(ring + reading, half, words[half]);
        };
        constexpr bool kReadsAhead = S::kCopiers || kRows <= 32;  // where there are registers for it
        if (kReadsAhead) read(0), read(1);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          if (!kReadsAhead) read(half);
          uint32_t squares[4][4];  // of 8 by 8: [the weights' rows][their columns]
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            format.decode(codes[half][i], words[S::kTransposed ? half : 0][i], layout.place(column_tile, step, half), squares[i]);
          }
          Fragments fragments;
#pragma unroll
          for (int i = 0; i < 16; ++i) {
            const int strip = i / 8, slice = i / 4 % 2, own = 2 * strip + i % 2, summed = 2 * slice + i / 2 % 2;
            fragments[strip][slice][i % 4] = S::kTransposed ? squares[summed][own] : squares[own][summed];
          }
          engine.multiply(fragments, ring + reading + S::deep() * Layout::kPanelBytes, half);
          if (half == 0) request(ring + writing, step + kAhead);
        }
      }
    }
    if (kRole & kMultiplies) engine.settle();
    sync_block();
  };
  if constexpr (kRole == kMultiplies) {
    run_steps([](uint32_t, int) {});
  } else {
    const WeightCopies<S, F, kRows> weights(problem, b, k, expert, column_tile);
#pragma unroll 1
    for (int step = 0; step < min(steps, kAhead); ++step) weights.request(ring + step * Layout::kBytes, step);
    const auto rows = make_rows();
#pragma unroll 1
    for (int step = 0; step < kAhead; ++step) {
      if (step < steps) rows.request(ring + step * Layout::kBytes, step);
      commit_copies();
    }
    run_steps([&](uint32_t stage, int step) {
      if (step < steps) weights.request(stage, step), rows.request(stage, step);
      commit_copies();
    });
  }
}

// Leaves the product of a tile of at most kRows rows in shared memory.
template <Role kRole, class T, class S, int kRows, class Engine>
__device__ __forceinline__ void multiply(unsigned char* shared, const RowGemm& problem, const sm80::EarlyTile& early,
                                         sm80::TilePlace place) {
  static_assert(4 * kRows * S::kResultStride <= S::kSharedBytes);
  const uint32_t ring = shared_address(shared);
  const int expert = early.expert, column = 32 * S::across() + lane_index() / 4;
  Engine engine;
  float shortfalls[4];
  formats::with_format<T, S::kTransposed>(problem.packing, [&](auto format) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int row = min(problem.b_column<S::kN>(place.across, column + 8 * i), problem.b_width() - 1);
      shortfalls[i] = format.shortfall(problem.packing, expert, row);
    }
    accumulate<kRole, S, kRows>(engine, format, ring, problem, problem.b.parts[0], problem.k, expert, place.across, [&] {
      early.wait();
      const RowTile tile = problem.plan.tiles[place.down];
      if (S::kTransposed) sm80::RowEpilogue<T, S>{problem, tile, place.across}.prefetch();
      return sm80::rows_operand<S, kRows>(problem.a, problem.a_stride, problem.k, tile, problem.tokens());
    });
  });
#pragma unroll
  for (int i = 0; i < kRows; ++i) engine.sums[i % 2][i / 2] *= shortfalls[i % 2 * 2 + i / 4 % 2];
  if (const Adapter& adapter = problem.adapter; adapter.rank > 0) {
    accumulate<kRole, S, kRows>(engine, formats::Plain{}, ring, problem, adapter.b, adapter.rank, expert, place.across, [&] {
      return sm80::rows_operand<S, kRows>(adapter.rows, adapter.rank, adapter.rank, problem.plan.tiles[place.down], nullptr);
    });
  }

  float* corner = reinterpret_cast<float*>(shared) + lane_index() % 4 * 2 * S::kResultStride + column;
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
  const auto take_role = [&](auto role) {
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
  const Grid grid{int64_t(problem.plan.max_tiles) * ceil_div(problem.b_width(), S::kN), S::Block::kThreads, S::kSharedBytes};
  launcher.with_element_type([&](auto type) {
    launcher.launch<packed_gemm_kernel<decltype(type), S, Engine, kFewRows, kRows, kBlocksAtOnce>>(
        "a product with quantised weights", grid, problem);
  });
  return S::kN;
}

}  // namespace moecore::packed
