/* A task is a run of tokens, and one thread pools their notes between the passes. Bound by the
 * vector units that encode, until enough threads share the memory bus. */
#include "cpu/convert.h"
#include "cpu/parallel.h"
#include "kv_cache/paged_append.h"

enum { TASK_ELEMENTS = 1 << 16 };

typedef struct job {
  const fm_paged_append_problem *p;
  fm_append_ledger ledger;
  int64_t task_tokens;
  void (*visit)(const struct job *, int64_t t, fm_key_place place, int64_t head, int which);
} job;

/* fm_append_scaled of each lane, rounded and stored from element d on. */
FM_FORCE_INLINE void encode(fm_dtype dtype, void *row, int64_t d, int64_t count, fm_vec x,
                            float factor) {
  const fm_vec limit = fm_vec_splat(fm_largest_finite(dtype));
  const fm_vec nan = fm_vec_splat(fm_float_of(0x7fffffff)); /* narrows to the reference's bits */
  const fm_vec y =
      fm_vec_select(fm_vec_is_finite(x), fm_vec_min(fm_vec_max(x * factor, -limit), limit), nan);
  if (fm_is_fp8(dtype)) {
    fm_vec_store_fp8(dtype, (uint8_t *)row + d, y, count);
  } else if (dtype == FM_BF16) {
    fm_vec_store_bf16((uint16_t *)row + d, y, count);
  } else {
    uint16_t codes[FM_LANES];
    fm_vec_store_f16(codes, y);
    memcpy((uint16_t *)row + d, codes, (size_t)count * sizeof *codes);
  }
}

/* Loads go by a dtype that is not constant: that branch is predicted, and spares twelve loops. */
FM_FORCE_INLINE void write_row_as(fm_dtype dtype, void *to, int64_t width, const void *from,
                                  fm_dtype from_dtype, float factor) {
  int64_t d = 0;
  for (; d + FM_LANES <= width; d += FM_LANES)
    encode(dtype, to, d, FM_LANES, fm_vec_load_as(from_dtype, from, d, FM_LANES), factor);
  if (d < width)
    encode(dtype, to, d, width - d, fm_vec_load_as(from_dtype, from, d, width - d), factor);
}

static void write_row(const fm_append_side *side, fm_key_place place, int64_t head,
                      const void *from, fm_dtype from_dtype, float factor) {
  void *to = (void *)fm_head_row(&side->cache, place, head);
  if (side->cache.dtype == FM_E4M3)
    write_row_as(FM_E4M3, to, side->width, from, from_dtype, factor);
  else if (side->cache.dtype == FM_E5M2)
    write_row_as(FM_E5M2, to, side->width, from, from_dtype, factor);
  else if (side->cache.dtype == FM_BF16)
    write_row_as(FM_BF16, to, side->width, from, from_dtype, factor);
  else
    write_row_as(FM_F16, to, side->width, from, from_dtype, factor);
}

static void note_head(const job *j, int64_t t, fm_key_place place, int64_t head, int which) {
  const fm_append_side *side = &j->p->sides[which];
  const void *row = fm_at(&side->x, t, head);
  fm_ivec amax = {0};
  for (int64_t d = 0; d < side->width; d += FM_LANES) {
    const fm_vec x = fm_vec_load_as(side->x.dtype, row, d, side->width - d);
    amax = fm_ivec_max(amax, fm_vec_magnitude(x) & fm_vec_is_finite(x));
  }
  *fm_append_note(j->p, &j->ledger, t, head, which) =
      (fm_scale_note){fm_append_needed_scale(fm_vec_reduce_max((fm_vec)amax)),
                      fm_append_read_scale(side, place.page, head)};
}

