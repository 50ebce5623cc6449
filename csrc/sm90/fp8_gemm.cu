// FP8 weights times FP8 activations. Two codes pass for one 16-bit element, so the plain products' feeding warps serve:
// a step is one group of 128. The tensor cores keep only 14 bits of a sum, so each step's is scaled and added in
// float32.
#include "common/activation.cuh"
#include "sm90/row_job.cuh"
#include "sm90/store_epilogue.cuh"

namespace moecore::sm90 {

static_assert(2 * kDepth == kFp8Group);

// The four values in the order of their bytes.
__device__ inline uint32_t to_e4m3(float a, float b, float c, float d, float factor) {
  uint32_t codes;
  asm("{.reg .b16 low, high;\n cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;\n cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;\n"
      " mov.b32 %0, {low, high};}"
      : "=r"(codes)
      : "f"(a * factor), "f"(b * factor), "f"(c * factor), "f"(d * factor));
  return codes;
}

// Of a group that kLanes adjacent lanes hold.
template <int kLanes>
__device__ inline float scale_of_group(float largest) {
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2)
    largest = fmaxf(largest, __shfl_xor_sync(kWholeWarp, largest, distance));
  return fmaxf(largest * (1.0f / 448.0f), 0x1p-126f);
}

struct Fp8Cast {
  const Element* x;
  int64_t stride;
  int tokens, width;
  Fp8Rows out;
};

constexpr int kCastThreads = 256;

// A thread rounds 16 columns.
template <class T>
__global__ void __launch_bounds__(kCastThreads) fp8_cast_kernel(const __grid_constant__ Fp8Cast problem) {
  const int64_t index = int64_t(blockIdx.x) * kCastThreads + threadIdx.x, token = index / (8 * problem.out.groups);
  const int column = int(index - token * 8 * problem.out.groups) * 16;
  wait_for_previous_kernel();
  const auto load = [&](int at) {
    return unpack<T>(token < problem.tokens && at < problem.width ? load_vector(problem.x + token * problem.stride + at)
                                                                  : uint4{});
  };
  const Floats a = load(column), b = load(column + kVector);
  float largest = 0.0f;
#pragma unroll
  for (int i = 0; i < kVector; ++i) largest = fmaxf(largest, fmaxf(fabsf(a[i]), fabsf(b[i])));
  const float scale = scale_of_group<8>(largest), factor = reciprocal_of(scale);
  if (token >= problem.tokens) return;
  const auto word = [&](int i) { return to_e4m3(a[i], b[i], a[i + 1], b[i + 1], factor); };
  reinterpret_cast<uint4*>(problem.out.codes)[index] = {word(0), word(2), word(4), word(6)};
  if (index % 8 == 0) problem.out.scales[index / 8] = scale;
}

template <bool kGathersRows>
struct Fp8Job : RowJob<kGathersRows, true> {
  Fp8Rows rows, rounded_out;
  bool scales_whole_rows;

  Fp8Job(Launcher& launcher, const RowGemm& gemm, const Fp8Rows& a, const Fp8Rows& out)
      : RowJob<kGathersRows, true>(launcher, in_pairs(gemm, a)),
        rows(a),
        rounded_out(out),
        scales_whole_rows(Fp8Experts::scales_whole_rows(gemm)) {}

  static RowGemm in_pairs(RowGemm gemm, const Fp8Rows& a) {
    gemm.a = reinterpret_cast<const Element*>(a.codes);
    gemm.a_stride = a.groups * kDepth;
    gemm.k = round_up(gemm.k, 32) / 2;
    return gemm;
  }
};

template <class T, class Job, class Epilogue>
class Fp8MathWarp : StageReader {
 public:
  using Type = T;

  __device__ Fp8MathWarp(Shared& shared, const Job& job, const typename Epilogue::Outputs& outputs, int warp)
      : StageReader(shared, warp), job_(job), outputs_(outputs), warp_(warp) {}

  __device__ __forceinline__ void run() {
    TicketReader tickets(shared_);
    for (Tile tile; (tile = same_in_all_lanes(tickets.next())).steps > 0;) {
      turn_ = same_in_all_lanes(turn_);
      tile.rows > warpgroup_* kWarpgroupRows ? multiply(tile) : sit_out(tile);
    }
    wait_until_stores_have_read();
  }

