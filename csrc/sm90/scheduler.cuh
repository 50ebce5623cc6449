// One warp in each block decides which tile comes next.
//
// A cluster takes a unit of two tiles at a time, from a counter, so that it does not matter how unequal the tiles
// are or what else runs on the GPU. The order in which tiles are taken never changes their sums.
#pragma once

#include "sm90/tma.cuh"

namespace moecore::sm90 {

struct Schedule {
  Plan plan;
  int* work_counter;
  int column_tiles;
  int steps;        // of a product of rows
  int output_rows;  // of a weight gradient
  int band_bytes;
  int shares = 1;         // of each expert's rows in a weight gradient, and otherwise of its steps
  int late_clusters = 0;  // the first ones, which have other work before this
  Progress decoded{};
};

struct Place {
  int row_tile, column_tile;
  bool shares_b;
};

__host__ __device__ inline int count_units(int row_tiles, int column_tiles) {
  return row_tiles / 2 * column_tiles + row_tiles % 2 * ceil_div(column_tiles, 2);
}

// A unit is two tiles of rows under one of columns or, for an odd last tile of rows, two of columns. The pairs of
// row tiles form bands, each walked downwards first: its rows stay in L2 while the columns stream past once.
__device__ inline Place place_unit(int unit, int rank, int row_tiles, int column_tiles, int pairs_that_fit) {
  const int pairs = row_tiles / 2;
  const int bands = max(1, (pairs + pairs_that_fit / 2) / pairs_that_fit), full_height = max(1, ceil_div(pairs, bands));
  const int band = min(unit / (full_height * column_tiles), max(0, pairs - 1) / full_height);
  const int top = band * full_height, height = min(full_height, pairs - top);
  const int units_per_two_columns = 2 * height + (top + height == pairs ? row_tiles % 2 : 0);
  unit -= top * column_tiles;
  const int left = unit / units_per_two_columns * 2, within = unit % units_per_two_columns;
  if (within >= min(2, column_tiles - left) * height) return {row_tiles - 1, left + rank, false};
  const bool right = within >= height;
  return {2 * (top + within - (right ? height : 0)) + rank, left + right, true};
}

template <bool kWeightGradient>
class Scheduler {
 public:
  __device__ Scheduler(Shared& shared, const Schedule& schedule) : shared_(shared), schedule_(schedule) {
    read_window();
  }

  __device__ void run(bool lists_tokens) {
    for (uint32_t turn = 0;; ++turn) {
      shared_.ticket_ring.wait_until_empty(turn);
      Ticket& ticket = shared_.tickets[turn % kTickets];
      const Tile tile = tile_of_unit(claim_unit(turn));
      if (lane_index() == 0) ticket.tile = tile;
      if (lists_tokens) {
        const int first = kWeightGradient ? tile.first_summed : tile.first_row;
        const int count = kWeightGradient ? tile.summed_rows : tile.rows;
#pragma unroll
        for (int i = 0; i < (kWeightGradient ? kTicketSteps * kDepth : kTileRows); i += 32) {
          const int row = i + lane_index();
          ticket.tokens[row] = row < count ? schedule_.plan.rows[first + row].token : 0;
        }
      }
      if (!kWeightGradient && schedule_.decoded.counts && tile.steps > 0) wait_until_decoded(tile.expert);
      shared_.ticket_ring.full(turn).arrive();
      if (tile.steps == 0) return;
    }
  }

 private:
  // The units that every cluster claims at once, before finishing any, are dealt out in turn, there and back.
  static constexpr int kDealtRounds = kTickets + 1;

