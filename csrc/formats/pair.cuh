// Arithmetic on two 16-bit weights in one register, from which the formats' decoders are made.
#pragma once

#include "common/vector.cuh"

namespace moecore::formats {

__host__ __device__ constexpr uint32_t both(uint32_t half) { return half * 0x10001u; }
constexpr uint32_t kSigns = both(0x8000);

template <class T, int kExponent>
constexpr uint32_t kPowerOfTwo = both(kIsBfloat16<T> ? (127 + kExponent) << 7 : (15 + kExponent) << 10);

template <class T>
__device__ inline uint32_t multiply_add(uint32_t a, uint32_t b, uint32_t c) {
  if constexpr (kIsBfloat16<T>) {
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(a) : "r"(a), "r"(b), "r"(c));
  } else {
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(a) : "r"(a), "r"(b), "r"(c));
  }
  return a;
}

template <class T>
__device__ inline uint32_t multiply(uint32_t a, uint32_t b) {
  return multiply_add<T>(a, b, kSigns);
}

// (value & mask) | bits, in one instruction. With two constants the compiler would take two.
__device__ inline uint32_t and_or(uint32_t value, uint32_t mask, uint32_t bits) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(value) : "r"(mask), "r"(bits));
  return value;
}

// As __byte_perm, but a selector with its fourth bit set repeats the byte's sign.
__device__ inline uint32_t pick_bytes(uint32_t a, uint32_t b, uint32_t selectors) {
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(a) : "r"(a), "r"(b), "r"(selectors));
  return a;
}

// Byte `place` of each word, with its sign repeated to fill 16 bits.
__device__ inline uint32_t signed_bytes(uint32_t low, uint32_t high, int place) {
  return pick_bytes(low, high, 0xc480 + 0x1111 * place);
}

// Which 32 of a row's columns: those from 64 * run + 32 * half.
struct Place {
  int run, half;
};

// The scale words for a pair's two halves. Forward, those are of one row.
template <bool kOfOneRow>
struct ScaleWords {
  uint32_t low, high;

  // convert(signed_bytes) of byte 2 * pair + odd. One row's two bytes are converted together, for both values of `odd`.
  template <class Convert>
  __device__ uint32_t converted_byte(int pair, int odd, Convert convert) const {
    if (!kOfOneRow) return convert(signed_bytes(low, high, 2 * pair + odd));
    const uint32_t two = convert(pick_bytes(low, 0, 0x9180 + 0x2222 * pair));
    uint32_t repeated;
    if (odd) asm("{.reg .b16 a, b;\n mov.b32 {a, b}, %1;\n mov.b32 %0, {b, b};}" : "=r"(repeated) : "r"(two));
    if (!odd) asm("{.reg .b16 a, b;\n mov.b32 {a, b}, %1;\n mov.b32 %0, {a, a};}" : "=r"(repeated) : "r"(two));
    return repeated;
  }
};

// Two float32 scales times a number, where each of the three is cut down to a bfloat16.
template <class Words>
__device__ inline uint32_t times_bfloat16(Words floats, float times) {
  return multiply<Bfloat16>(high_halves(floats.low, floats.high), both(__float_as_uint(times) >> 16));
}

// Two float32 scales. In bfloat16 each is the sum of two terms, so that a weight is rounded only once, unless
// it is known to be a bfloat16 (kIsExact).
template <class T, bool kIsExact = false>
class Factor {
 public:
  __device__ Factor(float low, float high) : leading_(pack<T>(low, high)) {
    if (kHasRest) rest_ = pack<T>(low - unpack<T>(leading_).x, high - unpack<T>(leading_).y);
  }

  // `times` is a power of two.
  template <class Words>
  __device__ static Factor of(Words floats, float times) {
    if (!kIsBfloat16<T>) return Factor(__uint_as_float(floats.low) * times, __uint_as_float(floats.high) * times);
    const uint32_t leading = times_bfloat16(floats, times);
    // The mantissa's next byte counts in steps of 2^-15. Read as a bfloat16 of its own, it does in steps of 2^-133.
    const uint32_t bytes = pick_bytes(floats.low, floats.high, 0x5511) & both(255);
    return Factor(leading, multiply<T>(multiply<T>(bytes, kPowerOfTwo<Bfloat16, 118>), leading & both(0xff80)));
  }

  __device__ uint32_t operator()(uint32_t pair, uint32_t added = kSigns) const {
    return multiply_add<T>(pair, leading_, kHasRest ? multiply_add<T>(pair, rest_, added) : added);
  }

 private:
  __device__ Factor(uint32_t leading, uint32_t rest) : leading_(leading), rest_(rest) {}

  static constexpr bool kHasRest = kIsBfloat16<T> && !kIsExact;
  uint32_t leading_, rest_;
};

// A narrow float's bits, moved into a 16-bit float's, make its value times a small power of two. The scale undoes that.
// In bfloat16 it leaves the last 2^32 to the product, or scales from 4 up would overflow.
template <class T>
constexpr float kShortfallOfMovedBits = kIsBfloat16<T> ? 0x1p32f : 1.0f;

// From signed_bytes. The values are too small by 2^120 in bfloat16, and by 2^8 in float16.
template <class T>
__device__ inline uint32_t e4m3_pair(uint32_t bytes) {
  return kIsBfloat16<T> ? bytes << 4 & both(0x87f0) : bytes << 7 & both(0xbf80);
}

// Code j of each half. The values are too small by 2^126 in bfloat16, and right in float16.
template <class T>
__device__ inline uint32_t e2m1_pair(uint32_t codes, int j) {
  constexpr int kToMagnitude = kIsBfloat16<T> ? 6 : 9;
  const uint32_t nibbles = codes >> j / 2 * 8 & both(15) << j % 2 * 4;
  // One product makes two copies, of which the upper gives the sign and the lower the magnitude.
  if (kIsBfloat16<T>) return nibbles * ((1 << 12 | 1 << kToMagnitude) >> j % 2 * 4) & both(0x8000 | 7 << kToMagnitude);
  const uint32_t sign = nibbles << (12 - j % 2 * 4) & kSigns;
  return multiply<T>(sign | (nibbles << (kToMagnitude - j % 2 * 4) & both(7 << kToMagnitude)), kPowerOfTwo<T, 14>);
}

}  // namespace moecore::formats
