// A step's operands in shared memory: how they are asked for, and how a warp reads its weights from there.
#pragma once

#include "formats/formats.cuh"
#include "sm80/operands.cuh"

namespace moecore::packed {

// Each warp makes 32 columns of the output for all the tile's rows, from 64 of a step's summed columns.
// Backward the sum runs over the weights' rows, so the product is transposed.
template <int kWarpsAcross, int kWarpsInDepth, int kRingBytes, bool kIsTransposed>
struct Shape {
  static constexpr int kN = 32 * kWarpsAcross, kK = 64 * kWarpsInDepth, kThreads = 32 * kWarpsAcross * kWarpsInDepth;
  static constexpr int kSharedBytes = kRingBytes, kResultStride = kN + 4, kEpilogueBatch = 1;
  static constexpr bool kTransposed = kIsTransposed;
  static constexpr int kWeightRows = kTransposed ? kK : kN, kWeightColumns = kTransposed ? kN : kK;

  __device__ static int across() { return threadIdx.x / 32 % kWarpsAcross; }
  __device__ static int deep() { return kWarpsInDepth > 1 ? threadIdx.x / 32 / kWarpsAcross : 0; }
};

// The rows come first, in swizzled panels of 64 columns; then the codes; then a word for each thread from each plane.
template <class S, class F, int kRows>
struct Stage {
  static constexpr int kPanelBytes = 128 * kRows, kCodes = S::kK / 64 * kPanelBytes;
  static constexpr int kLineVectors = S::kWeightColumns * F::kBits / 128, kRunVectors = 32 * F::kBits / 128;
  static constexpr int kWords = kCodes + 16 * kLineVectors * S::kWeightRows, kPlaneBytes = 4 * S::kThreads;
  static constexpr int kBytes = round_up(kWords + F::kPlanes * kPlaneBytes, 1024);
  static constexpr int kCount = S::kSharedBytes / kBytes < 8 ? S::kSharedBytes / kBytes : 8;

  // The words that one lane needs from 32 rows are adjacent.
  __device__ static int word_offset(int row, int column) {
    const int i = row % 32 / 8, within = S::kTransposed ? row % 8 / 2 * 8 + 2 * i + row % 2 : row % 8 * 4 + i;
    return 4 * (column / 64 * S::kWeightRows + row / 32 * 32 + within);
  }

  using Words = formats::ScaleWords<!S::kTransposed>;

  // Where this lane reads in the first half of a step.
  uint32_t codes_offset, word_offsets[2];
  int column;

  __device__ explicit Stage(const Packing& packing) : column(S::kTransposed ? 32 * S::across() : 64 * S::deep()) {
    const int row = S::kTransposed ? 64 * S::deep() : 32 * S::across(), lane = lane_index();
    codes_offset = opaque(swizzled<kLineVectors>(row + lane, column / 32 * kRunVectors));
    for (int plane = 0; plane < F::kPlanes; ++plane) {
      const int own = packing.plane(plane).is_shared_by_eight_rows() ? 0 : S::kTransposed ? lane % 4 * 2 : lane / 4;
      word_offsets[plane] = opaque(word_offset(row + own, column));
    }
  }

  // For each eight of the warp's 32 rows of weights. Forward, both halves of a step have the same.
  __device__ __forceinline__ void read_words(uint32_t stage, int half, Words (&words)[4][2]) const {
#pragma unroll
    for (int plane = 0; plane < F::kPlanes; ++plane) {
      const uint32_t address = stage + word_offsets[plane] + kWords + plane * kPlaneBytes + 4 * 32 * half;
      const uint4 a = read_shared(address), b = S::kTransposed ? read_shared(address + 16) : a;
      const uint32_t all[] = {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int low = F::kRowsShareScale ? 0 : S::kTransposed ? 2 * i : i;
        words[i][plane] = {all[low], all[low + (S::kTransposed && !F::kRowsShareScale)]};
      }
    }
  }

