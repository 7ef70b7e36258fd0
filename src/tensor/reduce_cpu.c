/* Lanes run the way that x is densest: along one result's terms, or along a strip of results. When
 * results are few their terms are split, by the shape alone, so that the bits do not depend on the
 * threads. Bound by memory. */
#include "cpu/convert.h"
#include "cpu/parallel.h"
#include "tensor/reduce.h"

enum {
  STRIP = 512, /* results */
  TASK_ELEMENTS = 1 << 16,
  ENOUGH_TASKS = 256,
  BURST = 512 /* terms that a lane adds in fp32, before their sum joins a wider one */
};

typedef struct lanes {
  fm_vec sum, squares, max, min;
} lanes;

typedef struct wide_summary {
  double sum, squares;
  float max, min;
} wide_summary;

typedef struct job {
  const fm_reduce_problem *p;
  int64_t strip, strips_per_line, strips; /* a line is a run of the results' fastest mode */
  int64_t splits, split_terms;
  wide_summary *partials; /* [results, splits], if there are several */
} job;

static const wide_summary nothing = {0, 0, -INFINITY, INFINITY};

FM_FORCE_INLINE lanes no_lanes(void) {
  return (lanes){{0}, {0}, fm_vec_splat(-INFINITY), fm_vec_splat(INFINITY)};
}

/* Lanes past `count` hold zeros, which must not count as extremes. */
FM_FORCE_INLINE void accumulate(lanes *to, fm_vec x, int64_t count) {
  const fm_vec extreme =
      count < FM_LANES ? fm_vec_select(fm_ivec_iota() < (int32_t)count, x, fm_vec_splat(x[0])) : x;
  *to = (lanes){to->sum + x, fm_vec_fma(x, x, to->squares), fm_vec_max(extreme, to->max),
                fm_vec_min(extreme, to->min)};
}

FM_FORCE_INLINE void combine(wide_summary *to, wide_summary more) {
  *to = (wide_summary){to->sum + more.sum, to->squares + more.squares,
                       more.max > to->max ? more.max : to->max,
                       more.min < to->min ? more.min : to->min};
}

static void store(const fm_reduce_problem *p, int64_t result, wide_summary s) {
  fm_store_summary(p, result, (fm_summary){(float)s.sum, (float)s.squares, s.max, s.min});
}

FM_FORCE_INLINE const void *address_of(const fm_reduce_problem *p, fm_dtype dtype, int64_t result,
                                       int64_t term) {
  const fm_strided *x = &p->tensors[FM_SOURCE];
  return (const char *)x->data +
         fm_float_size(dtype) * (fm_offset_in(&p->modes, FM_KEPT, x, result) +
                                 fm_offset_in(&p->modes, FM_REDUCED, x, term));
}

FM_FORCE_INLINE void sum_along_terms(const fm_reduce_problem *p, fm_dtype dtype, int64_t result,
                                     int64_t term, int64_t end, wide_summary *to) {
  const int64_t line = fm_inner_size(&p->modes, FM_REDUCED);
  const int64_t step = fm_inner_stride(&p->modes, FM_REDUCED, &p->tensors[FM_SOURCE]);
  while (term < end) {
    const int64_t count = fm_min(fm_min(line - (term < line ? term : term % line), end - term),
                                 (int64_t)BURST * FM_LANES);
    const void *run = address_of(p, dtype, result, term);
    lanes own = no_lanes();
    int64_t i = 0;
    for (; i + FM_LANES <= count; i += FM_LANES)
      accumulate(&own, fm_vec_load_strided(dtype, run, step, i, FM_LANES), FM_LANES);
    if (i < count)
      accumulate(&own, fm_vec_load_strided(dtype, run, step, i, count - i), count - i);
    combine(to, (wide_summary){fm_vec_reduce_sum(own.sum), fm_vec_reduce_sum(own.squares),
                               fm_vec_reduce_max(own.max), -fm_vec_reduce_max(-own.min)});
    term += count;
  }
}

