// Quantised experts on Hopper. Each decoder has a persistent kernel of its own: in one kernel for all, ptxas
// runs short of registers, and that of CUDA 12.0 takes minutes.
#pragma once

#include "sm90/packed/epilogue.cuh"
#include "sm90/packed/feed.cuh"
#include "sm90/packed/product.cuh"

namespace moecore::sm90::packed {

template <class T, class S, class F, bool kTransposed>
__device__ __forceinline__ void multiply(Shared<S>& shared, const Job& job, int group) {
  Product<T, S, F, kTransposed> product(shared, job);
  for (uint32_t ticket = 0;; ++ticket) {
    const Tile tile = same_in_all_lanes(shared.take_ticket(ticket));
    if (tile.steps == 0) return;
    const int column_tile = kGroups * tile.column_tile + group;
    if (column_tile * kGroupColumns < job.problem.b_width()) {
      Sums<S> sums = {};
      product.run(sums, tile, column_tile);
      TileWriter<T, S>(job.problem, tile, column_tile, shared.staging[group]).template run<kTransposed>(sums);
    } else {
      product.sit_out();
    }
  }
}

// The map is apart from the job, which older compilers would otherwise read through its address.
template <class T, class S, class F, bool kTransposed>
__global__ void __launch_bounds__(kThreads, S::kBlocksAtOnce)
    packed_kernel(const __grid_constant__ CUtensorMap codes_map, const Job job) {
  extern __shared__ __align__(1024) unsigned char shared_bytes[];
  Shared<S>& shared = *reinterpret_cast<Shared<S>*>(shared_bytes);
  const int warp = warp_index();
  if (threadIdx.x == 0) {
    for (int stage = 0; stage < kMostStages; ++stage) {
      shared.full[stage].expect_arrivals(1 + 32 * kFirstMathWarp);
      shared.empty[stage].expect_arrivals(32 * kMathWarps);
    }
    shared.ticket_ring.expect_arrivals(32, kThreads - 32);
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    prefetch_map(codes_map);
  }
  __syncthreads();
  wait_for_previous_kernel();
  if (warp < kFirstMathWarp) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(S::kFeedRegisters));
    warp == 0 ? feed_weights<S, F, kTransposed>(shared, job, codes_map) : feed_rows<S, F>(shared, job, warp - 1);
    commit_copies();
    wait_for_copies<0>();
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(S::kMathRegisters));
    multiply<T, S, F, kTransposed>(shared, job, (warp - kFirstMathWarp) / 4);
  }
}

template <class S, bool kTransposed>
int launch(Launcher& launcher, const RowGemm& problem) {
  const int bits = problem.packing.format == Format::kFp8 ? 8 : 4;
  const int rows = kTransposed ? problem.k : problem.b_width(), columns = kTransposed ? problem.n : problem.k;
  const Weights& codes = problem.b.parts[0];
  const CUtensorMap codes_map =
      make_map(launcher, codes.data, {round_up(columns, 32) * bits / 16, rows, problem.plan.experts},
               {codes.stride, codes.expert_stride}, kCodeBoxRows, (kTransposed ? kGroupColumns : kDepth) * bits / 16);
  const Job job{problem, ceil_div(problem.b_width(), kTileColumns), ceil_div(problem.k, kDepth),
                ceil_div(problem.adapter.rank, kDepth)};
  const Grid grid{S::kBlocksAtOnce * launcher.attribute(cudaDevAttrMultiProcessorCount), kThreads, sizeof(Shared<S>)};
  launcher.with_element_type([&](auto type) {
    using T = decltype(type);
    formats::with_format<T, kTransposed, false, true>(problem.packing, [&](auto choice) {
      using F = typename decltype(choice)::Decoder;
      launcher.launch<packed_kernel<T, S, F, kTransposed>>("a product with quantised weights", grid, codes_map, job);
    });
  });
  return kGroupColumns;
}

}  // namespace moecore::sm90::packed
