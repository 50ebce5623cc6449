// The weights' gradients: each tile sums over its expert's rows, or a share of them.
#include "sm90/kernel.cuh"
#include "sm90/staging.cuh"

namespace moecore::sm90 {

struct WeightJob {
  static constexpr bool kWeightGradient = true, kGathers = true, kBKMajor = false;
  using SummedRows = ClippedRows<kDepth>;

  CUtensorMap b_maps[1];
  WeightGemm problem;
  Schedule schedule;
  TokenRows gathered;
  SideCombine side;

  WeightJob(Launcher& launcher, const WeightGemm& gemm, const SideCombine& combine)
      : b_maps{SummedRows::map(launcher, gemm.right.data, gemm.plan.most_rows, gemm.right.width, gemm.right.stride)},
        problem(gemm),
        schedule{gemm.plan,   gemm.work_counter, ceil_div(gemm.right.width, kTileColumns),
                 0,           gemm.left.width,   band_bytes(launcher),
                 gemm.shares, combine.clusters},
        gathered{gemm.left.data, gemm.left.stride, gemm.left.width},
        side(combine) {}

  // A sum into memory that has to wait for the earlier value holds up the copies behind it. So at a tile's last step
  // each multiplying thread asks for 128 of its values. Any sooner gains nothing.
  __device__ void prefetch_earlier(const Tile& tile) const {
    const Gradient& out = problem.out.of(tile.expert);
    if (!out.adds || out.is_float32) return;
    const int thread = threadIdx.x - 32 * kFirstMathWarp, first_column = tile.column_tile * kTileColumns;
    const bool transposed = problem.transposed;
    const int line = transposed ? first_column + thread : tile.first_row + thread / 2;
    const int first = transposed ? tile.first_row : first_column + thread % 2 * kTileRows;
    const int count = min(kTileRows, (transposed ? problem.left : problem.right).width - first);
    if (line >= (transposed ? problem.right : problem.left).width || count <= 0) return;
    const Element* matrix = static_cast<Element*>(out.data) + problem.out.index_of(tile.expert) * out.expert_stride;
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(matrix + line * out.stride + first),
                 "r"(2 * count));
  }

  __device__ bool is_narrow(const Tile& tile) const {
    return problem.right.width - tile.column_tile * kTileColumns <= kTileColumns / 2;
  }

  __device__ void fetch(Shared& shared, uint32_t turn, const Tile& tile, int step) const {
    Barrier& landed = shared.stage_ring.full(turn);
    landed.arrive_expecting_bytes(kBBytes);
    fetch_b<kTileColumns / kPanel>(shared.b_stage(turn), b_maps[0], tile, landed, [&](int box) {
      return SummedRows::box(tile.column_tile * kTileColumns + box * kPanel, tile.first_summed + step * kDepth,
                             tile.summed_rows - step * kDepth);
    });
  }
};

template <class T>
class UprightEpilogue : public RowWriter<T> {
 public:
  static constexpr int kRegisters = 208;
  static constexpr bool kHasNarrowTiles = true;

  struct Outputs {
    Destination parts[2];

    Outputs(Launcher& launcher, const WeightGemm& problem) {
      for (int part = 0; part < 2 && problem.out.parts[part].data; ++part) {
        const Gradient& out = problem.out.parts[part];
        parts[part] = {launcher,
                       static_cast<Element*>(out.data),
                       {problem.right.width, problem.left.width, problem.out.count(part, problem.plan.experts)},
                       {out.stride, out.expert_stride}};
      }
    }
  };

  __device__ UprightEpilogue(const WeightGemm& problem, const Outputs& outputs, Shared& shared, int warp)
      : RowWriter<T>(shared, warp, problem.out.parts[0].adds), out_(problem.out), outputs_(outputs) {}