FM_FORCE_INLINE void sum_along_results(const fm_reduce_problem *p, fm_dtype dtype, int64_t result,
                                       int64_t count, int64_t term, int64_t end, wide_summary *to) {
  const int64_t step = fm_inner_stride(&p->modes, FM_KEPT, &p->tensors[FM_SOURCE]);
  while (term < end) {
    lanes own[STRIP / FM_LANES];
    for (int64_t i = 0; i < count; i += FM_LANES)
      own[i / FM_LANES] = no_lanes();
    for (const int64_t stop = fm_min(term + BURST, end); term < stop; term++) {
      const void *run = address_of(p, dtype, result, term);
      for (int64_t i = 0; i < count; i += FM_LANES)
        accumulate(&own[i / FM_LANES], fm_vec_load_strided(dtype, run, step, i, count - i),
                   FM_LANES);
    }
    for (int64_t i = 0; i < count; i++) {
      const lanes *x = &own[i / FM_LANES];
      const int64_t lane = i % FM_LANES;
      combine(&to[i], (wide_summary){x->sum[lane], x->squares[lane], x->max[lane], x->min[lane]});
    }
  }
}

FM_FORCE_INLINE void sum_strip(const job *work, fm_dtype dtype, int64_t task) {
  const fm_reduce_problem *p = work->p;
  const int64_t line = fm_inner_size(&p->modes, FM_KEPT);
  const int64_t split = task % work->splits;
  const int64_t strip = task / work->splits;
  const int64_t place = strip % work->strips_per_line * work->strip;
  const int64_t first = strip / work->strips_per_line * line + place;
  const int64_t count = fm_min(work->strip, line - place);
  const int64_t term = split * work->split_terms;
  const int64_t end = fm_min(term + work->split_terms, p->terms);
  wide_summary summaries[STRIP];
  for (int64_t i = 0; i < count; i++) {
    summaries[i] = nothing;
    if (p->along_terms)
      sum_along_terms(p, dtype, first + i, term, end, &summaries[i]);
  }
  if (!p->along_terms)
    sum_along_results(p, dtype, first, count, term, end, summaries);
  for (int64_t i = 0; i < count; i++)
    if (work->splits > 1)
      work->partials[(first + i) * work->splits + split] = summaries[i];
    else
      store(p, first + i, summaries[i]);
}

static void strip_task(const void *any, int64_t task, int64_t worker) {
  (void)worker;
  const fm_dtype dtype = ((const job *)any)->p->tensors[FM_SOURCE].dtype;
  if (dtype == FM_F32)
    sum_strip(any, FM_F32, task);
  else if (dtype == FM_BF16)
    sum_strip(any, FM_BF16, task);
  else
    sum_strip(any, FM_F16, task);
}

static job plan(const fm_reduce_problem *p, fm_arena *arena) {
  const int64_t line = fm_inner_size(&p->modes, FM_KEPT);
  job work = {.p = p};
  work.strip = fm_min(
      p->along_terms ? fm_clamp(TASK_ELEMENTS / fm_max(p->terms, 1), 1, STRIP) : STRIP, line);
  work.strips_per_line = fm_ceil_div(line, work.strip);
  work.strips = p->results / line * work.strips_per_line;
  work.splits =
      fm_clamp(p->terms / (TASK_ELEMENTS / work.strip), 1, fm_ceil_div(ENOUGH_TASKS, work.strips));
  work.split_terms = fm_ceil_div(p->terms, work.splits);
  if (work.splits > 1)
    work.partials = fm_arena_take(arena, p->results * work.splits, sizeof *work.partials);
  return work;
}

static size_t workspace(const void *problem, const fm_exec *exec) {
  (void)exec;
  fm_arena arena = {0};
  plan(problem, &arena);
  return fm_arena_bytes(&arena);
}

static fm_status run(const void *problem, const fm_exec *exec) {
  fm_arena arena = fm_arena_of(exec);
  const job work = plan(problem, &arena);
  fm_parallel_for(exec, work.strips * work.splits, strip_task, &work);
  for (int64_t result = 0; work.partials && result < work.p->results; result++) {
    wide_summary whole = nothing;
    for (int64_t split = 0; split < work.splits; split++)
      combine(&whole, work.partials[result * work.splits + split]);
    store(work.p, result, whole);
  }
  return FM_OK;
}

const fm_kernel FM_ISA_SYMBOL(fm_reduce) = {FM_ISA_KERNEL_NAME("reduce"), FM_ISA_BACKEND, NULL,
                                            workspace, run};
