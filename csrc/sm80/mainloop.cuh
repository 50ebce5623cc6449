// One block's matrix product with mma.sync, over a ring of stages that cp.async fills.
#pragma once

#include "common/memory.cuh"

namespace moecore::sm80 {

template <int kRowsOfTile, int kColumnsOfTile, int kDepthOfStep, int kWarpsDown, int kWarpsAcross, int kStagesInRing>
struct Shape {
  static constexpr int kM = kRowsOfTile, kN = kColumnsOfTile, kK = kDepthOfStep, kStages = kStagesInRing;
  static constexpr int kThreads = 32 * kWarpsDown * kWarpsAcross;
  static constexpr int kWarpM = kM / kWarpsDown, kWarpN = kN / kWarpsAcross;
  static constexpr int kABytes = 2 * kM * kK, kStageBytes = kABytes + 2 * kN * kK;
  static constexpr int kResultStride = kN + 8;  // the padding spreads the accumulators' rows over the banks
  static constexpr int kSharedBytes = kStages * kStageBytes;
  // The finished tile passes through the ring, in halves where it does not fit.
  static constexpr int kResultRows = 4 * kM * kResultStride <= kSharedBytes ? kM : kM / 2;
  static_assert(4 * kResultRows * kResultStride <= kSharedBytes && kResultRows % kWarpM == 0);
  static constexpr int kBlocksAtOnce = kWarpM * kWarpN * kThreads > 64 * 64 * 128 ? 1 : 2;  // by their registers
  // Rows that a thread finishes at once. With other blocks beside it, their products hide the wait.
  static constexpr int kEpilogueBatch = kBlocksAtOnce == 1 ? 4 : 1;
  static_assert(kWarpM % 16 == 0 && kWarpN % 16 == 0 && kK % 32 == 0);

  __device__ static int warp_row() { return threadIdx.x / 32 / kWarpsAcross * kWarpM; }
  __device__ static int warp_column() { return threadIdx.x / 32 % kWarpsAcross * kWarpN; }
};

// For an adapter's products, whose time is that of reading the wide operand.
using ThinShape = Shape<kTileRows, 32, 64, 4, 1, 3>;
constexpr int kMostThinColumns = 2 * ThinShape::kN;

// For experts with many rows: the largest tile of which a multiprocessor holds eight warps.
template <class Body>
auto with_large_shape(Launcher& launcher, Body body) {
  using Wide = Shape<kTileRows, 256, 64, 2, 4, 3>;   // sm_80, sm_90 and sm_100
  using Small = Shape<kTileRows, 128, 32, 2, 2, 3>;  // sm_86, sm_89 and sm_120
  const bool fits = launcher.attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin) >= Wide::kSharedBytes;
  return fits ? body(Wide{}) : body(Small{});
}

// How a block's threads share the copy of a kRows by kColumns tile: each has one column in kPasses rows.
template <int kThreads, int kRows, int kColumns>
struct TileCopy {
  static constexpr int kVectors = kColumns / kVector, kRowsPerPass = kThreads / kVectors,
                       kPasses = kRows / kRowsPerPass;
  static_assert(kThreads % kVectors == 0 && kRows % kRowsPerPass == 0);

  __device__ static int column() { return threadIdx.x % kVectors * kVector; }
  __device__ static int row(int pass) { return threadIdx.x / kVectors + pass * kRowsPerPass; }
  __device__ static uint32_t offset(int pass) { return swizzled<kVectors>(row(pass), threadIdx.x % kVectors); }

  // A pass's offset from that of the first, in lines of kLineVectors, with at most one instruction.
  template <int kLineVectors = kVectors>
  __device__ static uint32_t after(uint32_t first, int pass) {
    static_assert(kRowsPerPass % 8 == 0 || kLineVectors >= 8);
    return (first ^ pass * kRowsPerPass % 8 * 16) + pass * kRowsPerPass * kLineVectors * 16;
  }
};

// Four 8x8 matrices, of which each lane names one row.
template <bool kTransposes>
__device__ inline void load_matrices(uint32_t (&fragment)[4], uint32_t row) {
  if constexpr (kTransposes) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(fragment[0]), "=r"(fragment[1]), "=r"(fragment[2]), "=r"(fragment[3])
                 : "r"(row));
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(fragment[0]), "=r"(fragment[1]), "=r"(fragment[2]), "=r"(fragment[3])
                 : "r"(row));
  }
}

// Reads squares of 16 from a tile of kOuter (rows of A or columns of B) by kDepth. Along a line the swizzle makes a
// lane's offsets differ by an XOR, and across lines by a constant, so few of them need a register.
template <bool kKMajor, int kOuter, int kDepth>
class SquareReader {
  static constexpr int kLineVectors = (kKMajor ? kDepth : kOuter) / kVector;

 public:
  // In the first square this lane names the matrix at `outer` and `depth`.
  __device__ SquareReader(int outer, int depth)
      : first_(opaque(swizzled<kLineVectors>((kKMajor ? outer : depth) + threadIdx.x % 8,
                                             (kKMajor ? depth : outer) / kVector))) {}

  __device__ void read(uint32_t (&fragment)[4], uint32_t tile, int outer, int slice) const {
    const int along = kKMajor ? slice : outer, across = kKMajor ? outer : slice;
    load_matrices<!kKMajor>(fragment, tile + (first_ ^ 32 * along) + across * 16 * 16 * kLineVectors);
  }

 private:
  uint32_t first_;
};

#define MOECORE_MMA(type)                                                    \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])               \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_low), "r"(b_high))

