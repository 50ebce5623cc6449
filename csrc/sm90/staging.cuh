// How a warp's 16 finished rows leave the tensor cores' layout: eight at a time, through shared memory, from
// which the copy engine stores them or each lane reads one vector of a row.
#pragma once

#include "common/shared_exponent.cuh"
#include "sm90/tma.cuh"
#include "sm90/wgmma.cuh"

namespace moecore::sm90 {

// Eight rows of 256 elements, as the lanes hold them.
struct Piece {
  static constexpr int kRows = 8, kHalfColumns = kTileColumns / 2;
  uint32_t blocks[Accumulators::kBlocks];

  template <class T>
  __device__ void pack_from(Accumulators& sums, int lower, bool shares_exponents) {
    if (shares_exponents) return pack_with_shared_exponents(sums, lower);
#pragma unroll
    for (int block = 0; block < Accumulators::kBlocks; ++block) blocks[block] = sums.packed<T>(block, lower);
  }

  // Four lanes hold each vector, so they agree on one exponent for several.
  __device__ void pack_with_shared_exponents(Accumulators& sums, int lower) {
    constexpr int kSharers = 4;
#pragma unroll
    for (int first = 0; first < Accumulators::kBlocks; first += kSharers) {
      float largest = 0.0f;
#pragma unroll
      for (int i = 0; i < 2 * kSharers; ++i) largest = larger_magnitude(largest, sums.at(first + i / 2, lower, i % 2));
#pragma unroll
      for (int distance = 1; distance < 4; distance *= 2)
        largest = larger_magnitude(largest, __shfl_xor_sync(kWholeWarp, largest, distance));
      const SharedExponent shared(largest);
#pragma unroll
      for (int block = first; block < first + kSharers; ++block)
        blocks[block] = shared.pack(lane_index() % 4, sums.at(block, lower, 0), sums.at(block, lower, 1));
    }
  }
};

// Matrices that pieces are stored to. A piece that holds an expert's last rows goes one row at a time.
struct Destination {
  CUtensorMap by_rows, by_pieces;

  Destination() = default;
  Destination(Launcher& launcher, Element* data, std::array<int64_t, 3> sizes, std::array<int64_t, 2> strides)
      : by_rows(make_map(launcher, data, sizes, strides, 1)),
        by_pieces(make_map(launcher, data, sizes, strides, Piece::kRows)) {}

  static Destination sorted_rows(Launcher& launcher, const Plan& plan, Element* data, int width, int64_t stride) {
    return {launcher, data, {width, plan.most_rows, 1}, {stride, stride}};
  }
};

// The outputs of an epilogue that makes ordinary stores.
struct StoredByLanes {
  template <class Problem>
  StoredByLanes(Launcher&, const Problem&) {}
};

// One piece, as four swizzled panels.
class Staging {
 public:
  __device__ Staging(Shared& shared, int warp) : start_(shared_address(shared.staging[warp])) {}

  __device__ void put(const Piece& piece) const {
    const uint32_t address = start_ + swizzled<8>(lane_index() % 8, lane_index() / 8);
    __syncwarp();
#pragma unroll
    for (int i = 0; i < Accumulators::kBlocks; i += 4) {
      asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                   :
                   : "r"((address ^ i % 8 * 16) + i / 8 * kStagedPanelBytes), "r"(piece.blocks[i]),
                     "r"(piece.blocks[i + 1]), "r"(piece.blocks[i + 2]), "r"(piece.blocks[i + 3])
                   : "memory");
    }
    __syncwarp();
  }

  // The same, where the piece before was sent.
  __device__ void replace(const Piece& piece) const {
    wait_until_stores_have_read();
    put(piece);
  }

  // 128 columns of the piece go to `corner`, as far down as `rows`.
  struct Half {
    const Destination& to;
    Coordinates corner;
    int rows;
    bool adds;
  };

  __device__ void send(const Half& left, const Half& right) const {
    show_to_copy_engine();
    __syncwarp();
    send_half(start_, left);
    send_half(start_ + 2 * kStagedPanelBytes, right);
    commit_stores();
  }

  __device__ void send(const Destination& to, Coordinates corner, int rows, bool adds = false) const {
    send({to, corner, rows, adds}, {to, {corner.x + Piece::kHalfColumns, corner.y, corner.z}, rows, adds});
  }

  __device__ uint4 vector_of_row(int row) const { return read_shared(own_place(row)); }
  __device__ void set_vector_of_row(int row, uint4 vector) const { write_shared(own_place(row), vector); }

