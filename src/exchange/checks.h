/* What the exchanges' entry points share. */
#ifndef FM_EXCHANGE_CHECKS_H
#define FM_EXCHANGE_CHECKS_H

#include "exchange/exchange.h"

#define FM_ANY_TYPE (~FM_TYPE(FM_DTYPE_NONE))
#define FM_SCALE_TYPES (FM_TYPE(FM_F32) | FM_TYPE(FM_U8))

/* How each argument struct begins. */
typedef struct fm_exchange_head {
  size_t struct_size;
  fm_group *group;
} fm_exchange_head;

/* Begins a check. A `capacity` of 0 is the group's. `middle` is the phase, if any, that the call
 * may have between the send and the receive. */
fm_status fm_begin_exchange(fm_group *group, int64_t phases, int64_t middle, int64_t capacity,
                            fm_exchange *e);

/* Refuses a group that was made without `experts`. */
fm_status fm_check_has_experts(const fm_group *group);

fm_status fm_check_ticket(fm_checker *checker, const fm_tensor *ticket, uint32_t flags,
                          fm_view *view);

/* FM_OUTPUT, and FM_OPTIONAL unless the call has one of the phases that write the tensor. */
static inline uint32_t fm_output_of(const fm_exchange *e, int32_t phases) {
  return FM_OUTPUT | (e->phases & phases ? 0 : FM_OPTIONAL);
}

static inline fm_dim fm_group_dim(const char *name, int64_t size) {
  const fm_dim dim = {name, 0, 0, size, "the group", 0, NULL};
  return dim;
}

/* What travels in a round. */
typedef struct fm_payload {
  fm_dtype values, scales; /* the latter FM_DTYPE_NONE without them */
  int64_t table_words;
  int64_t slots, most_packed; /* of one source */
  int64_t options;            /* any more that the ranks must agree on */
} fm_payload;

/* Ends a check, once the sizes in `e` are set: lays the round out, and sees that it is its turn. */
fm_status fm_end_exchange(fm_checker *checker, fm_payload payload, fm_exchange *e);

/* fm_dispatch_run, for a problem that begins with an fm_exchange. */
fm_status fm_run_exchange(const fm_operation *operation, const void *args,
                          const fm_context *context, void *problem);

#endif
