// The activations and their derivatives, for every GEMM's epilogue.
#pragma once

#include "common/memory.cuh"
#include "common/shared_exponent.cuh"

namespace moecore {

// Unlike fminf and fmaxf these keep a NaN, as torch does.
__device__ inline float at_most(float value, float bound) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(value) : "f"(bound));
  return value;
}

__device__ inline float at_least(float value, float bound) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(value) : "f"(bound));
  return value;
}

__device__ inline float exp_of(float x) {
  x *= 1.4426950409f;
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ inline float reciprocal_of(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

struct ValueAndSlope {
  float value, slope;
};

template <class T>
struct Silu {
  float alpha;

  __device__ ValueAndSlope operator()(float x) const {
    float sigmoid;
    if constexpr (kIsBfloat16<T>) {
      // One special-function instruction for two. Its 11 bits are beyond bfloat16's 8, but not float16's.
      float tanh = x * (0.5f * alpha);
      asm("tanh.approx.f32 %0, %0;" : "+f"(tanh));
      sigmoid = fmaf(tanh, 0.5f, 0.5f);
    } else {
      sigmoid = reciprocal_of(1.0f + exp_of(-alpha * x));
    }
    const float value = x * sigmoid;
    return {value, fmaf(value, fmaf(-alpha, sigmoid, alpha), sigmoid)};
  }
};

// The normal distribution's tail to 1e-7 (Abramowitz and Stegun 26.2.17), whose density the slope needs too.
struct Gelu {
  __device__ ValueAndSlope operator()(float x) const {
    const float density = 0.3989422804f * exp_of(-0.5f * x * x);
    const float t = reciprocal_of(fmaf(fabsf(x), 0.2316419f, 1.0f));
    const float series =
        0.319381530f + t * (-0.356563782f + t * (1.781477937f + t * (-1.821255978f + t * 1.330274429f)));
    const float tail = density * t * series;
    const float below = x > 0.0f ? 1.0f - tail : tail;
    return {x * below, fmaf(x, density, below)};
  }
};

// The identity, relu and its square share their code, since each epilogue is unrolled once for each functor.
struct Ramp {
  float floor;
  bool squared;

  __device__ ValueAndSlope operator()(float x) const {
    const float ramp = at_least(x, floor);
    if (squared) return {ramp * ramp, 2.0f * ramp};
    return {ramp, x > floor ? 1.0f : 0.0f};
  }
};

template <class T, class Body>
__device__ __forceinline__ void with_function(const Activation& activation, Body body) {
  if (activation.function == Function::kSilu) {
    body(Silu<T>{activation.alpha});
  } else if (activation.function == Function::kGelu) {
    body(Gelu{});
  } else {
    const float minus_infinity = __uint_as_float(0xff800000u);
    body(Ramp{activation.function == Function::kIdentity ? minus_infinity : 0.0f,
              activation.function == Function::kRelu2});
  }
}

__device__ inline float clamp_gate(const Activation& activation, float gate) { return at_most(gate, activation.limit); }

__device__ inline float clamp_up(const Activation& activation, float up) {
  return at_least(at_most(up, activation.limit), -activation.limit) + activation.up_offset;
}

// Where the two vectors behind eight gated outputs lie in a row of z that gives `outputs` in all.
struct GateAndUpColumns {
  int first, second;

  __device__ GateAndUpColumns(const Activation& activation, int column, int outputs) {
    const bool interleaved = activation.gated && activation.interleaved;
    first = interleaved ? 2 * column : column;
    second = first + (interleaved ? kVector : outputs);
  }
};

// Eight outputs from the two vectors of z behind them.
template <class T>
__device__ __forceinline__ Floats activate_gated(const Activation& activation, const Floats& first,
                                                 const Floats& second, bool may_clamp) {
  Floats values;
  with_function<T>(activation, [&](auto function) {
#pragma unroll
    for (int i = 0; i < kVector; ++i) {
      const Floats& pairs = i < kVector / 2 ? first : second;
      const float gate = activation.interleaved ? pairs[2 * i % kVector] : first[i];
      const float up = activation.interleaved ? pairs[2 * i % kVector + 1] : second[i];
      values[i] = may_clamp ? function(clamp_gate(activation, gate)).value * clamp_up(activation, up)
                            : function(gate).value * up;
    }
  });
  return values;
}

template <class T>
__device__ __forceinline__ Floats activate_ungated(const Activation& activation, Floats values) {
  with_function<T>(activation, [&](auto function) {
#pragma unroll
    for (int i = 0; i < kVector; ++i) values[i] = function(values[i]).value;
  });
  return values;
}

// The part of z behind eight outputs, as stored. `second` is used only when gated.
struct Preactivation {
  uint4 first, second;

  __device__ void load(const RowGemm& problem, const Activation& activation, int row, int column) {
    const GateAndUpColumns columns(activation, column, problem.n);
    const Element* z = problem.z + int64_t(row) * activation.inputs_for(problem.n);
    first = load_last_time(z + columns.first);
    if (activation.gated) second = load_last_time(z + columns.second);
  }
};

// What the backward pass makes of eight of a row's activations.
struct ActivationVjp {
  Preactivation dz;
  uint4 weighted;  // the activations times the routing weight
  float dot;       // their part of the routing weight's gradient

  __device__ void store(const RowGemm& problem, const Activation& activation, int row, int column) const {
    const GateAndUpColumns columns(activation, column, problem.n);
    Element* target = problem.dz + int64_t(row) * activation.inputs_for(problem.n);
    store_vector(target + columns.first, dz.first);
    if (activation.gated) store_vector(target + columns.second, dz.second);
    if (problem.out) store_vector(problem.out + int64_t(row) * problem.n + column, weighted);
  }
};

// `gradient` is that of the activations, before the routing weight.
template <class T>
__device__ __forceinline__ ActivationVjp activation_vjp(const Activation& activation, float weight,
                                                        const Floats& gradient, Preactivation z,
                                                        bool z_shares_exponents) {
  Floats gate, up, value, slope;
  if (z_shares_exponents) {  // One branch for both is faster.
    gate = unpack_with_shared_exponent(z.first), up = unpack_with_shared_exponent(z.second);
  } else {
    gate = unpack<T>(z.first), up = unpack<T>(z.second);
  }
  if (activation.interleaved) deinterleave(gate, up);
  unsigned clamped_gates = 0, clamped_ups = 0;
  if (activation.clamped) {
#pragma unroll
    for (int i = 0; i < kVector; ++i) {
      clamped_gates |= unsigned(gate[i] > activation.limit) << i;
      clamped_ups |= unsigned(fabsf(up[i]) > activation.limit) << i;
      gate[i] = clamp_gate(activation, gate[i]);
      up[i] = clamp_up(activation, up[i]);
    }
  }
  with_function<T>(activation, [&](auto function) {
#pragma unroll
    for (int i = 0; i < kVector; ++i) {
      const ValueAndSlope point = function(gate[i]);
      value[i] = point.value;
      slope[i] = point.slope * (weight * gradient[i]);
    }
  });

  ActivationVjp result{};
  if (activation.gated) {
    Floats d_up;
#pragma unroll
    for (int i = 0; i < kVector; ++i) {
      d_up[i] = value[i] * (weight * gradient[i]);
      slope[i] *= up[i];
      value[i] *= up[i];
    }
    if (activation.clamped) {
#pragma unroll
      for (int i = 0; i < kVector; ++i) {
        if (clamped_gates >> i & 1) slope[i] = 0.0f;
        if (clamped_ups >> i & 1) d_up[i] = 0.0f;
      }
    }
    result.dz = {pack<T>(slope), pack<T>(d_up)};
    if (activation.interleaved) interleave(result.dz.first, result.dz.second);
  } else {
    result.dz.first = pack<T>(slope);
  }

#pragma unroll
  for (int i = 0; i < kVector; ++i) {
    result.dot = fmaf(gradient[i], value[i], result.dot);
    value[i] *= weight;
  }
  result.weighted = pack<T>(value);
  return result;
}

}  // namespace moecore
