// What becomes of a finished tile of rows. Each thread takes one vector's columns in several rows.
#pragma once

#include "common/activation.cuh"
#include "common/shared_exponent.cuh"
#include "sm80/mainloop.cuh"

namespace moecore::sm80 {

template <class T, class S>
struct RowEpilogue {
  const RowGemm& problem;
  RowTile tile;
  int column_tile;
  Result<S> result;

  __device__ __forceinline__ void run() const {
    if (problem.epilogue == Epilogue::kStore) {
      store_product();
    } else if (problem.epilogue == Epilogue::kActivateVjp) {
      activate_vjp();
    } else {
      activate();
    }
  }

  template <bool kBackward>
  __device__ __forceinline__ void run_in_pass() const {
    if (problem.epilogue == Epilogue::kStore) return store_product();
    kBackward ? activate_vjp() : activate();
  }

  __device__ __forceinline__ void activate() const {
    if constexpr (S::kEpilogueBatch > 1) {
      if (is_plain_swiglu()) return activate_gated<true>();
    }
    problem.activation.gated ? activate_gated<false>() : activate_ungated();
  }

  // Before the product, so that the activation's gradient does not wait for memory.
  __device__ void prefetch() const {
    if (problem.epilogue != Epilogue::kActivateVjp) return;
    const int lines = problem.activation.inputs_for(S::kN) / 64;
    for (int i = threadIdx.x; i < tile.rows * lines; i += S::kThreads) {
      const int column = problem.activation.gated
                             ? problem.activation.input_column<2 * S::kN>(column_tile, i % lines * 64, problem.n)
                             : column_tile * S::kN + i % lines * 64;
      prefetch_to_l2(problem.z + int64_t(tile.first_row + i / lines) * problem.z_width() + column,
                     column < problem.z_width());
    }
  }

  __device__ void store_product() const {
    using Share = TileCopy<S::kThreads, S::kThreads, S::kN>;
    const int column = column_tile * S::kN + Share::column();
    if (column >= problem.n) return;
    const Floats bias = bias_at(column);
    const bool has_options = problem.adds || problem.weighted_out || problem.out_shares_exponents;
    if (S::kEpilogueBatch > 1 && !has_options) return store_plainly(column, bias);
#pragma unroll 2
    for (int row = Share::row(0); row < tile.rows; row += Share::kRowsPerPass) {
      const int64_t place = int64_t(tile.first_row + row) * problem.n + column;
      Floats values = bias;
      add_scaled(values, result.at(row, Share::column()), problem.scale);
      if (problem.adds) add_scaled(values, unpack<T>(load_vector(problem.out + place)), 1.0f);
      store_vector(problem.out + place, pack<T>(values, problem.out_shares_exponents));
      if (problem.weighted_out) {
        Floats weighted{};
        add_scaled(weighted, values, problem.plan.rows[tile.first_row + row].weight);
        store_vector(problem.weighted_out + place, pack<T>(weighted));
      }
    }
  }

  __device__ void store_plainly(int column, const Floats& bias) const {
    using Share = TileCopy<S::kThreads, S::kThreads, S::kN>;
#pragma unroll 1
    for (int first = Share::row(0); first < tile.rows; first += S::kEpilogueBatch * Share::kRowsPerPass) {
#pragma unroll
      for (int i = 0; i < S::kEpilogueBatch; ++i) {
        const int row = first + i * Share::kRowsPerPass;
        Floats values = bias;
        add_scaled(values, result.at(row, Share::column()), problem.scale);
        if (row < tile.rows) store(row, column, values);
      }
    }
  }

  __device__ void activate_ungated() const {
    using Share = TileCopy<S::kThreads, S::kThreads, S::kN>;
    const int column = column_tile * S::kN + Share::column();
    if (column >= problem.n) return;
    const Floats bias = bias_at(column);
#pragma unroll 1
    for (int row = Share::row(0); row < tile.rows; row += Share::kRowsPerPass) {
      const Floats z = preactivation(row, Share::column(), column, bias, z_shares_exponents<T>(problem));
      store(row, column, moecore::activate_ungated<T>(problem.activation, z));
    }
  }

