// Writes quantised matrices out in 16 bits, for a product with so many rows that decoding in its loop would cost more.
//
// It runs beside that product, on as few multiprocessors as can keep ahead of it. Each is bound by the rate at which
// it can store, provided that the copy engine does so and the warps only decode.
#include "formats/formats.cuh"
#include "sm90/kernel.cuh"

namespace moecore::sm90 {

// A thread decodes runs of 32 columns, and a warp a chunk of consecutive runs.
constexpr int kRunColumns = 32, kRunVectors = kRunColumns / kVector, kRunsOfThread = 4;
constexpr int kRunsOfChunk = 32 * kRunsOfThread, kChunkLines = kRunsOfChunk * kRunColumns / kPanel;
constexpr int kChunkBytes = kRunsOfChunk * kRunColumns * sizeof(Element);
constexpr int kDequantizeWarps = 16;  // With more, a multiprocessor decodes more slowly.

struct DequantizeJob {
  CUtensorMap out;  // each matrix as lines of a panel's width
  Dequantize problem;
  uint32_t runs_of_row, chunks_of_expert;
};

template <class T, class F>
class Run {
 public:
  __device__ __forceinline__ void request(const DequantizeJob& job, const F& format, int expert, uint32_t run) {
    const Dequantize& problem = job.problem;
    const uint32_t row = run / job.runs_of_row;
    column_ = (run - row * job.runs_of_row) * kRunColumns;
    const auto* matrix = reinterpret_cast<const uint4*>(problem.codes.data + expert * problem.codes.expert_stride);
#pragma unroll
    for (int v = 0; v < kCodeVectors; ++v) codes_[v] = __ldcs(matrix + run * kCodeVectors + v);
#pragma unroll
    for (int index = 0; index < F::kPlanes; ++index) {
      const Plane& plane = problem.packing.plane(index);
      const uint32_t* words = plane.at(expert, 0, 0) + uint32_t(plane.index(row, column_));
      words_[index].low = words_[index].high = index == 0 || plane.words ? __ldg(words) : 0;
    }
    shortfall_ = format.shortfall(problem.packing, expert, row) * F::kStretch;
  }

  // Two lanes fill each of the lines.
  __device__ __forceinline__ void decode(const F& format, uint32_t lines) const {
    const auto scaled = [&](uint32_t pair) {
      if (kIsBfloat16<T> || F::kFallsShortByPowerOfTwo)
        return formats::Factor<T, F::kFallsShortByPowerOfTwo>(shortfall_, shortfall_)(pair);
      return pack<T>(unpack<T>(pair).x * shortfall_, unpack<T>(pair).y * shortfall_);
    };
    formats::ScaleWords<true> words[] = {words_[0], words_[1]};
    if (F::kStretch != 1) {  // Undone in the scale, it adds no rounding.
      words[0].low = words[0].high = __float_as_uint(__uint_as_float(words[0].low) * (1 / F::kStretch));
    }
    uint32_t pairs[4][4];  // [word of the codes][vector]
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      uint32_t own[kCodeVectors];
#pragma unroll
      for (int v = 0; v < kCodeVectors; ++v) own[v] = reinterpret_cast<const uint32_t*>(&codes_[v])[word];
      format.decode(own, words, {int(column_ / 64), int(column_ / 32 % 2)}, pairs[word]);
    }
#pragma unroll
    for (int v = 0; v < kRunVectors; ++v) {
      write_shared(lines + swizzled<8>(lane_index() / 2, lane_index() % 2 * kRunVectors + v),
                   {scaled(pairs[0][v]), scaled(pairs[1][v]), scaled(pairs[2][v]), scaled(pairs[3][v])});
    }
  }

 private:
  static constexpr int kCodeVectors = kRunColumns * F::kBits / 128;
  uint4 codes_[kCodeVectors];
  formats::ScaleWords<true> words_[2];
  float shortfall_;
  uint32_t column_;
};

// Waits until this warp's last chunk has been stored, and counts it.
__device__ inline void report_chunk(int* count) {
  asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
  __syncwarp();
  if (count && lane_index() == 0) asm volatile("red.release.gpu.global.add.s32 [%0], 1;" ::"l"(count) : "memory");
}

