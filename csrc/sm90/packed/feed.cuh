// The warps that fill the stages: one chooses the tiles and fetches their weights, and three gather their rows.
#pragma once

#include "sm80/mainloop.cuh"
#include "sm90/packed/block.cuh"

namespace moecore::sm90::packed {

constexpr int kRowWarps = 3;

// Numbers the tiles of all the experts. An expert has as few as can be, and of those as few as can be are tall.
template <class S>
class Tiles {
 public:
  __device__ explicit Tiles(const Job& job) : job_(job) { read_window(); }

  // The numbers must rise from call to call.
  __device__ Tile at(int number) {
    unsigned later;
    while ((later = __ballot_sync(kWholeWarp, end_ > number)) == 0) {
      window_ += 32;
      if (window_ >= job_.problem.plan.experts) return {};
      read_window();
    }
    const int owner = __ffs(later) - 1;
    const int rows = __shfl_sync(kWholeWarp, rows_, owner), tiles_down = ceil_div(rows, S::kMostRows);
    number -= __shfl_sync(kWholeWarp, end_, owner) - tiles_down * job_.column_tiles;
    const sm80::TilePlace place = sm80::place_in_bands(number, tiles_down, job_.column_tiles);
    constexpr int kMore = S::kMostRows - S::kFewerRows;
    const int tall = ceil_div(max(0, rows - tiles_down * S::kFewerRows), kMore);
    const int top = place.down * S::kFewerRows + min(place.down, tall) * kMore;
    return {window_ + owner, place.across, __shfl_sync(kWholeWarp, first_row_, owner) + top,
            min(place.down < tall ? S::kMostRows : S::kFewerRows, rows - top), job_.steps()};
  }

 private:
  // Each lane holds one of 32 experts.
  __device__ void read_window() {
    const Plan& plan = job_.problem.plan;
    const Share own = window_ + lane_index() < plan.experts ? plan.rows_of(window_ + lane_index()) : Share{};
    first_row_ = own.first_row, rows_ = own.rows;
    end_ = __shfl_sync(kWholeWarp, end_, 31) + sum_up_to_lane(ceil_div(rows_, S::kMostRows) * job_.column_tiles);
  }

  const Job& job_;
  int window_ = 0, first_row_, rows_, end_ = 0;
};

// A lane's share of a stage's scale words: those of eight adjacent rows of weights, over 64 columns.
template <class S, class F, bool kTransposed>
class WordCopy {
 public:
  __device__ WordCopy(const RowGemm& problem, const Tile& tile) : problem_(problem), expert_(tile.expert) {
    const int lane = lane_index();
    row_ = kTransposed ? lane % 8 * 8
                       : problem.b_column<kGroupColumns>(kGroups * tile.column_tile + lane / 16, lane % 16 * 8);
    column_ = kTransposed ? tile.column_tile * kTileColumns + lane / 8 * 64 : 0;
  }

  __device__ __forceinline__ void request_next(uint32_t stage) {
    const bool exists = kTransposed ? row_ < problem_.k && column_ < problem_.n : row_ < problem_.b_width();
#pragma unroll
    for (int index = 0; index < F::kPlanes; ++index) {
      const Plane& plane = problem_.packing.plane(index);
      if (index > 0 && !plane.words) continue;
      const uint32_t target = stage + Stage<S, F>::kWords + index * Stage<S, F>::kPlaneBytes + 32 * lane_index();
      const uint32_t* source = plane.at(expert_, row_, column_);
      if (plane.row_shift == 0 && plane.stride % 4 == 0) {
        copy_async(target, reinterpret_cast<const Element*>(source), exists);
        copy_async(target + 16, reinterpret_cast<const Element*>(source + 4), exists);
      } else if (plane.is_shared_by_eight_rows()) {
        copy_word_async(target, source, exists);
        if (kTransposed) copy_word_async(target + 4, source, exists);
      } else {
#pragma unroll 1
        for (int row = 0; row < 8; ++row) copy_word_async(target + 4 * row, source + (row >> plane.row_shift), exists);
      }
    }
    (kTransposed ? row_ : column_) += kDepth;
  }

 private:
  const RowGemm& problem_;
  const int expert_;
  int row_, column_;
};

constexpr int kCodeBoxRows = 64;

// The copy engine fetches a stage's codes: a box for each warpgroup or, forward, one for its gates and one for its ups.
template <class S, class F, bool kTransposed>
class CodeCopy {
 public:
  __device__ CodeCopy(const Job& job, const CUtensorMap& map, const Tile& tile) : map_(map), expert_(tile.expert) {
#pragma unroll
    for (int box = 0; box < kBoxes; ++box) {
      const int column_tile = kGroups * tile.column_tile + box / kBoxesOfGroup;
      const int column = job.problem.b_column<kGroupColumns>(column_tile, box % kBoxesOfGroup * kCodeBoxRows);
      corners_[box] = same_in_all_lanes(kTransposed ? units_of(column) : column);
    }
  }

  __device__ __forceinline__ void request(uint32_t stage, int step, Barrier& landed) const {
    constexpr int kBytes = kGroups * Stage<S, F>::kGroupCodeBytes;
    const int depth = step * kDepth;
    landed.arrive_expecting_bytes(kBytes);
#pragma unroll
    for (int box = 0; box < kBoxes; ++box) {
      const Coordinates at{kTransposed ? corners_[box] : units_of(depth), kTransposed ? depth : corners_[box], expert_};
      fetch_box(stage + Stage<S, F>::kCodes + box * (kBytes / kBoxes), map_, at, landed);
    }
  }

