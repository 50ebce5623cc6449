// The memory that a pass uses and does not keep. Its size depends on the shape alone.
#pragma once

#include <algorithm>

#include "api.h"
#include "common/problem.h"
#include "passes/dequantized.h"
#include "routing/router.h"

namespace moecore {

// Hands out consecutive pieces of one allocation.
class Arena {
 public:
  explicit Arena(void* memory, int alignment = 512)
      : start_(reinterpret_cast<uintptr_t>(memory)), alignment_(alignment) {}

  template <class Item>
  Item* take(int64_t count) {
    Item* piece = reinterpret_cast<Item*>(start_ + used_);
    used_ += round_up(count * int64_t(sizeof(Item)), alignment_);
    return piece;
  }

  int64_t used() const { return used_; }

 private:
  uintptr_t start_;
  int alignment_;
  int64_t used_ = 0;
};

inline bool only_routes(const MoecoreCall& call) { return !call.first.runs && !call.second.runs; }

// The shared experts are further experts, which every token has a further slot for.
struct Sizes {
  int tokens, choices, slots, rows, experts, hidden, intermediate, z_width, rank, logit_columns;

  explicit Sizes(const MoecoreCall& call)
      : tokens(int(call.tokens)),
        choices(int(call.top_k + call.shared_experts)),
        slots(only_routes(call) ? 0 : tokens * choices),
        rows(std::min(slots, int(call.most_rows))),
        experts(int(call.experts + call.shared_experts)),
        hidden(int(call.hidden)),
        intermediate(int(call.intermediate)),
        z_width(intermediate * (call.gated ? 2 : 1)),
        rank(int(std::max(call.first.rank, call.second.rank))),
        logit_columns(call.router.runs ? int(round_up(call.experts, 8)) : 0) {}

  int64_t rows_of(int width) const { return int64_t(rows) * width; }

  // Into how many parts the sum of a product that makes rows of `hidden` may be cut. With few and deep tiles, much of
  // the GPU would otherwise idle while the last of them run.
  int depth_parts(int k) const {
    constexpr int kFewestColumns = 3072, kFewTiles = 1024, kMostParts = 4;
    const int64_t tiles = int64_t(rows / sm90::kTileRows + experts) * ceil_div(hidden, sm90::kTileColumns);
    return int(std::clamp<int64_t>(std::min<int64_t>(k / kFewestColumns, 2 * kFewTiles / tiles), 1, kMostParts));
  }

  // Tensor maps of sorted rows begin a tile before them, and that address must exist. See ClippedRows.
  int64_t margin() const { return int64_t(sm90::kTileRows) * std::max({z_width, rank, logit_columns, kFp8Group}); }
};

inline int64_t dequantized_elements(const MoecoreCall& call, const MoecoreProjection& projection) {
  if (!call.is_hopper || !projection.format || (call.fp8_activations && !call.keeps)) return 0;
  const Sizes sizes(call);
  const bool is_first = &projection == &call.first;
  return Dequantizer::scratch_elements(Format(projection.format), sizes.experts, sizes.rows,
                                       is_first ? sizes.z_width : sizes.hidden,
                                       is_first ? sizes.hidden : sizes.intermediate);
}

inline DequantizedScratch take_dequantized(Arena& arena, const MoecoreCall& call) {
  const int64_t elements = std::max(dequantized_elements(call, call.first), dequantized_elements(call, call.second));
  const int64_t counts = elements ? 2 * 2 * call.experts * Progress::kStride : 0;
  return {arena.take<int>(counts), counts, arena.take<Element>(elements)};
}

// No tiles are listed where `tile_rows` is zero.
inline Plan lay_out_plan(Arena& arena, int experts, int slots, int rows, int tile_rows) {
  Plan plan{experts, slots, rows};
  plan.tile_rows = tile_rows;
  plan.max_tiles = tile_rows ? std::min(rows, rows / tile_rows + experts) : 0;
  plan.tiles = arena.take<RowTile>(plan.max_tiles);
  plan.rows = arena.take<Row>(rows);
  plan.offsets = arena.take<int>(experts + 1);
  plan.by_size = arena.take<int>(experts);
  plan.row_of_slot = arena.take<int>(slots);
  return plan;
}

// Into how many shares each expert's rows are cut, for a gradient to fill the GPU.
struct ShareRule {
  static constexpr int kMostMultiprocessors = 256;  // the workspace has room for these
  int experts, rows, multiprocessors = kMostMultiprocessors;

  int for_weights(int hidden, int width) const {
    const int64_t tiles = int64_t(ceil_div(hidden, sm90::kTileRows)) * ceil_div(width, sm90::kTileColumns);
    return count(round_up(tiles, 2), 1);  // blocks work in pairs
  }

  int for_bias(int width) const { return count(ceil_div(width, kBiasColumns), kBiasBlocksPerMultiprocessor); }

  // The most floats that the sums of the shares take, for a matrix of hidden by width and for either bias.
  int64_t floats(int hidden, int width) const {
    const auto size = [&](int64_t shares, int64_t elements) { return shares > 1 ? shares * experts * elements : 0; };
    return std::max({size(for_weights(hidden, width), int64_t(hidden) * width), size(for_bias(hidden), hidden),
                     size(for_bias(width), width)});
  }

