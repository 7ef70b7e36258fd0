/* What the exchanges do to a row, in vectors. A sum keeps a few vectors in registers while all its
 * rows stream past together. A large copy uses non-temporal stores, which spare reading each line
 * that it is about to replace. Bound by memory. */
#include "cpu/convert.h"
#include "cpu/stream.h"
#include "exchange/host.h"
#include "moe/block_cpu.h"

enum { SUMS = 8 };

static void quantize(const uint16_t *x, fm_dtype dtype, int64_t width, bool power_of_two,
                     uint8_t *codes, float *scales) {
  int64_t d = 0;
  for (; d + FM_ACTIVATION_BLOCK <= width; d += FM_ACTIVATION_BLOCK)
    *scales++ = fm_quantize_halves(x + d, dtype, FM_ACTIVATION_BLOCK, power_of_two, codes + d);
  if (d < width)
    *scales = fm_quantize_halves(x + d, dtype, width - d, power_of_two, codes + d);
}

/* `count` is the elements in each of the vectors, and is less than all only if there is one. */
FM_FORCE_INLINE void add_row(fm_dtype dtype, const void *row, float weight, int64_t first,
                             int vectors, int64_t count, fm_vec *sums) {
  if (dtype == FM_BF16) {
    FM_UNROLL
    for (int i = 0; i < vectors; i++)
      sums[i] += weight * fm_vec_load_as(FM_BF16, row, first + i * FM_LANES, count);
  } else {
    FM_UNROLL
    for (int i = 0; i < vectors; i++)
      sums[i] += weight * fm_vec_load_as(dtype == FM_F16 ? FM_F16 : FM_F32, row,
                                         first + i * FM_LANES, count);
  }
}

FM_FORCE_INLINE void sum_vectors(const fm_terms *terms, int64_t first, int vectors, int64_t count,
                                 fm_dtype dtype, void *out) {
  fm_vec sums[SUMS] = {0};
  for (int32_t j = 0; j < terms->count; j++)
    add_row(terms->dtype, terms->rows[j], terms->weights[j], first, vectors, count, sums);
  if (terms->addend)
    add_row(terms->addend_dtype, terms->addend, 1, first, vectors, count, sums);
  FM_UNROLL
  for (int i = 0; i < vectors; i++)
    fm_vec_store_strided(dtype, out, 1, first + i * FM_LANES, count, sums[i]);
}

static void sum(const fm_terms *terms, int64_t width, fm_dtype dtype, void *out) {
  int64_t d = 0;
  for (; d + SUMS * FM_LANES <= width; d += SUMS * FM_LANES)
    sum_vectors(terms, d, SUMS, FM_LANES, dtype, out);
  for (; d < width; d += FM_LANES)
    sum_vectors(terms, d, 1, width - d, dtype, out);
}

static const fm_row_kernels kernels = {.quantize = quantize,
                                       .sum = sum,
#ifdef FM_CAN_STREAM
                                       .stream = fm_stream_copy,
                                       .fence = fm_stream_fence,
#endif
                                       .threaded = true};

static fm_status run(const void *problem, const fm_exec *exec) {
  return fm_host_run(problem, exec, &kernels);
}

const fm_kernel FM_ISA_SYMBOL(fm_all_to_all) = {
    .name = FM_ISA_KERNEL_NAME("all_to_all"), .backend = FM_ISA_BACKEND, .run = run};
const fm_kernel FM_ISA_SYMBOL(fm_moe_dispatch) = {
    .name = FM_ISA_KERNEL_NAME("moe_dispatch"), .backend = FM_ISA_BACKEND, .run = run};
const fm_kernel FM_ISA_SYMBOL(fm_moe_combine) = {
    .name = FM_ISA_KERNEL_NAME("moe_combine"), .backend = FM_ISA_BACKEND, .run = run};
