/* The definition of appending to dense attention's caches. */
#include "kv_cache/paged_append.h"

/* Each page's tokens, as a list that ends with -1. */
typedef struct chains {
  int32_t *first; /* [pages], set only for those written to */
  int32_t *next;  /* [T] */
} chains;

static chains take_chains(const fm_paged_append_problem *p, fm_arena *arena) {
  int32_t *first = fm_arena_take(arena, p->pages, sizeof *first);
  return (chains){first, fm_arena_take(arena, p->tokens, sizeof *first)};
}

static void link_tokens(const fm_paged_append_problem *p, chains list) {
  for (int32_t t = 0; t < p->tokens; t++) {
    const int32_t page = fm_append_place(p, t).page;
    if (page >= 0)
      list.first[page] = -1;
  }
  for (int32_t t = 0; t < p->tokens; t++) {
    const int32_t page = fm_append_place(p, t).page;
    if (page >= 0) {
      list.next[t] = list.first[page];
      list.first[page] = t;
    }
  }
}

static void write_row(const fm_append_side *side, fm_key_place place, int32_t head,
                      const void *from, fm_dtype from_dtype, float factor) {
  void *to = (void *)fm_head_row(&side->cache, place, head);
  const fm_dtype dtype = side->cache.dtype;
  for (int32_t d = 0; d < side->width; d++) {
    const float x = fm_append_scaled(fm_load_float(from, from_dtype, d), factor, dtype);
    fm_store_element(to, dtype, d, x);
  }
}

static bool is_written(const fm_paged_append_problem *p, chains list, fm_key_place at) {
  for (int32_t t = list.first[at.page]; t >= 0; t = list.next[t])
    if (fm_append_place(p, t).number == at.number)
      return true;
  return false;
}

static float largest_finite(const void *row, fm_dtype dtype, int32_t width) {
  float amax = 0;
  for (int32_t d = 0; d < width; d++)
    if (isfinite(fm_load_float(row, dtype, d)))
      amax = fmaxf(amax, fabsf(fm_load_float(row, dtype, d)));
  return amax;
}

static void update_scale(const fm_paged_append_problem *p, const fm_append_side *side, chains list,
                         int32_t page, int32_t head) {
  float amax = 0;
  for (int32_t t = list.first[page]; t >= 0; t = list.next[t])
    amax = fmaxf(amax, largest_finite(fm_at(&side->x, t, head), side->x.dtype, side->width));
  const int32_t live = fm_append_live_rows(p, page);
  int32_t kept = 0;
  float kept_amax = 0;
  for (fm_key_place at = {page, 0}; at.number < live; at.number++)
    if (!is_written(p, list, at)) {
      kept++;
      kept_amax = fmaxf(kept_amax,
                        largest_finite(fm_head_row(&side->cache, at, head), FM_E4M3, side->width));
    }
  const float old = fm_append_read_scale(side, page, head);
  const float least =
      live > 0 && kept == live ? old : fm_append_kept_scale(fm_float_to_e4m3(kept_amax), old);
  const float scale = fmaxf(least, fm_append_needed_scale(amax));
  fm_append_store_scale(side, page, head, scale);
  for (fm_key_place at = {page, 0}; scale != old && at.number < live; at.number++)
    write_row(side, at, head, fm_head_row(&side->cache, at, head), FM_E4M3,
              fminf(old / scale, FLT_MAX));
}

static void update_scales(const fm_paged_append_problem *p, fm_arena arena) {
  if (!arena.base) /* dispatch has checked the workspace */
    __builtin_unreachable();
  const chains list = take_chains(p, &arena);
  link_tokens(p, list);
  for (int32_t t = 0; t < p->tokens; t++) {
    const int32_t page = fm_append_place(p, t).page;
    if (page >= 0 && list.first[page] == t)
      for (int32_t head = 0; head < p->heads; head++)
        for (int which = 0; which < 2; which++)
          update_scale(p, &p->sides[which], list, page, head);
  }
}

static size_t workspace(const void *problem, const fm_exec *exec) {
  (void)exec;
  const fm_paged_append_problem *p = problem;
  fm_arena arena = {0};
  if (p->maintains_scales)
    take_chains(p, &arena);
  return fm_arena_bytes(&arena);
}

static fm_status run(const void *problem, const fm_exec *exec) {
  const fm_paged_append_problem *p = problem;
  if (p->maintains_scales)
    update_scales(p, fm_arena_of(exec));
  for (int32_t t = 0; t < p->tokens; t++) {
    const fm_key_place place = fm_append_place(p, t);
    for (int32_t head = 0; place.page >= 0 && head < p->heads; head++, fm_checkpoint())
      for (const fm_append_side *side = p->sides; side < p->sides + 2; side++)
        write_row(side, place, head, fm_at(&side->x, t, head), side->x.dtype,
                  1 / fm_append_read_scale(side, place.page, head));
  }
  return FM_OK;
}

const fm_kernel fm_paged_append_reference = {.name = "paged_append.reference",
                                             .backend = FM_BACKEND_REFERENCE,
                                             .workspace = workspace,
                                             .run = run};