  template <bool kIsPlainSwiglu>
  __device__ void activate_gated() const {
    constexpr int kBatch = kIsPlainSwiglu ? S::kEpilogueBatch : 1;
    const Activation activation = kIsPlainSwiglu ? swiglu() : problem.activation;
    const bool shares_exponents = !kIsPlainSwiglu && z_shares_exponents<T>(problem);
    using Share = TileCopy<S::kThreads, S::kThreads, S::kN / 2>;
    const int column = column_tile * (S::kN / 2) + Share::column();
    if (column >= problem.n) return;
    const GateAndUpColumns in_tile(activation, Share::column(), S::kN / 2), in_z(activation, column, problem.n);
    const Floats first_bias = bias_at(in_z.first), second_bias = bias_at(in_z.second);
#pragma unroll kBatch
    for (int row = Share::row(0); row < tile.rows; row += Share::kRowsPerPass) {
      const Floats first = preactivation(row, in_tile.first, in_z.first, first_bias, shares_exponents);
      const Floats second = preactivation(row, in_tile.second, in_z.second, second_bias, shares_exponents);
      store(row, column, moecore::activate_gated<T>(activation, first, second, !kIsPlainSwiglu));
    }
  }

  // kAhead passes' rows of z are on their way while one is worked on.
  template <int kAhead>
  __device__ void activate_vjp(const Activation& activation, bool shares_exponents) const {
    using Share = TileCopy<S::kThreads, S::kThreads, S::kN>;
    const int column = column_tile * S::kN + Share::column();
    const auto exists = [&](int pass) { return Share::row(pass) < tile.rows && column < problem.n; };
    Preactivation z[kAhead] = {};
    float weights[kAhead] = {};
    const auto request = [&](int i, int pass) {
      if (!exists(pass)) return;
      z[i].load(problem, activation, tile.first_row + Share::row(pass), column);
      weights[i] = problem.plan.rows[tile.first_row + Share::row(pass)].weight;
    };
#pragma unroll
    for (int i = 0; i < kAhead; ++i) request(i, i);
#pragma unroll 1
    for (int first = 0; first * Share::kRowsPerPass < tile.rows; first += kAhead) {
      float dots[kAhead];
#pragma unroll
      for (int i = 0; i < kAhead; ++i) {
        const Floats gradient = result.at(Share::row(first + i), Share::column());
        const ActivationVjp vjp = activation_vjp<T>(activation, weights[i], gradient, z[i], shares_exponents);
        request(i, first + i + kAhead);
        if (exists(first + i)) vjp.store(problem, activation, tile.first_row + Share::row(first + i), column);
        dots[i] = exists(first + i) ? vjp.dot : 0.0f;
      }
#pragma unroll
      for (int i = 0; i < kAhead; ++i) {
        const float dot = sum_over_lanes<Share::kVectors>(dots[i]);
        if (!exists(first + i) || Share::column() > 0) continue;
        problem.dots[int64_t(column_tile) * problem.plan.most_rows + tile.first_row + Share::row(first + i)] = dot;
      }
    }
  }

  __device__ __forceinline__ void activate_vjp() const {
    if constexpr (S::kEpilogueBatch > 1) {
      if (is_plain_swiglu()) return activate_vjp<S::kEpilogueBatch>(swiglu(), false);
    }
    activate_vjp<1>(problem.activation, z_shares_exponents<T>(problem));
  }

  __device__ bool is_plain_swiglu() const {
    return problem.activation.kind() == ActivationKind::kSwiglu && !z_shares_exponents<T>(problem);
  }
  __device__ Activation swiglu() const { return problem.activation.template of_kind<ActivationKind::kSwiglu>(); }

  __device__ Floats bias_at(int column) const {
    if (!problem.bias) return {};
    return unpack<T>(load_vector(problem.bias + int64_t(tile.expert) * problem.b_width() + column));
  }

  // The product plus the bias, which is also kept as z when that is asked for.
  __device__ Floats preactivation(int row, int tile_column, int z_column, const Floats& bias,
                                  bool shares_exponents) const {
    Floats values = result.at(row, tile_column);
    add_scaled(values, bias, 1.0f);
    if (problem.z) {
      store_vector(problem.z + int64_t(tile.first_row + row) * problem.z_width() + z_column,
                   pack<T>(values, shares_exponents));
    }
    return values;
  }

  __device__ void store(int row, int column, const Floats& values) const {
    store_vector(problem.out + int64_t(tile.first_row + row) * problem.n + column, pack<T>(values));
  }
};

}  // namespace moecore::sm80
