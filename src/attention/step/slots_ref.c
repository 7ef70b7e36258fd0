/* The definition of the lists of slots. */
#include "attention/step/slots.h"

static fm_status run(const void *problem, const fm_exec *exec) {
  (void)exec;
  const fm_slots_problem *p = problem;
  for (const fm_slot_list *list = p->lists; list < p->lists + p->list_count; list++)
    for (int32_t t = 0; t < p->tokens; t++, fm_checkpoint()) {
      const fm_sight sight = fm_sight_of(&p->positions, list, t);
      fm_write_length_and_slot(list, sight, t);
      for (int32_t j = 0; j < fm_list_extent(list, sight); j++)
        *(int32_t *)fm_at(&list->indices, t, j) = fm_list_element(list, sight, j);
    }
  return FM_OK;
}

const fm_kernel fm_recent_slots_reference = {
    .name = "recent_slots.reference", .backend = FM_BACKEND_REFERENCE, .run = run};
