/* What the kernels that list slots share. */
#ifndef FM_ATTENTION_STEP_SLOTS_H
#define FM_ATTENTION_STEP_SLOTS_H

#include "core/batch.h"
#include "core/dispatch.h"
#include "core/numbers.h"

FM_BEGIN_C

enum { FM_MAX_SLOT_LISTS = 2 };

/* One cache's table and outputs, any of which may be absent. */
typedef struct fm_slot_list {
  fm_page_table table;
  fm_view indices, lengths, slots;
  int32_t capacity; /* max_pages * page_size */
  int32_t ratio;
  int32_t reach; /* how many of the last entries are wanted */
  int32_t width; /* of indices, which takes the oldest of those */
  bool pads;     /* with -1; otherwise what follows a list is left as it is */
} fm_slot_list;

/* A step has two lists, and one launch makes both. */
typedef struct fm_slots_problem {
  fm_view positions;
  fm_slot_list lists[FM_MAX_SLOT_LISTS];
  int32_t tokens, list_count;
} fm_slots_problem;

/* What a token sees of a cache. */
typedef struct fm_sight {
  int32_t sequence;
  int32_t entries;
  int32_t first, listed; /* the entries in its row of indices */
  bool brings;           /* the last entry */
} fm_sight;

FM_INLINE fm_sight fm_sight_of(const fm_view *positions, const fm_slot_list *list, int32_t t) {
  const fm_token token = fm_token_at(&list->table, positions, t);
  const int32_t entries = (token.position + 1) / list->ratio;
  const int32_t first = (int32_t)fm_max(entries - list->reach, 0);
  const fm_sight sight = {token.sequence, entries, first,
                          (int32_t)fm_min(entries - first, list->width),
                          entries > 0 && entries * list->ratio == token.position + 1};
  return sight;
}

/* The slot of an entry that a token sees, or -1 if it is masked. */
FM_INLINE int32_t fm_entry_slot(const fm_slot_list *list, fm_sight sight, int32_t entry) {
  return entry < list->capacity ? fm_slot_of(&list->table, sight.sequence, entry) : -1;
}

/* How many elements of a token's row of indices are written, and element j of those. */
FM_INLINE int32_t fm_list_extent(const fm_slot_list *list, fm_sight sight) {
  return list->pads ? list->width : sight.listed;
}

FM_INLINE int32_t fm_list_element(const fm_slot_list *list, fm_sight sight, int32_t j) {
  return j < sight.listed ? fm_entry_slot(list, sight, sight.first + j) : -1;
}

FM_INLINE void fm_write_length_and_slot(const fm_slot_list *list, fm_sight sight, int32_t t) {
  if (list->lengths.data)
    *(int32_t *)fm_at(&list->lengths, t, 0) = sight.entries;
  if (list->slots.data)
    *(int32_t *)fm_at(&list->slots, t, 0) =
        sight.brings ? fm_entry_slot(list, sight, sight.entries - 1) : -1;
}

/* Runs a checked problem of at least one token on the nearest back end that has a kernel. */
fm_status fm_list_slots(const fm_slots_problem *problem, const fm_exec *exec);

extern const fm_kernel fm_recent_slots_reference, fm_recent_slots_gpu;
FM_DECLARE_CPU_KERNELS(fm_recent_slots);

FM_END_C

#endif
