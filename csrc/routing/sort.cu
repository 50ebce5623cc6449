// A stable counting sort of the slots by expert. Each block takes a run of slots, and each warp a run of those.
#include <algorithm>
#include <cassert>

#include "common/vector.cuh"

namespace moecore {

struct SortJob : Sort {
  int slots_per_warp;
};

// The lanes that have this lane's expert. A vote on each bit is far quicker than match.any on 32 different values.
__device__ inline unsigned lanes_with_same(int expert, int experts) {
  unsigned same = kWholeWarp;
  for (int bit = 1; bit <= experts; bit *= 2) {
    const bool set = (expert + 1) & bit;
    same &= __ballot_sync(kWholeWarp, set) ^ (set ? 0u : kWholeWarp);
  }
  return same;
}

template <class T>
__device__ inline float weight_of_slot(const Sort& sort, int slot) {
  if (slot >= sort.plan.slots) return 0.0f;
  return sort.weights_are_float32 ? sort.weights.at<float>(slot)
                                  : unpack<T>(uint32_t(sort.weights.at<Element>(slot))).x;
}

__device__ inline int first_slot_of_lane(const SortJob& job) {
  return (blockIdx.x * blockDim.x + threadIdx.x) / 32 * job.slots_per_warp + lane_index();
}

__device__ inline void clear_shared(int* values, int count) {
  for (int i = threadIdx.x; i < count; i += blockDim.x) values[i] = 0;
  __syncthreads();
}

__device__ inline void count_slots_of_warp(const SortJob& job, int* counts) {
#pragma unroll 4
  for (int i = 0; i < job.slots_per_warp; i += 32) {
    const int expert = job.ids.of_slot(first_slot_of_lane(job) + i);
    if (expert >= 0) atomicAdd(counts + expert, 1);
  }
  __syncthreads();
}

// Where the threads outnumber the experts, several share each one's column of counts.
__device__ inline void add_up_blocks(const SortJob& job, int* totals, int* in_earlier_blocks) {
  constexpr int kBatch = 16;
  const int experts = job.plan.experts, sharers = max(1, int(blockDim.x) / experts);
  for (int i = threadIdx.x; i < sharers * experts; i += blockDim.x) {
    const int expert = i % experts;
    int total = 0, earlier = 0;
    for (int first = i / experts; first < gridDim.x; first += kBatch * sharers) {
      int counts[kBatch];
#pragma unroll
      for (int j = 0; j < kBatch; ++j) {
        const int block = first + j * sharers;
        counts[j] = block < gridDim.x ? job.block_counts[block * experts + expert] : 0;
      }
#pragma unroll
      for (int j = 0; j < kBatch; ++j) {
        total += counts[j];
        earlier += first + j * sharers < blockIdx.x ? counts[j] : 0;
      }
    }
    atomicAdd(totals + expert, total);
    atomicAdd(in_earlier_blocks + expert, earlier);
  }
}

// By one warp: starts[i] = the sum of ceil(counts[j] / unit) over j < i, for i up to and including `count`.
__device__ inline void write_starts(const int* counts, int count, int unit, int* starts) {
  int total = 0;
  for (int first = 0; first <= count; first += 32) {
    const int i = first + lane_index();
    const int own = i < count ? ceil_div(counts[i], unit) : 0;
    const int through = total + sum_up_to_lane(own);
    if (i <= count) starts[i] = through - own;
    total = __shfl_sync(kWholeWarp, through, 31);
  }
}

__device__ inline void write_tiles(const Plan& plan, const int* offsets, const int* first_tiles) {
  for (int expert = threadIdx.x; expert < plan.experts; expert += blockDim.x) {
    RowTile* tile = plan.tiles + first_tiles[expert];
    for (int row = offsets[expert], end = offsets[expert + 1]; row < end; row += plan.tile_rows) {
      *tile++ = {expert, row, min(plan.tile_rows, end - row)};
    }
  }
  for (int i = first_tiles[plan.experts] + threadIdx.x; i < plan.max_tiles; i += blockDim.x) plan.tiles[i] = {-1};
}

__device__ inline void rank_experts(const Plan& plan, const int* totals) {
  const int warps = blockDim.x / 32;
  for (int expert = blockIdx.x * warps + threadIdx.x / 32; expert < plan.experts; expert += gridDim.x * warps) {
    int busier = 0;
    for (int other = lane_index(); other < plan.experts; other += 32) {
      busier += totals[other] > totals[expert] || (totals[other] == totals[expert] && other < expert);
    }
    busier = __reduce_add_sync(kWholeWarp, busier);
    if (lane_index() == 0) plan.by_size[busier] = expert;
  }
}

__global__ void __launch_bounds__(1024) count_kernel(const __grid_constant__ SortJob job) {
  extern __shared__ int counters[];
  const int experts = job.plan.experts;
  clear_shared(counters, experts);
  wait_for_previous_kernel();
  count_slots_of_warp(job, counters);
  for (int i = threadIdx.x; i < experts; i += blockDim.x) job.block_counts[blockIdx.x * experts + i] = counters[i];
}

template <class T>
__global__ void __launch_bounds__(1024, 1) sort_kernel(const __grid_constant__ SortJob job) {
  extern __shared__ int counters[];
  const Plan& plan = job.plan;
  const int experts = plan.experts, warps = blockDim.x / 32, warp = threadIdx.x / 32;
  int* const of_warp = counters + warp * experts;
  int* const totals = counters + warps * experts;
  int* const in_earlier_blocks = totals + experts;
  int* const offsets = in_earlier_blocks + experts;
  int* const first_tiles = offsets + experts + 1;

  clear_shared(counters, (warps + 2) * experts);
  wait_for_previous_kernel();
  float next_weight = weight_of_slot<T>(job, first_slot_of_lane(job));
  if (gridDim.x > 1) add_up_blocks(job, totals, in_earlier_blocks);
  count_slots_of_warp(job, of_warp);

  // Each warp's count becomes the rank of its first slot among that expert's.
  for (int expert = threadIdx.x; expert < experts; expert += blockDim.x) {
    int rank = in_earlier_blocks[expert];
#pragma unroll 8
    for (int i = 0; i < warps; ++i) {
      const int count = counters[i * experts + expert];
      counters[i * experts + expert] = rank;
      rank += count;
    }
    if (gridDim.x == 1) totals[expert] = rank;
  }
  __syncthreads();
  const bool lists_tiles = blockIdx.x == 0 && plan.max_tiles > 0;
  if (warp == 0) write_starts(totals, experts, 1, offsets);
  if (warp == 1 && lists_tiles) write_starts(totals, experts, plan.tile_rows, first_tiles);
  __syncthreads();
  if (offsets[experts] > plan.most_rows)
    __assert_fail("moecore: more slots are filled than max_filled", __FILE__, __LINE__, __func__);

  for (int i = 0; i < job.slots_per_warp; i += 32) {
    const int slot = first_slot_of_lane(job) + i, expert = job.ids.of_slot(slot);
    const float weight = next_weight;
    if (i + 32 < job.slots_per_warp) next_weight = weight_of_slot<T>(job, slot + 32);
    const unsigned same = lanes_with_same(expert, experts);
    const int before = __popc(same & ((1u << lane_index()) - 1));
    const int row = expert < 0 ? -1 : offsets[expert] + of_warp[expert] + before;
    __syncwarp();
    if (expert >= 0) {
      if (before == 0) of_warp[expert] += __popc(same);
      plan.rows[row] = {slot / job.ids.top_k, weight};
    }
    if (slot < plan.slots) plan.row_of_slot[slot] = row;
    __syncwarp();
  }

  if (lists_tiles) write_tiles(plan, offsets, first_tiles);
  if (job.ranks_experts) rank_experts(plan, totals);
  if (blockIdx.x == 0) {
    for (int i = threadIdx.x; i <= experts; i += blockDim.x) plan.offsets[i] = offsets[i];
    if (threadIdx.x < kWorkCounters) job.work_counters[threadIdx.x] = 0;
  }
}

void run(Launcher& launcher, const Sort& problem) {
  constexpr int kSlotsForOneBlock = 1024;  // up to here a second launch costs more than it shares out
  constexpr int kWarpCounters = 8192;      // keeps a block within every GPU's shared memory
  const int slots = problem.plan.slots, experts = problem.plan.experts;
  const int most_blocks = slots <= kSlotsForOneBlock ? 1 : std::min(kMaxSortBlocks, ceil_div(slots, 256));
  const int warps =
      std::min(std::clamp(ceil_div(slots, 32 * most_blocks), 4, 32), std::max(2, kWarpCounters / experts));
  const SortJob job{problem, 32 * std::max(1, ceil_div(slots, most_blocks * warps * 32))};
  const int blocks = std::max(1, ceil_div(slots, warps * job.slots_per_warp));
  if (blocks > 1) launcher.launch<count_kernel>("counting slots", {blocks, 32 * warps, 4 * experts}, job);
  launcher.with_element_type([&](auto type) {
    launcher.launch<sort_kernel<decltype(type)>>("sorting slots", {blocks, 32 * warps, 4 * ((warps + 4) * experts + 2)},
                                                 job);
  });
}

}  // namespace moecore
