// The families of kernels, and the rule that chooses one from the shape and the GPU.
#pragma once

#include "api.h"
#include "common/problem.h"

#ifndef MOECORE_SM90
#define MOECORE_SM90 0
#endif

namespace moecore {

// A product of rows returns how many columns its tiles have.
struct Family {
  int tile_rows;
  bool lists_tiles;  // otherwise only the thin products need the plan's list
  bool cuts_depth;   // its plain product can
  int (*plain)(Launcher&, const RowGemm&);
  int (*packed)(Launcher&, const RowGemm&);
  int (*thin)(Launcher&, const RowGemm&);  // to an adapter's rank
  void (*weight_gradient)(Launcher&, const WeightGemm&, const Combine& beside);
  void (*fp8)(Launcher&, const Fp8Experts&);  // These two may be null.
  Progress (*dequantize)(Launcher&, const Dequantize&);
};

struct Gpu {
  Family decode, large;
};

inline constexpr Gpu kAnyGpu{
    {sm80::kDecodeTileRows, true, false, sm80::run_decode, sm80::run_packed_decode, sm80::run_decode, sm80::run},
    {sm80::kTileRows, true, false, sm80::run, sm80::run_packed, sm80::run_thin, sm80::run}};

#if MOECORE_SM90
inline constexpr Gpu kHopper{
    {sm80::kDecodeTileRows, true, false, sm80::run_decode, sm90::run_packed_decode, sm80::run_decode, sm90::run},
    {sm90::kTileRows, false, true, sm90::run, sm90::run_packed, sm80::run_thin, sm90::run, sm90::run, sm90::run}};
#endif

inline const Gpu& gpu_of(Launcher& launcher) {
#if MOECORE_SM90
  if (launcher.attribute(cudaDevAttrComputeCapabilityMajor) == 9) return kHopper;
#endif
  return kAnyGpu;
}

inline const Family& family_for(Launcher& launcher, int experts, int rows) {
  // Up to here most experts fit one decode tile, and a large tile would be mostly padding.
  constexpr int kDecodeRowsPerExpert = 24;
  const Gpu& gpu = gpu_of(launcher);
  return rows <= kDecodeRowsPerExpert * experts ? gpu.decode : gpu.large;
}

// Decoding quantised weights is bound by how many blocks run at once, and those of short tiles are small.
inline bool takes_short_tiles(const MoecoreCall& call, int experts, int rows) {
  constexpr int kMostRowsPerExpert = 5;
  const auto is_packed = [](const MoecoreProjection& each) { return each.format && !each.rank; };
  return is_packed(call.first) && is_packed(call.second) && rows <= kMostRowsPerExpert * experts;
}

}  // namespace moecore