 private:
  __device__ float weight_scale(const Tile& tile, int tile_column, int step) const {
    const RowGemm& problem = job_.problem;
    const int row = min(problem.b_column<kTileColumns>(tile.column_tile, tile_column), problem.b_width() - 1);
    return __uint_as_float(__ldg(problem.packing.scales.at(tile.expert, row, step * kFp8Group)));
  }

  __device__ __forceinline__ void multiply(const Tile& tile) {
    // The lanes share out the scales of four steps: those of their two rows, and of each quarter of the tile's columns.
    const int quarter = lane_index() % 4;
    uint32_t row_places[2];
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      const int row = tile.first_row + min(warp_ * kWarpRows + 8 * lower + lane_index() / 4, tile.rows - 1);
      row_places[lower] = uint32_t(Job::kGathers ? job_.problem.plan.rows[row].token : row) * job_.rows.groups;
    }
    float of_rows[2], of_weights;
    const auto read_scales = [&](int step) {
      const int last = tile.steps - 1;
      for (int lower = 0; lower < 2; ++lower)
        of_rows[lower] = job_.rows.scales[row_places[lower] + min(step + quarter, last)];
      of_weights =
          job_.scales_whole_rows ? 1.0f : weight_scale(tile, 64 * quarter, min(step + lane_index() / 4 % 4, last));
    };
    read_scales(0);

    Accumulators sums = {};
#pragma unroll 1
    for (int step = 0; step < tile.steps; ++step) {
      const uint32_t stage = wait_for_stage();
      float row_scales[2], weight_scales;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        float part[Accumulators::kBlocks * 2];
        start_fp8_products(part, a_panel_ + stage, b_panels_ + stage + half * (kBBytes / 2 / 16));
        if (half == 0) {
          for (int lower = 0; lower < 2; ++lower)
            row_scales[lower] = __shfl_sync(kWholeWarp, of_rows[lower], step % 4, 4);
          weight_scales = of_weights;
          if (step % 4 == 3) read_scales(step + 1);
        }
        const float left = __shfl_sync(kWholeWarp, weight_scales, step % 4 * 4 + 2 * half);
        const float right = __shfl_sync(kWholeWarp, weight_scales, step % 4 * 4 + 2 * half + 1);
        wait_for_products<0>();
        pin(part);
        if (half == 1) free_stage(turn_ - 1);
#pragma unroll
        for (int i = 0; i < 64; ++i) {
          sums.values[64 * half + i] =
              fmaf(part[i], row_scales[i / 2 % 2] * (i < 32 ? left : right), sums.values[64 * half + i]);
        }
      }
    }
    if (job_.scales_whole_rows) {
#pragma unroll
      for (int i = 0; i < 2 * Accumulators::kBlocks; ++i) {
        const float scale = weight_scale(tile, i / 2 * 8 + quarter * 2 + i % 2, 0);
        sums.at(i / 2, 0, i % 2) *= scale, sums.at(i / 2, 1, i % 2) *= scale;
      }
    }
    Epilogue::finish(sums, tile, job_, outputs_, shared_, warp_);
  }

  const Job& job_;
  const typename Epilogue::Outputs& outputs_;
  const int warp_;
};

// The sums leave no registers for a tile to wait in, so it goes at once.
template <class T>
struct Fp8StoreEpilogue {
  static constexpr int kRegisters = 232;
  using Outputs = typename StoreEpilogue<T>::Outputs;

  __device__ __forceinline__ static void finish(Accumulators& sums, const Tile& tile, const Fp8Job<false>& job,
                                                const Outputs& outputs, Shared& shared, int warp) {
    StoreEpilogue<T> epilogue(job.problem, outputs, shared, warp);
    epilogue.take(sums, tile);
    while (epilogue.is_busy()) epilogue.advance();
  }
};

// A tile makes one group of each row's activations, or two where there is no gate.
template <class T, ActivationKind kKind>
struct Fp8ActivateEpilogue {
  static constexpr int kRegisters = 224, kGroups = kKind == ActivationKind::kUngated ? 2 : 1;
  using Outputs = StoredByLanes;

