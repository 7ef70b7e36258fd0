/* Carving a workspace. One function lays the pieces out for both the size query and the call:
 * given an arena with no base, it only counts. */
#ifndef FM_CORE_ARENA_H
#define FM_CORE_ARENA_H

#include "core/exec.h"

/* A cache line on CPUs, so that threads' pieces never share one. */
#define FM_ARENA_ALIGNMENT 64

typedef struct fm_arena {
  char *base;
  size_t used;
} fm_arena;

static inline fm_arena fm_arena_of(const fm_exec *exec) {
  char *workspace = (char *)exec->context.workspace;
  const size_t skip = (0 - (uintptr_t)workspace) % FM_ARENA_ALIGNMENT;
  const fm_arena arena = {workspace ? workspace + skip : NULL, 0};
  return arena;
}

static inline void *fm_arena_take(fm_arena *arena, int64_t count, size_t element_size) {
  void *piece = arena->base ? arena->base + arena->used : NULL;
  arena->used += (size_t)fm_round_up(count * (int64_t)element_size, FM_ARENA_ALIGNMENT);
  return piece;
}

/* The workspace that holds what was taken, wherever it starts. */
static inline size_t fm_arena_bytes(const fm_arena *arena) {
  return arena->used ? arena->used + FM_ARENA_ALIGNMENT : 0;
}

#endif