  __device__ __forceinline__ void take(Accumulators& sums, const Tile& tile) {
    RowWriter<T>::take(sums, tile, outputs_.parts[out_.is_shared(tile.expert)], out_.index_of(tile.expert));
  }

 private:
  const Gradients& out_;
  const Outputs& outputs_;
};

// The tile's columns become rows in memory. A warpgroup pools its staging, so that it writes whole 128-byte lines:
// the left half of its columns waits there and the right half in registers.
template <class T>
class TransposedEpilogue {
 public:
  static constexpr int kRegisters = 208, kParts = 2;
  static constexpr bool kHasNarrowTiles = true;

  struct Outputs {
    CUtensorMap parts[2];

    Outputs(Launcher& launcher, const WeightGemm& problem) {
      for (int part = 0; part < 2 && problem.out.parts[part].data; ++part) {
        const Gradient& out = problem.out.parts[part];
        parts[part] = make_map(launcher, static_cast<Element*>(out.data),
                               {problem.left.width, problem.right.width, problem.out.count(part, problem.plan.experts)},
                               {out.stride, out.expert_stride}, kWarpLines);
      }
    }
  };

  __device__ TransposedEpilogue(const WeightGemm& problem, const Outputs& outputs, Shared& shared, int warp)
      : out_(problem.out), outputs_(outputs), staging_(shared_address(shared.staging[warp / 4 * 4])), warp_(warp) {}

  __device__ __forceinline__ void take(Accumulators& sums, const Tile& tile) {
    Piece left;
#pragma unroll
    for (int i = 0; i < Accumulators::kBlocks; ++i) left.blocks[i] = sums.packed<T>(i / 2, i % 2);
    put(left);
#pragma unroll
    for (int i = 0; i < Accumulators::kBlocks; ++i)
      right_.blocks[i] = sums.packed<T>((Accumulators::kBlocks + i) / 2, i % 2);
    corner_ = {tile.first_row + warp_ / 4 * kWarpgroupRows, tile.column_tile * kTileColumns + warp_ % 4 * kWarpLines,
               tile.expert};
    sent_ = 0;
  }

  __device__ bool is_busy() const { return sent_ < kTileColumns; }

  __device__ void advance() {
    if (sent_ > 0) put(right_);
    show_to_copy_engine();
    sync_warpgroup();
    store_box(staging_ + warp_ % 4 * kStagingBytes, outputs_.parts[out_.is_shared(corner_.z)],
              {corner_.x, corner_.y + sent_, out_.index_of(corner_.z)}, out_.parts[0].adds);
    commit_stores();
    sent_ += 4 * kWarpLines;
  }

 private:
  static constexpr int kWarpLines = kStagingBytes / 128;

  __device__ void put(const Piece& piece) const {
    const int lane = lane_index();
    const uint32_t address = staging_ + swizzled<8>(lane / 16 * 8 + lane % 8, warp_ % 4 * 2 + lane / 8 % 2);
    wait_until_stores_have_read();
    sync_warpgroup();
#pragma unroll
    for (int i = 0; i < Accumulators::kBlocks; i += 4) {
      asm volatile(
          "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address + i / 2 * 8 * 128),
          "r"(piece.blocks[i]), "r"(piece.blocks[i + 1]), "r"(piece.blocks[i + 2]), "r"(piece.blocks[i + 3])
          : "memory");
    }
  }

  const Gradients& out_;
  const Outputs& outputs_;
  uint32_t staging_;
  Piece right_;
  Coordinates corner_;
  int warp_, sent_ = kTileColumns;
};

// Float32 sums leave at once, since there are no registers for them to wait in. Eight lanes or four fill a sector.
class Float32Epilogue {
 public:
  static constexpr int kRegisters = 208, kParts = 1;
  static constexpr bool kHasNarrowTiles = true;
  using Outputs = StoredByLanes;

  __device__ Float32Epilogue(const WeightGemm& problem, const Outputs&, Shared&, int warp)
      : problem_(problem), warp_(warp) {}

