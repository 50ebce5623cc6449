// Writes each token's message at its places, for moecore/parallel/transports/all_to_all.py.
#include "api.h"
#include "parallel/words.cuh"

namespace moecore {

constexpr int kMessageParts = 3;

// A message is a row of each part, padded with zeros to whole vectors.
struct Messages {
  const Element* parts[kMessageParts];
  int64_t widths[kMessageParts];
  const int64_t* places;  // [tokens, most]
  uint4 *outgoing, *own;  // `own` ends in `padding` rows of zeros
  int64_t outgoing_rows, kept, padding, tokens, most;
};

__device__ inline uint4 read_padded(const Element* row, int first, int width) {
  if (first + kVector <= width && reinterpret_cast<uintptr_t>(row) % sizeof(uint4) == 0) {
    return *reinterpret_cast<const uint4*>(row + first);
  }
  const auto at = [&](int i) { return first + i < width ? uint32_t{row[first + i]} << i % 2 * 16 : 0; };
  return {at(0) | at(1), at(2) | at(3), at(4) | at(5), at(6) | at(7)};
}

__global__ void __launch_bounds__(kWordThreads) write_messages(const Messages messages, const uint32_t row_words) {
  const uint32_t word = blockIdx.x * kWordThreads + threadIdx.x, token = word / row_words;
  if (token >= messages.tokens) {
    if (token < messages.tokens + messages.padding)
      messages.own[(messages.kept - messages.tokens) * row_words + word] = {};
    return;
  }
  uint4 value;
  int first = word % row_words * kVector;
#pragma unroll
  for (int i = 0; i < kMessageParts; ++i) {
    const int width = int(messages.widths[i]);
    if (first >= 0 && first < width) value = read_padded(messages.parts[i] + int64_t(token) * width, first, width);
    first -= round_up(width, kVector);
  }
#pragma unroll 4
  for (int i = 0; i < messages.most; ++i) {
    const int64_t place = messages.places[token * messages.most + i];
    uint4* row = row_at(place, messages.outgoing, messages.outgoing_rows, messages.own, row_words);
    if (row) row[word % row_words] = value;
  }
}

}  // namespace moecore

// It runs in the current context, and returns null or an error. An absent part has no bytes.
MOECORE_EXPORT const char* moecore_write_messages(void* stream, const void* first, const void* second,
                                                  const void* third, const int64_t* places, void* outgoing,
                                                  void* arrived, int64_t row_bytes, int64_t /* type */,
                                                  int64_t first_bytes, int64_t second_bytes, int64_t third_bytes,
                                                  int64_t outgoing_rows, int64_t incoming_rows, int64_t kept,
                                                  int64_t padding, int64_t tokens, int64_t most) {
  using namespace moecore;
  const auto part = [](const void* rows) { return static_cast<const Element*>(rows); };
  const Messages messages{{part(first), part(second), part(third)},
                          {first_bytes / 2, second_bytes / 2, third_bytes / 2},
                          places,
                          static_cast<uint4*>(outgoing),
                          static_cast<uint4*>(arrived) + incoming_rows * (row_bytes / sizeof(uint4)),
                          outgoing_rows,
                          kept,
                          padding,
                          tokens,
                          most};
  return launch_over_words(0, tokens + padding, row_bytes, 0, [&](auto, uint32_t row_words, unsigned blocks) {
    write_messages<<<blocks, kWordThreads, 0, static_cast<cudaStream_t>(stream)>>>(messages, row_words);
  });
}
