// The decoders of the weight formats. moecore/weights/ has the same formats in Python.
//
// decode(codes, words, place, pairs) turns a lane's codes for 32 columns into four pairs of weights: pair j is for the
// columns from 8j. `words` has the scale words of each of kPlanes. The weights may come out too small by a factor for
// each output column, shortfall(), which the product makes up in float32.
#pragma once

#include "formats/pair.cuh"

namespace moecore::formats {

struct Defaults {
  static constexpr int kBits = 4, kPlanes = 1;
  static constexpr bool kRowsShareScale = false;  // each 32 of them do, so one word serves for all
  static constexpr bool kScalesSums = false;      // decode leaves a float32 scale to be applied to each step's sums
  static constexpr bool kFallsShortByPowerOfTwo = false;  // so that making it up in 16 bits rounds nothing
  // The weights also come out too large by this. shortfall() undoes it, or else dividing a float32 scale does.
  static constexpr float kStretch = 1.0f;

  __device__ static float shortfall(const Packing&, int /* expert */, int /* row */) { return 1.0f; }
};

// For an adapter's factor beside packed weights.
struct Plain : Defaults {
  static constexpr int kBits = 16, kPlanes = 0;

  template <class Words>
  __device__ void decode(const uint32_t* codes, const Words*, const Place&, uint32_t (&pairs)[4]) const {
#pragma unroll
    for (int j = 0; j < 4; ++j) pairs[j] = codes[j];
  }
};

template <class T, bool kInBlocks = false, bool kHasExactScales = false>
struct Fp8 : Defaults {
  static constexpr int kBits = 8;
  static constexpr bool kRowsShareScale = kInBlocks, kFallsShortByPowerOfTwo = true;

  __device__ static float shortfall(const Packing&, int, int) { return kShortfallOfMovedBits<T>; }

  template <class Words>
  __device__ void decode(const uint32_t* codes, const Words* words, const Place&, uint32_t (&pairs)[4]) const {
    const auto scaled = Factor<T, kHasExactScales>::of(words[0], kIsBfloat16<T> ? 0x1p88f : 0x1p8f);
#pragma unroll
    for (int j = 0; j < 4; ++j) pairs[j] = scaled(e4m3_pair<T>(pick_bytes(codes[j / 2], 0, j % 2 ? 0xb391 : 0xa280)));
  }
};

// Where a scale holds for a whole row, it is applied to the sums, and no weight is rounded.
struct Fp8WithRowScales : Defaults {
  static constexpr int kBits = 8, kPlanes = 0;

  __device__ static float shortfall(const Packing& packing, int expert, int row) {
    return __uint_as_float(*packing.scales.at(expert, row, 0)) * kShortfallOfMovedBits<Bfloat16>;
  }

  template <class Words>
  __device__ void decode(const uint32_t* codes, const Words*, const Place& place, uint32_t (&pairs)[4]) const {
    const Words ones{__float_as_uint(1.0f), __float_as_uint(1.0f)};
    Fp8<Bfloat16, false, true>{}.decode(codes, &ones, place, pairs);
  }
};

template <class T>
struct Mxfp4 : Defaults {
  static constexpr bool kFallsShortByPowerOfTwo = true;

  __device__ static float shortfall(const Packing&, int, int) { return kShortfallOfMovedBits<T>; }

  template <class Words>
  __device__ void decode(const uint32_t* codes, const Words* words, const Place& place, uint32_t (&pairs)[4]) const {
    const uint32_t scales = words[0].converted_byte(place.run & 1, place.half, [](uint32_t bytes) {
      const uint32_t in_bfloat16 = bytes << 7 & both(0x7f80);
      const float2 wide = unpack<Bfloat16>(in_bfloat16);
      return kIsBfloat16<T> ? multiply<Bfloat16>(in_bfloat16, kPowerOfTwo<Bfloat16, 94>) : pack<T>(wide.x, wide.y);
    });
#pragma unroll
    for (int j = 0; j < 4; ++j) pairs[j] = multiply<T>(e2m1_pair<T>(codes[0], j), scales);
  }
};

// A code times its scale is exact. The tensor scale rounds nothing either, unless it changes along the sum (kFolds).
template <class T, bool kFolds>
struct Nvfp4 : Defaults {
  static constexpr int kPlanes = kFolds ? 2 : 1;
  static constexpr bool kFallsShortByPowerOfTwo = kFolds;