  __device__ __forceinline__ void take(Accumulators& sums, const Tile& tile) {
    const Gradient& out = problem_.out.of(tile.expert);
    const WarpRows own = WarpRows::of(tile, warp_);
    const int row = own.first_row + lane_index() / 4, column = own.column_tile * kTileColumns + lane_index() % 4 * 2;
    const int blocks = (problem_.right.width - own.column_tile * kTileColumns) / 8;
    const int64_t down = problem_.transposed ? 1 : out.stride, across = problem_.transposed ? out.stride : 1;
    float* corner = static_cast<float*>(out.data) + problem_.out.index_of(tile.expert) * out.expert_stride +
                    row * down + column * across;
    const auto for_each_pair = [&](auto store) {
#pragma unroll
      for (int block = 0; block < Accumulators::kBlocks; ++block, corner += 8 * across) {
#pragma unroll
        for (int lower = 0; lower < 2; ++lower) {
          if (block >= blocks || lower * Piece::kRows >= own.rows) continue;
          store(corner + lower * Piece::kRows * down, float2{sums.at(block, lower, 0), sums.at(block, lower, 1)});
        }
      }
    };
    if (out.adds) {
      // Nothing else touches these places. The instruction is taken because it does not wait for the old value.
      for_each_pair([&](float* to, float2 pair) { atomicAdd(to, pair.x), atomicAdd(to + across, pair.y); });
    } else if (problem_.transposed) {
      for_each_pair([&](float* to, float2 pair) { to[0] = pair.x, to[across] = pair.y; });
    } else {
      for_each_pair([](float* to, float2 pair) { *reinterpret_cast<float2*>(to) = pair; });
    }
  }

  __device__ bool is_busy() const { return false; }
  __device__ void advance() {}

 private:
  const WeightGemm& problem_;
  int warp_;
};

// Enough to end the combine somewhat before the product. None where it would gain little, or hold the product up.
int clusters_for_combine(Launcher& launcher, const WeightGemm& problem, const Combine& combine) {
  constexpr int kColumnsPerTerm = 88;  // a multiprocessor sums a row in the time that it multiplies it by so many
  constexpr int kFewestWaves = 4, kFewestClusters = 4;  // too few cost far more than too many
  const int clusters = count_clusters(launcher), top_k = combine.top_k;
  const int m = problem.left.width, n = problem.right.width;
  const int64_t units = int64_t(problem.plan.experts) * count_units(ceil_div(m, kTileRows), ceil_div(n, kTileColumns));
  if (top_k < 3 || top_k > SideCombine::kMostChoices || units < kFewestWaves * clusters || combine.depth_parts > 1)
    return 0;
  const int cost = kColumnsPerTerm * ceil_div(top_k, SideCombine::kBatch) * SideCombine::kBatch / top_k;
  const int wanted = std::max(kFewestClusters, ceil_div(clusters * cost, cost + n) + 1);
  return wanted <= clusters / 5 ? wanted : 0;  // a narrower product waits for memory itself
}

void run(Launcher& launcher, const WeightGemm& problem, const Combine& beside) {
  if (problem.plan.most_rows == 0) return sm80::run(launcher, problem, beside);  // a tensor map needs rows
  const char* name = "an sm90 weight gradient";
  const WeightJob job(launcher, problem, {beside, clusters_for_combine(launcher, problem, beside)});
  if (job.side.clusters == 0) run(launcher, beside);
  launcher.with_element_type([&](auto type) {
    using T = decltype(type);
    if (problem.out.parts[0].is_float32) {
      launch_gemm<T, Float32Epilogue>(launcher, name, job);
    } else if (problem.transposed) {
      launch_gemm<T, TransposedEpilogue<T>>(launcher, name, job);
    } else {
      launch_gemm<T, UprightEpilogue<T>>(launcher, name, job);
    }
  });
}

}  // namespace moecore::sm90
