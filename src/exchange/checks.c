#include "exchange/checks.h"

#include "core/numbers.h"

fm_status fm_begin_exchange(fm_group *group, int64_t phases, int64_t middle, int64_t capacity,
                            fm_exchange *e) {
  if (!group)
    return fm_fail(FM_INVALID_ARGUMENT, "group: expected a group, got NULL");
  const int64_t all = FM_PHASE_SEND | middle | FM_PHASE_RECEIVE;
  if (phases & ~all)
    return fm_fail(FM_INVALID_ARGUMENT, "phases: expected bits of %#" PRIx64 ", got %#" PRIx64, all,
                   phases);
  if (capacity < 0 || capacity > group->args.max_tokens)
    return fm_fail(FM_INVALID_ARGUMENT,
                   "capacity: expected 0 to the group's max_tokens, %" PRId64 ", got %" PRId64,
                   group->args.max_tokens, capacity);
  phases = phases ? phases : all;
  *e = (fm_exchange){.round.mail = group->mail,
                     .group = group,
                     .phases =
                         (int32_t)(phases & FM_PHASE_RECEIVE ? phases & ~FM_PHASE_COUNT : phases),
                     .capacity = (int32_t)(capacity ? capacity : group->args.max_tokens)};
  return FM_OK;
}

fm_status fm_check_has_experts(const fm_group *group) {
  if (group->args.experts)
    return FM_OK;
  return fm_fail(FM_INVALID_ARGUMENT, "group: expected one that was given `experts`, which says "
                                      "where each id goes, got one without");
}

fm_status fm_check_ticket(fm_checker *checker, const fm_tensor *ticket, uint32_t flags,
                          fm_view *view) {
  fm_dim one = FM_DIM("1", 1, 1);
  const uint32_t types = flags & FM_OUTPUT ? FM_TYPE(FM_I32) : FM_INDICES;
  const fm_tensor_rule rule = {"ticket", ticket, view, types, flags | FM_OPTIONAL, {&one}};
  return fm_check_tensors(checker, &rule, 1);
}

/* A failed group takes calls in any order, since its caller may have given up on a round. */
static fm_status check_turn(const fm_exchange *e) {
  const fm_group *group = e->group;
  if (!group->connected)
    return fm_fail(FM_INVALID_ARGUMENT, "group: expected one that fm_group_connect has connected");
  const bool sends = e->phases & FM_PHASE_SEND;
  if (*group->failure || group->open_round == (sends ? 0 : e->round.signature))
    return FM_OK;
  if (sends)
    return fm_fail(FM_INVALID_ARGUMENT, "phases: expected the last send's receive, got a send");
  return fm_fail(FM_INVALID_ARGUMENT, "phases: expected a send %s",
                 group->open_round ? "of the same call, sizes and options before this receive"
                                   : "before a receive");
}

fm_status fm_end_exchange(fm_checker *checker, fm_payload payload, fm_exchange *e) {
  fm_round *round = &e->round;
  const int64_t scale_bytes = e->scales * (int64_t)fm_dtype_size(payload.scales);
  round->value_bytes = e->width * (int64_t)fm_dtype_size(payload.values);
  if (round->value_bytes + scale_bytes > e->group->args.max_row_bytes)
    return fm_fail(FM_INVALID_ARGUMENT,
                   "x: expected rows of at most the group's max_row_bytes, %" PRId64
                   ", got %" PRId64,
                   e->group->args.max_row_bytes, round->value_bytes + scale_bytes);
  round->scales_at = fm_round_up(round->value_bytes, FM_SCALES_ALIGNMENT);
  round->pitch = fm_round_up(round->scales_at + scale_bytes, FM_MAIL_LINE);
  round->places_at =
      (int64_t)sizeof(fm_notice) + fm_round_up(4 * payload.table_words, FM_MAIL_LINE);
  round->packed_at = round->places_at + fm_round_up(4 * payload.slots, FM_MAIL_LINE);
  round->most_packed = (int32_t)payload.most_packed;
  round->source_slots = e->kind == FM_EXCHANGE_COMBINE ? 0 : e->capacity;
  const int64_t agreed[] = {e->kind,   e->capacity,    e->choices,     e->width,
                            e->scales, payload.values, payload.scales, payload.options};
  for (size_t i = 0; i < FM_COUNT(agreed); i++)
    round->signature = fm_hash(round->signature, agreed[i]);
  round->signature |= 1;

  /* Every call writes the block, and so it runs even if it has no output. */
  const uintptr_t block = (uintptr_t)round->mail.block;
  checker->spans[checker->count++] = (fm_span){
      .name = "group", .begin = block, .end = block + e->group->block_bytes, .written = true};
  return checker->needs_data ? check_turn(e) : FM_OK;
}

static fm_status check_device(const void *args, const fm_context *context) {
  fm_exchange_head head = {0};
  if (args && *(const size_t *)args >= sizeof head)
    memcpy(&head, args, sizeof head);
  fm_exec exec;
  FM_TRY(fm_exec_from(context, &exec));
  return head.group ? fm_group_check_device(head.group, &exec) : FM_OK;
}

fm_status fm_run_exchange(const fm_operation *operation, const void *args,
                          const fm_context *context, void *problem) {
  FM_TRY(fm_blame(check_device(args, context), operation->name));
  const fm_status status = fm_dispatch_run(operation, args, context, problem);
  const fm_exchange *e = problem;
  if (status == FM_INTERRUPTED && !*e->group->failure) /* the round cannot be taken up again */
    fm_progress_of(&e->round.mail)->failure =
        fm_failure_of(FM_FAILED_INTERRUPTED, e->round.mail.rank);
  FM_TRY(status);
  e->group->open_round = e->phases & FM_PHASE_RECEIVE ? 0 : e->round.signature;
  return fm_blame(fm_group_report(e->group, NULL), operation->name);
}