  __device__ static float shortfall(const Packing& packing, int expert, int row) {
    if (kFolds) return kShortfallOfMovedBits<T>;
    return __uint_as_float(*packing.extra.at(expert, row, 0)) * (kIsBfloat16<T> ? 0x1p16f : 1.0f);
  }

  template <class Words>
  __device__ void decode(const uint32_t* codes, const Words* words, const Place& place, uint32_t (&pairs)[4]) const {
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const uint32_t scales = words[0].converted_byte(place.half, j / 2, [](uint32_t bytes) {
        const uint32_t small = e4m3_pair<T>(bytes);
        if (!kIsBfloat16<T>) return kFolds ? small : multiply<T>(small, kPowerOfTwo<T, 8>);
        return multiply<T>(multiply<T>(small, kPowerOfTwo<Bfloat16, 120>), kPowerOfTwo<Bfloat16, 110>);
      });
      pairs[j] = multiply<T>(e2m1_pair<T>(codes[0], j), scales);
      if constexpr (kFolds) pairs[j] = Factor<T>::of(words[1], kIsBfloat16<T> ? 0x1p-16f : 0x1p8f)(pairs[j]);
    }
  }
};

// kIsSimple: no zero points, and scales of the activations' own type.
template <class T, bool kIsSimple>
struct Int4 : Defaults {
  static constexpr int kPlanes = kIsSimple ? 1 : 2;
  static constexpr bool kFallsShortByPowerOfTwo = true;
  const Packing& packing;

  __device__ explicit Int4(const Packing& given) : packing(given) {}

  template <class Words>
  __device__ void decode(const uint32_t* codes, const Words* words, const Place& place, uint32_t (&pairs)[4]) const {
    // Beside this exponent the mantissa's low bits count ones.
    constexpr uint32_t kCounter = kPowerOfTwo < T, kIsBfloat16<T> ? 7 : 10 > ;
    const int group = (64 * place.run + 32 * place.half) >> packing.scales.column_shift;
    const uint32_t low = words[0].low, high = words[0].high,
                   narrow = pick_bytes(low, high, group & 1 ? 0x7632 : 0x5410);
    // The type is chosen with no branch: a bfloat16 is the top of a float32.
    const bool is_float16 = packing.scale_type == ScaleType::kFloat16;
    const uint32_t top = packing.scale_type == ScaleType::kOther ? 0x3210 : group & 1 ? 0x3244 : 0x1044;
    const auto widen = [&](uint32_t word, float as_float16) {
      return is_float16 ? as_float16 : __uint_as_float(pick_bytes(word, 0, top));
    };
    const Factor<T> scaled(widen(low, unpack<Float16>(narrow).x), widen(high, unpack<Float16>(narrow).y));
    uint32_t zeros = both(8);
    if constexpr (!kIsSimple)
      zeros = packing.extra.words ? signed_bytes(words[1].low, words[1].high, group & 3) : zeros;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const uint32_t counted = and_or(codes[0] >> 4 * j, both(15), kCounter);
      const uint32_t whole = multiply_add<T>(counted, kPowerOfTwo<T, 0>, kCounter | kSigns | zeros);
      pairs[j] = kIsSimple ? multiply<T>(whole, narrow) : scaled(whole);
    }
  }
};

// The tables hold the quantiles times kStretch, which puts them near to the type's values. Their errors must also
// cancel over normally distributed weights: a mean error adds up along a row of activations that are mostly positive.
template <class T, bool kHasFewSums, bool kHasExactScales = false>
struct Nf4 : Defaults {
  static constexpr bool kScalesSums = kHasFewSums, kFallsShortByPowerOfTwo = true;
  static constexpr float kStretch = !kIsBfloat16<T> ? 1.18458f : kScalesSums ? 1.49097f : 1.43676f;
  // The third table is the nearest in bfloat16, but has this mean error, which is taken off as the scale is applied.
  static constexpr float kMeanError = 1.75e-4f;
  // Of the eight even codes, and then of the odd ones. In bfloat16 they are too small by 2^123: there, zero included,
  // an even code and the next have the same high byte.
  uint4 high_bytes, low_bytes;

  // The format is no part of a table, but keeps ptxas from loading it as a constant for every use.
  __device__ explicit Nf4(const Packing& packing) {
    const auto held = [&](uint32_t a, uint32_t b, uint32_t c, uint32_t d) {
      const uint32_t zero = (int(packing.format) - int(Format::kNf4)) * opaque(lane_index());
      return uint4{a + zero, b + zero, c + zero, d + zero};
    };
    high_bytes = kIsBfloat16<T> ? held(0x80818182, 0x02010100, 0x80818182, 0x02010100)
                                : held(0xaeb5b8bc, 0x3a38342e, 0x00b3b7ba, 0x3c393632);
    low_bytes = !kIsBfloat16<T> ? held(0xe764fabd, 0xda2daa09, 0x00017c99, 0xbd556819)
                : kScalesSums   ? held(0x8b59c83f, 0x0aa83c79, 0x000d9705, 0x3fd781f6)
                                : held(0x8651c138, 0x05a23575, 0x00089100, 0x38cf79ed);
  }