template <class T>
__device__ inline void mma(float* sum, const uint32_t (&a)[4], uint32_t b_low, uint32_t b_high) {
  if constexpr (kIsBfloat16<T>) {
    MOECORE_MMA("bf16");
  } else {
    MOECORE_MMA("f16");
  }
}

#undef MOECORE_MMA

// Rows of the finished tile, as float32 in shared memory.
template <class S>
struct Result {
  const float* values;

  // The halves of a vector trade places in every other line, so that eight lanes' first halves cover all the banks.
  __device__ static int place(int row, int column) { return row * S::kResultStride + (column ^ (column >> 3 & 4)); }

  __device__ Floats at(int row, int column) const {
    const float4 a = *reinterpret_cast<const float4*>(values + place(row, column)),
                 b = *reinterpret_cast<const float4*>(values + place(row, column + 4));
    return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
  }
};

// A step's copies are asked for in parts, between its products, so that the tensor cores do not wait for them.
struct Part {
  int index = 0, count = 1;

  __device__ bool has(int pass) const { return pass % count == index; }
};

// request(stage, step, part) asks for a step's operands. It is also called past the last step, and must read nothing
// then.
template <class T, class S>
class Product {
 public:
  __device__ explicit Product(unsigned char* shared) : shared_(shared) {}

  template <class Request>
  __device__ __forceinline__ void request_first_steps(int steps, Request request) const {
#pragma unroll 1
    for (int step = 0; step < S::kStages - 1; ++step) {
      if (step < steps) request(shared_address(shared_) + step * S::kStageBytes, step, Part{});
      commit_copies();
    }
  }

  // After request_first_steps.
  template <bool kAKMajor, bool kBKMajor, class Request>
  __device__ __forceinline__ void accumulate(int steps, Request request) {
    constexpr int kSlices = S::kK / 16;
    const uint32_t ring = shared_address(shared_);
    const int odd = threadIdx.x & 8, late = (threadIdx.x & 16) / 2;
    const SquareReader<kAKMajor, S::kM, S::kK> of_a(S::warp_row() + odd, late);
    const SquareReader<kBKMajor, S::kN, S::kK> of_b(S::warp_column() + late, odd);
    uint32_t a[2][S::kWarpM / 16][4], b[2][S::kWarpN / 16][4];  // for even and odd slices of 16 summed columns
    const auto read = [&](uint32_t stage, int slice) {
#pragma unroll
      for (int i = 0; i < S::kWarpM / 16; ++i) of_a.read(a[slice % 2][i], stage, i, slice);
#pragma unroll
      for (int i = 0; i < S::kWarpN / 16; ++i) of_b.read(b[slice % 2][i], stage + S::kABytes, i, slice);
    };
    int reading = 0, writing = S::kStages - 1;

    wait_for_step();
    read(ring, 0);
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) {
        if (slice == kSlices - 1) {
          commit_copies();
          wait_for_step();
          writing = reading;
          reading = reading + 1 == S::kStages ? 0 : reading + 1;
        }
        read(ring + reading * S::kStageBytes, (slice + 1) % kSlices);
        if (slice < kSlices - 1)
          request(ring + writing * S::kStageBytes, step + S::kStages - 1, Part{slice, kSlices - 1});
#pragma unroll
        for (int m = 0; m < S::kWarpM / 16; ++m) {
#pragma unroll
          for (int n = 0; n < S::kWarpN / 8; ++n) {
            const uint32_t* pair = b[slice % 2][n / 2] + n % 2 * 2;
            mma<T>(sums_[m][n], a[slice % 2][m], pair[0], pair[1]);
          }
        }
      }
    }
    wait_for_copies<0>();
    __syncthreads();
  }

  // take(result, top) gets S::kResultRows rows at a time, from row `top` of the tile.
  template <class Take>
  __device__ __forceinline__ void finish(Take take) const {
    float* result = reinterpret_cast<float*>(shared_);
    const int row = S::warp_row() % S::kResultRows + lane_index() / 4, column = S::warp_column() + lane_index() % 4 * 2;
#pragma unroll 1
    for (int top = 0; top < S::kM; top += S::kResultRows) {
      if (top > 0) __syncthreads();
      if (S::kResultRows == S::kM || S::warp_row() / S::kResultRows * S::kResultRows == top) {
#pragma unroll
        for (int m = 0; m < S::kWarpM / 8; ++m) {
#pragma unroll
          for (int n = 0; n < S::kWarpN / 8; ++n) {
            const float* pair = sums_[m / 2][n] + m % 2 * 2;
            float* corner = result + Result<S>::place(row, column + n / 4 * 32);
            *reinterpret_cast<float2*>(corner + 8 * m * S::kResultStride + n % 4 * 8) = {pair[0], pair[1]};
          }
        }
      }
      __syncthreads();
      take(Result<S>{result}, top);
    }
  }

 private:
  __device__ static void wait_for_step() {
    wait_for_copies<S::kStages - 2>();
    __syncthreads();
  }

  unsigned char* const shared_;
  float sums_[S::kWarpM / 16][S::kWarpN / 8][4] = {};
};

struct TilePlace {
  int down, across;
};

// Walks a band of tiles downwards first, so that the blocks in flight share their operands in L2.
__device__ inline TilePlace place_in_bands(int index, int tiles_down, int tiles_across) {
  constexpr int kBand = 8;
  const int top = index / (kBand * tiles_across) * kBand, height = min(kBand, tiles_down - top);
  const int within = index - top * tiles_across;
  return {top + within % height, within / height};
}

}  // namespace moecore::sm80
