// The backward pass as a sequence of kernels: the second projection, the first, and then the router.
#pragma once

#include "passes/pass.h"

namespace moecore {

class BackwardPass : Pass {
 public:
  BackwardPass(Launcher& launcher, const MoecoreCall& call, const BackwardWorkspace& workspace)
      : Pass(launcher, call, true, workspace.work_counters, nullptr, workspace.dequantized), workspace_(workspace) {}

  void run() {
    clear_work_counters();
    Element* dz = call_.first.runs ? workspace_.dz : elements(call_.dz);
    call_.second.runs ? second_projection(dz) : copy_rows(dz, call_.dz);
    if (call_.first.runs) first_projection(dz);
    if (call_.router.runs) router();
  }

 private:
  void second_projection(Element* dz) {
    const MoecoreProjection& second = call_.second;
    const Summed dy{elements(call_.y), call_.y_stride, sizes_.hidden, true};
    const Summed activations = sorted(workspace_.activations, sizes_.intermediate);
    RowGemm vjp = product(Epilogue::kActivateVjp, second, call_.y, dy.stride, dy.width, activations.width);
    vjp.z = elements(call_.z);
    vjp.dz = dz;
    vjp.dots = workspace_.dots;
    vjp.out = second.d_matrix.data || second.d_lora_a ? workspace_.activations : nullptr;
    adapt(vjp, second, workspace_.low);
    const int dot_parts = ceil_div(vjp.n, multiply(vjp, second));
    if (float* dweights = call_.router.runs ? workspace_.dweights : static_cast<float*>(call_.dweights)) {
      moecore::run(launcher_, RoutingGradient{plan_, sizes_.choices, dy.width, dot_parts, vjp.dots, dy.data,
                                              elements(second.bias), dy.stride, dweights});
    }
    bias_gradient(plan_, second.d_bias, dy);
    factor_gradient(second.d_lora_a, activations, workspace_.low, second);
    factor_gradient(second.d_lora_b, dy, kept_low(second), second);
    matrix_gradient(second, second.d_matrix.row_stride == 1, dy, activations, {});
  }

  void first_projection(Element* dz_rows) {
    const MoecoreProjection& first = call_.first;
    const Summed dz = sorted(dz_rows, sizes_.z_width);
    RowGemm to_x = product(Epilogue::kStore, first, dz_rows, dz.width, dz.width, sizes_.hidden);
    if (call_.dx || first.d_lora_a) adapt(to_x, first, workspace_.low);
    bias_gradient(plan_, first.d_bias, dz);
    factor_gradient(first.d_lora_a, x(), workspace_.low, first);
    factor_gradient(first.d_lora_b, dz, kept_low(first), first);
    const Combine to_dx = call_.dx ? expand(to_x, first, workspace_.expanded, call_.dx, false) : Combine{};
    matrix_gradient(first, first.d_matrix.column_stride == 1, x(), dz, to_dx);
  }

  // The router's product is that of one expert that has every token, so the experts' kernels serve it.
  void router() {
    const MoecoreRouter& router = call_.router;
    const Plan& plan = workspace_.router_plan;
    const Summed d_logits = sorted(workspace_.d_logits, sizes_.logit_columns);
    moecore::run(launcher_, LogitGradient{scoring(call_), workspace_.dweights, static_cast<float*>(router.loss),
                                          static_cast<float*>(router.d_logits_in), static_cast<float*>(router.d_logits),
                                          workspace_.d_logits, launcher_.is_bfloat16(), plan});
    bias_gradient(plan, router.d_bias, d_logits);
    if (router.d_weight) {
      const Gradient out{router.d_weight, int64_t(d_logits.width) * sizes_.hidden, sizes_.hidden};
      weight_gradient({plan, x(), d_logits, {{out}}, true}, {});
    }
    if (router.weight && call_.dx && plan.slots > 0) {
      RowGemm to_x{Epilogue::kStore, plan, sizes_.hidden, int(call_.experts), d_logits.data, d_logits.stride};
      to_x.b = {{Weights{elements(router.weight), call_.experts * call_.hidden, call_.hidden, false}}};
      to_x.out = elements(call_.dx);
      to_x.adds = !only_routes(call_);
      to_x.work_counter = next_work_counter();
      gpu_of(launcher_).large.plain(launcher_, to_x);
    }
  }

  void matrix_gradient(const MoecoreProjection& projection, bool hidden_is_adjacent, const Summed& by_token,
                       const Summed& by_row, const Combine& beside) {
    if (!projection.d_matrix.data) return moecore::run(launcher_, beside);
    const auto target = [&](const MoecoreMatrices& out) {
      return Gradient{out.data, out.expert_stride, std::max(out.row_stride, out.column_stride),
                      bool(projection.d_is_float32), bool(projection.d_adds)};
    };
    const Gradients out{{target(projection.d_matrix), target(projection.d_shared)}, int(call_.experts)};
    weight_gradient({plan_, by_token, by_row, out, hidden_is_adjacent}, beside);
  }

  void weight_gradient(WeightGemm problem, const Combine& beside) {
    const int m = problem.left.width, n = problem.right.width, length = problem.transposed ? m : n;
    problem.shares = share_rule(problem.plan).for_weights(m, n);
    problem.work_counter = next_work_counter();
    const SumOfShares sum{problem.shares, workspace_.share_sums, problem.plan.experts, m + n - length, length,
                          problem.out};
    problem.out = sum.first_target();
    family_.weight_gradient(launcher_, problem, beside);
    moecore::run(launcher_, sum);
  }

  void factor_gradient(void* out, const Summed& wide, const Element* low, const MoecoreProjection& projection) {
    if (!out) return;
    const Gradient target{out, wide.width * projection.rank, projection.rank, true};
    sm80::run_thin(launcher_, WeightGemm{plan_, wide, sorted(low, int(projection.rank)), {{target}}});
  }

  void bias_gradient(const Plan& plan, void* out, const Summed& source) {
    if (!out) return;
    const Gradients target{{Gradient{out, source.width, source.width}}};
    const SumOfShares sum{
        share_rule(plan).for_bias(source.width), workspace_.share_sums, plan.experts, 1, source.width, target};
    moecore::run(launcher_, BiasGradient{plan, source, sum.first_target().parts[0], sum.shares});
    moecore::run(launcher_, sum);
  }

  ShareRule share_rule(const Plan& plan) {
    return {plan.experts, plan.most_rows, launcher_.attribute(cudaDevAttrMultiProcessorCount)};
  }

  Summed x() const { return {elements(call_.x), call_.x_stride, sizes_.hidden, true}; }
  static Summed sorted(const Element* rows, int width) { return {rows, width, width, false}; }

  const BackwardWorkspace& workspace_;
};

inline void backward(Launcher& launcher, const MoecoreCall& call) {
  BackwardPass(launcher, call, BackwardWorkspace(call)).run();
}

}  // namespace moecore
