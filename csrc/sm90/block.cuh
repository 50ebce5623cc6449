// A block's warps, and the shared memory through which they work together.
#pragma once

#include "sm90/barrier.cuh"

namespace moecore::sm90 {

constexpr int kDepth = 64;  // summed columns in a step: 128 bytes, one row of the swizzle
constexpr int kStages = 4, kTickets = 2, kClusterBlocks = 2;

// The first warpgroup feeds the other two, which multiply 64 rows each.
constexpr int kTmaWarp = 0, kSchedulerWarp = 1, kFirstGatherWarp = 2, kGatherWarps = 2;
constexpr int kFirstMathWarp = 4, kMathWarps = 8, kThreads = 32 * (kFirstMathWarp + kMathWarps);
constexpr int kRegistersAtLaunch = 168;  // for each thread, before the feeding warps give some to the others
constexpr int kWarpRows = kTileRows / kMathWarps, kWarpgroupRows = 4 * kWarpRows;

// Both operands are stored as panels of 64 rows or columns by one step.
constexpr int kPanel = 64, kPanelBytes = 2 * kPanel * kDepth;
constexpr int kABytes = kTileRows / kPanel * kPanelBytes, kBBytes = kTileColumns / kPanel * kPanelBytes;

constexpr int kStagingBytes = 8 * 2 * kTileColumns;  // eight of a warp's rows on their way out

struct alignas(16) Tile {
  int expert;  // or the share of one, where a weight gradient has shares
  int column_tile;
  int first_row, rows;            // of the output
  int steps;                      // none when the work has run out
  int first_summed, summed_rows;  // of a weight gradient; in a product of rows, its first step and its part of the sum
  int shares_b;                   // with the other block of the cluster, so that each fetches half
};

constexpr int kTicketSteps = 3;

struct Ticket {
  Tile tile;
  int tokens[kTicketSteps * kDepth];  // of the first rows to gather
};

struct alignas(1024) Shared {
  unsigned char stages[kStages][kABytes + kBBytes];
  unsigned char staging[kMathWarps][kStagingBytes];
  Ticket tickets[kTickets];
  int4 mailbox;  // the first block tells the second which unit of work they have
  Ring<kStages> stage_ring;
  Ring<kTickets> ticket_ring;
  Ring<1> mailbox_ring;

  __device__ uint32_t a_stage(uint32_t turn) const { return shared_address(stages[turn % kStages]); }
  __device__ uint32_t b_stage(uint32_t turn) const { return a_stage(turn) + kABytes; }
};
static_assert(sizeof(Shared) <= 227 * 1024);

// After a shuffle the compiler knows that the lanes agree, and keeps what follows in uniform registers.
// Nor can it work the value out again in every step of a loop.
__device__ inline int same_in_all_lanes(int value) { return __shfl_sync(kWholeWarp, value, 0); }

__device__ inline Tile same_in_all_lanes(Tile tile) {
  tile.expert = same_in_all_lanes(tile.expert);
  tile.first_row = same_in_all_lanes(tile.first_row);
  tile.column_tile = same_in_all_lanes(tile.column_tile);
  tile.rows = same_in_all_lanes(tile.rows);
  tile.steps = same_in_all_lanes(tile.steps);
  return tile;
}

__device__ inline int warp_index() { return same_in_all_lanes(threadIdx.x / 32); }

// One warp's view of the tiles that the scheduler hands to its block.
class TicketReader {
 public:
  __device__ explicit TicketReader(Shared& shared) : shared_(shared) {}

  __device__ const Ticket& open() {
    shared_.ticket_ring.wait_until_full(turn_);
    return shared_.tickets[turn_ % kTickets];
  }

  __device__ void close() { shared_.ticket_ring.empty(turn_++).arrive(); }

  __device__ Tile next() {
    const Tile tile = open().tile;
    close();
    return tile;
  }

 private:
  Shared& shared_;
  uint32_t turn_ = 0;
};

}  // namespace moecore::sm90
