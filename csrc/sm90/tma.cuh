// The tensor memory accelerator: describing tensors on the host, and moving boxes of them on the device.
#pragma once

#include <algorithm>
#include <array>

#include "common/driver.cuh"
#include "sm90/block.cuh"

namespace moecore::sm90 {

// Three dimensions, the adjacent one first, moved in swizzled boxes that are a panel wide, or a half or a quarter of
// one. What lies outside reads as zero, and is not written.
inline CUtensorMap make_map(Launcher& launcher, const Element* data, std::array<int64_t, 3> sizes,
                            std::array<int64_t, 2> strides, int box_rows, int box_columns = kPanel) {
  static const auto encode = driver_function<decltype(&cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
  const auto type = launcher.is_bfloat16() ? CU_TENSOR_MAP_DATA_TYPE_BFLOAT16 : CU_TENSOR_MAP_DATA_TYPE_FLOAT16;
  const cuuint64_t extents[] = {cuuint64_t(sizes[0]), cuuint64_t(sizes[1]), cuuint64_t(sizes[2])};
  const cuuint64_t bytes[] = {strides[0] * sizeof(Element), strides[1] * sizeof(Element)};
  const cuuint32_t box[] = {cuuint32_t(box_columns), cuuint32_t(box_rows), 1}, unit_steps[] = {1, 1, 1};
  const auto swizzle = box_columns == kPanel       ? CU_TENSOR_MAP_SWIZZLE_128B
                       : box_columns == kPanel / 2 ? CU_TENSOR_MAP_SWIZZLE_64B
                                                   : CU_TENSOR_MAP_SWIZZLE_32B;
  CUtensorMap map{};
  const bool made = encode && encode(&map, type, 3, const_cast<Element*>(data), extents, bytes, box, unit_steps,
                                     CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                                     CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS;
  if (!made) launcher.check(cudaErrorInvalidValue, "describing a tensor to the copy engine");
  return map;
}

struct Coordinates {
  int x, y, z;
};

// Sorted rows, of which a box shows any run and then zeros, never the next expert's rows. The map's two outer
// dimensions both step by one row: the first, one box tall, does the clipping, and the second the addressing.
// It starts one box before the rows. The engine can fault if that address is not mapped, though it returns no data from
// it.
template <int kBoxRows>
struct ClippedRows {
  static CUtensorMap map(Launcher& launcher, const Element* rows, int count, int width, int64_t stride) {
    return make_map(launcher, rows - kBoxRows * stride, {width, kBoxRows, int64_t(count) + 1}, {stride, stride},
                    kBoxRows);
  }

  __device__ static Coordinates box(int column, int first_row, int rows) {
    rows = min(rows, kBoxRows);
    return {column, kBoxRows - rows, first_row + rows};
  }
};

__device__ inline void prefetch_map(const CUtensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }

__device__ inline void fetch_box(uint32_t target, const CUtensorMap& map, Coordinates at, Barrier& landed) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4}], [%5];" ::
          "r"(target),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(landed.address())
      : "memory");
}

// To the same place, and the same barrier, in both blocks of the cluster.
__device__ inline void multicast_box(uint32_t target, const CUtensorMap& map, Coordinates at, Barrier& landed) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      " [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(target),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(landed.address()), "h"(uint16_t{0b11})
      : "memory");
}

// Between a thread's own use of shared memory and the copy engine's.
__device__ inline void show_to_copy_engine() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// The whole warp calls these three. One lane of it stores, always the same, and with no branch.
// A box that `adds` is the only one to touch its place, so the sum does not depend on timing.
__device__ inline void store_box(uint32_t source, const CUtensorMap& map, Coordinates at, bool adds) {
#define MOECORE_STORE_BOX(instruction)                                                         \
  asm volatile("{.reg .pred chosen;\n elect.sync _|chosen, 0xffffffff;\n @chosen " instruction \
               ".bulk_group [%0, {%1, %2, %3}], [%4];}" ::"l"(&map),                           \
               "r"(at.x), "r"(at.y), "r"(at.z), "r"(source)                                    \
               : "memory")
  if (adds) {
    MOECORE_STORE_BOX("cp.reduce.async.bulk.tensor.3d.global.shared::cta.add.tile");
  } else {
    MOECORE_STORE_BOX("cp.async.bulk.tensor.3d.global.shared::cta");
  }
#undef MOECORE_STORE_BOX
}

__device__ inline void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

__device__ inline void wait_until_stores_have_read() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

// To the same place in another block. A plain store would need a fence that takes as long as a short tile.
__device__ inline void copy_to_block(uint32_t rank, const int4& value, Barrier& landed) {
  show_to_copy_engine();
  asm volatile("cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [%0], [%1], 16, [%2];"
               :
               : "r"(address_in_block(&value, rank)), "r"(shared_address(&value)), "r"(address_in_block(&landed, rank))
               : "memory");
}

// Fills a stage's B with kBoxes boxes, of which box i lies at place_of(i).
template <int kBoxes, class PlaceOf>
__device__ inline void fetch_b(uint32_t stage, const CUtensorMap& map, const Tile& tile, Barrier& landed,
                               PlaceOf place_of) {
  if (tile.shares_b) {
#pragma unroll
    for (int i = 0; i < kBoxes / kClusterBlocks; ++i) {
      const int box = rank_in_cluster() * (kBoxes / kClusterBlocks) + i;
      multicast_box(stage + box * (kBBytes / kBoxes), map, place_of(box), landed);
    }
  } else {
#pragma unroll
    for (int box = 0; box < kBoxes; ++box) fetch_box(stage + box * (kBBytes / kBoxes), map, place_of(box), landed);
  }
}

}  // namespace moecore::sm90
