// Two warps copy tokens' rows straight into the A stages, since Hopper's copy engine cannot gather.
//
// Beside busy tensor cores every instruction of theirs is slow, and one or two more for each copy cost the whole
// product a tenth of its speed. So addresses stay in registers, and whole steps are copied with no tests.
#pragma once

#include "sm90/block.cuh"

namespace moecore::sm90 {

// Places are counted in vectors, so that 32 bits reach 64 GiB.
struct TokenRows {
  const uint4* data;
  uint32_t stride;
  int width;

  TokenRows(const Element* rows, int64_t row_stride, int columns)
      : data(reinterpret_cast<const uint4*>(rows)), stride(uint32_t(row_stride / kVector)), width(columns) {}

  __device__ const Element* at(uint32_t place) const { return reinterpret_cast<const Element*>(data + place); }
};

// One instruction copies 128 bytes from each of four rows. This is a lane's share of a warp's rows in a panel.
class PanelCopy {
 public:
  static constexpr int kRows = 4;

  __device__ explicit PanelCopy(int warp_top)
      : top_(warp_top + lane_index() / 8),
        even_(swizzled<8>(top_, vector())),
        odd_(swizzled<8>(top_ + kRows, vector())) {}

  __device__ static int vector() { return lane_index() % 8; }
  __device__ int row(int copy) const { return top_ + copy * kRows; }
  __device__ uint32_t target(uint32_t panel, int copy) const {
    return panel + (copy % 2 ? odd_ : even_) + copy / 2 * 1024;
  }

 private:
  int top_;
  uint32_t even_, odd_;
};

// The tokens are the tile's rows: a step takes the next 64 columns of each. The copy engine alone fills the
// `further_steps` after those.
__device__ inline void gather_rows(Shared& shared, const TokenRows& source, int further_steps) {
  constexpr int kOwnRows = kTileRows / kGatherWarps, kCopies = kOwnRows / PanelCopy::kRows, kStepsAtOnce = 4;
  const int own_top = (warp_index() - kFirstGatherWarp) * kOwnRows;
  const PanelCopy copy(own_top);
  TicketReader tickets(shared);
  for (uint32_t turn = 0;;) {
    const Ticket& ticket = tickets.open();
    const int rows = ticket.tile.rows;
    if (ticket.tile.steps == 0) return;
    const Element* sources[kCopies];
#pragma unroll
    for (int i = 0; i < kCopies; ++i)
      sources[i] = source.at(ticket.tokens[copy.row(i)] * source.stride + copy.vector());
    tickets.close();

    const auto copy_steps = [&](auto steps, auto exists) {
#pragma unroll
      for (int step = 0; step < decltype(steps)::value; ++step, ++turn) {
        shared.stage_ring.wait_until_empty(turn);
#pragma unroll
        for (int i = 0; i < kCopies; ++i) {
          copy_async(copy.target(shared.a_stage(turn), i), sources[i] + step * kDepth, exists(i));
        }
        shared.stage_ring.full(turn).arrive_when_copies_land();
      }
#pragma unroll
      for (int i = 0; i < kCopies; ++i)
        asm volatile("add.u64 %0, %0, %1;" : "+l"(sources[i]) : "n"(2 * kDepth * decltype(steps)::value));
    };
    int columns_left = source.width;
    if (rows >= own_top + kOwnRows) {
#pragma unroll 1
      for (; columns_left >= kStepsAtOnce * kDepth; columns_left -= kStepsAtOnce * kDepth) {
        copy_steps(std::integral_constant<int, kStepsAtOnce>{}, [](int) { return true; });
      }
    }
#pragma unroll 1
    for (; columns_left > 0; columns_left -= kDepth) {
      const int rows_below = copy.vector() * kVector < columns_left ? rows - copy.row(0) : 0;
      copy_steps(std::integral_constant<int, 1>{}, [&](int i) { return i * PanelCopy::kRows < rows_below; });
    }
#pragma unroll 1
    for (int step = 0; step < further_steps; ++step, ++turn) {
      shared.stage_ring.wait_until_empty(turn);
      shared.stage_ring.full(turn).arrive();
    }
  }
}

// The tokens are what is summed over: a step takes the tile's 128 columns from the next 64 of them.
__device__ inline void gather_summed(Shared& shared, const TokenRows& source, const Row* rows) {
  constexpr int kCopies = 32 / PanelCopy::kRows;
  static_assert(kDepth == 32 * kGatherWarps, "each lane knows one row's token");
  const int own_top = (warp_index() - kFirstGatherWarp) * 32, known_row = own_top + lane_index();
  const PanelCopy copy(own_top);
  TicketReader tickets(shared);
  for (uint32_t turn = 0;;) {
    const Ticket& ticket = tickets.open();
    const Tile tile = ticket.tile;
    if (tile.steps == 0) return;
    int tokens[kTicketSteps];
#pragma unroll
    for (int i = 0; i < kTicketSteps; ++i) tokens[i] = ticket.tokens[i * kDepth + known_row];
    tickets.close();
    const Element* const corner = source.at(copy.vector() + tile.first_row / kVector);

    const auto copy_step = [&](uint32_t row_start, int rows_left) {
      const Element* sources[kCopies];
#pragma unroll
      for (int i = 0; i < kCopies; ++i) {  // volatile, so that this is done before the wait and not after
        const uint32_t place = __shfl_sync(kWholeWarp, row_start, copy.row(i));
        asm volatile("mad.wide.u32 %0, %1, 16, %2;" : "=l"(sources[i]) : "r"(place), "l"(corner));
      }
      const auto copy_panels = [&](auto exists) {
#pragma unroll
        for (int i = 0; i < 2 * kCopies; ++i) {
          const int panel = i % 2;
          copy_async(copy.target(shared.a_stage(turn) + panel * kPanelBytes, i / 2), sources[i / 2] + panel * kPanel,
                     exists(copy.row(i / 2), panel * kPanel + copy.vector() * kVector));
        }
      };
      shared.stage_ring.wait_until_empty(turn);
      if (rows_left >= kDepth && tile.rows == kTileRows) {
        copy_panels([](int, int) { return true; });
      } else {
        copy_panels([&](int row, int column) { return row < rows_left && column < tile.rows; });
      }
      shared.stage_ring.full(turn++).arrive_when_copies_land();
    };

    // A load returns only after the copies before it have, so the tokens are read a batch of steps early.
#pragma unroll 1
    for (int first = 0; first < tile.steps; first += kTicketSteps) {
      uint32_t row_starts[kTicketSteps];
#pragma unroll
      for (int i = 0; i < kTicketSteps; ++i) row_starts[i] = tokens[i] * source.stride;
#pragma unroll
      for (int i = 0; i < kTicketSteps; ++i) {
        const int row = min((first + kTicketSteps + i) * kDepth + known_row, tile.summed_rows - 1);
        tokens[i] = rows[max(0, tile.first_summed + row)].token;
      }
#pragma unroll
      for (int i = 0; i < kTicketSteps; ++i) {
        if (first + i < tile.steps) copy_step(row_starts[i], tile.summed_rows - (first + i) * kDepth);
      }
    }
  }
}

}  // namespace moecore::sm90
