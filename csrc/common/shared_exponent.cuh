// Eight floats in 16 bytes, with 14 bits of precision below the largest of them where bfloat16 has 8.
//
// Each is a 15-bit integer, and their lowest bits together are the exponent. An infinity or a NaN makes all eight NaN.
#pragma once

#include "common/vector.cuh"

namespace moecore {

// The larger of two magnitudes, or a NaN.
__device__ inline float larger_magnitude(float a, float b) {
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(a) : "f"(fabsf(a)), "f"(fabsf(b)));
  return a;
}

class SharedExponent {
 public:
  // `largest` may be that of more values than the eight.
  __device__ explicit SharedExponent(float largest) {
    // What would round up to the next power of two counts as that power. From 15, the factor is a normal number.
    const uint32_t exponent = min(255u, max(15u, (__float_as_uint(largest) + (1 << 10)) >> 23));
    factor_ = __uint_as_float((127 + 14 + 127 - exponent) << 23);
    bits_ = exponent % 16 | exponent / 16 << 16;
  }

  // Word `index` of the four.
  __device__ uint32_t pack(int index, float low, float high) const {
    // Leaves twice the value plus one, rounded down, in the low bits. Without its last bit that is the nearest integer.
    constexpr float kRounder = 1.5f * (1 << 23) + 1;
    uint32_t pair = low_halves(__float_as_uint(__fmaf_rd(low, factor_, kRounder)),
                               __float_as_uint(__fmaf_rd(high, factor_, kRounder)));
    asm("lop3.b32 %0, %0, %1, 0x00010001, 0xd8;" : "+r"(pair) : "r"(bits_ >> index));  // each half's last bit
    return pair;
  }

 private:
  float factor_;
  uint32_t bits_;
};

__device__ inline uint4 pack_with_shared_exponent(const Floats& v) {
  float largest = 0.0f;
#pragma unroll
  for (int i = 0; i < kVector; ++i) largest = larger_magnitude(largest, v[i]);
  const SharedExponent shared(largest);
  return {shared.pack(0, v[0], v[1]), shared.pack(1, v[2], v[3]), shared.pack(2, v[4], v[5]),
          shared.pack(3, v[6], v[7])};
}

__device__ inline Floats unpack_with_shared_exponent(uint4 vector) {
  const uint32_t words[] = {vector.x, vector.y, vector.z, vector.w};
  uint32_t exponent_bits = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) exponent_bits += (words[i] & 0x00010001u) << i;
  const uint32_t exponent = exponent_bits % 16 | exponent_bits >> 12;
  // An integer becomes a float through the top of a mantissa: as 6 + value / 2^13. A vector of zeros reads as zeros.
  const float factor = __uint_as_float(exponent << 23), offset = -6.0f * factor;
  Floats values;
#pragma unroll
  for (int i = 0; i < kVector; ++i) {
    uint32_t bits = i % 2 ? words[i / 2] >> 9 : words[i / 2] << 7;
    asm("lop3.b32 %0, %0, 0x007fff00, 0x40c00000, 0x6a;" : "+r"(bits));  // (a & b) ^ c, which would otherwise take two
    values[i] = fmaf(__uint_as_float(bits), factor, offset);
  }
  return values;
}

// Whether z has this form. Only bfloat16 needs it, so float16's kernels leave the code out.
template <class T>
__device__ inline bool z_shares_exponents(const RowGemm& problem) {
  return kIsBfloat16<T> && problem.z_shares_exponents;
}

template <class T>
__device__ inline uint4 pack(const Floats& values, bool shares_exponent) {
  return shares_exponent ? pack_with_shared_exponent(values) : pack<T>(values);
}

template <class T>
__device__ inline Floats unpack(uint4 vector, bool shares_exponent) {
  return shares_exponent ? unpack_with_shared_exponent(vector) : unpack<T>(vector);
}

}  // namespace moecore
