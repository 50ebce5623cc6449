// A block sums one tile of a weight's gradient over its expert's rows, or a share of them.
#include <utility>

#include "sm80/operands.cuh"

namespace moecore::sm80 {

// kWidth columns of a share's rows, a step of rows at a time.
template <class S, int kWidth>
class SummedOperand {
 public:
  __device__ SummedOperand(const Summed& source, const Plan& plan, const Share& share, int tile)
      : tokens_(source.by_token ? plan.rows + share.first_row : nullptr),
        stride_(uint32_t(source.stride / kVector)),
        offset_(opaque(Copy::offset(0))),
        row_(Copy::row(0)) {
    const int column = tile * kWidth + Copy::column();
    top_ = opaque(source.data + (tokens_ ? 0 : share.first_row * source.stride) + column);
    end_ = column < source.width ? share.rows : 0;
    find_rows();
  }

  __device__ __forceinline__ void request(uint32_t tile, int /* the next step */, Part part) {
#pragma unroll
    for (int pass = 0; pass < Copy::kPasses; ++pass) {
      if (!part.has(pass)) continue;
      copy_async(tile + Copy::after(offset_, pass), at_place(top_, rows_[pass] * stride_),
                 pass * Copy::kRowsPerPass < end_ - row_);
    }
    if (part.index < part.count - 1) return;
    row_ += S::kK;
    find_rows();
  }

 private:
  using Copy = TileCopy<S::kThreads, S::kK, kWidth>;

  // A step ahead of the copies that need them.
  __device__ void find_rows() {
    const int tokens_left = tokens_ ? end_ - row_ : 0;
#pragma unroll
    for (int pass = 0; pass < Copy::kPasses; ++pass) {
      const int below = pass * Copy::kRowsPerPass;
      rows_[pass] = below < tokens_left ? tokens_[row_ + below].token : row_ + below;
    }
  }

  const Row* const tokens_;
  const Element* top_;
  const uint32_t stride_, offset_;
  int row_, end_, rows_[Copy::kPasses];
};

template <class S, int kWidth, bool kMayGather>
__device__ inline auto summed_operand(const Summed& source, const Plan& plan, const Share& share, int tile) {
  if constexpr (kMayGather) {
    return SummedOperand<S, kWidth>(source, plan, share, tile);
  } else {
    using Operand = NMajorOperand<S, false, kWidth>;
    const int column = tile * kWidth + Operand::Copy::column();
    return Operand(source.data + share.first_row * source.stride + column, source.stride,
                   column < source.width ? share.rows : 0);
  }
}

// At most one operand has a row for each token, and registers are short for the other to allow for it too.
template <class T, class S, bool kRightGathers>
__global__ void __launch_bounds__(S::kThreads, S::kBlocksAtOnce)
    weight_gemm_kernel(const __grid_constant__ WeightGemm problem) {
  extern __shared__ __align__(128) unsigned char shared[];
  const int m = problem.left.width, n = problem.right.width;
  const int tiles_down = ceil_div(m, S::kM), tiles_across = ceil_div(n, S::kN);
  const TilePlace place = place_in_bands(blockIdx.x % (tiles_down * tiles_across), tiles_down, tiles_across);
  wait_for_previous_kernel();
  const Share share = problem.plan.share_at(blockIdx.x / (tiles_down * tiles_across), problem.shares);
  const int steps = ceil_div(share.rows, S::kK);
  auto left = summed_operand<S, S::kM, !kRightGathers>(problem.left, problem.plan, share, place.down);
  auto right = summed_operand<S, S::kN, kRightGathers>(problem.right, problem.plan, share, place.across);
  const auto request = [&](uint32_t stage, int step, Part part) {
    left.request(stage, step, part);
    right.request(stage + S::kABytes, step, part);
  };
  Product<T, S> product(shared);
  product.request_first_steps(steps, request);
  product.template accumulate<false, false>(steps, request);
  product.finish([&](Result<S> result, int top) {
    using Copy = TileCopy<S::kThreads, S::kResultRows, S::kN>;
    const Gradient out = problem.out.of(share.index);
    const int first_row = place.down * S::kM + top, column = place.across * S::kN + Copy::column();
    if (column >= n) return;
    const auto store = [&](const Gradient& to) {
#pragma unroll S::kEpilogueBatch
      for (int row = Copy::row(0); row < min(S::kResultRows, m - first_row); row += Copy::kRowsPerPass) {
        store_sums<T>(to, problem.out.index_of(share.index), (first_row + row) * to.stride + column,
                      result.at(row, Copy::column()));
      }
    };
    out.is_float32 || out.adds ? store(out) : store({out.data, out.expert_stride, out.stride});
  });
}

template <class S, bool kTransposed>
void launch_weight_gemm(Launcher& launcher, WeightGemm problem) {
  if (kTransposed) std::swap(problem.left, problem.right);
  const int64_t tiles = int64_t(problem.plan.experts) * problem.shares * ceil_div(problem.left.width, S::kM) *
                        ceil_div(problem.right.width, S::kN);
  launcher.with_element_type([&](auto type) {
    launcher.launch<weight_gemm_kernel<decltype(type), S, kTransposed>>("an sm80 weight gradient",
                                                                        {tiles, S::kThreads, S::kSharedBytes}, problem);
  });
}

void run(Launcher& launcher, const WeightGemm& problem, const Combine& beside) {
  moecore::run(launcher, beside);
  with_large_shape(launcher, [&](auto shape) {
    using S = decltype(shape);
    problem.transposed ? launch_weight_gemm<S, true>(launcher, problem)
                       : launch_weight_gemm<S, false>(launcher, problem);
  });
}

void run_thin(Launcher& launcher, const WeightGemm& problem) {
  if (problem.right.width > kMostThinColumns || problem.transposed) return run(launcher, problem, {});
  launch_weight_gemm<ThinShape, false>(launcher, problem);
}

}  // namespace moecore::sm80