  __device__ int claim_unit(uint32_t turn) {
    const int clusters = gridDim.x / kClusterBlocks - schedule_.late_clusters;
    const int cluster = blockIdx.x / kClusterBlocks - schedule_.late_clusters, dealt = cluster < 0 ? 0 : kDealtRounds;
    if (turn < dealt) return turn * clusters + (turn % 2 ? clusters - 1 - cluster : cluster);
    const uint32_t letter = turn - dealt;
    Ring<1>& ring = shared_.mailbox_ring;
    int unit = 0;
    if (lane_index() == 0 && rank_in_cluster() == 0) {
      unit = kDealtRounds * clusters + atomicAdd(schedule_.work_counter, 1);
      ring.wait_until_empty(letter);
      shared_.mailbox.x = unit;
      copy_to_block(1, shared_.mailbox, ring.full(letter));
    } else if (lane_index() == 0) {
      ring.full(letter).arrive_expecting_bytes(sizeof shared_.mailbox);
      ring.wait_until_full(letter);
      unit = shared_.mailbox.x;
      show_to_copy_engine();  // or the arrival can overtake that read, and the next letter with it
      ring.empty(letter).arrive_in_block(0);
    }
    return __shfl_sync(kWholeWarp, unit, 0);
  }

  __device__ void wait_until_decoded(int expert) const {
    for (int count;; __nanosleep(200)) {
      asm volatile("ld.acquire.gpu.global.s32 %0, [%1];"
                   : "=r"(count)
                   : "l"(schedule_.decoded.counts + expert * Progress::kStride)
                   : "memory");
      if (count == schedule_.decoded.whole) break;
    }
    asm volatile("fence.proxy.async.global;" ::: "memory");
  }

  __device__ int row_tiles_of(int rows) const {
    return ceil_div(kWeightGradient ? schedule_.output_rows : rows, kTileRows);
  }

  __device__ int places() const { return schedule_.plan.experts * schedule_.shares; }

  // Each lane holds one of 32 experts. Weight gradients take the busiest first, so that the shortest tiles come last.
  __device__ void read_window() {
    const int place = window_ + lane_index();
    int units = 0;
    if (place < places()) {
      const Share share = kWeightGradient ? schedule_.plan.share_at(place, schedule_.shares)
                                          : schedule_.plan.rows_of(place / schedule_.shares);
      expert_ = share.index, first_row_ = share.first_row, rows_ = share.rows;
      units = count_units(row_tiles_of(rows_), schedule_.column_tiles);
    }
    end_unit_ = __shfl_sync(kWholeWarp, end_unit_, 31) + sum_up_to_lane(units);
  }

  __device__ Tile tile_of_unit(int unit) {
    unsigned later;
    while ((later = __ballot_sync(kWholeWarp, end_unit_ > unit)) == 0) {
      window_ += 32;
      if (window_ >= places()) return {};
      read_window();
    }
    const auto of_owner = [&](int value) { return __shfl_sync(kWholeWarp, value, __ffs(later) - 1); };
    const int first_row = of_owner(first_row_), rows = of_owner(rows_), row_tiles = row_tiles_of(rows);
    unit -= of_owner(end_unit_) - count_units(row_tiles, schedule_.column_tiles);

    // An expert with no rows sums one step of zeros.
    const int part = (window_ + __ffs(later) - 1) % schedule_.shares,
              first_step = part * schedule_.steps / schedule_.shares;
    const int steps =
        kWeightGradient ? max(1, ceil_div(rows, kDepth)) : (part + 1) * schedule_.steps / schedule_.shares - first_step;
    constexpr int kFewestPairs = 8;  // about square, in a wave of tiles that are too deep for L2 to hold
    const int pairs_that_fit = max(kFewestPairs, schedule_.band_bytes / (kClusterBlocks * kABytes) / steps);
    const Place place = place_unit(unit, rank_in_cluster(), row_tiles, schedule_.column_tiles, pairs_that_fit);
    const int top = place.row_tile * kTileRows, remaining = (kWeightGradient ? schedule_.output_rows : rows) - top;
    return {of_owner(expert_),
            place.column_tile,
            kWeightGradient ? top : first_row + top,
            place.column_tile < schedule_.column_tiles ? min(kTileRows, remaining) : 0,
            steps,
            kWeightGradient ? first_row : first_step,
            kWeightGradient ? rows : part,
            place.shares_b};
  }

  Shared& shared_;
  const Schedule& schedule_;
  int window_ = 0, expert_ = 0, first_row_ = 0, rows_ = 0, end_unit_ = 0;
};

}  // namespace moecore::sm90
