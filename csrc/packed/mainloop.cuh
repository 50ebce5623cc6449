// The loop that decodes quantised weights and multiplies them.
//
// The weights are the tensor cores' left operand, which alone may come from registers, so they are decoded there and
// never stored. An Engine<T, kRows> multiplies them by the rows in shared memory, with mma.sync or with wgmma.
#pragma once

#include "packed/stage.cuh"

// For lambdas that hold the sums: behind a call those would live in memory.
#define MOECORE_INLINE __attribute__((always_inline))

namespace moecore::packed {

// A warp's left operands for half of a step: [16 columns of the output][16 summed columns].
using Fragments = uint32_t[2][2][4];

// Of each strip of 16 output columns, a lane's sums[4b + 2l + c] is for column 8l + lane / 4 of row
// 8b + 2 * (lane % 4) + c. That is how wgmma holds them too.
template <class T, int kRows>
struct MmaEngine {
  static constexpr int kStagesInUse = 1;
  float sums[2][kRows / 2] = {};
  const uint32_t offset = opaque(swizzled<8>(lane_index() % 8, lane_index() / 8));

  // Before and after a run of products: no sum is still being worked on.
  __device__ void settle() {}

  __device__ __forceinline__ void multiply(float (&sums)[2][kRows / 2], const Fragments& weights, uint32_t panel,
                                           int half) {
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
  const auto after = [](uint32_t stage) {
    return stage == (Layout::kCount - 1) * Layout::kBytes ? 0 : stage + Layout::kBytes;
  };

  // The loop is written once, with the copies as its argument, so that a warp that only multiplies holds none of them.
  const auto run_steps = [&](auto request) MOECORE_INLINE {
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
        float of_step[2][kRows / 2] = {};
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          if (!kReadsAhead) read(half);
          uint32_t squares[4][4];  // of 8 by 8: [the weights' rows][their columns]
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            format.decode(codes[half][i], words[S::kTransposed ? half : 0][i], layout.place(column_tile, step, half),
                          squares[i]);
          }
          Fragments fragments;
#pragma unroll
          for (int i = 0; i < 16; ++i) {
            const int strip = i / 8, slice = i / 4 % 2, own = 2 * strip + i % 2, summed = 2 * slice + i / 2 % 2;
            fragments[strip][slice][i % 4] = S::kTransposed ? squares[summed][own] : squares[own][summed];
          }
          engine.multiply(F::kScalesSums ? of_step : engine.sums, fragments,
                          ring + reading + S::deep() * Layout::kPanelBytes, half);
          if (half == 0) request(ring + writing, step + kAhead);
        }
#pragma unroll
        for (int i = 0; i < kRows && F::kScalesSums; ++i) {
          engine.sums[i % 2][i / 2] += of_step[i % 2][i / 2] * __uint_as_float(words[0][i % 2 * 2 + i / 4 % 2][0].low);
        }
      }
    }
    if (kRole & kMultiplies) engine.settle();
    sync_block();
  };
  if constexpr (kRole == kMultiplies) {
    run_steps([](uint32_t, int) {});
  } else {
    const WeightCopies<S, F, Layout> weights(problem, b, k, expert, column_tile);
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

}  // namespace moecore::packed
