// What becomes of a warpgroup's finished sums. They pass through shared memory a part at a time, after which each
// thread has one vector's columns in several rows.
//
// The warpgroup multiplies nothing meanwhile, and has only one warp on each scheduler. So a part's rows are worked on
// together, with no branch between them.
#pragma once

#include "common/activation.cuh"
#include "common/shared_exponent.cuh"
#include "sm90/packed/block.cuh"

namespace moecore::sm90::packed {

template <class T, class S>
class TileWriter {
 public:
  __device__ TileWriter(const RowGemm& problem, const Tile& tile, int column_tile, const void* staging)
      : problem_(problem),
        tile_(tile),
        column_tile_(column_tile),
        thread_(opaque(threadIdx.x) % 128),
        staging_(shared_address(staging)) {}

  template <bool kBackward>
  __device__ __forceinline__ void run(const Sums<S>& sums) const {
    using Kind = ActivationKind;
    const Activation& activation = problem_.activation;
    if (problem_.epilogue == Epilogue::kStore) return store(sums);
    if constexpr (kBackward) {
      if (activation.kind() == Kind::kSwiglu) return activate_vjp(sums, activation.of_kind<Kind::kSwiglu>());
      activate_vjp(sums, activation);
    } else {
      if (activation.kind() == Kind::kSwiglu) return activate<true>(sums, activation.of_kind<Kind::kSwiglu>(), false);
      activation.gated ? activate<true>(sums, activation, true) : activate<false>(sums, activation, false);
    }
  }

 private:
  // The halves of a vector trade places in every other line, so that eight lanes' first halves cover all the banks.
  __device__ uint32_t float_place(int row, int column) const {
    return staging_ + row * kStagedRowBytes + 4 * (column ^ (column >> 3 & 4));
  }

  // The part from row kTop.
  template <int kTop>
  __device__ __forceinline__ void stage(const Sums<S>& sums) const {
    const uint32_t corner = float_place(thread_ % 4 * 2, thread_ / 32 * 32 + thread_ % 32 / 4);
#pragma unroll
    for (int i = 0; i < kStagedRows; ++i) {
      if (kTop + i >= S::kMostRows) continue;
      const int strip = i % 2, sum = i / 2;
      const int offset = (sum / 4 * 8 + sum % 2) * kStagedRowBytes + 4 * (16 * strip + sum / 2 % 2 * 8);
      asm volatile("st.shared.f32 [%0], %1;" ::"r"(corner + offset), "f"(sums[strip][kTop / 2 + sum]) : "memory");
    }
  }

  // Registers have no index, so this finds `top` among the constants. It leaves out the first part.
  template <int kTop = kStagedRows>
  __device__ __forceinline__ void stage_later_part(const Sums<S>& sums, int top) const {
    if constexpr (kTop < S::kMostRows)
      top == kTop ? stage<kTop>(sums) : stage_later_part<kTop + kStagedRows>(sums, top);
  }

  __device__ Floats staged(int row, int column, int rows_below) const {
    Floats values;
#pragma unroll
    for (int i = 0; i < kVector; i += 4) {
      const uint4 half = read_shared(float_place(row, column + i) + rows_below * kStagedRowBytes);
      memcpy(values.value + i, &half, sizeof half);
    }
    return values;
  }

  // Calls body(top, vectors) for each part. Vector i is in the row `row + i / kInRow * kRowsApart` of the part, at
  // columns[i % kInRow].
  template <int kInRow, class Body>
  __device__ __forceinline__ void in_parts(const Sums<S>& sums, int row, const int (&columns)[kInRow],
                                           Body body) const {
    constexpr int kRowsApart = 8 * kInRow;
    stage<0>(sums);
#pragma unroll 1
    for (int top = 0; top < tile_.rows; top += kStagedRows) {
      sync_warpgroup();
      Floats vectors[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) vectors[i] = staged(row, columns[i % kInRow], i / kInRow * kRowsApart);
      sync_warpgroup();
      stage_later_part(sums, top + kStagedRows);
      body(top, vectors);
    }
  }

  // Quantised products always share exponents.
  __device__ __forceinline__ void store(const Sums<S>& sums) const {
    const int row = thread_ / 16, in_tile = thread_ % 16 * kVector, column = column_tile_ * kGroupColumns + in_tile;
    const int rows = column < problem_.n ? tile_.rows - row : 0;
    Element* out = problem_.out + int64_t(tile_.first_row + row) * problem_.n + column;
    in_parts(sums, row, {in_tile}, [&](int top, const Floats(&vectors)[4]) MOECORE_INLINE {
#pragma unroll
      for (int i = 0; i < 4; ++i, out += 8 * problem_.n) {
        store_vector_if(top + 8 * i < rows, out, pack_with_shared_exponent(vectors[i]));
      }
    });
  }

