// What the forward and the backward pass share: the plan, and turning a call's projections into products.
#pragma once

#include <cmath>

#include "passes/families.h"
#include "passes/workspace.h"

namespace moecore {

inline Element* elements(void* pointer) { return static_cast<Element*>(pointer); }

// Forward, a matrix is the right operand of x W^T; backward, of dy W.
inline Weights operand(const MoecoreMatrices& w, bool backward) {
  const bool rows_are_whole = w.column_stride == 1;
  return {elements(w.data), w.expert_stride, rows_are_whole ? w.row_stride : w.column_stride,
          rows_are_whole != backward};
}

inline Plane plane(const MoecorePlane& p) {
  return {static_cast<const uint32_t*>(p.words),
          p.expert_stride,
          int(p.stride),
          int(p.row_shift),
          int(p.column_shift),
          int(p.word_shift)};
}

inline Scoring scoring(const MoecoreCall& call) {
  const MoecoreRouter& router = call.router;
  return {int(call.tokens),
          int(call.experts),
          int(call.top_k),
          int(call.top_k + call.shared_experts),
          Score(router.score),
          bool(router.renormalize),
          float(router.scale),
          float(router.balance_loss),
          float(router.z_loss),
          static_cast<float*>(router.logits),
          static_cast<int*>(router.chosen),
          static_cast<int64_t*>(router.counts)};
}

class Pass {
 protected:
  // A plan that is not kept starts at `unkept_plan`.
  Pass(Launcher& launcher, const MoecoreCall& call, bool backward, int* work_counters, void* unkept_plan,
       DequantizedScratch dequantized)
      : launcher_(launcher),
        call_(call),
        sizes_(call),
        family_(family_for(launcher, sizes_.experts, sizes_.rows)),
        dequantizer_(launcher, family_, dequantized),
        backward_(backward),
        work_counters_(work_counters) {
    // Half a pass does not know what the other half will need.
    const bool lists_tiles = family_.lists_tiles || sizes_.rank > 0 || !call.first.runs || !call.second.runs;
    Arena arena(call.keeps ? call.plan : unkept_plan, sizeof(int));
    const int tile_rows =
        takes_short_tiles(call, sizes_.experts, sizes_.rows) ? sm80::kShortTileRows : family_.tile_rows;
    plan_ = lay_out_plan(arena, sizes_.experts, sizes_.slots, sizes_.rows, lists_tiles ? tile_rows : 0);
    if ((call.keeps && arena.used() > call.plan_size * int64_t(sizeof(int))) || call.experts > kMaxExperts) {
      launcher.check(cudaErrorInvalidValue, "laying out the plan");
    }
  }

  // Rows of k columns times the projection's matrices, which gives rows of n.
  RowGemm product(Epilogue epilogue, const MoecoreProjection& projection, void* a, int64_t a_stride, int k, int n) {
    RowGemm problem{epilogue, plan_, n, k, elements(a), a_stride, epilogue != Epilogue::kStore};
    problem.b = {{operand(projection.matrix, backward_), operand(projection.shared, backward_)}, int(call_.experts)};
    problem.packing = {Format(projection.format), ScaleType(projection.scale_type), plane(projection.scales),
                       plane(projection.extra)};
    problem.bias = backward_ ? nullptr : elements(projection.bias);
    const bool gated = call_.gated, clamped = gated && (std::isfinite(call_.limit) || call_.up_offset != 0);
    problem.activation = {
        Function(call_.function), gated, gated && call_.interleaved, clamped, float(call_.alpha), float(call_.limit),
        float(call_.up_offset)};
    // Packed weights are rounded as they are decoded, and rounding z less makes up for it. But half a pass shows z to
    // the caller, and relu's slope needs the sign of the smallest values.
    problem.z_shares_exponents = (call_.first.format || call_.second.format) && call_.first.runs && call_.second.runs &&
                                 problem.activation.function != Function::kRelu;
    problem.work_counter = next_work_counter();
    return problem;
  }

  // Takes the product's rows down to the adapter's rank, into `low`. The product then sums over those columns too.
  void adapt(RowGemm& problem, const MoecoreProjection& projection, Element* low, Element* weighted_low = nullptr) {
    if (!projection.rank) return;
    RowGemm thin{Epilogue::kStore, plan_,          int(projection.rank), problem.k, problem.a,
                 problem.a_stride, problem.gathers};
    thin.b = {{operand(backward_ ? projection.lora_b : projection.lora_a, backward_)}};
    thin.scale = float(projection.lora_scale);
    thin.out = low;
    thin.weighted_out = weighted_low;
    thin.plan_is_settled = problem.plan_is_settled;
    family_.thin(launcher_, thin);
    problem.adapter = {low, thin.n, operand(backward_ ? projection.lora_a : projection.lora_b, backward_)};
    problem.plan_is_settled = true;
    problem.few_ids = {};
  }

  static Element* kept_low(const MoecoreProjection& projection) {
    return projection.low ? elements(projection.low) + sm90::kTileRows * projection.rank : nullptr;
  }

  int multiply(const RowGemm& problem, const MoecoreProjection& projection) {
    const int64_t scratch = dequantized_elements(call_, projection);
    if (scratch && Dequantizer::suits(problem)) return dequantizer_.multiply(problem, scratch);
    return (projection.format ? family_.packed : family_.plain)(launcher_, problem);
  }

  // Makes a row for each slot, and returns the combine that is still to run.
  Combine expand(RowGemm problem, const MoecoreProjection& projection, Element* rows, void* out, bool weighted) {
    problem.out = rows;
    // Packed weights are rounded as they are decoded. Rounding these rows less makes up for it.
    problem.out_shares_exponents = problem.packing.format != Format::kPlain;
    if (family_.cuts_depth && !problem.out_shares_exponents && problem.adapter.rank == 0) {
      problem.depth_parts = sizes_.depth_parts(problem.k);
    }
    multiply(problem, projection);
    return {plan_,
            sizes_.tokens,
            sizes_.choices,
            problem.n,
            rows,
            elements(out),
            weighted,
            problem.out_shares_exponents,
            problem.depth_parts};
  }

  // Into the workspace, for the margin that it has before them.
  void copy_rows(Element* target, const void* source) {
    launcher_.copy(target, source, sizes_.rows_of(sizes_.intermediate) * sizeof(Element));
  }

  void clear_work_counters() { launcher_.clear(work_counters_, kWorkCounters * sizeof(int)); }
  int* next_work_counter() { return work_counters_ + products_++; }

  Launcher& launcher_;
  const MoecoreCall& call_;
  const Sizes sizes_;
  const Family& family_;
  Plan plan_;

 private:
  Dequantizer dequantizer_;
  const bool backward_;
  int* const work_counters_;
  int products_ = 0;
};

}  // namespace moecore
