// Stores a tile of rows, with its bias.
#pragma once

#include "sm90/staging.cuh"

namespace moecore::sm90 {

template <class T>
class StoreEpilogue : public RowWriter<T> {
 public:
  static constexpr int kRegisters = 216;
  static constexpr bool kHasNarrowTiles = true;

  struct Outputs : Destination {
    Outputs(Launcher& launcher, const RowGemm& problem)
        : Destination(launcher, problem.out, {problem.n, problem.plan.most_rows, problem.depth_parts},
                      {problem.n, int64_t(problem.n) * problem.plan.most_rows}) {}
  };

  __device__ StoreEpilogue(const RowGemm& problem, const Outputs& outputs, Shared& shared, int warp)
      : RowWriter<T>(shared, warp, problem.adds), problem_(problem), outputs_(outputs) {}

  __device__ __forceinline__ void take(Accumulators& sums, const Tile& tile) {
    const int part = same_in_all_lanes(tile.summed_rows);
    if (problem_.bias && part == 0) add_bias<T>(sums, problem_, tile);
    RowWriter<T>::take(sums, tile, outputs_, part, problem_.out_shares_exponents);
  }

 private:
  const RowGemm& problem_;
  const Outputs& outputs_;
};

}  // namespace moecore::sm90
