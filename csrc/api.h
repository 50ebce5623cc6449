// The private C interface. moecore/backends/cuda/call.py packs MoecoreCall; change both, and the version, together.
#pragma once

#include <cstdint>

#define MOECORE_EXPORT extern "C" __attribute__((visibility("default")))

constexpr int kMoecoreAbiVersion = 1;

// [experts, rows, columns], with strides in elements. Either rows or columns are adjacent in memory.
struct MoecoreWeights {
  void* data;
  int64_t expert_stride, row_stride, column_stride;
};

// One pass. A null pointer leaves out what it stands for: a bias, a gradient, or the z kept for backward.
// Without w_out the pass is the first projection alone, and without w_in the second; the halves meet in z and dz.
struct MoecoreCall {
  int64_t device, is_bfloat16;
  int64_t tokens, top_k, hidden, intermediate, experts;
  int64_t function, gated, interleaved;
  double alpha, limit, up_offset;

  void* stream;
  void* workspace;
  int32_t* plan;  // written by forward, read by backward
  int64_t plan_size;
  const void* x;
  int64_t x_stride;
  void* y;  // in backward, its gradient
  int64_t y_stride;
  void* z;
  MoecoreWeights w_in, w_out;
  const void *b_in, *b_out;

  const void* expert_ids;
  int64_t ids_are_int64;
  const void* weights;
  int64_t weights_are_float32;

  void *dx, *dz;
  float* dweights;
  MoecoreWeights dw_in, dw_out;
  void *db_in, *db_out;
};

MOECORE_EXPORT int moecore_abi_version();
MOECORE_EXPORT int moecore_has_sm90_kernels();
// Reads only the sizes and the activation.
MOECORE_EXPORT int64_t moecore_workspace_bytes(const MoecoreCall* call, int backward);
// These return null, or what went wrong; the text lasts until this thread's next call.
MOECORE_EXPORT const char* moecore_forward(const MoecoreCall* call);
MOECORE_EXPORT const char* moecore_backward(const MoecoreCall* call);