static void note_kept_rows(const fm_paged_append_problem *p, const fm_append_ledger *ledger,
                           int32_t page) {
  const int32_t live = fm_append_live_rows(p, page);
  ledger->live_rows[ledger->owners[page]] = ~live;
  for (int32_t i = 0; i < 2 * p->heads; i++) {
    const fm_append_side *side = &p->sides[i % 2];
    uint8_t largest = 0;
    for (fm_key_place at = {page, 0}; at.number < live; at.number++) {
      const uint8_t *codes = (const uint8_t *)fm_head_row(&side->cache, at, i / 2);
      const int32_t width = fm_append_replaces(p, ledger, at) ? 0 : side->width;
      for (int32_t d = 0; d < width; d++) {
        const uint8_t magnitude = fm_finite_e4m3_magnitude(codes[d]);
        largest = magnitude > largest ? magnitude : largest;
      }
    }
    fm_scale_note *note = fm_append_note(p, ledger, ledger->owners[page], i / 2, i % 2);
    note->needed = fmaxf(note->needed, fm_append_kept_scale(largest, note->old));
  }
}

static void pool_notes(const fm_paged_append_problem *p, const fm_append_ledger *ledger) {
  for (int32_t t = 0; t < p->tokens; t++) {
    const fm_key_place place = fm_append_place(p, t);
    if (place.page < 0)
      continue;
    ledger->owners[place.page] = t;
    ledger->live_rows[t] = fm_append_live_rows(p, place.page);
    if (place.number < ledger->live_rows[t])
      ledger->replacers[place.page] = *fm_append_writer(p, ledger, place) = t;
  }
  for (int32_t t = 0; t < p->tokens; t++) {
    const fm_key_place place = fm_append_place(p, t);
    if (place.page < 0)
      continue;
    const int32_t owner = ledger->owners[place.page];
    if (place.number < fm_append_live_rows(p, place.page) && ledger->replacers[place.page] == t)
      note_kept_rows(p, ledger, place.page);
    const fm_scale_note *own = fm_append_note(p, ledger, t, 0, 0);
    fm_scale_note *pooled = fm_append_note(p, ledger, owner, 0, 0);
    for (int32_t i = 0; i < 2 * p->heads; i++)
      pooled[i].needed = own[i].needed > pooled[i].needed ? own[i].needed : pooled[i].needed;
  }
}

static void append_head(const job *j, int64_t t, fm_key_place place, int64_t head, int which) {
  const fm_append_side *side = &j->p->sides[which];
  const fm_append_plan plan = fm_plan_append(j->p, &j->ledger, t, place.page, head, which);
  if (plan.stores_scale)
    fm_append_store_scale(side, place.page, head, plan.scale);
  for (fm_key_place at = {place.page, 0}; at.number < plan.stale_rows; at.number++)
    if (!plan.some_replaced || !fm_append_replaces(j->p, &j->ledger, at))
      write_row(side, at, head, fm_head_row(&side->cache, at, head), FM_E4M3, plan.ratio);
  write_row(side, place, head, fm_at(&side->x, t, head), side->x.dtype, 1 / plan.scale);
}

static void visit_heads(const void *context, int64_t task, int64_t worker) {
  (void)worker;
  const job *j = context;
  const int64_t end = fm_min((task + 1) * j->task_tokens, j->p->tokens);
  for (int64_t t = task * j->task_tokens; t < end; t++) {
    const fm_key_place place = fm_append_place(j->p, t);
    for (int which = 0; place.page >= 0 && which < 2; which++)
      for (int64_t head = 0; head < j->p->heads; head++)
        j->visit(j, t, place, head, which);
  }
}

static fm_status run(const void *problem, const fm_exec *exec) {
  const fm_paged_append_problem *p = problem;
  const int64_t token_elements = (int64_t)p->heads * (p->sides[0].width + p->sides[1].width);
  fm_arena arena = fm_arena_of(exec);
  job j = {p, fm_take_append_ledger(p, &arena), fm_ceil_div(TASK_ELEMENTS, token_elements),
           note_head};
  const int64_t tasks = fm_ceil_div(p->tokens, j.task_tokens);
  if (p->maintains_scales) {
    fm_parallel_for(exec, tasks, visit_heads, &j);
    pool_notes(p, &j.ledger);
  }
  j.visit = append_head;
  fm_parallel_for(exec, tasks, visit_heads, &j);
  return FM_OK;
}

const fm_kernel FM_ISA_SYMBOL(fm_paged_append) = {.name = FM_ISA_KERNEL_NAME("paged_append"),
                                                  .backend = FM_ISA_BACKEND,
                                                  .workspace = fm_append_ledger_bytes,
                                                  .run = run};