  int count(int64_t blocks_per_expert, int blocks_per_multiprocessor) const {
    constexpr int kFewestRows = 512;  // below this, adding the shares up costs more than they save
    const int64_t fit = std::min(multiprocessors, kMostMultiprocessors) * blocks_per_multiprocessor;
    const int64_t most = rows / (experts * kFewestRows);
    return int(std::max<int64_t>(1, std::min(most, fit / std::max<int64_t>(1, experts * blocks_per_expert))));
  }
};

// What the router leaves for the experts. It comes first in the forward pass's workspace.
struct RouterWorkspace {
  int *ids, *chosen;
  float *weights, *scores, *logits;
  uint32_t* block_sums;
  int64_t bytes;

  explicit RouterWorkspace(const MoecoreCall& call) {
    const int64_t slots = call.router.runs ? call.tokens * Sizes(call).choices : 0;
    Arena arena(call.workspace);
    ids = only_routes(call) ? static_cast<int*>(call.expert_ids) : arena.take<int>(slots);
    weights = only_routes(call) ? static_cast<float*>(call.weights) : arena.take<float>(slots);
    const bool is_private = call.router.runs && !call.keeps && !call.router.shows_choices && !only_routes(call);
    chosen = is_private ? arena.take<int>(slots) : static_cast<int*>(call.router.chosen);
    logits = arena.take<float>(is_private ? call.tokens * call.experts : 0);
    if (call.router.logits) logits = static_cast<float*>(call.router.logits);
    scores = arena.take<float>(call.router.drops_by_score ? slots : 0);
    block_sums = arena.take<uint32_t>(call.router.runs ? kMaxRouterBlocks * sums_of_block(int(call.experts)) : 0);
    bytes = arena.used();
  }
};

struct ForwardWorkspace {
  int *work_counters, *block_counts;
  Element *low, *activations, *expanded;  // a row for each slot, of the rank, intermediate and hidden sizes
  DequantizedScratch dequantized;
  Fp8Rows fp8_x{}, fp8_activations{};
  Plan unkept_plan{};
  int64_t bytes;

  explicit ForwardWorkspace(const MoecoreCall& call) {
    const Sizes sizes(call);
    Arena arena(call.workspace);
    work_counters = arena.take<int>(kWorkCounters);
    arena.take<Element>(sizes.margin());
    block_counts = arena.take<int>(kMaxSortBlocks * sizes.experts);
    low = arena.take<Element>(sizes.rows_of(sizes.rank));
    activations = arena.take<Element>(sizes.rows_of(sizes.intermediate));
    expanded = arena.take<Element>(sizes.rows_of(sizes.hidden) * sizes.depth_parts(sizes.intermediate));
    dequantized = take_dequantized(arena, call);
    const auto fp8_rows = [&](int64_t rows, int width) {
      const int groups = ceil_div(width, kFp8Group);
      return Fp8Rows{arena.take<uint8_t>(rows * groups * kFp8Group), arena.take<float>(rows * groups), groups};
    };
    if (call.fp8_activations) {
      fp8_x = fp8_rows(sizes.tokens, sizes.hidden);
      fp8_activations = fp8_rows(sizes.rows, sizes.intermediate);
    }
    if (!call.keeps) unkept_plan = lay_out_plan(arena, sizes.experts, sizes.slots, sizes.rows, sm80::kShortTileRows);
    bytes = arena.used();
  }
};

struct BackwardWorkspace {
  int* work_counters;
  float *dots, *share_sums, *dweights = nullptr;
  Element *low, *dz, *activations, *expanded, *d_logits = nullptr;
  DequantizedScratch dequantized;
  Plan router_plan{};  // of one expert that has every token
  int64_t bytes;

  explicit BackwardWorkspace(const MoecoreCall& call) {
    const Sizes sizes(call);
    const ShareRule experts{sizes.experts, sizes.rows}, router{1, sizes.tokens};
    Arena arena(call.workspace);
    work_counters = arena.take<int>(kWorkCounters);
    arena.take<Element>(sizes.margin());
    dots = arena.take<float>(sizes.rows_of(ceil_div(sizes.intermediate, sm80::kDecodeTileColumns)));
    share_sums = arena.take<float>(
        std::max({experts.floats(sizes.hidden, sizes.intermediate), experts.floats(sizes.hidden, sizes.z_width),
                  call.router.runs ? router.floats(sizes.hidden, sizes.logit_columns) : 0}));
    low = arena.take<Element>(sizes.rows_of(sizes.rank));
    dz = arena.take<Element>(sizes.rows_of(sizes.z_width));
    // The activations are done with before the rows of dx are made.
    const int expanded_width = sizes.hidden * sizes.depth_parts(sizes.z_width);
    activations = expanded = arena.take<Element>(sizes.rows_of(std::max(sizes.intermediate, expanded_width)));
    dequantized = take_dequantized(arena, call);
    if (call.router.runs) {
      dweights = only_routes(call) ? static_cast<float*>(call.dweights) : arena.take<float>(sizes.slots);
      d_logits = arena.take<Element>(int64_t(sizes.tokens) * sizes.logit_columns);
      router_plan = lay_out_plan(arena, 1, sizes.tokens, sizes.tokens, sm80::kTileRows);
    }
    bytes = arena.used();
  }
};

}  // namespace moecore
