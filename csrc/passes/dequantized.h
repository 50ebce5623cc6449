// A product with quantised weights and many rows: the experts are decoded into scratch memory, and multiplied as plain
// weights. A few multiprocessors decode, while the others multiply the experts that are ready.
#pragma once

#include <algorithm>

#include "passes/families.h"

namespace moecore {

struct DequantizedScratch {
  int* counts;  // for both of a pass's products: each expert's progress, and each batch's work counter
  int64_t count_size;
  Element* matrices;
};

class Dequantizer {
 public:
  // Of the scratch, for matrices of rows by columns. Zero where decoding in the product's loop is better.
  static int64_t scratch_elements(Format format, int experts, int most_rows, int rows, int columns) {
    constexpr int64_t kMostElements = 255 << 20;
    // From about so many rows for each expert, it pays to decode only once.
    const int64_t break_even_rows = format == Format::kNf4 ? 800 : 1500;
    const int64_t matrix = matrix_elements(rows, columns);
    if (matrix > kMostElements) return 0;
    const int batch = ceil_div(experts, ceil_div(experts, int(kMostElements / matrix)));
    // Nothing runs beside the decoding of a batch's first expert.
    const int64_t fewest_rows = break_even_rows * (batch + 1) / batch;
    return most_rows < fewest_rows * experts ? 0 : batch * matrix;
  }

  // With one scale for a matrix, FP8 has only eight mantissas to round, and all may round badly. The forward product's
  // own loop rounds none.
  static bool suits(const RowGemm& problem) {
    const Plane& scales = problem.packing.scales;
    return !(problem.packing.format == Format::kFp8 && problem.k_major() && scales.column_shift == Plane::kWhole &&
             scales.row_shift > 0);
  }

  Dequantizer(Launcher& launcher, const Family& family, DequantizedScratch scratch)
      : launcher_(launcher), family_(family), scratch_(scratch) {
    if (scratch.count_size) launcher.clear(scratch.counts, scratch.count_size * sizeof(int));
  }

  int multiply(const RowGemm& problem, int64_t scratch_elements) {
    const int rows = problem.k_major() ? problem.b_width() : problem.k;
    const int columns = problem.k_major() ? problem.k : problem.n, experts = problem.plan.experts;
    const int64_t matrix = matrix_elements(rows, columns);
    int tile_columns = 0;
    for (int first = 0, most = int(scratch_elements / matrix); first < experts; first += most) {
      RowGemm batch = problem;
      batch.plan.offsets += first, batch.plan.experts = std::min(most, experts - first);
      batch.decoded =
          family_.dequantize(launcher_, {problem.packing, problem.b.parts[0], first, batch.plan.experts, rows, columns,
                                         batch.plan.offsets, scratch_.matrices, scratch_.counts});
      batch.packing = {};
      batch.b = {{Weights{scratch_.matrices, matrix, matrix / rows, problem.k_major()}}};
      batch.work_counter = scratch_.counts + batch.plan.experts * Progress::kStride;
      scratch_.counts = batch.work_counter + Progress::kStride;
      if (batch.bias) batch.bias += int64_t(first) * problem.b_width();
      batch.adapter.b.data += first * batch.adapter.b.expert_stride;
      tile_columns = family_.plain(launcher_, batch);
    }
    return tile_columns;
  }

 private:
  static int64_t matrix_elements(int rows, int columns) { return int64_t(rows) * round_up(columns, 32); }

  Launcher& launcher_;
  const Family& family_;
  DequantizedScratch scratch_;
};

}  // namespace moecore