  // Once a lane has read its vector, the place can hold a term of the row's sum. Shuffles for each row are slower.
  __device__ void leave_term(int row, float term) const {
    asm volatile("st.shared.f32 [%0], %1;" ::"r"(own_place(row) + lane_index() / 8 * 4), "f"(term) : "memory");
  }

  // The sum of row lane / 4.
  __device__ float sum_terms() const {
    const uint32_t first = start_ + lane_index() % 4 * (kStagedPanelBytes + 4) + swizzled<8>(lane_index() / 4, 0);
    float sum = 0.0f;
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      float term;
      asm volatile("ld.shared.f32 %0, [%1];" : "=f"(term) : "r"(first ^ 16 * i) : "memory");
      sum += term;
    }
    return sum_over_lanes<4>(sum);
  }

 private:
  static constexpr int kStagedRowBytes = 2 * kPanel, kStagedPanelBytes = Piece::kRows * kStagedRowBytes;

  __device__ static void send_half(uint32_t panels, const Half& half) {
    const auto send_from = [&](int row, const CUtensorMap& map) {
      const auto [x, y, z] = half.corner;
      store_box(panels + row * kStagedRowBytes, map, {x, y + row, z}, half.adds);
      store_box(panels + row * kStagedRowBytes + kStagedPanelBytes, map, {x + kPanel, y + row, z}, half.adds);
    };
    if (half.rows >= Piece::kRows) return send_from(0, half.to.by_pieces);
#pragma unroll 1
    for (int row = 0; row < half.rows; ++row) send_from(row, half.to.by_rows);
  }

  __device__ uint32_t own_place(int row) const {
    const uint32_t in_first_row = start_ + lane_index() / 8 * kStagedPanelBytes + lane_index() % 8 * 16;
    return in_first_row ^ swizzled<8>(row & (Piece::kRows - 1), 0);
  }

  uint32_t start_;
};

// The part of a tile that one warp holds.
struct WarpRows {
  int first_row, rows, column_tile;

  __device__ static WarpRows of(const Tile& tile, int warp) {
    return {tile.first_row + warp * kWarpRows, min(kWarpRows, tile.rows - warp * kWarpRows), tile.column_tile};
  }
};

template <class T>
__device__ __forceinline__ void add_bias(Accumulators& sums, const RowGemm& problem, const Tile& tile) {
  const Element* bias = problem.bias + int64_t(tile.expert) * problem.b_width();
  constexpr int kHalfBlocks = Accumulators::kBlocks / 2;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int first = problem.b_column<kTileColumns>(tile.column_tile, half * kTileColumns / 2) + lane_index() % 4 * 2;
#pragma unroll
    for (int i = 0; i < kHalfBlocks; ++i) {
      const int column = first + 8 * i, block = half * kHalfBlocks + i;
      const float2 pair =
          unpack<T>(column < problem.b_width() ? *reinterpret_cast<const uint32_t*>(bias + column) : 0u);
#pragma unroll
      for (int lower = 0; lower < 2; ++lower) {
        sums.at(block, lower, 0) += pair.x;
        sums.at(block, lower, 1) += pair.y;
      }
    }
  }
}

// Stores a warp's rows as they are: the upper eight wait in shared memory and the lower eight in registers.
template <class T>
class RowWriter {
 public:
  static constexpr int kParts = 2;

  __device__ RowWriter(Shared& shared, int warp, bool adds) : staging_(shared, warp), warp_(warp), adds_(adds) {}

  __device__ void take(Accumulators& sums, const Tile& tile, const Destination& to, int matrix,
                       bool shares_exponents = false) {
    to_ = &to;
    own_ = WarpRows::of(tile, warp_);
    Piece upper;
    upper.pack_from<T>(sums, 0, shares_exponents);
    staging_.replace(upper);
    lower_.pack_from<T>(sums, 1, shares_exponents);
    matrix_ = matrix;
    sent_ = 0;
  }

  __device__ bool is_busy() const { return sent_ < own_.rows; }

  __device__ void advance() {
    if (sent_ > 0) staging_.replace(lower_);
    staging_.send(*to_, {own_.column_tile * kTileColumns, own_.first_row + sent_, matrix_}, own_.rows - sent_, adds_);
    sent_ += Piece::kRows;
  }

 private:
  const Destination* to_;
  Staging staging_;
  Piece lower_;
  WarpRows own_{};
  int warp_, matrix_, sent_ = 0;
  const bool adds_;
};

}  // namespace moecore::sm90
