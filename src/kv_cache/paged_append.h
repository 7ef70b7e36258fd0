/* What the kernels that append to dense attention's caches share. */
#ifndef FM_KV_CACHE_PAGED_APPEND_H
#define FM_KV_CACHE_PAGED_APPEND_H

#include "core/arena.h"
#include "core/dispatch.h"
#include "kv_cache/head_rows.h"

#include <float.h>

#define FM_LEAST_PAGE_SCALE 0x1p-100f
#define FM_MOST_PAGE_SCALE 0x1p120f

FM_BEGIN_C

/* k or v. Its cache has four dimensions, however it came. */
typedef struct fm_append_side {
  fm_view x, cache;
  fm_view scales; /* [pages, Hkv] */
  int32_t width;
} fm_append_side;

typedef struct fm_paged_append_problem {
  fm_append_side sides[2];
  fm_view slots, live_rows;
  int32_t tokens, heads, pages, page_size;
  bool maintains_scales;
} fm_paged_append_problem;

/* Where token t goes, with a page of -1 if it is skipped. */
FM_INLINE fm_key_place fm_append_place(const fm_paged_append_problem *p, int64_t t) {
  const int32_t slot = fm_index_at(&p->slots, t, 0);
  fm_key_place place = {-1, 0};
  if (slot >= 0 && slot < p->pages * p->page_size) {
    place.page = slot / p->page_size;
    place.number = slot % p->page_size;
  }
  return place;
}

/* How many of a page's first rows matter. A page of one row needs no telling. */
FM_INLINE int32_t fm_append_live_rows(const fm_paged_append_problem *p, int64_t page) {
  return (int32_t)fm_length_or(&p->live_rows, page, p->page_size, 0);
}

FM_INLINE void fm_append_store_scale(const fm_append_side *side, int64_t page, int64_t head,
                                     float scale) {
  *(float *)fm_at(&side->scales, page, head) = scale;
}

/* What the stored scale counts as. */
FM_INLINE float fm_append_read_scale(const fm_append_side *side, int64_t page, int64_t head) {
  const float scale = fm_float_or(&side->scales, page, head, 1);
  return scale > FM_LEAST_PAGE_SCALE ? fminf(scale, FM_MOST_PAGE_SCALE) : FM_LEAST_PAGE_SCALE;
}

/* For a largest finite magnitude. 448 is 1.75 * 2^8, and a significand above 1.75 carries. */
FM_INLINE float fm_append_needed_scale(float amax) {
  const uint32_t bits = fm_bits_of(fmaxf(amax, FM_E4M3_MAX * FM_LEAST_PAGE_SCALE));
  return fm_float_of(((bits + 0x1fffff) & 0x7f800000) - (8 << 23));
}

/* For the rows that stay in a page, given the largest magnitude among their codes. */
FM_INLINE float fm_append_kept_scale(uint8_t largest_code, float old) {
  return fminf(fm_append_needed_scale(fminf(fm_e4m3_to_float(largest_code) * old, FLT_MAX)), old);
}

/* A code's magnitude, and 0 for NaN. */
FM_INLINE uint8_t fm_finite_e4m3_magnitude(uint32_t code) {
  return (code & 0x7f) == FM_FP8_NAN ? 0 : code & 0x7f;
}

FM_INLINE float fm_largest_finite(fm_dtype dtype) {
  return dtype == FM_E4M3   ? FM_E4M3_MAX
         : dtype == FM_E5M2 ? FM_E5M2_MAX
         : dtype == FM_F16  ? 65504.0f
                            : 0x1.fep127f;
}

/* What an element is rounded from. */
FM_INLINE float fm_append_scaled(float x, float factor, fm_dtype dtype) {
  const float limit = fm_largest_finite(dtype);
  return fabsf(x) < INFINITY ? fminf(fmaxf(x * factor, -limit), limit) : NAN;
}

/* The tuned kernels maintain scales in three passes, none over untouched pages. First each token
 * notes what it needs, and one of each page's tokens becomes its owner. Then the others pool their
 * notes in the owner's, and one of those that replace a live row adds what the remaining ones
 * need. Last all encode by that, and the owner brings the page up to date. */