  // The codes of the warp's 32 by 32 weights for half of a step, for each eight of their rows.
  __device__ __forceinline__ void read_codes(uint32_t stage, int half, uint32_t (&codes)[4][kRunVectors]) const {
    const int down = S::kTransposed ? 32 * half : 0, across = S::kTransposed ? 0 : half;
#pragma unroll
    for (int v = 0; v < kRunVectors; ++v) {
      uint32_t four[4];
      const uint32_t offset = codes_offset ^ 16 * (across * kRunVectors + v);
      sm80::load_matrices<S::kTransposed>(four, stage + offset + kCodes + down * kLineVectors * 16);
#pragma unroll
      for (int i = 0; i < 4; ++i) codes[i][v] = four[i];
    }
  }

  __device__ formats::Place place(int column_tile, int step, int half) const {
    if (S::kTransposed) return {(column_tile * S::kN + column) / 64, column / 32 % 2};
    return {step * (S::kK / 64) + S::deep(), half};
  }
};

// A thread's share of the copies of one expert's codes and scale words. What lies outside the matrix reads as zero.
template <class S, class F, class Layout>
class WeightCopies {
  using Copy = sm80::TileCopy<S::kThreads, S::kWeightRows, Layout::kLineVectors * kVector>;

 public:
  __device__ WeightCopies(const RowGemm& problem, const Weights& b, int k, int expert, int column_tile)
      : packing_(problem.packing),
        rows_(S::kTransposed ? k : problem.b_width()),
        columns_(S::kTransposed ? problem.n : k),
        first_column_(S::kTransposed ? column_tile * S::kN : 0),
        stride_(uint32_t(b.stride / kVector)),
        codes_offset_(opaque(Copy::offset(0))),
        word_offset_(opaque(Layout::word_offset(threadIdx.x % S::kWeightRows, word_column()))),
        matrix_(opaque(b.data + expert * b.expert_stride)) {
    const auto row_at = [&](int row) { return S::kTransposed ? row : problem.b_column<S::kN>(column_tile, row); };
#pragma unroll
    for (int pass = 0; pass < Copy::kPasses; ++pass) code_rows_[pass] = opaque(row_at(Copy::row(pass)));
    word_row_ = opaque(row_at(threadIdx.x % S::kWeightRows));
    for (int i = 0; i < F::kPlanes; ++i) {
      planes_[i] = opaque(packing_.plane(i).at(expert, 0, 0));
      copies_word_[i] = packing_.plane(i).words &&
                        (!packing_.plane(i).is_shared_by_eight_rows() || threadIdx.x % 8 < (S::kTransposed ? 2 : 1));
    }
  }

  __device__ __forceinline__ void request(uint32_t stage, int step) const {
    constexpr int kVectorColumns = 128 / F::kBits;
    const int down = S::kTransposed ? step * S::kK : 0;
    const uint32_t vector = uint32_t(corner(step)) / kVectorColumns + Copy::column() / kVector;
    const int rows = int(vector) * kVectorColumns < columns_ ? rows_ - down : 0;
#pragma unroll
    for (int pass = 0; pass < Copy::kPasses; ++pass) {
      copy_async(stage + Layout::kCodes + Copy::template after<Layout::kLineVectors>(codes_offset_, pass),
                 sm80::at_place(matrix_, (code_rows_[pass] + down) * stride_ + vector), code_rows_[pass] < rows);
    }
    const int row = word_row_ + down, column = corner(step) + word_column();
    const uint32_t target = stage + word_offset_ + Layout::kWords;
#pragma unroll
    for (int i = 0; i < F::kPlanes; ++i) {
      const Plane& plane = packing_.plane(i);
      if (!copies_word_[i]) continue;
      copy_word_async(target + i * Layout::kPlaneBytes, planes_[i] + plane.index(row, column),
                      row < rows_ && column < columns_);
    }
  }

 private:
  __device__ int corner(int step) const { return S::kTransposed ? first_column_ : step * S::kK; }
  __device__ static int word_column() { return S::kWeightColumns > 64 ? threadIdx.x / S::kWeightRows * 64 : 0; }

  const Packing& packing_;
  const int rows_, columns_, first_column_;
  const uint32_t stride_, codes_offset_, word_offset_;
  const Element* const matrix_;
  const uint32_t* planes_[2];
  bool copies_word_[2];
  int code_rows_[Copy::kPasses], word_row_;
};

}  // namespace moecore::packed
