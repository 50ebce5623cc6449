// A thread's share of the copies of an operand, a step at a time. What lies past the summed columns reads as zero.
//
// Beside busy tensor cores every instruction counts. So a copy's source is one multiply-add, from a place that is
// counted in vectors, of which 32 bits reach 64 GiB.
#pragma once

#include "sm80/mainloop.cuh"

namespace moecore::sm80 {

__device__ inline const Element* at_place(const Element* base, uint32_t place) {
  return reinterpret_cast<const Element*>(reinterpret_cast<const uint4*>(base) + place);
}

template <bool kStreams>
__device__ inline void request_vector(uint32_t tile, uint32_t offset, const Element* source, bool valid) {
  kStreams ? stream_async(tile, offset, source, valid) : copy_async(tile + offset, source, valid);
}

// Rows that lie anywhere and run along k. A step of more than 64 columns is stored as panels of 64.
template <class S, int kRows, bool kStreams = false>
class KMajorOperand {
  using Copy = TileCopy<S::kThreads, kRows, S::kK>;
  static constexpr int kLineVectors = Copy::kVectors < 8 ? Copy::kVectors : 8;

 public:
  // The tile has `rows` rows, of which row i is row_at(i) of `data`.
  template <class RowAt>
  __device__ KMajorOperand(const Element* data, int64_t stride, int k, int rows, RowAt row_at)
      : data_(data + Copy::column()),
        rows_(rows - Copy::row(0)),
        columns_(k - Copy::column()),
        offset_(opaque(Copy::column() / 64 * 128 * kRows +
                       swizzled<kLineVectors>(Copy::row(0), Copy::column() / kVector % 8))) {
#pragma unroll
    for (int pass = 0; pass < Copy::kPasses; ++pass) {
      places_[pass] = opaque(uint32_t(row_at(min(Copy::row(pass), rows - 1))) * uint32_t(stride / kVector));
    }
  }

  __device__ __forceinline__ void request(uint32_t tile, int step, Part part = {}) const {
    const int rows = step * S::kK < columns_ ? rows_ : 0;
    const Element* first = opaque(data_ + step * S::kK);
#pragma unroll
    for (int pass = 0; pass < Copy::kPasses; ++pass) {
      if (!part.has(pass)) continue;
      request_vector<kStreams>(tile, Copy::template after<kLineVectors>(offset_, pass), at_place(first, places_[pass]),
                               pass * Copy::kRowsPerPass < rows);
    }
  }

 private:
  const Element* data_;
  int rows_, columns_;
  uint32_t offset_, places_[Copy::kPasses];
};

// A tile's rows: each slot's own or, with `tokens`, its token's.
template <class S, int kRows>
__device__ inline KMajorOperand<S, kRows> rows_operand(const Element* data, int64_t stride, int k, const RowTile& tile,
                                                       const Row* tokens) {
  return {data + (tokens ? 0 : tile.first_row * stride), stride, k, tile.rows,
          [&](int row) { return tokens ? tokens[tile.first_row + row].token : row; }};
}

// A matrix whose rows are the summed columns.
template <class S, bool kStreams, int kWidth = S::kN>
class NMajorOperand {
 public:
  using Copy = TileCopy<S::kThreads, S::kK, kWidth>;

  // `top` is this thread's column of the first row. With no rows, that column does not exist.
  __device__ NMajorOperand(const Element* top, int64_t stride, int rows)
      : top_(top + Copy::row(0) * stride),
        stride_(uint32_t(stride / kVector)),
        offset_(opaque(Copy::offset(0))),
        rows_(rows - Copy::row(0)) {}

  __device__ __forceinline__ void request(uint32_t tile, int step, Part part = {}) const {
#pragma unroll
    for (int pass = 0; pass < Copy::kPasses; ++pass) {
      const int row = step * S::kK + pass * Copy::kRowsPerPass;
      if (!part.has(pass)) continue;
      request_vector<kStreams>(tile, Copy::after(offset_, pass), at_place(top_, row * stride_), row < rows_);
    }
  }

 private:
  const Element* top_;
  uint32_t stride_, offset_;
  int rows_;
};

}  // namespace moecore::sm80
