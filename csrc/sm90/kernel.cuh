// The persistent kernel behind the plain products. A Job says where the operands are, and an Epilogue what becomes
// of the sums.
#pragma once

#include "sm90/gather.cuh"
#include "sm90/math_warp.cuh"
#include "sm90/scheduler.cuh"
#include "sm90/side_combine.cuh"
#include "sm90/tma.cuh"

namespace moecore::sm90 {

template <class Job>
__device__ inline void fetch_operands(Shared& shared, const Job& job) {
  TicketReader tickets(shared);
  uint32_t turn = 0;
  for (Tile tile; (tile = tickets.next()).steps > 0;) {
    for (int step = 0; step < tile.steps; ++step, ++turn) {
      shared.stage_ring.wait_until_empty(turn);
      job.fetch(shared, turn, tile, step);
    }
  }
}

template <class Job, class Epilogue>
struct Arguments {
  Job job;
  typename Epilogue::Outputs outputs;
};

template <class Math, class Job, class Epilogue>
__global__ void __cluster_dims__(kClusterBlocks, 1, 1) __launch_bounds__(kThreads, 1)
    gemm_kernel(const __grid_constant__ Arguments<Job, Epilogue> arguments) {
  const Job& job = arguments.job;
  extern __shared__ __align__(1024) unsigned char shared_bytes[];
  Shared& shared = *reinterpret_cast<Shared*>(shared_bytes);
  const int warp = warp_index();
  if (threadIdx.x == 0) {
    constexpr int kGatherThreads = Job::kGathers ? 32 * kGatherWarps : 0;
    shared.stage_ring.expect_arrivals(1 + kGatherThreads, kClusterBlocks * kMathWarps);
    shared.ticket_ring.expect_arrivals(32, 1 + kGatherThreads + 32 * kMathWarps);
    shared.mailbox_ring.expect_arrivals(1, 1);
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    prefetch_map(job.b_maps[0]);
  }
  __syncthreads();
  sync_cluster();
  const bool is_beside_decoding = !Job::kWeightGradient && job.schedule.decoded.counts;
  is_beside_decoding ? let_next_kernel_start() : wait_for_previous_kernel();
  if constexpr (Job::kWeightGradient) combine_first<typename Math::Type>(shared, job.side);

  constexpr int kFeedRegisters = 3 * kRegistersAtLaunch - 2 * Epilogue::kRegisters;
  // A block must outlive its peer's use of its shared memory, hence the closing syncs.
  if (warp < kFirstMathWarp) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kFeedRegisters));
    if (warp == kTmaWarp) {
      if (lane_index() == 0) fetch_operands(shared, job);
    } else if (warp == kSchedulerWarp) {
      Scheduler<Job::kWeightGradient>(shared, job.schedule).run(Job::kGathers);
      if (is_beside_decoding) wait_for_previous_kernel();  // The next kernel takes this one's end for the end of both.
    } else if constexpr (Job::kWeightGradient) {
      gather_summed(shared, job.gathered, job.schedule.plan.rows);
    } else if constexpr (Job::kGathers) {
      gather_rows(shared, job.gathered, job.adapter_steps);
    }
    sync_cluster();
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Epilogue::kRegisters));
    Math(shared, job, arguments.outputs, warp - kFirstMathWarp).run();
    sync_cluster();
  }
}

// A third of L2 for the rows that stay: the rest holds what streams, and what both of its halves have a copy of.
inline int band_bytes(Launcher& launcher) { return launcher.attribute(cudaDevAttrL2CacheSize) / 3; }

inline int count_clusters(Launcher& launcher) {
  return std::max(1, launcher.attribute(cudaDevAttrMultiProcessorCount) / kClusterBlocks);
}

template <class T, class Epilogue, template <class, class, class> class Math = MathWarp, class Job>
void launch_gemm(Launcher& launcher, const char* name, const Job& job) {
  const Grid grid{count_clusters(launcher) * kClusterBlocks, kThreads, sizeof(Shared)};
  launcher.launch<gemm_kernel<Math<T, Job, Epilogue>, Job, Epilogue>>(
      name, grid, Arguments<Job, Epilogue>{job, {launcher, job.problem}});
}

}  // namespace moecore::sm90
