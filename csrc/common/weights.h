// The experts' matrices as a product takes them: plain or quantised, with shared experts and an adapter.
#pragma once

#include <climits>

#include "common/plan.h"

namespace moecore {

// Each expert's matrix as the right operand of a product: n output columns by k summed ones.
struct Weights {
  const Element* data;
  int64_t expert_stride, stride;
  bool k_major;
};

// The routed experts' and then the shared experts', which lie elsewhere.
template <class Part>
struct ByExpert {
  Part parts[2];
  int first_shared = INT_MAX;

  __host__ __device__ bool is_shared(int expert) const { return expert >= first_shared; }
  __host__ __device__ int index_of(int expert) const { return is_shared(expert) ? expert - first_shared : expert; }
  __host__ __device__ const Part& of(int expert) const { return parts[is_shared(expert)]; }
  int count(int part, int experts) const {
    return part ? experts - first_shared : is_shared(experts) ? first_shared : experts;
  }
};

// After kPlain, in the order of FORMATS in moecore/weights/quantized.py.
enum class Format : int { kPlain, kFp8, kMxfp4, kNvfp4, kInt4, kNf4 };

// What the scales were given as. Those of FP8 and NF4 are held as float32 all the same.
enum class ScaleType : int { kOther, kBfloat16, kFloat16 };

// Scales or zero points. One word holds those of a row for 64 columns at least.
struct Plane {
  static constexpr int kWhole = 30;  // as a shift: the whole side of the matrix
  const uint32_t* words;
  int64_t expert_stride;
  int stride, row_shift, column_shift, word_shift;

  // Copies of one word to many places take a turn each, so such rows share its place in shared memory too.
  __device__ bool is_shared_by_eight_rows() const { return row_shift >= 3; }

  __device__ int index(int row, int column) const { return (column >> word_shift) * stride + (row >> row_shift); }

  __device__ const uint32_t* at(int expert, int row, int column) const {
    return words + expert * expert_stride + index(row, column);
  }
};

// How quantised weights are decoded. Their rows are whole, and padded to 32 columns.
struct Packing {
  Format format;
  ScaleType scale_type;
  Plane scales, extra;

  __device__ const Plane& plane(int index) const { return index ? extra : scales; }
};

// Further columns for a product to sum over: sorted rows of `rank` columns, times b, which lies as the weights do.
struct Adapter {
  const Element* rows;
  int rank;
  Weights b;
};

}  // namespace moecore
