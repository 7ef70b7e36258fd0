#define _POSIX_C_SOURCE 200809L
#include "gemm/chunks.h"

#include "core/interrupt.h"
#include "core/status.h"

#include <inttypes.h>
#include <sched.h>

static fm_status check_numbers(const fm_gemm_args *args, int64_t rows, bool grouped) {
  if (args->chunk_rows < 1)
    return fm_fail(FM_INVALID_ARGUMENT,
                   "chunk_rows: expected 1 or more with chunk_signals, got %" PRId64,
                   args->chunk_rows);
  const int64_t last = grouped ? 0 : fm_max(rows - 1, 0) / args->chunk_rows;
  if (args->first_chunk < 0 || args->first_chunk > last)
    return fm_fail(FM_INVALID_ARGUMENT, "first_chunk: expected 0 to %" PRId64 "%s, got %" PRId64,
                   last, grouped ? " with groups" : "", args->first_chunk);
  if (!(args->timeout >= 0 && args->timeout <= 1e6))
    return fm_fail(FM_INVALID_ARGUMENT, "timeout: expected 0 to 1e6 seconds, got %g",
                   args->timeout);
  return FM_OK;
}

fm_status fm_check_chunks(const fm_gemm_args *args, fm_checker *checker, int64_t rows, bool grouped,
                          fm_gemm_chunks *chunks) {
  if (!fm_is_given(&args->chunk_signals)) {
    if (fm_is_given(&args->late_chunk) || args->chunk_rows || args->first_chunk)
      return fm_fail(FM_INVALID_ARGUMENT, "chunk_signals: expected a tensor with late_chunk, "
                                          "chunk_rows or first_chunk, got none");
    return FM_OK;
  }
  FM_TRY(check_numbers(args, rows, grouped));
  const int64_t each = fm_min(args->chunk_rows, FM_MAX_ROWS);
  fm_dim count = {.name = "chunks", .size = fm_ceil_div(rows, each), .source = "chunk_rows"};
  fm_dim one = FM_DIM("1", 1, 1);
  fm_view signals, late;
  const fm_tensor_rule rules[] = {
      {"chunk_signals", &args->chunk_signals, &signals, FM_TYPE(FM_I32), 0, {&count}},
      {"late_chunk", &args->late_chunk, &late, FM_TYPE(FM_I32), FM_OUTPUT, {&one}},
  };
  FM_TRY(fm_check_tensors(checker, rules, FM_COUNT(rules)));
  *chunks =
      (fm_gemm_chunks){.signals = signals.data,
                       .late = late.data,
                       .signal_stride = signals.stride[0],
                       .timeout_ns = (int64_t)((args->timeout == 0 ? 60 : args->timeout) * 1e9),
                       .rows = (int32_t)each,
                       .first_row = (int32_t)(args->first_chunk * each)};
  return FM_OK;
}

static bool needs_no_wait(const fm_gemm_chunks *chunks, int64_t chunk) {
  return __atomic_load_n(chunks->signals + chunk * chunks->signal_stride, __ATOMIC_ACQUIRE) ||
         __atomic_load_n(chunks->late, __ATOMIC_RELAXED);
}

void fm_await_chunk_of(const fm_gemm_chunks *chunks, int64_t row) {
  const int64_t chunk = row / chunks->rows;
  if (needs_no_wait(chunks, chunk))
    return;
  const int64_t start = fm_host_nanoseconds();
  for (bool late = false; !late;) {
    sched_yield();
    fm_checkpoint();
    late = fm_host_nanoseconds() - start > chunks->timeout_ns;
    if (needs_no_wait(chunks, chunk))
      return;
  }
  __atomic_store_n(chunks->late, (int32_t)chunk + 1, __ATOMIC_RELAXED);
}
