/* Copying an operand, with its addend and its multiplier worked in, to lines that are padded with
 * zeros to a multiple of FM_TERM_RUN. */
#ifndef FM_TENSOR_COPY_CUH
#define FM_TENSOR_COPY_CUH

#include "tensor/job.cuh"

constexpr int FM_COPY_SOURCES = 3;
enum { FM_COPY_LINES, FM_COPY_TERMS }; /* groups of modes */

struct fm_operand_copy {
  fm_divided_modes modes;
  fm_strided sources[FM_COPY_SOURCES];
  void *to;
  fm_dtype type;
  int64_t lines, terms, pitch;
  int width_bits;    /* of a tile */
  bool reads_across; /* the lines, which is the way that the operand lies */
  uint32_t in_runs;  /* a bit for each source that has aligned runs that way */
};

fm_operand_copy fm_plan_operand_copy(fm_modes modes, const fm_strided *sources, fm_dtype type,
                                     fm_arena *arena);
/* One that is all zeros does nothing. */
fm_status fm_copy_operand(const fm_operand_copy &c, const fm_exec *exec);

#endif
