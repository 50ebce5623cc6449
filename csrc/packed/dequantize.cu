// Writes quantised matrices out in 16 bits, for a product with so many rows that decoding in its loop would cost more.
#include "common/memory.cuh"
#include "formats/formats.cuh"

namespace moecore {

// A thread decodes runs of 32 columns, and a warp trades them through shared memory so that it stores whole lines.
constexpr int kRunColumns = 32, kRunVectors = kRunColumns / kVector;
constexpr int kDequantizeThreads = 256, kRunsOfThread = 4, kRunsOfBlock = kDequantizeThreads * kRunsOfThread;

template <class T>
__device__ inline uint32_t times(uint32_t pair, float factor) {
  if (kIsBfloat16<T>) return formats::Factor<T>(factor, factor)(pair);
  return pack<T>(unpack<T>(pair).x * factor, unpack<T>(pair).y * factor);
}

template <class T, class F>
__device__ __forceinline__ void dequantize_runs(const Dequantize& problem, const F& format, int expert, uint32_t first,
                                                uint32_t staging) {
  constexpr int kCodeVectors = kRunColumns * F::kBits / 128;
  const uint32_t runs_of_row = ceil_div(problem.columns, kRunColumns), runs = problem.rows * runs_of_row;
  const Element* matrix = problem.codes.data + expert * problem.codes.expert_stride;
  Element* out = problem.out + int64_t(expert - problem.first_expert) * runs * kRunColumns;

  uint4 codes[kRunsOfThread][kCodeVectors];
  formats::ScaleWords<true> words[kRunsOfThread][2] = {};
  float factors[kRunsOfThread];
  int columns[kRunsOfThread];
#pragma unroll
  for (int i = 0; i < kRunsOfThread; ++i) {
    const uint32_t run = min(first + 32 * i + lane_index(), runs - 1), row = run / runs_of_row;
    columns[i] = (run - row * runs_of_row) * kRunColumns;
#pragma unroll
    for (int v = 0; v < kCodeVectors; ++v) codes[i][v] = load_last_time(matrix + (run * kCodeVectors + v) * kVector);
#pragma unroll
    for (int index = 0; index < F::kPlanes; ++index) {
      const Plane& plane = problem.packing.plane(index);
      if (plane.words) words[i][index].low = words[i][index].high = __ldg(plane.at(expert, row, columns[i]));
    }
    factors[i] = format.shortfall(problem.packing, expert, row);
  }

#pragma unroll
  for (int i = 0; i < kRunsOfThread; ++i) {
    const float factor = factors[i] * (F::kScalesSums ? __uint_as_float(words[i][0].low) : 1.0f);
    uint32_t pairs[4][4];  // [word of the codes][vector]
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      uint32_t own[kCodeVectors];
#pragma unroll
      for (int v = 0; v < kCodeVectors; ++v) own[v] = reinterpret_cast<const uint32_t*>(&codes[i][v])[word];
      format.decode(own, words[i], {columns[i] / 64, columns[i] / 32 % 2}, pairs[word]);
    }
#pragma unroll
    for (int v = 0; v < kRunVectors; ++v) {
      write_shared(staging + swizzled<kRunVectors>(lane_index(), v),
                   {times<T>(pairs[0][v], factor), times<T>(pairs[1][v], factor), times<T>(pairs[2][v], factor),
                    times<T>(pairs[3][v], factor)});
    }
    __syncwarp();
#pragma unroll
    for (int v = 0; v < kRunVectors; ++v) {
      const uint32_t place = 32 * v + lane_index(), vector = (first + 32 * i) * kRunVectors + place;
      const uint4 values = read_shared(staging + swizzled<kRunVectors>(place / kRunVectors, place % kRunVectors));
      if (vector < runs * kRunVectors) store_last_time(out + vector * kVector, values);
    }
    __syncwarp();
  }
}

// It reads nothing that the kernel before it writes, and so runs beside that one. Only its last block waits, because
// the next kernel takes this one's end for the end of both.
template <class T>
__global__ void __launch_bounds__(kDequantizeThreads, 4) dequantize_kernel(const __grid_constant__ Dequantize problem) {
  __shared__ uint4 staging[kDequantizeThreads / 32][32 * kRunVectors];
  let_next_kernel_start();
  const int blocks_of_expert = gridDim.x / problem.experts, warp = threadIdx.x / 32;
  const uint32_t first = blockIdx.x % blocks_of_expert * kRunsOfBlock + warp * 32 * kRunsOfThread;
  formats::with_format<T, false, true, false>(problem.packing, [&](auto format) {
    dequantize_runs<T>(problem, format, problem.first_expert + blockIdx.x / blocks_of_expert, first,
                       shared_address(staging[warp]));
  });
  if (blockIdx.x < gridDim.x - 1) return;
  wait_for_previous_kernel();
  if (threadIdx.x == 0) *problem.work_counter = 0;
}

void run(Launcher& launcher, const Dequantize& problem) {
  const int blocks_of_expert = ceil_div(problem.rows * ceil_div(problem.columns, kRunColumns), kRunsOfBlock);
  launcher.with_element_type([&](auto type) {
    launcher.launch<dequantize_kernel<decltype(type)>>(
        "decoding quantised weights", {int64_t(problem.experts) * blocks_of_expert, kDequantizeThreads}, problem);
  });
}

}  // namespace moecore
