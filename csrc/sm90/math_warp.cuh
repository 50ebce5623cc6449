// The warps that multiply.
//
// An epilogue takes a finished tile in a moment, packed to 16 bits, so that the next tile's products start at once.
// It then sends the tile out a little at a time, between that tile's steps. A warp has about 900 cycles in each
// step before the tensor cores run dry, and whatever the loop itself spends is lost to the epilogue.
//
// An Epilogue has take(sums, tile), is_busy() and advance(), which sends one of at most kParts parts. kRegisters is
// what it needs in each thread, and kHasNarrowTiles says that it can do without the sums' right half.
// Its Outputs, made on the host, describe where the tiles go.
#pragma once

#include "sm90/tma.cuh"
#include "sm90/wgmma.cuh"

namespace moecore::sm90 {

// A multiplying warp's view of the stages.
class StageReader {
 protected:
  __device__ StageReader(Shared& shared, int warp)
      : shared_(shared),
        warpgroup_(warp / 4),
        a_panel_(same_in_all_lanes(descriptor_start(shared.a_stage(0) + warp / 4 * kPanelBytes))),
        b_panels_(same_in_all_lanes(descriptor_start(shared.b_stage(0)))) {
    // Either block may write into the other's stages, so two lanes tell both when one is free.
    empty_barriers_ = lane_index() < kClusterBlocks ? address_in_block(&shared.stage_ring.empty(0), lane_index()) : 0;
    asm volatile("" : "+r"(empty_barriers_));
  }

  // Returns what to add to the descriptors of the panels.
  __device__ uint32_t wait_for_stage() {
    const uint32_t stage = turn_ % kStages * ((kABytes + kBBytes) / 16);
    shared_.stage_ring.wait_until_full(turn_++);
    return stage;
  }

  // With no rows in this tile, the warp leaves the tensor cores to the other warpgroup.
  __device__ void sit_out(const Tile& tile) {
    for (int step = 0; step < tile.steps; ++step) {
      shared_.stage_ring.wait_until_full(turn_);
      free_stage(turn_++);
    }
    __syncwarp();
  }

  __device__ void free_stage(uint32_t turn) const {
    arrive_at(empty_barriers_ + turn % kStages * sizeof(Barrier), empty_barriers_ != 0);
  }

  Shared& shared_;
  const int warpgroup_;
  const uint32_t a_panel_, b_panels_;
  uint32_t empty_barriers_, turn_ = 0;
};

template <class T, class Job, class Epilogue>
class MathWarp : StageReader {
 public:
  using Type = T;

  __device__ MathWarp(Shared& shared, const Job& job, const typename Epilogue::Outputs& outputs, int warp)
      : StageReader(shared, warp), job_(job), epilogue_(job.problem, outputs, shared, warp) {}

  __device__ __forceinline__ void run() {
    TicketReader tickets(shared_);
    while (true) {
      const Tile tile = same_in_all_lanes(tickets.next());
      turn_ = same_in_all_lanes(turn_);
      if (tile.rows > warpgroup_ * kWarpgroupRows) {
        if (Epilogue::kHasNarrowTiles && job_.is_narrow(tile)) {
          multiply<true>(tile);
        } else {
          multiply<false>(tile);
        }
      } else if (tile.steps > 0) {
        sit_out(tile);
      } else {
        while (epilogue_.is_busy()) epilogue_.advance();
        return wait_until_stores_have_read();
      }
    }
  }

 private:
  // The second warpgroup lets the first finish this many steps ahead, so that each takes its tile while the other
  // has the tensor cores.
  static constexpr int kLead = 3, kLeadBarrier = 3;

  template <bool kNarrow>
  __device__ __forceinline__ void multiply(const Tile& tile) {
    Accumulators sums;
    constexpr int kParts = Epilogue::kParts;
    const bool staggered = tile.rows > kWarpgroupRows && tile.steps >= 2 * kStages;
    // Time counts kParts to a step, so the epilogue's parts are due tile.steps apart; the warpgroups' alternate.
    const int end = same_in_all_lanes(tile.steps * kParts);
    const int yields_at = same_in_all_lanes(staggered && warpgroup_ == 1 ? end - kLead * kParts : 0);
    int due = warpgroup_ * (tile.steps / 2);

    start_step<kNarrow, true>(sums);
#pragma unroll 1
    for (int now = kParts; now < end; now += kParts) {
      if (now > due) {
        due += tile.steps;
        if (epilogue_.is_busy()) epilogue_.advance();
      }
      if (now == yields_at) asm volatile("bar.sync %0, 256;" ::"n"(kLeadBarrier) : "memory");
      start_step<kNarrow, false>(sums);
      wait_for_products<1>();
      free_stage(turn_ - 2);
    }
    if (staggered && warpgroup_ == 0) asm volatile("bar.arrive %0, 256;" ::"n"(kLeadBarrier) : "memory");
    if constexpr (Job::kWeightGradient) job_.prefetch_earlier(tile);
    while (epilogue_.is_busy()) epilogue_.advance();
    wait_for_products<0>();
    free_stage(turn_ - 1);
    sums.pin<kNarrow>();
    epilogue_.take(sums, tile);
  }

  template <bool kNarrow, bool kFirst>
  __device__ __forceinline__ void start_step(Accumulators& sums) {
    const uint32_t stage = wait_for_stage();
    start_products<T, !Job::kWeightGradient, Job::kBKMajor, kNarrow, kFirst>(sums, a_panel_ + stage, b_panels_ + stage);
  }

  const Job& job_;
  Epilogue epilogue_;
};

}  // namespace moecore::sm90
