// Sums each token's answers, for moecore/parallel/transports/all_to_all.py.
#include "api.h"
#include "parallel/words.cuh"

namespace moecore {

struct Answers {
  const void *incoming, *own;
  const int64_t* places;  // [tokens, most]
  void* out;
  int64_t incoming_rows, tokens, most;
};

template <class Sum>
__global__ void __launch_bounds__(kWordThreads) sum_answers(const Answers answers, const uint32_t row_words) {
  using Word = typename Sum::Word;
  const uint32_t word = blockIdx.x * kWordThreads + threadIdx.x, token = word / row_words;
  if (token >= answers.tokens) return;
  const Word *incoming = static_cast<const Word*>(answers.incoming), *own = static_cast<const Word*>(answers.own);
  Sum sum;
#pragma unroll 4
  for (int i = 0; i < answers.most; ++i) {
    const Word* row = row_at(answers.places[token * answers.most + i], incoming, answers.incoming_rows, own, row_words);
    sum.add(row ? row[word % row_words] : Word{});
  }
  static_cast<Word*>(answers.out)[word] = sum.word();
}

}  // namespace moecore

// It runs in the current context, and returns null or an error.
MOECORE_EXPORT const char* moecore_sum_answers(void* stream, const void* incoming, const void* own,
                                               const int64_t* places, void* out, int64_t row_bytes, int64_t type,
                                               int64_t incoming_rows, int64_t tokens, int64_t most) {
  using namespace moecore;
  const Answers answers{incoming, own, places, out, incoming_rows, tokens, most};
  const int64_t addresses = reinterpret_cast<int64_t>(own);
  return launch_over_words(type, tokens, row_bytes, addresses, [&](auto sum, uint32_t row_words, unsigned blocks) {
    sum_answers<decltype(sum)><<<blocks, kWordThreads, 0, static_cast<cudaStream_t>(stream)>>>(answers, row_words);
  });
}
