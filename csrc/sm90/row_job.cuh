// The operands of a product of rows: the rows, gathered or already sorted, and each expert's matrix.
#pragma once

#include "sm90/kernel.cuh"

namespace moecore::sm90 {

template <bool kGathersRows, bool kWeightsKMajor>
struct RowJob {
  static constexpr bool kWeightGradient = false, kGathers = kGathersRows, kBKMajor = kWeightsKMajor;
  static constexpr int kBoxColumns = kBKMajor ? kTileColumns / kClusterBlocks : kPanel;
  using SortedRows = ClippedRows<kTileRows>;

  CUtensorMap a_map, b_maps[2], adapter_a_map, adapter_b_map;
  RowGemm problem;
  Schedule schedule;
  TokenRows gathered;
  int own_steps, adapter_steps;

  RowJob(Launcher& launcher, const RowGemm& gemm)
      : problem(gemm),
        gathered{gemm.a, gemm.a_stride, gemm.k},
        own_steps(ceil_div(gemm.k, kDepth)),
        adapter_steps(ceil_div(gemm.adapter.rank, kDepth)) {
    const int width = gemm.b_width(), experts = gemm.plan.experts, rows = gemm.plan.most_rows, rank = gemm.adapter.rank;
    schedule = {gemm.plan,
                gemm.work_counter,
                ceil_div(width, kTileColumns),
                own_steps + adapter_steps,
                0,
                band_bytes(launcher),
                gemm.depth_parts,
                gemm.decoded.counts ? count_clusters(launcher) : 0,  // Any of them may have to wait for a place.
                gemm.decoded};
    const auto map_of = [&](const Weights& b, int k, int matrices) {
      return make_map(launcher, b.data, {kBKMajor ? k : width, kBKMajor ? width : k, matrices},
                      {b.stride, b.expert_stride}, kBKMajor ? kBoxColumns : kDepth);
    };
    if (!kGathers) a_map = SortedRows::map(launcher, gemm.a, rows, gemm.k, gemm.a_stride);
    for (int part = 0; part < 2 && gemm.b.parts[part].data; ++part) {
      b_maps[part] = map_of(gemm.b.parts[part], gemm.k, gemm.b.count(part, experts));
    }
    if (rank > 0) {
      adapter_a_map = SortedRows::map(launcher, gemm.adapter.rows, rows, rank, rank);
      adapter_b_map = map_of(gemm.adapter.b, rank, experts);
    }
  }

  __device__ bool is_narrow(const Tile& tile) const {
    return problem.n - tile.column_tile * kTileColumns <= kTileColumns / 2;
  }

  __device__ void fetch(Shared& shared, uint32_t turn, const Tile& tile, int step) const {
    Barrier& landed = shared.stage_ring.full(turn);
    step += tile.first_summed;
    const bool adapts = step >= own_steps, fetches_a = !kGathers || adapts;
    const int depth = (adapts ? step - own_steps : step) * kDepth, matrix = problem.b.index_of(tile.expert);
    const CUtensorMap& b_map = adapts ? adapter_b_map : b_maps[problem.b.is_shared(tile.expert)];
    landed.arrive_expecting_bytes(fetches_a ? kABytes + kBBytes : kBBytes);
    fetch_b<kTileColumns / kBoxColumns>(shared.b_stage(turn), b_map, tile, landed, [&](int box) {
      const int column = problem.b_column<kTileColumns>(tile.column_tile, box * kBoxColumns);
      return kBKMajor ? Coordinates{depth, column, matrix} : Coordinates{column, depth, matrix};
    });
    if (fetches_a) {
      fetch_box(shared.a_stage(turn), adapts ? adapter_a_map : a_map, SortedRows::box(depth, tile.first_row, tile.rows),
                landed);
    }
  }
};

template <class T, class Epilogue, bool kGathers>
void launch_row_gemm(Launcher& launcher, const char* name, const RowGemm& problem) {
  with_layout(problem, [&](auto k_major) {
    launch_gemm<T, Epilogue>(launcher, name, RowJob<kGathers, decltype(k_major)::value>(launcher, problem));
  });
}

template <template <class T, ActivationKind kKind> class Epilogue>
void launch_activating_gemm(Launcher& launcher, const char* name, const RowGemm& problem) {
  launcher.with_element_type([&](auto type) {
    using T = decltype(type);
    with_kind(problem.activation, [&](auto kind) {
      launch_row_gemm<T, Epilogue<T, decltype(kind)::value>, true>(launcher, name, problem);
    });
  });
}

}  // namespace moecore::sm90