  template <bool kGated>
  __device__ __forceinline__ void activate(const Sums<S>& sums, const Activation& activation, bool may_clamp) const {
    constexpr int kInRow = kGated ? 2 : 1, kOutputs = kGroupColumns / kInRow, kVectors = kOutputs / kVector;
    constexpr int kRowsApart = 8 * kInRow;
    const int row = thread_ / kVectors, in_tile = thread_ % kVectors * kVector;
    const int column = column_tile_ * kOutputs + in_tile, rows = column < problem_.n ? tile_.rows - row : 0;
    const GateAndUpColumns in_part(activation, in_tile, kOutputs), in_z(activation, column, problem_.n);
    Element* out = problem_.out + int64_t(tile_.first_row + row) * problem_.n + column;
    Element* z = problem_.z + int64_t(tile_.first_row + row) * kInRow * problem_.n + in_z.first;
    const auto finish = [&](int top, const Floats(&vectors)[4]) MOECORE_INLINE {
      if (problem_.z) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          store_vector_if(top + i / kInRow * kRowsApart < rows, z + i % kInRow * (in_z.second - in_z.first),
                          pack<T>(vectors[i], z_shares_exponents<T>(problem_)));
          if (i % kInRow == kInRow - 1) z += kRowsApart * kInRow * problem_.n;
        }
      }
#pragma unroll
      for (int i = 0; i < 4; i += kInRow, out += kRowsApart * problem_.n) {
        const Floats values = kGated ? activate_gated<T>(activation, vectors[i], vectors[i | 1], may_clamp)
                                     : activate_ungated<T>(activation, vectors[i]);
        store_vector_if(top + 8 * i < rows, out, pack<T>(values));
      }
    };
    if constexpr (kGated) {
      in_parts(sums, row, {in_part.first, in_part.second}, finish);
    } else {
      in_parts(sums, row, {in_tile}, finish);
    }
  }

  // z is asked for kAhead passes of eight rows early.
  __device__ __forceinline__ void activate_vjp(const Sums<S>& sums, const Activation& activation) const {
    constexpr int kAhead = 2;  // More are no faster, and bringing z into L2 first is slower.
    stage<0>(sums);
    const int row = thread_ / 16, in_tile = thread_ % 16 * kVector, column = column_tile_ * kGroupColumns + in_tile;
    const int first_row = tile_.first_row + row, rows = column < problem_.n ? tile_.rows - row : 0;
    const GateAndUpColumns in_z(activation, column, problem_.n);
    const int z_width = activation.inputs_for(problem_.n), to_second = in_z.second - in_z.first;
    const int64_t z_corner = int64_t(first_row) * z_width + in_z.first;
    const Element* next_z = problem_.z + z_corner;
    Element *dz = problem_.dz + z_corner, *out = problem_.out + int64_t(first_row) * problem_.n + column;
    float* dots = problem_.dots + int64_t(column_tile_) * problem_.plan.most_rows + first_row;
    const Row* own_rows = problem_.plan.rows + first_row;
    Preactivation z[kAhead] = {};
    float weights[kAhead] = {};
    const auto request = [&](int i, int below) MOECORE_INLINE {
      if (below < rows) z[i].first = load_last_time(next_z);
      if (below < rows && activation.gated) z[i].second = load_last_time(next_z + to_second);
      if (below < rows) weights[i] = own_rows[below].weight;
      next_z += 8 * z_width;
    };
#pragma unroll
    for (int i = 0; i < kAhead; ++i) request(i, 8 * i);
#pragma unroll 1
    for (int top = 0; top < tile_.rows; top += 8 * kAhead) {
      if (top % kStagedRows == 0) {
        if (top > 0) sync_warpgroup();
        stage_later_part(sums, top);
        sync_warpgroup();
      }
      float terms[kAhead];
#pragma unroll
      for (int i = 0; i < kAhead; ++i, dz += 8 * z_width, out += 8 * problem_.n) {
        const Floats gradient = staged(row, in_tile, top % kStagedRows + 8 * i);
        const ActivationVjp vjp =
            activation_vjp<T>(activation, weights[i], gradient, z[i], z_shares_exponents<T>(problem_));
        request(i, top + 8 * (i + kAhead));
        const bool exists = top + 8 * i < rows;
        store_vector_if(exists, dz, vjp.dz.first);
        store_vector_if(exists && activation.gated, dz + to_second, vjp.dz.second);
        store_vector_if(exists && problem_.out, out, vjp.weighted);
        terms[i] = exists ? vjp.dot : 0.0f;
      }
#pragma unroll
      for (int i = 0; i < kAhead; ++i) terms[i] = sum_over_lanes<16>(terms[i]);
#pragma unroll
      for (int i = 0; i < kAhead; ++i) {
        if (top + 8 * i < rows && in_tile == 0) dots[top + 8 * i] = terms[i];
      }
    }
    sync_warpgroup();
  }

  const RowGemm& problem_;
  const Tile& tile_;
  const int column_tile_, thread_;
  const uint32_t staging_;
};

}  // namespace moecore::sm90::packed
