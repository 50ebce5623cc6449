// Reads rows from other ranks' symmetric buffers. moecore/parallel/transports/symmetric.py stages them and waits.
#include <cuda_runtime.h>

#include <cassert>
#include <cstdint>

#include "api.h"
#include "common/vector.cuh"

namespace moecore {
namespace {

constexpr int kThreads = 256;

struct Pull {
  const char* const* buffers;  // each rank's: a tag, and from `offset` the rows for this rank
  const void* own;             // the rows that this rank has for itself
  const float* wanted;         // [ranks, tokens]: where not zero, that rank's row is read. Null reads all.
  void* out;                   // [ranks, tokens, row], or [tokens, row] when summing
  int64_t ranks, rank, offset, tokens, tag;
  bool sums;
};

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

template <class Sum>
__global__ void __launch_bounds__(kThreads) pull_rows(const Pull pull, const uint32_t row_words) {
  using Word = typename Sum::Word;
  if (blockIdx.x == 0 && blockIdx.y == 0) {
    for (int rank = threadIdx.x; rank < pull.ranks; rank += kThreads) {
      if (*reinterpret_cast<const int64_t*>(pull.buffers[rank]) != pull.tag) {
        __assert_fail("moecore: the ranks disagree on which layer they are in, its dtype, or what needs gradients",
                      __FILE__, __LINE__, __func__);
      }
    }
  }
  const int64_t words = pull.tokens * row_words;
  const uint32_t word = blockIdx.x * kThreads + threadIdx.x;
  if (word >= words) return;
  const uint32_t token = word / row_words;
  // Each rank starts with another, so that they do not all read from the same one at once.
  const int first = pull.sums ? 0 : (blockIdx.y + pull.rank) % pull.ranks, last = pull.sums ? pull.ranks : first + 1;
  Sum sum;
  for (int rank = first; rank < last; ++rank) {
    if (pull.wanted && pull.wanted[rank * pull.tokens + token] == 0.f) continue;
    const void* rows = rank == pull.rank ? pull.own : pull.buffers[rank] + pull.offset;
    sum.add(static_cast<const Word*>(rows)[word]);
  }
  static_cast<Word*>(pull.out)[first * words + word] = sum.word();
}

template <class Sum>
const char* launch_pull(const Pull& pull, int64_t row_bytes, cudaStream_t stream) {
  const int64_t row_words = row_bytes / sizeof(typename Sum::Word), words = pull.tokens * row_words;
  if (words > INT32_MAX) return "one rank's rows are too many for one exchange";
  const dim3 grid(words ? (words + kThreads - 1) / kThreads : 1, pull.sums ? 1 : pull.ranks);
  pull_rows<Sum><<<grid, kThreads, 0, stream>>>(pull, row_words);
  const cudaError_t error = cudaGetLastError();
  return error == cudaSuccess ? nullptr : cudaGetErrorString(error);
}

template <class T>
const char* launch_halves(const Pull& pull, int64_t row_bytes, cudaStream_t stream) {
  const bool aligned = (row_bytes | pull.offset | reinterpret_cast<int64_t>(pull.own)) % sizeof(uint4) == 0;
  return (aligned ? launch_pull<EightHalves<T>> : launch_pull<OneHalf<T>>)(pull, row_bytes, stream);
}

}  // namespace
}  // namespace moecore

// `type` counts bfloat16, float16, float32, float64. It runs in the current context, and returns null or an error.
MOECORE_EXPORT const char* moecore_pull(void* stream, const char* const* buffers, const void* own, const float* wanted,
                                        void* out, int64_t ranks, int64_t rank, int64_t offset, int64_t tokens,
                                        int64_t row_bytes, int64_t type, int64_t tag, int64_t sums) {
  using namespace moecore;
  const Pull pull{buffers, own, wanted, out, ranks, rank, offset, tokens, tag, sums != 0};
  constexpr decltype(&launch_halves<Float16>) kLaunchers[] = {
      launch_halves<Bfloat16>, launch_halves<Float16>, launch_pull<Scalars<float>>, launch_pull<Scalars<double>>};
  return kLaunchers[type](pull, row_bytes, static_cast<cudaStream_t>(stream));
}