typedef struct fm_scale_note {
  float needed, old;
} fm_scale_note;

typedef struct fm_append_ledger {
  int32_t *owners;    /* [pages] */
  int32_t *replacers; /* [pages]: a token that replaces a live row, if there is one */
  int32_t *writers;   /* [pages, page_size]: the token of each such row, and elsewhere any bits */
  int32_t
      *live_rows; /* [T]: those of its page; for an owner their complement, if any is replaced */
  fm_scale_note *notes; /* [T, Hkv, 2] */
} fm_append_ledger;

static inline fm_append_ledger fm_take_append_ledger(const fm_paged_append_problem *p,
                                                     fm_arena *arena) {
  fm_append_ledger ledger = {NULL, NULL, NULL, NULL, NULL};
  if (p->maintains_scales) {
    ledger.owners = (int32_t *)fm_arena_take(arena, p->pages, sizeof(int32_t));
    ledger.replacers = (int32_t *)fm_arena_take(arena, p->pages, sizeof(int32_t));
    ledger.writers =
        (int32_t *)fm_arena_take(arena, (int64_t)p->pages * p->page_size, sizeof(int32_t));
    ledger.live_rows = (int32_t *)fm_arena_take(arena, p->tokens, sizeof(int32_t));
    ledger.notes = (fm_scale_note *)fm_arena_take(arena, (int64_t)p->tokens * p->heads * 2,
                                                  sizeof(fm_scale_note));
  }
  return ledger;
}

static inline size_t fm_append_ledger_bytes(const void *problem, const fm_exec *exec) {
  (void)exec;
  fm_arena arena = {NULL, 0};
  fm_take_append_ledger((const fm_paged_append_problem *)problem, &arena);
  return fm_arena_bytes(&arena);
}

/* `which` is 0 for k and 1 for v. */
FM_INLINE fm_scale_note *fm_append_note(const fm_paged_append_problem *p,
                                        const fm_append_ledger *ledger, int64_t t, int64_t head,
                                        int which) {
  return &ledger->notes[(t * p->heads + head) * 2 + which];
}

FM_INLINE int32_t *fm_append_writer(const fm_paged_append_problem *p,
                                    const fm_append_ledger *ledger, fm_key_place place) {
  return &ledger->writers[place.page * p->page_size + place.number];
}

/* Of a live row, after the first pass. */
FM_INLINE bool fm_append_replaces(const fm_paged_append_problem *p, const fm_append_ledger *ledger,
                                  fm_key_place place) {
  const int32_t t = *fm_append_writer(p, ledger, place);
  return (uint32_t)t < (uint32_t)p->tokens &&
         fm_index_at(&p->slots, t, 0) == place.page * p->page_size + place.number;
}

/* What the last pass does for one head of a token. */
typedef struct fm_append_plan {
  float scale;
  bool stores_scale;
  bool some_replaced; /* of the stale rows, which are then skipped */
  int32_t stale_rows; /* from row 0, to be multiplied by `ratio` */
  float ratio;
} fm_append_plan;

FM_INLINE fm_append_plan fm_plan_append(const fm_paged_append_problem *p,
                                        const fm_append_ledger *ledger, int64_t t, int64_t page,
                                        int64_t head, int which) {
  fm_append_plan plan = {1, false, false, 0, 1};
  if (!p->maintains_scales) {
    plan.scale = fm_append_read_scale(&p->sides[which], page, head);
    return plan;
  }
  const int32_t owner = ledger->owners[page];
  const int32_t live = ledger->live_rows[owner];
  const fm_scale_note note = *fm_append_note(p, ledger, owner, head, which);
  plan.scale = live > 0 ? fmaxf(note.needed, note.old) : note.needed;
  plan.stores_scale = owner == t;
  if (owner == t && plan.scale != note.old) {
    plan.some_replaced = live < 0;
    plan.stale_rows = live < 0 ? ~live : live;
    plan.ratio = fminf(note.old / plan.scale, FLT_MAX); /* past that, they are all zeros */
  }
  return plan;
}

extern const fm_kernel fm_paged_append_reference, fm_paged_append_gpu;
FM_DECLARE_CPU_KERNELS(fm_paged_append);

FM_END_C

#endif
