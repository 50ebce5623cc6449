// Moving vectors between global memory, shared memory and registers.
#pragma once

#include "common/vector.cuh"

namespace moecore {

__device__ inline uint32_t shared_address(const void* pointer) { return uint32_t(__cvta_generic_to_shared(pointer)); }

__device__ inline uint4 load_vector(const Element* source) { return *reinterpret_cast<const uint4*>(source); }

__device__ inline Floats load_floats(const float* source) {
  const float4 a = reinterpret_cast<const float4*>(source)[0], b = reinterpret_cast<const float4*>(source)[1];
  return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
}

__device__ inline void store_floats(float* target, const Floats& v) {
  reinterpret_cast<float4*>(target)[0] = {v[0], v[1], v[2], v[3]};
  reinterpret_cast<float4*>(target)[1] = {v[4], v[5], v[6], v[7]};
}

// For data that nobody reads again: it is the first to leave the cache.
__device__ inline uint4 load_last_time(const Element* source) { return __ldcs(reinterpret_cast<const uint4*>(source)); }

__device__ inline void store_vector(Element* target, uint4 value) { __stwb(reinterpret_cast<uint4*>(target), value); }

// With no branch, so that the work for several stores is interleaved.
__device__ inline void store_vector_if(bool exists, Element* target, uint4 v) {
  asm volatile("{.reg .pred on;\n setp.ne.b32 on, %5, 0;\n @on st.global.v4.b32 [%0], {%1, %2, %3, %4};}" ::"l"(target),
               "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w), "r"(int(exists)));
}

// Eight sums of a gradient, at `place` in a matrix.
template <class T>
__device__ inline void store_sums(const Gradient& out, int matrix, int64_t place, Floats sums) {
  place += matrix * out.expert_stride;
  if (out.is_float32) {
    float* target = static_cast<float*>(out.data) + place;
    if (out.adds) add_scaled(sums, load_floats(target), 1.0f);
    store_floats(target, sums);
  } else {
    Element* target = static_cast<Element*>(out.data) + place;
    if (out.adds) add_scaled(sums, unpack<T>(load_vector(target)), 1.0f);
    store_vector(target, pack<T>(sums));
  }
}

// For a kernel's result: it leaves L2 to the data still unread.
__device__ inline void store_last_time(Element* target, uint4 value) {
  __stcs(reinterpret_cast<uint4*>(target), value);
}

__device__ inline uint4 read_shared(uint32_t address) {
  uint4 v;
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "r"(address)
               : "memory");
  return v;
}

__device__ inline void write_shared(uint32_t address, uint4 v) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w)
               : "memory");
}

__device__ inline void prefetch_to_l2(const void* source, bool valid) {
  asm volatile("{.reg .pred on;\n setp.ne.b32 on, %1, 0;\n @on prefetch.global.L2 [%0];}" ::"l"(source),
               "r"(int(valid)));
}

// Where the source is not valid it is not read, and the target becomes zero.
__device__ inline void copy_async(uint32_t target, const Element* source, bool valid) {
  asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;" ::"r"(target), "l"(source), "r"(valid ? 16 : 0)
               : "memory");
}

__device__ inline void copy_word_async(uint32_t target, const uint32_t* source, bool valid) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(target), "l"(source), "r"(valid ? 4 : 0)
               : "memory");
}

// copy_async for data that streams past once. It displaces itself in L2, and not what would have to be written back.
//
// Where ptxas folds a uniform register into this copy's target, it encodes an illegal instruction. It can fold only
// a term of a sum, so the swizzle's XOR is made the last step. `tile` is a multiple of 128.
__device__ inline void stream_async(uint32_t tile, uint32_t offset, const Element* source, bool valid) {
#if __CUDA_ARCH__ == 900
  const uint32_t swizzle = offset / 8 & 0x70, target = (tile + (offset ^ swizzle)) ^ swizzle;
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  asm volatile("cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2, %3;"
               :
               : "r"(target), "l"(source), "r"(valid ? 16 : 0), "l"(policy)
               : "memory");
#else
  copy_async(tile + offset, source, valid);
#endif
}

__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kStillRunning>
__device__ inline void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kStillRunning) : "memory");
}

// The byte offset of a vector in a tile whose rows hold kVectors, spread so that a column covers all the banks.
// With eight to a row this is the tensor cores' and the copy engine's 128-byte swizzle.
template <int kVectors>
__device__ inline uint32_t swizzled(int row, int vector) {
  static_assert(kVectors == 2 || kVectors == 4 || kVectors % 8 == 0);
  constexpr int kInLine = kVectors < 8 ? kVectors : 8;
  return (row * kVectors + (vector ^ row / (8 / kInLine) % kInLine)) * 16;
}

}  // namespace moecore
