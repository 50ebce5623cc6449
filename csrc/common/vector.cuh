// Eight elements, the unit in which every kernel moves data, and their float32 values.
#pragma once

#include <type_traits>

#include "common/problem.h"

// For lambdas that hold the sums: behind a call those would live in memory.
#define MOECORE_INLINE __attribute__((always_inline))

namespace moecore {

constexpr int kVector = 8;
constexpr unsigned kWholeWarp = 0xffffffffu;

template <class T>
constexpr bool kIsBfloat16 = std::is_same_v<T, Bfloat16>;

struct Floats {
  float value[kVector];
  __device__ float& operator[](int i) { return value[i]; }
  __device__ float operator[](int i) const { return value[i]; }
};

template <class T>
__device__ inline uint32_t pack(float low, float high) {
  uint32_t pair;
  if constexpr (kIsBfloat16<T>) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

template <class T>
__device__ inline float2 unpack(uint32_t pair) {
  if constexpr (kIsBfloat16<T>) {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000u)};
  } else {
    float2 values;
    asm("{.reg .b16 low, high;\n mov.b32 {low, high}, %2;\n cvt.f32.f16 %0, low;\n cvt.f32.f16 %1, high;}"
        : "=f"(values.x), "=f"(values.y)
        : "r"(pair));
    return values;
  }
}

template <class T>
__device__ inline uint4 pack(const Floats& v) {
  return {pack<T>(v[0], v[1]), pack<T>(v[2], v[3]), pack<T>(v[4], v[5]), pack<T>(v[6], v[7])};
}

template <class T>
__device__ inline Floats unpack(uint4 v) {
  const float2 a = unpack<T>(v.x), b = unpack<T>(v.y), c = unpack<T>(v.z), d = unpack<T>(v.w);
  return {{a.x, a.y, b.x, b.y, c.x, c.y, d.x, d.y}};
}

__device__ inline void add_scaled(Floats& sum, const Floats& term, float scale) {
#pragma unroll
  for (int i = 0; i < kVector; ++i) sum[i] = fmaf(term[i], scale, sum[i]);
}

__device__ inline uint32_t low_halves(uint32_t a, uint32_t b) { return __byte_perm(a, b, 0x5410); }
__device__ inline uint32_t high_halves(uint32_t a, uint32_t b) { return __byte_perm(a, b, 0x7632); }

// Sixteen elements become the eight at even places and the eight at odd ones.
__device__ inline void deinterleave(Floats& first, Floats& second) {
  const Floats a = first, b = second;
  first = {{a[0], a[2], a[4], a[6], b[0], b[2], b[4], b[6]}};
  second = {{a[1], a[3], a[5], a[7], b[1], b[3], b[5], b[7]}};
}

__device__ inline void interleave(uint4& first, uint4& second) {
  const uint4 a = first, b = second;
  first = {low_halves(a.x, b.x), high_halves(a.x, b.x), low_halves(a.y, b.y), high_halves(a.y, b.y)};
  second = {low_halves(a.z, b.z), high_halves(a.z, b.z), low_halves(a.w, b.w), high_halves(a.w, b.w)};
}

// The same value, of which the compiler knows nothing more. It cannot work it out again in every step of a loop, nor
// move what follows from it out of a loop that rarely needs it.
template <class Value>
__device__ inline Value opaque(Value value) {
  if constexpr (std::is_pointer_v<Value>) {
    asm volatile("" : "+l"(value));
  } else {
    asm volatile("" : "+r"(value));
  }
  return value;
}

__device__ inline int lane_index() { return threadIdx.x % 32; }

// The sum over each aligned group of kLanes lanes, or over its lanes that are kApart apart, in all of them.
template <int kLanes = 32, int kApart = 1>
__device__ inline float sum_over_lanes(float value) {
#pragma unroll
  for (int distance = kLanes / 2; distance >= kApart; distance /= 2)
    value += __shfl_xor_sync(kWholeWarp, value, distance);
  return value;
}

__device__ inline int sum_up_to_lane(int value) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const int below = __shfl_up_sync(kWholeWarp, value, distance);
    if (lane_index() >= distance) value += below;
  }
  return value;
}

}  // namespace moecore
