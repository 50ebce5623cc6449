// The private C interface. Each struct is written once, as a list of fields: the library describes the lists, with
// its own offsets, to moecore/backends/cuda/library.py, which fills the fields by name.
//
// A null pointer leaves out what it stands for, such as a bias or a gradient.
#pragma once

#include <cstdint>

#define MOECORE_EXPORT extern "C" __attribute__((visibility("default")))

constexpr int kMoecoreAbiVersion = 2;

// [experts, rows, columns]. Either rows or columns are adjacent. Strides count 16-bit units, or a gradient's elements.
#define MOECORE_MATRICES(F) F(void*, data) F(int64_t, expert_stride) F(int64_t, row_stride) F(int64_t, column_stride)

// Scales or zero points, in the order that moecore/weights/packing.py describes.
#define MOECORE_PLANE(F)                                                                \
  F(void*, words)                                                                       \
  F(int64_t, expert_stride)                                                             \
  F(int64_t, stride)    /* from one word of a row to the next */                        \
  F(int64_t, row_shift) /* the logarithms of the rows and columns that share a value */ \
  F(int64_t, column_shift)                                                              \
  F(int64_t, word_shift) /* and of the columns that share a word */

#define MOECORE_PROJECTION(F)                                                             \
  F(int64_t, runs) /* Where only one projection does, the two passes meet in z and dz. */ \
  F(MoecoreMatrices, matrix)                                                              \
  F(MoecoreMatrices, shared) /* the shared experts', the same way round */                \
  F(void*, bias)                                                                          \
  F(int64_t, format)                                                                      \
  F(int64_t, scale_type)                                                                  \
  F(MoecorePlane, scales)                                                                 \
  F(MoecorePlane, extra)                                                                  \
  F(int64_t, rank) /* of the adapter, a multiple of 8 */                                  \
  F(double, lora_scale)                                                                   \
  F(MoecoreMatrices, lora_a) /* the same way round as the matrix */                       \
  F(MoecoreMatrices, lora_b)                                                              \
  F(void*, low) /* kept for backward: 128 unused rows of `rank`, then one a slot */       \
  F(MoecoreMatrices, d_matrix)                                                            \
  F(MoecoreMatrices, d_shared)                                                            \
  F(int64_t, d_is_float32) /* of those two */                                             \
  F(int64_t, d_adds)       /* to what they hold */                                        \
  F(void*, d_bias)                                                                        \
  F(void*, d_lora_a) /* float32 [experts, columns, rank] */                               \
  F(void*, d_lora_b) /* float32 [experts, rows, rank] */

#define MOECORE_ROUTER(F)                                                                         \
  F(int64_t, runs) /* in place of expert_ids and weights, or with no projection into them */      \
  F(int64_t, score)                                                                               \
  F(int64_t, groups)                                                                              \
  F(int64_t, top_groups)                                                                          \
  F(int64_t, renormalize)                                                                         \
  F(double, scale)                                                                                \
  F(int64_t, capacity_numerator) /* of the capacity factor; zero for no limit */                  \
  F(int64_t, capacity_denominator)                                                                \
  F(int64_t, drops_by_score)                                                                      \
  F(double, balance_loss)                                                                         \
  F(double, z_loss)                                                                               \
  F(int64_t, shows_choices) /* Otherwise inference has `logits` and `chosen` in its workspace. */ \
  F(void*, weight)          /* [experts, hidden]; without it the logits are given */              \
  F(void*, bias)                                                                                  \
  F(void*, selection_bias) /* float32 */                                                          \
  F(void*, mask)           /* a byte for each token */                                            \
  F(void*, logits)         /* float32 [tokens, experts] */                                        \
  F(void*, chosen)         /* int32 [tokens, top_k], before any slot is dropped */                \
  F(void*, counts)         /* int64: each expert's chosen slots, its served ones, then tokens */  \
  F(void*, loss)           /* float32; in backward, its gradient */                               \
  F(void*, d_logits_in)    /* float32: what else the logits were used for */                      \
  F(void*, d_logits)       /* float32, where the logits were given */                             \
  F(void*, d_weight)       /* these two have the experts rounded up to a multiple of 8 */         \
  F(void*, d_bias)

#define MOECORE_CALL(F)                                                          \
  F(int64_t, device)                                                             \
  F(int64_t, is_hopper) /* and the library has its kernels */                    \
  F(int64_t, is_bfloat16)                                                        \
  F(int64_t, tokens)                                                             \
  F(int64_t, top_k)                                                              \
  F(int64_t, hidden)                                                             \
  F(int64_t, intermediate)                                                       \
  F(int64_t, experts)                                                            \
  F(int64_t, shared_experts) /* which every token visits, with a router */       \
  F(int64_t, most_rows)      /* no more slots are filled */                      \
  F(int64_t, function)                                                           \
  F(int64_t, gated)                                                              \
  F(int64_t, interleaved)                                                        \
  F(double, alpha)                                                               \
  F(double, limit)                                                               \
  F(double, up_offset)                                                           \
  F(int64_t, fp8_activations)                                                    \
  F(int64_t, keeps) /* the plan and z, for a later pass */                       \
  F(void*, stream)                                                               \
  F(void*, workspace)                                                            \
  F(void*, plan)                                                                 \
  F(int64_t, plan_size)                                                          \
  F(void*, x)                                                                    \
  F(int64_t, x_stride)                                                           \
  F(void*, y) /* in backward, its gradient */                                    \
  F(int64_t, y_stride)                                                           \
  F(void*, z)                                                                    \
  F(void*, expert_ids)                                                           \
  F(int64_t, ids_gap)      /* elements between one token's and the next one's */ \
  F(int64_t, first_expert) /* the id of expert 0 */                              \
  F(int64_t, ids_are_int64)                                                      \
  F(void*, weights)                                                              \
  F(int64_t, weights_gap)                                                        \
  F(int64_t, weights_are_float32)                                                \
  F(void*, dx)                                                                   \
  F(void*, dz)                                                                   \
  F(void*, dweights) /* float32 */                                               \
  F(MoecoreProjection, first)                                                    \
  F(MoecoreProjection, second)                                                   \
  F(MoecoreRouter, router)

#define MOECORE_STRUCTS(S)                 \
  S(MoecoreMatrices, MOECORE_MATRICES)     \
  S(MoecorePlane, MOECORE_PLANE)           \
  S(MoecoreProjection, MOECORE_PROJECTION) \
  S(MoecoreRouter, MOECORE_ROUTER)         \
  S(MoecoreCall, MOECORE_CALL)

#define MOECORE_DECLARE_FIELD(type, name) type name;
#define MOECORE_DECLARE_STRUCT(name, FIELDS) \
  struct name {                              \
    FIELDS(MOECORE_DECLARE_FIELD)            \
  };
MOECORE_STRUCTS(MOECORE_DECLARE_STRUCT)

MOECORE_EXPORT int moecore_abi_version();
MOECORE_EXPORT int moecore_has_sm90_kernels();
// A line for each struct: its name, then "type:name:offset" for each field.
MOECORE_EXPORT const char* moecore_describe_structs();
// Reads no pointer, and no field that says how a tensor lies in memory.
MOECORE_EXPORT int64_t moecore_workspace_bytes(const MoecoreCall* call, int backward);
// These return null, or what went wrong; the text lasts until this thread's next call.
MOECORE_EXPORT const char* moecore_forward(const MoecoreCall* call);
MOECORE_EXPORT const char* moecore_backward(const MoecoreCall* call);
