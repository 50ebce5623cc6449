// A warpgroup's product of 128 columns of quantised weights and a tile's rows.
//
// The weights are the tensor cores' left operand, which alone may come from registers, so they are decoded there and
// never stored. A warp has 32 of the columns, as two strips of 16.
#pragma once

#include "formats/formats.cuh"
#include "sm80/mainloop.cuh"
#include "sm90/packed/block.cuh"
#include "sm90/wgmma.cuh"

namespace moecore::sm90::packed {

// No product is running after this, and no use of the sums moves across it.
template <int kRows, int kCount>
__device__ __forceinline__ void settle(float (&sums)[2][kCount]) {
  wait_for_products<0>();
#pragma unroll
  for (int i = 0; i < kRows; ++i) asm volatile("" : "+f"(sums[i % 2][i / 2]));
}

// The left operands of two products.
struct Operands {
  uint32_t of[2][4];

  // They are all made before the first product starts.
  __device__ __forceinline__ void begin() {
#pragma unroll
    for (int i = 0; i < 8; ++i) of[i / 4][i % 4] = opaque(of[i / 4][i % 4]);
    begin_products();
  }
};

// A warp takes a step's weights in quarters, each of 16 rows by 32 columns as they are stored. Forward that is one
// strip over half of the step; backward, where the sum runs over the weights' rows, both strips over a quarter of it.
template <class S, class F, bool kTransposed>
class Quarters {
 public:
  __device__ Quarters(const Packing& packing, int column_tile) {
    const unsigned thread = opaque(threadIdx.x), group = column_tile % unsigned(kGroups), warp = thread / 32 % 4,
                   lane = thread % 32;
    const int row = !kTransposed ? 32 * warp + lane % 16 : F::kBits == 4 ? lane : lane % 16;
    const int vector = !kTransposed ? lane / 16 : F::kBits == 4 ? warp : 2 * warp + lane / 16;
    codes_offset_ =
        opaque(Stage<S, F>::kCodes + group * Stage<S, F>::kGroupCodeBytes + swizzled<kLineVectors>(row, vector));
#pragma unroll
    for (int plane = 0; plane < F::kPlanes; ++plane) {
      const int own = packing.plane(plane).is_shared_by_eight_rows() ? 0 : kTransposed ? lane % 4 * 2 : lane / 4;
      word_offsets_[plane] =
          opaque(Stage<S, F>::kWords + plane * Stage<S, F>::kPlaneBytes + group * Stage<S, F>::kGroupWordBytes +
                 4 * ((kTransposed ? warp / 2 * 64 : 32 * warp) + own));
    }
    place_ = {int(2 * column_tile + warp / 2), int(warp % 2)};
  }

  __device__ __forceinline__ void read_codes(uint32_t stage, int quarter) {
    if (F::kBits == 4 && quarter % 2) return;  // They came with the quarter before.
    const uint32_t offset = kTransposed || quarter % 2 == 0 ? codes_offset_ : codes_offset_ ^ 32;
    sm80::load_matrices<kTransposed>(codes_, stage + offset + top_of(quarter) * kLineVectors * 16);
  }

  // The scales are read only now. Otherwise ptxas decodes further ahead, and runs out of registers.
  __device__ __forceinline__ Operands decode(const F& format, uint32_t stage, int step, int quarter) {
    constexpr bool kWordsServeTwo = F::kPlanes == 1 && (!kTransposed || F::kRowsShareScale);
    if (quarter % 2 == 0 || !kWordsServeTwo) read_words(stage, quarter);
    Operands operands;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const uint32_t codes[] = {codes_[F::kBits == 4 ? quarter % 2 * 2 + i : i], codes_[2 + i]};
      uint32_t pairs[4];
      format.decode(codes, words_[i], kTransposed ? place_ : formats::Place{step, quarter % 2}, pairs);
#pragma unroll
      for (int j = 0; j < 4; ++j) operands.of[j / 2][kTransposed ? 2 * i + j % 2 : i + j % 2 * 2] = pairs[j];
    }
    return operands;
  }

 private:
  static constexpr int kLineVectors = (kTransposed ? kGroupColumns : kDepth) * F::kBits / 128;
  using Words = formats::ScaleWords<!kTransposed>;

  __device__ static int top_of(int quarter) { return 16 * (kTransposed ? quarter : quarter / 2); }

  __device__ __forceinline__ void read_words(uint32_t stage, int quarter) {
#pragma unroll
    for (int i = 0; i < 2 * F::kPlanes; ++i) {
      Words& words = words_[i % 2][i / 2];
      const uint32_t address = stage + word_offsets_[i / 2] + 4 * (top_of(quarter) + i % 2 * 8);
      if (F::kRowsShareScale && i % 2) {
        words = words_[0][i / 2];
      } else if (kTransposed && !F::kRowsShareScale) {
        asm volatile("ld.shared.v2.b32 {%0, %1}, [%2];" : "=r"(words.low), "=r"(words.high) : "r"(address) : "memory");
      } else {
        asm volatile("ld.shared.b32 %0, [%1];" : "=r"(words.low) : "r"(address) : "memory");
        words.high = words.low;
      }
    }
  }

  uint32_t codes_offset_, word_offsets_[2], codes_[4];
  Words words_[2][2];  // [eight rows][plane]
  formats::Place place_;
};

template <class T, class S, class F, bool kTransposed>
class Product {
 public:
  __device__ Product(Shared<S>& shared, const Job& job) : job_(job), turn_(shared) {}

