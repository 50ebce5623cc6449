// The tiles of Hopper's product with quantised weights, and the shared memory through which its warps work together.
//
// The weights are decoded in registers, again for each tile of rows, so tiles are as tall as the registers allow. They
// are also two warpgroups wide, which halves the rows to fetch.
#pragma once

#include "sm90/tma.cuh"

namespace moecore::sm90::packed {

constexpr int kMostRows = 176, kFewerRows = 128, kFewestRows = 64;  // the heights that tiles can have
constexpr int kGroups = 2, kGroupColumns = kTileColumns / kGroups;

// A stage has the rows as one swizzled panel, then each plane's words for each warpgroup, then each warpgroup's codes.
constexpr int kGroupWordBytes = 4 * kGroupColumns, kPlaneBytes = kGroups * kGroupWordBytes;
constexpr int kWords = 2 * kDepth * kMostRows, kCodes = kWords + 2 * kPlaneBytes;

// A warpgroup's finished sums pass through this: 32 rows of floats or 64 of elements, padded to spread over the banks.
constexpr int kStagingBytes = 64 * (2 * kGroupColumns + 16);

constexpr int kMostStages = 6, kRingBytes = 192 * 1024;

struct alignas(1024) Shared {
  unsigned char ring[kRingBytes];
  unsigned char staging[kGroups][kStagingBytes];
  Tile tickets[kTickets];
  Barrier full[kMostStages], empty[kMostStages];
  Ring<kTickets> ticket_ring;

  // For every thread but the first warp's, which writes them.
  __device__ Tile take_ticket(uint32_t turn) {
    ticket_ring.wait_until_full(turn);
    const Tile tile = tickets[turn % kTickets];
    ticket_ring.empty(turn).arrive();
    return tile;
  }
};
static_assert(sizeof(Shared) <= 227 * 1024);

// Of each strip of 16 columns, a lane's sums[4b + 2l + c] is for column 8l + lane / 4 of row 8b + 2 * (lane % 4) + c.
using Sums = float[2][kMostRows / 2];

// A place in the ring, for codes of kBits.
template <int kBits>
class Turn {
 public:
  static constexpr int kGroupCodeBytes = kGroupColumns * kDepth * kBits / 8;
  static constexpr int kStageBytes = kCodes + kGroups * kGroupCodeBytes, kStages = kRingBytes / kStageBytes;
  static_assert(kStages <= kMostStages);

  __device__ explicit Turn(Shared& shared) : shared_(shared) {}

  // These two return the stage's address.
  __device__ uint32_t wait_until_full() const { return full().wait(parity_), address(); }
  __device__ uint32_t wait_until_empty() const { return empty().wait(parity_ ^ 1), address(); }

  __device__ Barrier& full() const { return shared_.full[stage_]; }
  __device__ Barrier& empty() const { return shared_.empty[stage_]; }

  __device__ void advance() {
    const bool wraps = stage_ == kStages - 1;
    stage_ = wraps ? 0 : stage_ + 1;
    parity_ ^= wraps;
  }

  __device__ void make_uniform() { stage_ = same_in_all_lanes(stage_), parity_ = same_in_all_lanes(parity_); }

 private:
  __device__ uint32_t address() const { return shared_address(shared_.ring) + stage_ * kStageBytes; }

  Shared& shared_;
  uint32_t stage_ = 0, parity_ = 0;
};

struct Job {
  CUtensorMap codes_map;
  RowGemm problem;
  int column_tiles, own_steps, adapter_steps;

  __device__ int steps() const { return own_steps + adapter_steps; }
};

}  // namespace moecore::sm90::packed
