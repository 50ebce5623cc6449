// Each block looks after one expert. If that has too many slots, the block finds the priority of the last one that
// fits, a byte at a time, and empties those after it. Slots of equal priority queue in their own order.
#include "routing/scores.cuh"

namespace moecore {

constexpr int kDropThreads = 1024, kDropWarps = kDropThreads / 32, kDropBatch = 4;

__global__ void __launch_bounds__(kDropThreads) drop_kernel(const __grid_constant__ Selection problem) {
  __shared__ int histogram[256], ties[kDropWarps], room_left;
  __shared__ uint32_t found;
  const Scoring& scoring = problem.scoring;
  const int expert = blockIdx.x, warp = threadIdx.x / 32, slots = scoring.tokens * scoring.top_k;
  const bool by_score = problem.capacity.drops_by_score;
  wait_for_previous_kernel();
  int room = int(scoring.counts[scoring.experts + expert]);
  if (room == scoring.counts[expert]) return;

  // Each warp visits a run of slots in order, with visit(is this expert's, priority, place). A low priority goes first.
  const int run = round_up(ceil_div(slots, kDropWarps), 32 * kDropBatch);
  const auto for_each_slot = [&](auto visit) {
    for (int first = warp * run; first < min(slots, (warp + 1) * run); first += 32 * kDropBatch) {
      bool is_own[kDropBatch];
#pragma unroll
      for (int i = 0; i < kDropBatch; ++i) {
        const int slot = first + 32 * i + lane_index();
        is_own[i] = slot < slots && scoring.chosen[slot] == expert;
      }
#pragma unroll
      for (int i = 0; i < kDropBatch; ++i) {
        if (!__any_sync(kWholeWarp, is_own[i])) continue;
        const int slot = first + 32 * i + lane_index(), choice = slot % scoring.top_k;
        const int place = slot / scoring.top_k * scoring.choices + choice;
        visit(is_own[i], by_score && is_own[i] ? ~key_of(problem.scores[place]) : uint32_t(choice), place);
      }
    }
  };

  uint32_t last = 0;
  for (int shift = by_score ? 24 : 0; shift >= 0; shift -= 8) {
    if (threadIdx.x < 256) histogram[threadIdx.x] = 0;
    __syncthreads();
    for_each_slot([&](bool is_own, uint32_t priority, int) {
      if (is_own && (priority ^ last) >> shift < 256) atomicAdd(histogram + (priority >> shift & 255), 1);
    });
    __syncthreads();
    for (int digit = lane_index(), before = 0; warp == 0 && digit < 256; digit += 32) {
      const int through = before + sum_up_to_lane(histogram[digit]), earlier = through - histogram[digit];
      if (earlier <= room && room < through) found = last | digit << shift, room_left = room - earlier;
      before = __shfl_sync(kWholeWarp, through, 31);
    }
    __syncthreads();
    last = found, room = room_left;
  }

  int tied = 0;
  for_each_slot([&](bool is_own, uint32_t priority, int) {
    tied += __popc(__ballot_sync(kWholeWarp, is_own && priority == last));
  });
  if (lane_index() == 0) ties[warp] = tied;
  __syncthreads();
  room -= __reduce_add_sync(kWholeWarp, lane_index() < warp ? ties[lane_index()] : 0);
  for_each_slot([&](bool is_own, uint32_t priority, int place) {
    const unsigned equals = __ballot_sync(kWholeWarp, is_own && priority == last);
    const bool is_late = priority == last && __popc(equals & ((1u << lane_index()) - 1)) >= room;
    if (is_own && (priority > last || is_late)) problem.ids[place] = -1;
    room -= __popc(equals);
  });
}

void drop_slots(Launcher& launcher, const Selection& problem) {
  launcher.launch<drop_kernel>("dropping slots", {problem.scoring.experts, kDropThreads}, problem);
}

}  // namespace moecore