  __device__ __forceinline__ static void finish(Accumulators& sums, const Tile& tile, const Fp8Job<true>& job,
                                                const Outputs&, Shared& shared, int warp) {
    const RowGemm& problem = job.problem;
    const Activation activation = problem.activation.of_kind<kKind>();
    const WarpRows own = WarpRows::of(tile, warp);
    const Fp8Rows& out = job.rounded_out;
    const uint32_t staging = shared_address(shared.staging[warp]);
    if (problem.bias) add_bias<T>(sums, problem, tile);
#pragma unroll
    for (int i = 0; i < 2 * kGroups; ++i) {
      const int lower = i % 2, part = i / 2, group = tile.column_tile * kGroups + part,
                row = 8 * lower + lane_index() / 4;
      // Of each 16 columns a lane makes 2t, 2t + 8, 2t + 1 and 2t + 9 or, if interleaved, t, t + 8, t + 4 and t + 12.
      float values[32], largest = 0.0f;
      with_function<T>(activation, [&](auto function) {
#pragma unroll
        for (int j = 0; j < 32; ++j) {
          const int block = j / 4 * 2 + j % 2, column = j / 2 % 2, paired = 2 * block + column;
          if (!activation.gated) {
            values[j] = function(sums.at(16 * part + block, lower, column)).value;
          } else {
            const float gate = activation.interleaved ? sums.at(paired, lower, 0) : sums.at(block, lower, column);
            const float up = activation.interleaved ? sums.at(paired, lower, 1) : sums.at(16 + block, lower, column);
            values[j] = kKind == ActivationKind::kSwiglu
                            ? function(gate).value * up
                            : function(clamp_gate(activation, gate)).value * clamp_up(activation, up);
          }
          if (group * kFp8Group + 8 * block >= problem.n) values[j] = 0.0f;
          largest = fmaxf(largest, fabsf(values[j]));
        }
      });
      const float scale = scale_of_group<4>(largest), factor = reciprocal_of(scale);
      if (lane_index() % 4 == 0 && row < own.rows && group < out.groups) {
        out.scales[int64_t(own.first_row + row) * out.groups + group] = scale;
      }
#pragma unroll
      for (int vector = 0; vector < 8; ++vector) {
        const float* four = values + 4 * vector;
        const uint32_t codes = to_e4m3(four[0], four[1], four[2], four[3], factor);
        const uint32_t target = staging + swizzled<8>(16 * part + row, vector);
        if (activation.interleaved) {
          asm volatile("st.shared.b16 [%0], %1;\n st.shared.b16 [%0 + 8], %2;" ::"r"(target + lane_index() % 4 * 2),
                       "h"(uint16_t(codes)), "h"(uint16_t(codes >> 16))
                       : "memory");
        } else {
          asm volatile("st.shared.b32 [%0], %1;" ::"r"(target + lane_index() % 4 * 4), "r"(codes) : "memory");
        }
      }
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 4 * kGroups; ++i) {
      const int line = 4 * i + lane_index() / 8, row = line % 16, group = tile.column_tile * kGroups + line / 16;
      const uint4 codes = read_shared(staging + swizzled<8>(line, lane_index() % 8));
      if (row >= own.rows || group >= out.groups) continue;
      reinterpret_cast<uint4*>(out.codes)[(int64_t(own.first_row + row) * out.groups + group) * 8 + lane_index() % 8] =
          codes;
    }
    __syncwarp();
  }
};

void run(Launcher& launcher, const Fp8Experts& problem) {
  const char* name = "an FP8 product";
  const Fp8Cast cast{problem.up.a, problem.up.a_stride, problem.tokens, problem.up.k, problem.x};
  const Grid cast_grid{ceil_div(int64_t(problem.tokens) * 8 * problem.x.groups, kCastThreads), kCastThreads};
  launcher.with_element_type([&](auto type) {
    using T = decltype(type);
    launcher.launch<fp8_cast_kernel<T>>("rounding x to FP8", cast_grid, cast);
    with_kind(problem.up.activation, [&](auto kind) {
      launch_gemm<T, Fp8ActivateEpilogue<T, decltype(kind)::value>, Fp8MathWarp>(
          launcher, name, Fp8Job<true>(launcher, problem.up, problem.x, problem.activations));
    });
    launch_gemm<T, Fp8StoreEpilogue<T>, Fp8MathWarp>(launcher, name,
                                                     Fp8Job<false>(launcher, problem.down, problem.activations, {}));
  });
}

}  // namespace moecore::sm90
