/* A task is a run of tokens. The slots in a page are consecutive, so a list takes one look-up for
 * each page and vector stores for the rest. Bound by those stores. */
#include "attention/step/fill_cpu.h"
#include "attention/step/slots.h"
#include "cpu/parallel.h"

enum { TASK_ELEMENTS = 1 << 16, TOKEN_ELEMENTS = 64 /* that cost as much as a token's set-up */ };

typedef struct slots_job {
  const fm_slots_problem *p;
  int64_t tokens_per_task;
} slots_job;

static void write_indices(const fm_slot_list *list, fm_sight sight, int32_t *row) {
  const int32_t page_size = list->table.page_size;
  int32_t room = page_size - sight.first % page_size;
  for (int32_t j = 0; j < sight.listed; j += room, room = page_size)
    fm_fill_slots(row + j, fm_list_element(list, sight, j),
                  (int32_t)fm_min(room, sight.listed - j));
  fm_fill_slots(row + sight.listed, -1, fm_list_extent(list, sight) - sight.listed);
}

static void list_slots(const void *given, int64_t task, int64_t worker) {
  (void)worker;
  const slots_job *job = given;
  const fm_slots_problem *p = job->p;
  const int64_t end = fm_min((task + 1) * job->tokens_per_task, p->tokens);
  for (const fm_slot_list *list = p->lists; list < p->lists + p->list_count; list++)
    for (int32_t t = (int32_t)(task * job->tokens_per_task); t < end; t++) {
      const fm_sight sight = fm_sight_of(&p->positions, list, t);
      fm_write_length_and_slot(list, sight, t);
      if (list->width)
        write_indices(list, sight, fm_at(&list->indices, t, 0));
    }
}

static fm_status run(const void *problem, const fm_exec *exec) {
  const fm_slots_problem *p = problem;
  int64_t elements = TOKEN_ELEMENTS;
  for (int32_t i = 0; i < p->list_count; i++)
    elements += p->lists[i].width;
  const slots_job job = {p, fm_ceil_div(TASK_ELEMENTS, elements)};
  fm_parallel_for(exec, fm_ceil_div(p->tokens, job.tokens_per_task), list_slots, &job);
  return FM_OK;
}

const fm_kernel FM_ISA_SYMBOL(fm_recent_slots) = {
    .name = FM_ISA_KERNEL_NAME("recent_slots"), .backend = FM_ISA_BACKEND, .run = run};
