// A product with quantised weights and many rows: a few experts at a time are decoded into scratch memory, and
// multiplied as plain weights. Each batch's product leaves some multiprocessors to the decoding of the next.
#pragma once

#include <algorithm>

#include "common/problem.h"

namespace moecore {

class Dequantizer {
 public:
  // Of the scratch's two halves, for a matrix of rows by columns. Zero where decoding in the product's loop is better.
  static int64_t half_elements(Format format, int experts, int most_rows, int rows, int columns) {
    constexpr int64_t kMostElements = 128 << 20;
    const int fewest_rows = format == Format::kNf4 ? 416 : 832;  // that format is the slowest to decode
    const int64_t matrix = matrix_elements(rows, columns);
    if (format == Format::kPlain || most_rows < int64_t(fewest_rows) * experts) return 0;
    return std::min<int64_t>(experts, kMostElements / matrix) * matrix;
  }

  Dequantizer(Launcher& launcher, Element* scratch, int64_t half_elements)
      : launcher_(launcher), scratch_(scratch), half_elements_(half_elements) {}

  int multiply(const RowGemm& problem, int (*plain)(Launcher&, const RowGemm&)) {
    const int rows = problem.k_major() ? problem.b_width() : problem.k;
    const int columns = problem.k_major() ? problem.k : problem.n, experts = problem.plan.experts;
    const int64_t matrix = matrix_elements(rows, columns);
    // Nothing hides the first batch's decoding, so the batches start small.
    const int most = int(half_elements_ / matrix);
    int tile_columns = 0;
    for (int first = 0, count = std::clamp(ceil_div(most, 4), 1, experts), next; count > 0;
         first += count, count = next) {
      next = std::min({2 * count, most, experts - first - count});
      Element* half = scratch_ + batches_++ % 2 * half_elements_;
      run(launcher_,
          Dequantize{problem.packing, problem.b.parts[0], first, count, rows, columns, half, problem.work_counter});
      RowGemm batch = problem;
      batch.packing = {};
      batch.b = {{Weights{half, matrix, matrix / rows, problem.k_major()}}};
      batch.plan.offsets += first, batch.plan.experts = count;
      if (batch.bias) batch.bias += int64_t(first) * problem.b_width();
      batch.adapter.b.data += first * batch.adapter.b.expert_stride;
      // A multiprocessor decodes a weight in the time that it multiplies it by so many rows.
      constexpr double kRowsPerDecoding = 100;
      const double decoding = kRowsPerDecoding * next, product = double(problem.plan.most_rows) / experts * count;
      batch.spared_share = float(decoding / (decoding + product));
      tile_columns = plain(launcher_, batch);
    }
    return tile_columns;
  }

 private:
  static int64_t matrix_elements(int rows, int columns) { return int64_t(rows) * round_up(columns, 32); }

  Launcher& launcher_;
  Element* const scratch_;
  const int64_t half_elements_;
  int batches_ = 0;
};

}  // namespace moecore