  // With no columns in this tile, the warpgroup leaves the tensor cores to the other.
  __device__ void sit_out() {
#pragma unroll 1
    for (int step = 0; step < job_.steps(); ++step, turn_.advance()) {
      turn_.wait_until_full();
      turn_.empty().arrive();
    }
    __syncwarp();
  }

  // `column_tile` is the warpgroup's own. The sums must be zero.
  __device__ __forceinline__ void run(Sums<S>& sums, const Tile& tile, int column_tile) {
    const RowGemm& problem = job_.problem;

    const auto column = [&](int eighth) {
      const int first = problem.b_column<kGroupColumns>(column_tile, threadIdx.x % 128 / 32 * 32);
      return min(first + 8 * eighth + lane_index() / 4, problem.b_width() - 1);
    };
    // A loop for each height: choosing within one costs a twentieth of the speed.
    if (tile.rows > S::kFewerRows) {
      accumulate<S::kMostRows>(sums, column_tile);
    } else if (tile.rows > S::kFewestRows) {
      accumulate<S::kFewerRows>(sums, column_tile);
    } else {
      accumulate<S::kFewestRows>(sums, column_tile);
    }
    float shortfalls[4], biases[4] = {};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      shortfalls[i] = F::shortfall(problem.packing, tile.expert, column(i));
      if (kTransposed || !problem.bias) continue;
      biases[i] = unpack<T>(problem.bias[int64_t(tile.expert) * problem.b_width() + column(i)]).x;
    }
#pragma unroll
    for (int i = 0; i < S::kMostRows; ++i) {
      const int eighth = i % 2 * 2 + i / 4 % 2;
      sums[i % 2][i / 2] = fmaf(sums[i % 2][i / 2], shortfalls[eighth], biases[eighth]);
    }
    if (job_.adapter_steps > 0) add_adapter(sums, tile.expert, column);
  }

 private:
  // Each quarter runs on the tensor cores while the warps decode the next, and read the one after that.
  template <int kRows>
  __device__ __forceinline__ void accumulate(Sums<S>& sums, int column_tile) {
    const F format = formats::Choice<F>::make(job_.problem.packing);
    Quarters<S, F, kTransposed> quarters(job_.problem.packing, column_tile);
    uint32_t stage = turn_.wait_until_full();
    quarters.read_codes(stage, 0);
    Operands operands = quarters.decode(format, stage, 0, 0);
    quarters.read_codes(stage, 1);
    settle<kRows>(sums);
    const int steps = job_.own_steps;
    int step = 0;
#pragma unroll 1
    do {
      const uint32_t panel = descriptor_start(stage);
      Barrier& empty = turn_.empty();
#pragma unroll
      for (int quarter = 0; quarter < 4; ++quarter) {
        operands.begin();
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          start_from_registers<T, kRows>(sums[kTransposed ? i : quarter / 2], operands.of[i],
                                         describe_slice<true>(panel, kTransposed ? quarter : quarter % 2 * 2 + i));
        }
        commit_products();
        wait_for_products<1>();  // Anywhere later, ptxas would wait after every product.
        operands = quarters.decode(format, stage, step, (quarter + 1) % 4);
        if (quarter == 2) {
          turn_.advance();
          if (++step < steps) stage = turn_.wait_until_full();
        }
        quarters.read_codes(stage, (quarter + 2) % 4);
      }
      // Were products left running from one step into the next, ptxas would set their registers aside everywhere.
      wait_for_products<0>();
      empty.arrive();
    } while (step < steps);
    settle<kRows>(sums);
  }

  // An adapter's factor has so few columns to sum over that each lane reads its own from global memory.
  template <class Column>
  __device__ __forceinline__ void add_adapter(Sums<S>& sums, int expert, Column column) {
    const Adapter& adapter = job_.problem.adapter;
    const Element* matrix = adapter.b.data + expert * adapter.b.expert_stride;
    const uint32_t stride = uint32_t(adapter.b.stride);
    uint32_t stage = 0, places[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) places[i] = opaque(column(i) * (kTransposed ? 1 : stride));
    settle<S::kMostRows>(sums);
#pragma unroll 1
    for (int first = 0; first < adapter.rank; first += 16) {
      Operands operands;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        // Past the rank the rows are zeros, so any of the factor's numbers will do.
        const int k = min(first + i / 2 % 2 * 8, adapter.rank - 8) + lane_index() % 4 * 2;
        const Element* pair = matrix + (places[i / 4 * 2 + i % 2] + (kTransposed ? k * stride : k));
        operands.of[i / 4][i % 4] = kTransposed ? low_halves(__ldg(pair), __ldg(pair + stride))
                                                : __ldg(reinterpret_cast<const uint32_t*>(pair));
      }
      if (first % kDepth == 0) stage = turn_.wait_until_full();
      operands.begin();
#pragma unroll
      for (int strip = 0; strip < 2; ++strip) {
        start_from_registers<T, S::kMostRows>(sums[strip], operands.of[strip],
                                              describe_slice<true>(descriptor_start(stage), first % kDepth / 16));
      }
      commit_products();
      settle<S::kMostRows>(sums);
      if (first % kDepth == kDepth - 16 || first + 16 >= adapter.rank) {
        turn_.empty().arrive();
        turn_.advance();
      }
    }
  }

  const Job& job_;
  Turn<S, F> turn_;
};

}  // namespace moecore::sm90::packed
