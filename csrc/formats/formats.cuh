// The decoders of the weight formats. pair.cuh says what one does, and moecore/weights/ has the same formats in Python.
#pragma once

#include "formats/pair.cuh"

namespace moecore::formats {

// For an adapter's factor beside packed weights.
template <class T>
struct Plain {
  static constexpr int kBits = 16, kPlanes = 0;

  __device__ static void decode(const uint32_t* codes, ScaleWords, int, const Packing&, uint32_t (&pairs)[4]) {
#pragma unroll
    for (int j = 0; j < 4; ++j) pairs[j] = codes[j];
  }
};

template <class T>
struct Fp8 {
  static constexpr int kBits = 8, kPlanes = 1;
  static constexpr float kShortfall = kShortfallOfMovedBits<T>;

  __device__ static void decode(const uint32_t* codes, ScaleWords words, int, const Packing&, uint32_t (&pairs)[4]) {
    const auto scaled = Factor<T>::of(words.scales, kIsBfloat16<T> ? 0x1p88f : 0x1p8f);
#pragma unroll
    for (int j = 0; j < 4; ++j) pairs[j] = scaled(e4m3_pair<T>(pick_bytes(codes[j / 2], 0, j % 2 ? 0xb391 : 0xa280)));
  }
};

template <class T>
struct Mxfp4 {
  static constexpr int kBits = 4, kPlanes = 1;
  static constexpr float kShortfall = kShortfallOfMovedBits<T>;

  __device__ static void decode(const uint32_t* codes, ScaleWords words, int column, const Packing&,
                                uint32_t (&pairs)[4]) {
    const uint32_t in_bfloat16 = signed_bytes(words.scales, column / 32 & 3) << 7 & both(0x7f80);
    const float2 wide = unpack<Bfloat16>(in_bfloat16);
    const uint32_t scales =
        kIsBfloat16<T> ? multiply<Bfloat16>(in_bfloat16, kPowerOfTwo<Bfloat16, 94>) : pack<T>(wide.x, wide.y);
#pragma unroll
    for (int j = 0; j < 4; ++j) pairs[j] = multiply<T>(e2m1_pair<T>(codes[0], j), scales);
  }
};

template <class T>
struct Nvfp4 {
  static constexpr int kBits = 4, kPlanes = 2;
  static constexpr float kShortfall = kShortfallOfMovedBits<T>;

  __device__ static void decode(const uint32_t* codes, ScaleWords words, int column, const Packing&,
                                uint32_t (&pairs)[4]) {
    const auto by_tensor = Factor<T>::of(words.extra, kIsBfloat16<T> ? 0x1p-16f : 0x1p8f);
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      uint32_t scales = e4m3_pair<T>(signed_bytes(words.scales, (column / 16 & 2) + j / 2));
      if (kIsBfloat16<T>) {
        scales = multiply<T>(multiply<T>(scales, kPowerOfTwo<Bfloat16, 120>), kPowerOfTwo<Bfloat16, 110>);
      }
      pairs[j] = by_tensor(multiply<T>(e2m1_pair<T>(codes[0], j), scales));  // the inner product is exact
    }
  }
};

// kIsSimple: no zero points, and scales of the activations' own type.
template <class T, bool kIsSimple>
struct Int4 {
  static constexpr int kBits = 4, kPlanes = kIsSimple ? 1 : 2;
  static constexpr float kShortfall = 1.0f;

  __device__ static void decode(const uint32_t* codes, ScaleWords words, int column, const Packing& packing,
                                uint32_t (&pairs)[4]) {
    // Beside this exponent the mantissa's low bits count ones.
    constexpr uint32_t kCounter = kPowerOfTwo<T, kIsBfloat16<T> ? 7 : 10>;
    const int group = column >> packing.scales.column_shift;
    const uint32_t narrow = pick_bytes(words.scales.low, words.scales.high, group & 1 ? 0x7632 : 0x5410);
    const float2 wide = packing.scale_type == ScaleType::kBfloat16 ? unpack<Bfloat16>(narrow)
                        : packing.scale_type == ScaleType::kFloat16
                            ? unpack<Float16>(narrow)
                            : float2{__uint_as_float(words.scales.low), __uint_as_float(words.scales.high)};
    const Factor<T> scaled(wide.x, wide.y);
    const uint32_t zeros = kIsSimple || !packing.extra.words ? both(8) : signed_bytes(words.extra, group & 3);
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      uint32_t counted;
      asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(counted) : "r"(codes[0] >> 4 * j), "n"(both(15)), "n"(kCounter));
      const uint32_t whole = multiply_add<T>(counted, kPowerOfTwo<T, 0>, kCounter | kSigns | zeros);
      pairs[j] = kIsSimple ? multiply<T>(whole, narrow) : scaled(whole);
    }
  }
};

template <class T>
struct Nf4 {
  static constexpr int kBits = 4, kPlanes = 1;
  static constexpr float kShortfall = 1.0f;

  __device__ static void decode(const uint32_t* codes, ScaleWords words, int, const Packing&, uint32_t (&pairs)[4]) {
    // The quantiles times this factor, which puts them nearest to bfloat16's numbers: their high and their low bytes.
    constexpr float kStretch = 1.4368975f;
    constexpr bool kIsB = kIsBfloat16<T>;
    constexpr uint4 kHigh = kIsB ? uint4{0xbfbfbfbf, 0x00bebebe, 0x3e3e3e3d, 0x3f3f3f3f}
                                 : uint4{0xb8babcbd, 0x00b0b4b6, 0x3735332f, 0x3d3c3a39};
    constexpr uint4 kLow = kIsB ? uint4{0x114180b8, 0x000688d1, 0xf9b56dea, 0xb8854f22}
                                : uint4{0x8a0900bf, 0x00303f8a, 0xc5a96651, 0xbf287811};
    const auto scaled = Factor<T>::of(words.scales, 1.0f / kStretch);
    // In this order of codes, four selectors make the two halves of two pairs.
    const uint32_t swapped = __byte_perm(codes[0], 0, 0x3120);
    const uint32_t places = swapped & 0x77777777u, sides = (swapped >> 1 & 0x44444444u) | 0x32103210u;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t place = places >> 16 * half, side = sides >> 16 * half;
      const auto look_up = [&](uint4 table) {
        return pick_bytes(pick_bytes(table.x, table.y, place), pick_bytes(table.z, table.w, place), side);
      };
      const uint32_t low = look_up(kLow), high = look_up(kHigh);
      pairs[2 * half] = scaled(pick_bytes(low, high, 0x6240));
      pairs[2 * half + 1] = scaled(pick_bytes(low, high, 0x7351));
    }
  }
};

template <class T, class Body>
__device__ __forceinline__ void with_format(const Packing& packing, Body body) {
  constexpr ScaleType kOwnType = kIsBfloat16<T> ? ScaleType::kBfloat16 : ScaleType::kFloat16;
  switch (packing.format) {
    case Format::kFp8:
      return body(Fp8<T>{});
    case Format::kMxfp4:
      return body(Mxfp4<T>{});
    case Format::kNvfp4:
      return body(Nvfp4<T>{});
    case Format::kInt4:
      return packing.scale_type == kOwnType && !packing.extra.words ? body(Int4<T, true>{}) : body(Int4<T, false>{});
    default:
      return body(Nf4<T>{});
  }
}

}  // namespace moecore::formats
