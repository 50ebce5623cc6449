// The loop that decodes quantised weights and multiplies them with mma.sync.
//
// The weights are the tensor cores' left operand, so that a tile may have as few as eight rows. They are decoded in
// registers, and never stored.
#pragma once

#include "packed/stage.cuh"

namespace moecore::packed {

// A warp's left operands for half of a step: [16 columns of the output][16 summed columns].
using Fragments = uint32_t[2][2][4];

// Of each strip of 16 output columns, a lane's sums[4b + 2l + c] is for column 8l + lane / 4 of row
// 8b + 2 * (lane % 4) + c.
template <int kRows>
using Sums = float[2][kRows / 2];

// `rows` is this lane's place in the first eight rows.
template <class T, int kRows>
__device__ __forceinline__ void add_products(Sums<kRows>& sums, const Fragments& weights, uint32_t rows) {
#pragma unroll
  for (int block = 0; block < kRows / 8; ++block) {
    uint32_t eight[4];
    sm80::load_matrices<false>(eight, rows + block * 1024);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      sm80::mma<T>(sums[i % 2] + 4 * block, weights[i % 2][i / 2], eight[i / 2 * 2], eight[i / 2 * 2 + 1]);
    }
  }
}

// Adds k summed columns to the sums. make_rows() comes after the first weights have been asked for.
template <class T, class S, int kRows, class F, class MakeRows>
__device__ __forceinline__ void accumulate(Sums<kRows>& sums, const F& format, uint32_t ring, const RowGemm& problem,
                                           const Weights& b, int k, int expert, int column_tile, MakeRows make_rows) {
  using Layout = Stage<S, F, kRows>;
  constexpr int kAhead = Layout::kCount - 1;
  static_assert(kAhead >= 1);
  const int steps = ceil_div(k, S::kK);
  const auto after = [](uint32_t stage) { return stage == kAhead * Layout::kBytes ? 0 : stage + Layout::kBytes; };

  const WeightCopies<S, F, Layout> weights(problem, b, k, expert, column_tile);
#pragma unroll 1
  for (int step = 0; step < min(steps, kAhead); ++step) weights.request(ring + step * Layout::kBytes, step);
  const auto rows = make_rows();
#pragma unroll 1
  for (int step = 0; step < kAhead; ++step) {
    if (step < steps) rows.request(ring + step * Layout::kBytes, step);
    commit_copies();
  }

  const Layout layout(problem.packing);
  const uint32_t rows_offset = opaque(swizzled<8>(lane_index() % 8, lane_index() / 8));
  uint32_t reading = 0, writing = kAhead * Layout::kBytes;
#pragma unroll 1
  for (int step = 0; step < steps; ++step, reading = after(reading), writing = after(writing)) {
    wait_for_copies<kAhead - 1>();
    __syncthreads();
    uint32_t codes[2][4][Layout::kRunVectors];
    typename Layout::Words words[2][4][2];
    const auto read = [&](int half) {
      layout.read_codes(ring + reading, half, codes[half]);
      if (S::kTransposed || half == 0) layout.read_words(ring + reading, half, words[half]);
    };
    constexpr bool kReadsAhead = kRows <= 32;  // where there are registers for it
    if (kReadsAhead) read(0), read(1);
    Sums<kRows> of_step = {};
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
      add_products<T, kRows>(F::kScalesSums ? of_step : sums, fragments,
                             ring + reading + S::deep() * Layout::kPanelBytes + (rows_offset ^ 64 * half));
      if (half > 0) continue;
      if (step + kAhead < steps)
        weights.request(ring + writing, step + kAhead), rows.request(ring + writing, step + kAhead);
      commit_copies();
    }
#pragma unroll
    for (int i = 0; i < kRows && F::kScalesSums; ++i) {
      sums[i % 2][i / 2] += of_step[i % 2][i / 2] * __uint_as_float(words[0][i % 2 * 2 + i / 4 % 2][0].low);
    }
  }
  __syncthreads();
}

}  // namespace moecore::packed