  __device__ static float shortfall(const Packing&, int, int) {
    return (kScalesSums ? 1.0f : kShortfallOfMovedBits<T>) / kStretch;
  }

  template <class Words>
  __device__ void decode(const uint32_t* codes, const Words* words, const Place&, uint32_t (&pairs)[4]) const {
    // In this order of codes, four selectors make the two halves of two pairs.
    const uint32_t swapped = __byte_perm(codes[0], 0, 0x3120);
    const uint32_t places = swapped >> 1 & 0x77777777u, sides = and_or(swapped << 2, 0x44444444u, 0x32103210u);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t place = places >> 16 * half, side = sides >> 16 * half;
      const auto look_up = [&](uint4 table) {
        return pick_bytes(pick_bytes(table.x, table.y, place), pick_bytes(table.z, table.w, place), side);
      };
      const uint32_t low = look_up(low_bytes);
      const uint32_t high = kIsBfloat16<T> ? pick_bytes(high_bytes.x, high_bytes.y, place) : look_up(high_bytes);
      pairs[2 * half] = pick_bytes(low, high, 0x6240);
      pairs[2 * half + 1] = pick_bytes(low, high, 0x7351);
    }
    const auto scaled = Factor<T, kHasExactScales>::of(words[0], kIsBfloat16<T> ? 0x1p91f : 1.0f);
    const uint32_t offsets = kIsBfloat16<T> ? times_bfloat16(words[0], -kMeanError / kShortfallOfMovedBits<T>) : kSigns;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      if (!kScalesSums) pairs[j] = scaled(pairs[j], offsets);
      if (kScalesSums && kIsBfloat16<T>) pairs[j] = multiply<T>(pairs[j], kPowerOfTwo<Bfloat16, 123>);
    }
  }
};

// Names a decoder, on the host too.
template <class F>
struct Choice {
  using Decoder = F;

  __device__ static F make(const Packing& packing) {
    if constexpr (std::is_empty_v<F>) {
      return {};
    } else {
      return F(packing);
    }
  }
};

// Calls body with a Choice. Each is another copy of the product to compile, so the cheaper ones for common scales are
// only for a product that decoding holds back (kIsShortOfTime).
#pragma nv_exec_check_disable
template <class T, bool kTransposed, bool kHasFewSums, bool kIsShortOfTime, class Body>
__host__ __device__ __forceinline__ void with_format(const Packing& packing, Body body) {
  const bool has_own_type = packing.scale_type == (kIsBfloat16<T> ? ScaleType::kBfloat16 : ScaleType::kFloat16);
  switch (packing.format) {
    case Format::kFp8:
      if constexpr (kIsBfloat16<T> && !kTransposed) {
        if (packing.scales.column_shift == Plane::kWhole) return body(Choice<Fp8WithRowScales>{});
      }
      if constexpr (kIsShortOfTime) {
        const bool in_blocks = !kTransposed || packing.scales.row_shift >= 5;
        if (kIsBfloat16<T> && in_blocks && has_own_type) return body(Choice<Fp8<T, kTransposed, kIsBfloat16<T>>>{});
        if (kTransposed && in_blocks) return body(Choice<Fp8<T, kTransposed>>{});
      }
      return body(Choice<Fp8<T>>{});
    case Format::kMxfp4:
      return body(Choice<Mxfp4<T>>{});
    case Format::kNvfp4:
      if constexpr (kTransposed) {
        if (!kIsShortOfTime || packing.extra.row_shift < Plane::kWhole) return body(Choice<Nvfp4<T, true>>{});
      }
      return body(Choice<Nvfp4<T, false>>{});
    case Format::kInt4:
      return has_own_type && !packing.extra.words ? body(Choice<Int4<T, true>>{}) : body(Choice<Int4<T, false>>{});
    default:
      if constexpr (kIsShortOfTime && kIsBfloat16<T>) {
        if (has_own_type) return body(Choice<Nf4<T, false, true>>{});
      }
      return body(Choice<Nf4<T, kHasFewSums>>{});
  }
}

}  // namespace moecore::formats
