// A warpgroup's asynchronous product of 64 rows by 256 columns.
#pragma once

#include "sm90/block.cuh"

namespace moecore::sm90 {

// In each block of 8 columns a lane has two adjacent columns of row lane / 4 of its warp, and of the row 8 below.
struct Accumulators {
  static constexpr int kBlocks = kTileColumns / 8;
  float values[4 * kBlocks];

  __device__ float& at(int block, int lower, int column) { return values[4 * block + 2 * lower + column]; }

  template <class T>
  __device__ uint32_t packed(int block, int lower) {
    return pack<T>(at(block, lower, 0), at(block, lower, 1));
  }

  // Keeps the compiler from moving their uses across this point, while the tensor cores may own them.
  template <bool kNarrow>
  __device__ void pin() {
#pragma unroll
    for (int i = 0; i < 4 * kBlocks; ++i) {
      if (kNarrow && i >= 2 * kBlocks) {
        values[i] = 0.0f;
      } else {
        asm volatile("" : "+f"(values[i])::"memory");
      }
    }
  }
};

__device__ inline uint32_t descriptor_start(uint32_t address) { return (address & 0x3ffff) / 16; }

// Describes 16 summed columns of swizzled panels: groups of 8 rows lie 1024 bytes apart.
template <bool kKMajor>
__device__ inline uint64_t describe_slice(uint32_t panels, int slice) {
  constexpr uint32_t kSwizzle128 = 1u << 30, kGroupStride = 1024 / 16, kPanelStride = kKMajor ? 1 : kPanelBytes / 16;
  const uint32_t start = panels + slice * (kKMajor ? 32 : 16 * 128) / 16;
  return uint64_t{kSwizzle128 | kGroupStride} << 32 | (start + (kPanelStride << 16));
}

template <int kCount>
__device__ inline void pin(float (&values)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(values[i])::"memory");
}

__device__ inline void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

#define MOECORE_8_SUMS "%0, %1, %2, %3, %4, %5, %6, %7"
#define MOECORE_16_SUMS MOECORE_8_SUMS ", %8, %9, %10, %11, %12, %13, %14, %15"
#define MOECORE_24_SUMS MOECORE_16_SUMS ", %16, %17, %18, %19, %20, %21, %22, %23"
#define MOECORE_32_SUMS MOECORE_24_SUMS ", %24, %25, %26, %27, %28, %29, %30, %31"
#define MOECORE_48_SUMS \
  MOECORE_32_SUMS ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define MOECORE_64_SUMS \
  MOECORE_48_SUMS ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define MOECORE_80_SUMS \
  MOECORE_64_SUMS ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79"
#define MOECORE_88_SUMS MOECORE_80_SUMS ", %80, %81, %82, %83, %84, %85, %86, %87"
#define MOECORE_104_SUMS \
  MOECORE_88_SUMS ", %88, %89, %90, %91, %92, %93, %94, %95, %96, %97, %98, %99, %100, %101, %102, %103"
#define MOECORE_116_SUMS MOECORE_104_SUMS ", %104, %105, %106, %107, %108, %109, %110, %111, %112, %113, %114, %115"
#define MOECORE_128_SUMS MOECORE_116_SUMS ", %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define MOECORE_4(i) "+f"(values[i]), "+f"(values[i + 1]), "+f"(values[i + 2]), "+f"(values[i + 3])
#define MOECORE_16(i) MOECORE_4(i), MOECORE_4(i + 4), MOECORE_4(i + 8), MOECORE_4(i + 12)
#define MOECORE_64(i) MOECORE_16(i), MOECORE_16(i + 16), MOECORE_16(i + 32), MOECORE_16(i + 48)
#define MOECORE_INPUTS "l"(a), "l"(b), "n"(int(kAdds)), "n"(int(!kAKMajor)), "n"(int(!kBKMajor))
#define MOECORE_NARROW(type)                                                                     \
  asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32." type "." type " {" MOECORE_64_SUMS \
               "}, %64, %65, %66, 1, 1, %67, %68;"                                               \
               : MOECORE_64(0)                                                                   \
               : MOECORE_INPUTS)
#define MOECORE_WIDE(type)                                                                        \
  asm volatile("wgmma.mma_async.sync.aligned.m64n256k16.f32." type "." type " {" MOECORE_128_SUMS \
               "}, %128, %129, %130, 1, 1, %131, %132;"                                           \
               : MOECORE_64(0), MOECORE_64(64)                                                    \
               : MOECORE_INPUTS)

