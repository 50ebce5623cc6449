// The forward pass as a sequence of kernels: route, sort, two products, combine.
#pragma once

#include "passes/pass.h"

namespace moecore {

class ForwardPass : Pass {
 public:
  ForwardPass(Launcher& launcher, const MoecoreCall& call, const ForwardWorkspace& workspace)
      : Pass(launcher, call, false, workspace.work_counters, workspace.unkept_plan.tiles, workspace.dequantized),
        workspace_(workspace) {}

  void run() {
    const MoecoreProjection &first = call_.first, &second = call_.second;
    Element* activations = second.runs ? workspace_.activations : elements(call_.z);
    RowGemm up = product(Epilogue::kActivate, first, call_.x, call_.x_stride, sizes_.hidden, sizes_.intermediate);
    up.out = activations;
    up.z = second.runs ? elements(call_.z) : nullptr;
    RowGemm down = product(Epilogue::kStore, second, activations, up.n, up.n, sizes_.hidden);
    down.plan_is_settled = first.runs;

    if (first.runs) {
      const ExpertIds ids{{call_.expert_ids, call_.ids_gap, sizes_.choices},
                          bool(call_.ids_are_int64),
                          plan_.slots,
                          int(call_.first_expert),
                          plan_.experts};
      const SlotValues weights{call_.weights, call_.weights_gap, sizes_.choices};
      moecore::run(launcher_, Sort{plan_, ids, weights, bool(call_.weights_are_float32), bool(call_.keeps),
                                   workspace_.block_counts, workspace_.work_counters});
      if (takes_fp8_activations(up, down)) return run_in_fp8(up, down);
      if (plan_.slots <= 32) up.few_ids = ids;
      adapt(up, first, call_.keeps ? kept_low(first) : workspace_.low);
      multiply(up, first);
    } else {
      clear_work_counters();
      copy_rows(activations, call_.z);
    }
    if (second.runs) {
      adapt(down, second, workspace_.low, kept_low(second));
      moecore::run(launcher_, expand(down, second, workspace_.expanded, call_.y, true));
    }
  }

 private:
  bool takes_fp8_activations(const RowGemm& up, const RowGemm& down) const {
    return call_.fp8_activations && family_.fp8 && !call_.keeps && sizes_.rank == 0 && Fp8Experts::takes(up) &&
           Fp8Experts::takes(down);
  }

  void run_in_fp8(const RowGemm& up, RowGemm down) {
    down.out = workspace_.expanded;
    family_.fp8(launcher_, {up, down, sizes_.tokens, workspace_.fp8_x, workspace_.fp8_activations});
    moecore::run(launcher_, Combine{plan_, sizes_.tokens, sizes_.choices, down.n, down.out, elements(call_.y), true});
  }

  const ForwardWorkspace& workspace_;
};

inline void route(Launcher& launcher, const MoecoreCall& call, const RouterWorkspace& workspace) {
  const MoecoreRouter& router = call.router;
  Scoring scores = scoring(call);
  scores.logits = workspace.logits, scores.chosen = workspace.chosen;
  if (router.weight) {
    run(launcher, Logits{scores.tokens, scores.experts, int(call.hidden), elements(call.x), call.x_stride,
                         elements(router.weight), elements(router.bias), scores.logits});
  }
  run(launcher, Selection{scores, int(router.groups), int(router.top_groups),
                          static_cast<const float*>(router.selection_bias), static_cast<const uint8_t*>(router.mask),
                          Capacity{router.capacity_numerator, router.capacity_denominator, bool(router.drops_by_score)},
                          workspace.ids, workspace.weights, workspace.scores, workspace.block_sums,
                          static_cast<float*>(router.loss)});
}

// Inference takes a long input in equal chunks, so that its workspace does not grow with it.
inline int64_t tokens_in_chunk(const MoecoreCall& call) {
  constexpr int64_t kBytes = 1000 << 20, kFewestRowsPerExpert = 1024;  // with fewer, ragged tiles would slow it down
  const Sizes sizes(call);
  if (call.keeps) return call.tokens;
  const int64_t rows =
      std::max(kBytes / (2 * (sizes.intermediate + sizes.hidden + sizes.rank)), kFewestRowsPerExpert * sizes.experts);
  if (sizes.rows <= rows) return call.tokens;
  const int64_t chunks = (sizes.slots + rows - 1) / rows;
  return (call.tokens + chunks - 1) / chunks;
}

inline int64_t forward_workspace_bytes(const MoecoreCall& call) {
  MoecoreCall chunk = call, last = call;  // The last is the shortest, and so may cut its sums into more parts.
  chunk.tokens = tokens_in_chunk(call);
  last.tokens = call.tokens % std::max<int64_t>(chunk.tokens, 1);
  return RouterWorkspace(call).bytes +
         std::max(ForwardWorkspace(chunk).bytes, last.tokens ? ForwardWorkspace(last).bytes : 0);
}

inline void forward(Launcher& launcher, const MoecoreCall& call) {
  const auto advance = [](void*& pointer, int64_t bytes) { pointer = static_cast<char*>(pointer) + bytes; };
  const RouterWorkspace routed(call);
  MoecoreCall chunk = call;
  advance(chunk.workspace, routed.bytes);
  if (call.router.runs) {
    route(launcher, call, routed);
    if (only_routes(call)) return;
    chunk.expert_ids = routed.ids, chunk.ids_are_int64 = false;
    chunk.weights = routed.weights, chunk.weights_are_float32 = true;
  }
  int64_t left = call.tokens;
  do {
    chunk.tokens = std::min(left, tokens_in_chunk(call));
    ForwardPass(launcher, chunk, ForwardWorkspace(chunk)).run();
    const int64_t slots = Sizes(chunk).slots;
    advance(chunk.x, chunk.tokens * call.x_stride * sizeof(Element));
    advance(chunk.y, chunk.tokens * call.hidden * sizeof(Element));
    advance(chunk.expert_ids, (slots + chunk.tokens * call.ids_gap) * (chunk.ids_are_int64 ? 8 : 4));
    advance(chunk.weights, (slots + chunk.tokens * call.weights_gap) * (chunk.weights_are_float32 ? 4 : 2));
  } while ((left -= chunk.tokens) > 0);
}

}  // namespace moecore
