// What the transports' kernels share: they add up rows of any float type, a word for each thread.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#include "common/vector.cuh"

namespace moecore {

constexpr int kWordThreads = 256;

// How a word, the unit that one thread moves, is added up.
template <class T>
struct Scalars {
  using Word = T;
  T total = 0;
  __device__ void add(Word word) { total += word; }
  __device__ Word word() const { return total; }
};

template <class T>
struct OneHalf {
  using Word = uint16_t;
  float total = 0;
  __device__ void add(Word word) { total += unpack<T>(uint32_t{word}).x; }
  __device__ Word word() const { return static_cast<Word>(pack<T>(total, 0.f)); }
};

template <class T>
struct EightHalves {
  using Word = uint4;
  Floats total = {};
  __device__ void add(Word word) { add_scaled(total, unpack<T>(word), 1.f); }
  __device__ Word word() const { return pack<T>(total); }
};

// Places count from 1 through the rows that travel and then those that a rank keeps. Zero stands for no row: null.
template <class Word>
__device__ inline Word* row_at(int64_t place, Word* travelling, int64_t travelling_rows, Word* own,
                               uint32_t row_words) {
  if (place == 0) return nullptr;
  return place <= travelling_rows ? travelling + (place - 1) * row_words
                                  : own + (place - 1 - travelling_rows) * row_words;
}

// Calls launch(sum, row_words, blocks), and returns null or an error. `type` counts bfloat16, float16, float32 and
// float64, and `addresses` is all of them or'ed together.
template <class Launch>
const char* launch_over_words(int64_t type, int64_t rows, int64_t row_bytes, int64_t addresses, Launch launch) {
  const auto with = [&](auto sum) -> const char* {
    const int64_t row_words = row_bytes / sizeof(typename decltype(sum)::Word), words = rows * row_words;
    if (words > INT32_MAX) return "one rank's rows are too many for one exchange";
    launch(sum, uint32_t(row_words), unsigned(words ? ceil_div(words, kWordThreads) : 1));
    const cudaError_t error = cudaGetLastError();
    return error == cudaSuccess ? nullptr : cudaGetErrorString(error);
  };
  const bool aligned = (row_bytes | addresses) % sizeof(uint4) == 0;
  if (type == 0) return aligned ? with(EightHalves<Bfloat16>{}) : with(OneHalf<Bfloat16>{});
  if (type == 1) return aligned ? with(EightHalves<Float16>{}) : with(OneHalf<Float16>{});
  return type == 2 ? with(Scalars<float>{}) : with(Scalars<double>{});
}

}  // namespace moecore
