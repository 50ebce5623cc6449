// The routing after it has been sorted. A slot is one of a token's choices; a row is a slot after sorting by expert.
#pragma once

#include <cstdint>

namespace moecore {

// Both element types are 16 bits wide, so addressing never depends on the type.
using Element = uint16_t;

template <class Int>
__host__ __device__ constexpr Int ceil_div(Int a, int b) {
  return (a + b - 1) / b;
}

template <class Int>
__host__ __device__ constexpr Int round_up(Int a, int b) {
  return ceil_div(a, b) * b;
}

// A value for each slot, with `gap` elements between one token's and the next one's.
struct SlotValues {
  const void* data;
  int64_t gap;
  int top_k;

  template <class Value>
  __device__ Value at(int slot) const {
    return static_cast<const Value*>(data)[gap ? slot + slot / top_k * gap : slot];
  }
};

struct ExpertIds : SlotValues {
  bool are_int64;
  int slots, first_expert, experts;

  // -1 for an empty slot, and past the last.
  __device__ int of_slot(int slot) const {
    if (slot >= slots) return -1;
    const int64_t id = are_int64 ? at<int64_t>(slot) : at<int32_t>(slot);
    return id >= first_expert && id - first_expert < experts ? int(id - first_expert) : -1;
  }
};

struct alignas(8) Row {
  int token;
  float weight;
};

struct alignas(16) RowTile {
  int expert, first_row, rows;
};

// An expert's rows, or a part of them.
struct Share {
  int index;  // expert * shares + part
  int first_row, rows;
};

struct Plan {
  int experts, slots;
  int most_rows;  // fewer than the slots, where many of those are known to be empty
  int* offsets;   // [experts + 1], each expert's first row
  int* by_size;   // the experts, busiest first
  Row* rows;
  int* row_of_slot;  // -1 for an empty slot
  RowTile* tiles;    // the sm80 kernels' work list, padded with tiles of expert -1
  int tile_rows, max_tiles;

  __device__ Share rows_of(int expert) const {
    return {expert, offsets[expert], offsets[expert + 1] - offsets[expert]};
  }

  // With each expert's rows cut into `shares`, and the busiest expert's first.
  __device__ Share share_at(int place, int shares) const {
    const Share all = rows_of(by_size[place / shares]);
    const int size = ceil_div(all.rows, shares), skipped = min(place % shares * size, all.rows);
    return {all.index * shares + place % shares, all.first_row + skipped, min(size, all.rows - skipped)};
  }
};

}  // namespace moecore
