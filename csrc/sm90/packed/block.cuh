// The tiles of Hopper's product with quantised weights, and the shared memory through which its warps work together.
#pragma once

#include "sm90/tma.cuh"

namespace moecore::sm90::packed {

// A tile is two warpgroups wide, which halves the rows to fetch.
constexpr int kGroups = 2, kGroupColumns = kTileColumns / kGroups;

// The weights are decoded again for each tile of rows, so these are as tall as the registers allow.
struct Tall {
  static constexpr int kMostRows = 176, kFewerRows = 128, kFewestRows = 64;  // the heights that a tile can have
  static constexpr int kBlocksAtOnce = 1, kRingBytes = 192 * 1024, kFeedRegisters = 40, kMathRegisters = 232;
};

// With few rows decoding sets the pace, and twice the warps do it faster.
struct Low {
  static constexpr int kMostRows = 48, kFewerRows = 32, kFewestRows = 16;
  static constexpr int kBlocksAtOnce = 2, kRingBytes = 78 * 1024, kFeedRegisters = 32, kMathRegisters = 104;
};

// A warpgroup's finished sums pass through shared memory so many rows at a time, padded to spread over the banks.
constexpr int kStagedRows = 32, kStagedRowBytes = 4 * kGroupColumns + 16;

constexpr int kMostStages = 6;

template <class S>
struct alignas(1024) Shared {
  unsigned char ring[S::kRingBytes];
  unsigned char staging[kGroups][kStagedRows * kStagedRowBytes];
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
static_assert(sizeof(Shared<Tall>) <= 227 * 1024 && sizeof(Shared<Low>) <= 113 * 1024);

// Of each strip of 16 columns, a lane's sums[4b + 2l + c] is for column 8l + lane / 4 of row 8b + 2 * (lane % 4) + c.
template <class S>
using Sums = float[2][S::kMostRows / 2];

// A stage has the rows as one swizzled panel, then each plane's words for each warpgroup, then each warpgroup's codes.
template <class S, class F>
struct Stage {
  static constexpr int kGroupWordBytes = 4 * kGroupColumns, kPlaneBytes = kGroups * kGroupWordBytes;
  static constexpr int kGroupCodeBytes = kGroupColumns * kDepth * F::kBits / 8;
  static constexpr int kWords = 2 * kDepth * S::kMostRows, kCodes = kWords + F::kPlanes * kPlaneBytes;
  static constexpr int kBytes = kCodes + kGroups * kGroupCodeBytes, kCount = S::kRingBytes / kBytes;
  static_assert(kBytes % 1024 == 0 && kCount <= kMostStages);
};

// A place in the ring of stages.
template <class S, class F>
class Turn {
 public:
  __device__ explicit Turn(Shared<S>& shared) : shared_(shared) {}

  // These two return the stage's address.
  __device__ uint32_t wait_until_full() const { return full().wait(parity_), address(); }
  __device__ uint32_t wait_until_empty() const { return empty().wait(parity_ ^ 1), address(); }

  __device__ Barrier& full() const { return shared_.full[stage_]; }
  __device__ Barrier& empty() const { return shared_.empty[stage_]; }

  __device__ void advance() {
    const bool wraps = stage_ == Stage<S, F>::kCount - 1;
    stage_ = wraps ? 0 : stage_ + 1;
    parity_ ^= wraps;
  }

 private:
  __device__ uint32_t address() const { return shared_address(shared_.ring) + stage_ * Stage<S, F>::kBytes; }

  Shared<S>& shared_;
  uint32_t stage_ = 0, parity_ = 0;
};

struct Job {
  RowGemm problem;
  int column_tiles, own_steps, adapter_steps;

  __device__ int steps() const { return own_steps + adapter_steps; }
};

}  // namespace moecore::sm90::packed
