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
        : Destination(sorted_rows(launcher, problem.plan, problem.out, problem.n, problem.n)) {}
  };

  __device__ StoreEpilogue(const RowGemm& problem, const Outputs& outputs, Shared& shared, int warp)
      : RowWriter<T>(shared, warp, problem.adds), problem_(problem), outputs_(outputs) {}

  __device__ __forceinline__ void take(Accumulators& sums, const Tile& tile) {
    if (problem_.bias) add_bias<T>(sums, problem_, tile);
    RowWriter<T>::take(sums, tile, outputs_, 0);
  }

 private:
  const RowGemm& problem_;
  const Outputs& outputs_;
};

}  // namespace moecore::sm90