// Enough to stay ahead of the product. They join it afterwards, so too many cost far less than too few.
__device__ inline uint32_t count_staying_blocks(const Dequantize& problem) {
  // A multiprocessor decodes a weight in the time that it multiplies it by some 150 rows.
  constexpr int kRowsPerDecoding = 200;
  const int rows = (problem.offsets[problem.experts] - problem.offsets[0]) / problem.experts;
  return kClusterBlocks * ceil_div(gridDim.x / kClusterBlocks * kRowsPerDecoding, kRowsPerDecoding + rows);
}

// The warps take chunks in the experts' order. Once the product has enough to start on, most blocks leave, and it takes
// their multiprocessors in pairs. No block waits for the product.
template <class T>
__global__ void __cluster_dims__(kClusterBlocks, 1, 1) __launch_bounds__(32 * kDequantizeWarps, 1)
    dequantize_kernel(const __grid_constant__ DequantizeJob job) {
  extern __shared__ __align__(1024) unsigned char staging[];
  constexpr uint32_t kFirstRounds = 2;  // about the weights of the product's first wave of tiles
  const Dequantize& problem = job.problem;
  wait_for_previous_kernel();
  const uint32_t staying = count_staying_blocks(problem), warps = gridDim.x * kDequantizeWarps;
  const uint32_t chunks = problem.experts * job.chunks_of_expert;
  const uint32_t first_chunks = max(kFirstRounds * warps, round_up(job.chunks_of_expert, warps));
  const uint32_t end = blockIdx.x < staying ? chunks : min(chunks, first_chunks);
  const uint32_t lines = shared_address(staging) + warp_index() * kChunkBytes;
  const uint32_t last_run = problem.rows * job.runs_of_row - 1;
  int* unreported = nullptr;
  formats::with_format<T, false, false, false>(problem.packing, [&](auto choice) {
    auto format = choice.make(problem.packing);
#pragma unroll 1
    for (uint32_t chunk = blockIdx.x * kDequantizeWarps + warp_index(); chunk < end;
         chunk += chunk < first_chunks ? warps : staying * kDequantizeWarps) {
      const int matrix = chunk / job.chunks_of_expert, place = chunk % job.chunks_of_expert;
      const uint32_t first_run = place * kRunsOfChunk;
      Run<T, decltype(format)> runs[kRunsOfThread];
#pragma unroll
      for (int i = 0; i < kRunsOfThread; ++i) {
        runs[i].request(job, format, problem.first_expert + matrix, min(first_run + 32 * i + lane_index(), last_run));
      }
      report_chunk(unreported);
#pragma unroll
      for (int i = 0; i < kRunsOfThread; ++i) runs[i].decode(format, lines + i * (kChunkBytes / kRunsOfThread));
      show_to_copy_engine();
      __syncwarp();
      store_box(lines, job.out, {0, place * kChunkLines, matrix}, false);
      commit_stores();
      unreported = problem.counts + matrix * Progress::kStride;
    }
  });
  report_chunk(unreported);
}

Progress run(Launcher& launcher, const Dequantize& problem) {
  const int runs_of_row = ceil_div(problem.columns, kRunColumns), runs = problem.rows * runs_of_row;
  const int matrix = runs * kRunColumns, chunks = ceil_div(runs, kRunsOfChunk);
  const DequantizeJob job{
      make_map(launcher, problem.out, {kPanel, matrix / kPanel, problem.experts}, {kPanel, matrix}, kChunkLines),
      problem, uint32_t(runs_of_row), uint32_t(chunks)};
  const Grid grid{count_clusters(launcher) * kClusterBlocks, 32 * kDequantizeWarps, kDequantizeWarps * kChunkBytes};
  launcher.with_element_type(
      [&](auto type) { launcher.launch<dequantize_kernel<decltype(type)>>("decoding quantised weights", grid, job); });
  return {problem.counts, chunks};
}

}  // namespace moecore::sm90
