// Reads rows from other ranks' symmetric buffers. moecore/parallel/transports/symmetric.py stages them and waits.
#include <cassert>

#include "api.h"
#include "parallel/words.cuh"

namespace moecore {
namespace {

struct Pull {
  const char* const* buffers;  // each rank's: a tag, and from `offset` the rows for this rank
  const void* own;             // the rows that this rank has for itself
  const float* wanted;         // [ranks, tokens]: where not zero, that rank's row is read. Null reads all.
  void* out;                   // [ranks, tokens, row], or [tokens, row] when summing
  int64_t ranks, rank, offset, tokens, tag;
  bool sums;
};

template <class Sum>
__global__ void __launch_bounds__(kWordThreads) pull_rows(const Pull pull, const uint32_t row_words) {
  using Word = typename Sum::Word;
  if (blockIdx.x == 0 && blockIdx.y == 0) {
    for (int rank = threadIdx.x; rank < pull.ranks; rank += kWordThreads) {
      if (*reinterpret_cast<const int64_t*>(pull.buffers[rank]) != pull.tag) {
        __assert_fail("moecore: the ranks disagree on which layer they are in, its dtype, or what needs gradients",
                      __FILE__, __LINE__, __func__);
      }
    }
  }
  const int64_t words = pull.tokens * row_words;
  const uint32_t word = blockIdx.x * kWordThreads + threadIdx.x;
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

}  // namespace
}  // namespace moecore

// It runs in the current context, and returns null or an error.
MOECORE_EXPORT const char* moecore_pull(void* stream, const char* const* buffers, const void* own, const float* wanted,
                                        void* out, int64_t row_bytes, int64_t type, int64_t ranks, int64_t rank,
                                        int64_t offset, int64_t tokens, int64_t tag, int64_t sums) {
  using namespace moecore;
  const Pull pull{buffers, own, wanted, out, ranks, rank, offset, tokens, tag, sums != 0};
  const int64_t addresses = offset | reinterpret_cast<int64_t>(own);
  return launch_over_words(type, tokens, row_bytes, addresses, [&](auto sum, uint32_t row_words, unsigned blocks) {
    pull_rows<decltype(sum)>
        <<<dim3(blocks, sums ? 1 : ranks), kWordThreads, 0, static_cast<cudaStream_t>(stream)>>>(pull, row_words);
  });
}
