/* TMA, the tensor memory accelerator: descriptors, and loads and stores of boxes. */
#ifndef FM_SM90_TMA_CUH
#define FM_SM90_TMA_CUH

#include "core/view.h"
#include "sm90/cp_async.cuh"

#include <cuda.h>

/* Whether TMA can address the rows that the first `outer_dims` dimensions reach. */
bool fm_tma_can_address(const fm_view &view, int outer_dims = 1);

struct fm_tma_dim {
  int64_t size;
  int64_t pitch; /* in bytes */
  int box;       /* the box's extent along it */
};

/* Encodes a descriptor of up to five axes, of which the first counts a row's bytes. The swizzle is
 * as wide as that axis's box. Out-of-bounds elements are read as zeros. */
fm_status fm_make_tma_desc(const void *data, int count, const fm_tma_dim *axes, CUtensorMap *desc);

/* The same for a matrix. */
fm_status fm_make_tma_desc_2d(const fm_view &matrix, int64_t rows, int64_t row_bytes, int box_rows,
                              int box_bytes, CUtensorMap *desc);

FM_DEVICE void fm_tma_load(void *to, const CUtensorMap &desc, int row, int byte,
                           fm_mbarrier &done) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], "
               "[%1, {%2, %3}], [%4];" ::"r"(fm_shared_address(to)),
               "l"(&desc), "r"(byte), "r"(row), "r"(done.address())
               : "memory");
}

/* From a descriptor of four axes. */
FM_DEVICE void fm_tma_load(uint32_t to, const CUtensorMap &desc, int4 corner, fm_mbarrier &done) {
  asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], "
               "[%1, {%2, %3, %4, %5}], [%6];" ::"r"(to),
               "l"(&desc), "r"(corner.x), "r"(corner.y), "r"(corner.z), "r"(corner.w),
               "r"(done.address())
               : "memory");
}

/* A stack of matrices, in swizzled boxes whose rows are 128 bytes. */
constexpr int FM_BOX_BYTES = 128;

struct fm_stack {
  const void *data;
  int64_t matrices, rows, row_bytes;
  int64_t matrix_pitch, row_pitch; /* in bytes */
};

struct fm_tma_coord {
  int matrix, row, byte;
};

static inline bool fm_tma_can_address_3d(const fm_stack &stack) {
  return fm_tma_can_address({(void *)stack.data, {stack.matrix_pitch, stack.row_pitch}, FM_U8, 1},
                            2);
}

/* What lies outside the stack is read as zeros, and not written. */
static inline fm_status fm_make_tma_desc_3d(const fm_stack &stack, int box_rows, CUtensorMap *desc,
                                            int box_bytes = FM_BOX_BYTES) {
  const fm_tma_dim axes[] = {{stack.row_bytes, 1, box_bytes},
                             {stack.rows, stack.row_pitch, box_rows},
                             {stack.matrices, stack.matrix_pitch, 1}};
  return fm_make_tma_desc(stack.data, FM_COUNT(axes), axes, desc);
}

FM_DEVICE void fm_prefetch_tma_desc(const CUtensorMap &desc) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&desc) : "memory");
}

FM_DEVICE void fm_tma_load(void *to, const CUtensorMap &desc, fm_tma_coord at, fm_mbarrier &done,
                           uint64_t policy) {
  asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
               ".L2::cache_hint [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(fm_shared_address(to)),
               "l"(&desc), "r"(at.byte), "r"(at.row), "r"(at.matrix), "r"(done.address()),
               "l"(policy)
               : "memory");
}

/* Into L2. The address and `bytes` are multiples of 16. */
FM_DEVICE void fm_bulk_prefetch(const void *from, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
}

/* To the same place, and the same barrier, in both CTAs of a cluster of two. */
FM_DEVICE void fm_tma_load_multicast(void *to, const CUtensorMap &desc, fm_tma_coord at,
                                     fm_mbarrier &done, uint64_t policy) {
  asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
               ".multicast::cluster.L2::cache_hint [%0], [%1, {%2, %3, %4}], [%5], %6, %7;" ::"r"(
                   fm_shared_address(to)),
               "l"(&desc), "r"(at.byte), "r"(at.row), "r"(at.matrix), "r"(done.address()),
               "h"((uint16_t)3), "l"(policy)
               : "memory");
}

FM_DEVICE void fm_tma_store(const CUtensorMap &desc, fm_tma_coord at, const void *from,
                            uint64_t policy) {
  asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group.L2::cache_hint "
               "[%0, {%1, %2, %3}], [%4], %5;" ::"l"(&desc),
               "r"(at.byte), "r"(at.row), "r"(at.matrix), "r"(fm_shared_address(from)), "l"(policy)
               : "memory");
}

FM_DEVICE void fm_tma_store_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

/* Waits until this thread's committed stores have left shared memory. */
FM_DEVICE void fm_tma_store_wait() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

#endif
