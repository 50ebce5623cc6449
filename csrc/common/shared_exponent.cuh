// Eight floats in 16 bytes, with 14 bits of precision below the largest of them where bfloat16 has 8.
//
// Each is a 15-bit integer, and their lowest bits together are the exponent. An infinity or a NaN makes all eight NaN.
#pragma once

#include "common/vector.cuh"

namespace moecore {

__device__ inline uint4 pack_with_shared_exponent(const Floats& values) {
  uint32_t largest = 15 << 23;  // keeps the factors below normal
#pragma unroll
  for (int i = 0; i < kVector; ++i) largest = max(largest, __float_as_uint(values[i]) & 0x7fffffffu);
  // What would round up to the next power of two counts as that power.
  const uint32_t exponent = min(255u, (largest + (1 << 10)) >> 23);
  const float factor = __uint_as_float((127 + 13 + 127 - exponent) << 23);
  constexpr float kRounder = 1.5f * (1 << 23);  // leaves the nearest integer in the low bits
  const uint32_t exponent_bits = exponent % 16 | exponent / 16 << 16;
  uint32_t words[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const uint32_t pair = low_halves(__float_as_uint(fmaf(values[2 * i], factor, kRounder)),
                                     __float_as_uint(fmaf(values[2 * i + 1], factor, kRounder)));
    words[i] = (pair << 1 & 0xfffefffeu) | (exponent_bits >> i & 0x00010001u);
  }
  return {words[0], words[1], words[2], words[3]};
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
    const uint32_t bits = i % 2 ? words[i / 2] >> 9 : words[i / 2] << 7;
    values[i] = fmaf(__uint_as_float((bits & 0x007fff00u) ^ 0x40c00000u), factor, offset);
  }
  return values;
}

}  // namespace moecore