 private:
  static constexpr int kBoxesOfGroup = kTransposed ? 1 : kGroupColumns / kCodeBoxRows, kBoxes = kGroups * kBoxesOfGroup;

  __device__ static int units_of(unsigned columns) { return columns / 16 * F::kBits; }  // of 16 bits

  const CUtensorMap& map_;
  const int expert_;
  int corners_[kBoxes];
};

// A block's first tile is its own number. It takes the others from a counter.
template <class S, class F, bool kTransposed>
__device__ inline void feed_weights(Shared<S>& shared, const Job& job, const CUtensorMap& codes_map) {
  Tiles<S> tiles(job);
  Turn<S, F> turn(shared);
  int claimed = int(blockIdx.x) - int(gridDim.x);
  for (uint32_t ticket = 0;; ++ticket) {
    const Tile tile = same_in_all_lanes(tiles.at(gridDim.x + same_in_all_lanes(claimed)));
    shared.ticket_ring.wait_until_empty(ticket);
    if (lane_index() == 0) shared.tickets[ticket % kTickets] = tile;
    shared.ticket_ring.full(ticket).arrive();
    if (tile.steps == 0) return;
    const CodeCopy<S, F, kTransposed> codes(job, codes_map, tile);
    WordCopy<S, F, kTransposed> words(job.problem, tile);
#pragma unroll 1
    for (int step = 0; step < job.steps(); ++step, turn.advance()) {
      // Late, so that the last tiles go to the blocks that are free, but in time to hide the wait.
      if (step == max(0, job.steps() - 2) && lane_index() == 0) {
        // atomicInc, since the compiler would share an atomicAdd among the lanes, and wait for it to do so.
        claimed = atomicInc(reinterpret_cast<unsigned*>(job.problem.work_counter), INT_MAX);
      }
      const uint32_t stage = turn.wait_until_empty();
      Barrier& landed = turn.full();
      if (step < job.own_steps) {
        if (is_elected()) codes.request(stage, step, landed);
        words.request_next(stage);
      } else if (lane_index() == 0) {
        landed.arrive();
      }
      landed.arrive_when_copies_land();
    }
  }
}

// One instruction copies 128 bytes from each of four rows, and the warps take such fours in turn. An address is worked
// out once for a tile: beside busy tensor cores, a further instruction for each copy would hold the product up.
// Whatever lies in a stage past the tile's last row only makes sums that are never stored.
template <class S, class F>
__device__ inline void feed_rows(Shared<S>& shared, const Job& job, int warp) {
  constexpr int kRowsApart = 4 * kRowWarps, kCopies = ceil_div(S::kMostRows, kRowsApart), kStepsAtOnce = 4;
  const RowGemm& problem = job.problem;
  Turn<S, F> turn(shared);
  for (uint32_t ticket = 0;; ++ticket) {
    const Tile tile = shared.take_ticket(ticket);
    if (tile.steps == 0) return;
    const int rows = same_in_all_lanes(tile.rows);
#pragma unroll 1
    for (int adapts = 0; adapts <= (job.adapter_steps > 0); ++adapts) {
      const int lane = opaque(lane_index()), top = 4 * warp + lane / 8, column = lane % 8 * kVector;
      const Element* sources[kCopies];
      const uint32_t stride = uint32_t((adapts ? problem.adapter.rank : problem.a_stride) / kVector);
      const uint4* data = reinterpret_cast<const uint4*>((adapts ? problem.adapter.rows : problem.a) + column);
#pragma unroll
      for (int i = 0; i < kCopies; ++i) {
        const int row = tile.first_row + min(top + i * kRowsApart, rows - 1);
        const uint32_t source = problem.gathers && !adapts ? problem.plan.rows[row].token : row;
        sources[i] = reinterpret_cast<const Element*>(data + uint64_t(source) * stride);
      }
      const uint32_t in_stage = swizzled<8>(top, lane % 8);
      const int columns = adapts ? problem.adapter.rank : problem.k;
#pragma unroll 1
      for (int left = columns; left > 0;) {
#pragma unroll
        for (int step = 0; step < kStepsAtOnce; ++step) {
          if (left <= 0) break;
          const uint32_t even = turn.wait_until_empty() + in_stage, odd = (even ^ 64) + kRowsApart * 128;
#pragma unroll
          for (int i = 0; i < kCopies; ++i) {
            if (i % 3 == 0 && i * kRowsApart >= rows) break;
            if (i == kCopies - 1 && 4 * warp + i * kRowsApart >= S::kMostRows) break;
            copy_async((i % 2 ? odd : even) + i / 2 * 2 * kRowsApart * 128, sources[i] + step * kDepth, column < left);
          }
          turn.full().arrive_when_copies_land();
          turn.advance();
          left -= kDepth;
        }
#pragma unroll
        for (int i = 0; i < kCopies; ++i)
          asm volatile("add.u64 %0, %0, %1;" : "+l"(sources[i]) : "n"(2 * kDepth * kStepsAtOnce));
      }
    }
  }
}

}  // namespace moecore::sm90::packed