template <class T, bool kAKMajor, bool kBKMajor, bool kNarrow, bool kAdds>
__device__ __forceinline__ void start_slice(Accumulators& sums, uint32_t a_panel, uint32_t b_panels, int slice) {
  float* const values = sums.values;
  const uint64_t a = describe_slice<kAKMajor>(a_panel, slice), b = describe_slice<kBKMajor>(b_panels, slice);
  if constexpr (kNarrow && kIsBfloat16<T>) {
    MOECORE_NARROW("bf16");
  } else if constexpr (kNarrow) {
    MOECORE_NARROW("f16");
  } else if constexpr (kIsBfloat16<T>) {
    MOECORE_WIDE("bf16");
  } else {
    MOECORE_WIDE("f16");
  }
}

// Starts one step's products. The first step of a tile overwrites the sums; a narrow one makes only the left half.
template <class T, bool kAKMajor, bool kBKMajor, bool kNarrow, bool kFirstStep>
__device__ __forceinline__ void start_products(Accumulators& sums, uint32_t a_panel, uint32_t b_panels) {
  begin_products();
  start_slice<T, kAKMajor, kBKMajor, kNarrow, !kFirstStep>(sums, a_panel, b_panels, 0);
#pragma unroll
  for (int slice = 1; slice < kDepth / 16; ++slice)
    start_slice<T, kAKMajor, kBKMajor, kNarrow, true>(sums, a_panel, b_panels, slice);
  commit_products();
}

// 64 rows from registers by kColumns columns, over 16 summed columns.
template <class T, int kColumns>
__device__ __forceinline__ void start_from_registers(float* values, const uint32_t (&a)[4], uint64_t b) {
#define MOECORE_TYPED(type, columns, places, ...)                                                                \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32." type "." type " {" places ", 1, 1, 1, 0;" \
               : __VA_ARGS__                                                                                     \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))
#define MOECORE_IF_COLUMNS(columns, ...)                 \
  if constexpr (kColumns == columns && kIsBfloat16<T>) { \
    MOECORE_TYPED("bf16", columns, __VA_ARGS__);         \
  } else if constexpr (kColumns == columns) {            \
    MOECORE_TYPED("f16", columns, __VA_ARGS__);          \
  }
  static_assert((kColumns <= 64 && kColumns % 16 == 0) || kColumns == 128 || kColumns == 176);
  MOECORE_IF_COLUMNS(16, MOECORE_8_SUMS "}, {%8, %9, %10, %11}, %12", MOECORE_4(0), MOECORE_4(4));
  MOECORE_IF_COLUMNS(32, MOECORE_16_SUMS "}, {%16, %17, %18, %19}, %20", MOECORE_16(0));
  MOECORE_IF_COLUMNS(48, MOECORE_24_SUMS "}, {%24, %25, %26, %27}, %28", MOECORE_16(0), MOECORE_4(16), MOECORE_4(20));
  MOECORE_IF_COLUMNS(64, MOECORE_32_SUMS "}, {%32, %33, %34, %35}, %36", MOECORE_16(0), MOECORE_16(16));
  MOECORE_IF_COLUMNS(128, MOECORE_64_SUMS "}, {%64, %65, %66, %67}, %68", MOECORE_64(0));
  MOECORE_IF_COLUMNS(176, MOECORE_88_SUMS "}, {%88, %89, %90, %91}, %92", MOECORE_64(0), MOECORE_16(64), MOECORE_4(80),
                     MOECORE_4(84));
#undef MOECORE_IF_COLUMNS
#undef MOECORE_TYPED
}

// One step of FP8 codes for 128 columns, which overwrites the values.
__device__ __forceinline__ void start_fp8_products(float (&values)[64], uint32_t a_panel, uint32_t b_panels) {
  begin_products();
#pragma unroll
  for (int slice = 0; slice < kDepth / 16; ++slice) {
    asm volatile(
        "{.reg .pred adds;\n setp.ne.b32 adds, %66, 0;\n"
        " wgmma.mma_async.sync.aligned.m64n128k32.f32.e4m3.e4m3 {" MOECORE_64_SUMS "}, %64, %65, adds, 1, 1;}"
        : MOECORE_64(0)
        : "l"(describe_slice<true>(a_panel, slice)), "l"(describe_slice<true>(b_panels, slice)), "r"(slice));
  }
  commit_products();
}

template <int kStillRunning>
__device__ inline void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kStillRunning) : "memory");
}

}  // namespace moecore::sm90
