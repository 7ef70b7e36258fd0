#include "fixture.h"
#include "harness/gpu.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

WRAP_ENTRY_POINTS(fm_all_to_all)
const operation all_to_all_op = {
    ENTRY_POINTS(fm_all_to_all),
    .fields = {FIELD(fm_all_to_all_args, x, DENSE_ROWS), FIELD(fm_all_to_all_args, x_scales, 0),
               FIELD(fm_all_to_all_args, counts, 0),
               FIELD(fm_all_to_all_args, out, OUTPUT | DENSE_ROWS),
               FIELD(fm_all_to_all_args, out_scales, OUTPUT),
               FIELD(fm_all_to_all_args, out_counts, OUTPUT)},
};

WRAP_ENTRY_POINTS(fm_moe_dispatch)
const operation dispatch_op = {
    ENTRY_POINTS(fm_moe_dispatch),
    .fields = {FIELD(fm_moe_dispatch_args, x, DENSE_ROWS), FIELD(fm_moe_dispatch_args, x_scales, 0),
               FIELD(fm_moe_dispatch_args, ids, 0), FIELD(fm_moe_dispatch_args, weights, 0),
               FIELD(fm_moe_dispatch_args, scatter, 0),
               FIELD(fm_moe_dispatch_args, out, OUTPUT | DENSE_ROWS),
               FIELD(fm_moe_dispatch_args, out_scales, OUTPUT),
               FIELD(fm_moe_dispatch_args, out_weights, OUTPUT),
               FIELD(fm_moe_dispatch_args, rows, OUTPUT),
               FIELD(fm_moe_dispatch_args, group_counts, OUTPUT),
               FIELD(fm_moe_dispatch_args, group_ends, OUTPUT)},
};

WRAP_ENTRY_POINTS(fm_moe_combine)
const operation combine_op = {
    ENTRY_POINTS(fm_moe_combine),
    .fields = {FIELD(fm_moe_combine_args, x, DENSE_ROWS), FIELD(fm_moe_combine_args, rows, 0),
               FIELD(fm_moe_combine_args, row_weights, 0), FIELD(fm_moe_combine_args, ids, 0),
               FIELD(fm_moe_combine_args, weights, 0),
               FIELD(fm_moe_combine_args, addend, DENSE_ROWS),
               FIELD(fm_moe_combine_args, out, OUTPUT | DENSE_ROWS)},
};

/* How every exchange's arguments begin. */
typedef struct head {
  size_t struct_size;
  fm_group *group;
  int64_t phases;
} head;

/* The messages from one rank to another. A rank that has failed may be a few ahead. */
enum { QUEUED = 4 };
typedef struct queue {
  void *messages[QUEUED], *reply;
  size_t bytes[QUEUED], room;
  int64_t posted, taken;
} queue;

typedef struct post_office {
  queue queues[MOST_RANKS][MOST_RANKS];
  struct desk {
    struct post_office *office;
    int32_t rank;
    bool cut_off;
  } desks[MOST_RANKS];
  size_t bytes;
} post_office;

static int32_t post(void *user, int32_t peer, const void *message, size_t bytes, void *reply,
                    size_t room) {
  const struct desk *desk = user;
  queue *out = &desk->office->queues[desk->rank][peer];
  queue *in = &desk->office->queues[peer][desk->rank];
  EXPECT(!in->reply && out->posted - out->taken < QUEUED && bytes % 128 == 0 && room % 128 == 0);
  const int64_t at = out->posted++ % QUEUED;
  free(out->messages[at]);
  out->messages[at] = malloc(bytes);
  if (!out->messages[at])
    fail_fatally("out of memory");
  memcpy(out->messages[at], message, bytes);
  out->bytes[at] = bytes;
  desk->office->bytes += bytes;
  in->reply = reply;
  in->room = room;
  return 0;
}

static int32_t poll(void *user, int32_t peer) {
  const struct desk *desk = user;
  queue *in = &desk->office->queues[peer][desk->rank];
  const int64_t at = in->taken % QUEUED;
  if (desk->office->desks[peer].cut_off)
    return -1;
  if (in->taken == in->posted)
    return 0;
  if (!EXPECT(in->reply && in->bytes[at] <= in->room))
    return -1;
  memcpy(in->reply, in->messages[at], in->bytes[at]);
  in->reply = NULL;
  in->taken++;
  return 1;
}

static int32_t close_desk(void *user) {
  (void)user;
  return 0;
}

size_t bytes_between_machines(const team *t) { return t->office->bytes; }
void cut_off(const team *t, int64_t rank) { t->office->desks[rank].cut_off = true; }

fm_group_args group_args(team_shape shape, int64_t rank) {
  return (fm_group_args){.struct_size = sizeof(fm_group_args),
                         .rank = rank,
                         .ranks = shape.ranks,
                         .experts = shape.ranks * shape.local_experts,
                         .max_tokens = shape.max_tokens,
                         .max_choices = shape.k,
                         .max_row_bytes = shape.row_bytes ? shape.row_bytes : 4096,
                         .timeout = shape.timeout > 0 ? shape.timeout : 10};
}

static void disband(void *given) {
  const team *t = given;
  for (int r = 0; r < MOST_RANKS; r++) {
    fm_group_destroy(t->groups[r]);
    for (int i = 0; i < MOST_RANKS * QUEUED; i++)
      free(t->office->queues[r][i / QUEUED].messages[i % QUEUED]);
  }
}

team *team_new(team_shape shape) {
  team *t = scope_alloc(sizeof *t);
  *t = (team){shape, backend_context(), .office = scope_alloc(sizeof *t->office)};
  t->context.stream = backend_is_gpu() ? gpu_stream() : NULL;
  scope_defer(disband, t);
  fm_group_address addresses[MOST_RANKS];
  for (int32_t r = 0; r < shape.ranks; r++) {
    fm_group_args args = group_args(shape, r);
    if (shape.per_machine && !backend_is_gpu()) {
      t->office->desks[r] = (struct desk){.office = t->office, .rank = r};
      args.machine = r / shape.per_machine;
      args.messenger = (fm_messenger){&t->office->desks[r], post, poll, close_desk};
    }
    if (fm_group_create(&args, &t->context, &t->groups[r], &addresses[r]) != FM_OK)
      fail_fatally("%s", fm_last_error());
  }
  for (int64_t r = 0; r < shape.ranks; r++)
    if (fm_group_connect(t->groups[r], addresses) != FM_OK)
      fail_fatally("%s", fm_last_error());
  return t;
}

bool team_prepare(team *t, const operation *op, const void *args, layout arrangement) {
  for (int64_t r = 0; r < t->shape.ranks; r++) {
    head *own = scope_copy((const char *)args + (size_t)r * op->args_size, op->args_size);
    own->group = t->groups[r];
    const call_options options = {.layout = arrangement, .threads = 1 + r % 2, .shifted = r % 2};
    t->calls[r] = call_prepare(op, own, options);
    if (!t->calls[r])
      return false;
    t->calls[r]->context.stream = t->context.stream;
  }
  return true;
}

void rank_launch(const team *t, int64_t rank, int64_t phases) {
  ((head *)t->calls[rank]->args)->phases = phases;
  const fm_status status = call_launch(t->calls[rank]);
  const fm_status known =
      backend_is_gpu() && status == FM_OK ? FM_OK : fm_group_status(t->groups[rank], NULL, NULL);
  if (status != known)
    fail("rank %" PRId64 " gave %s, and its group %s: %s", rank, fm_status_name(status),
         fm_status_name(known), fm_last_error());
}

void team_launch(const team *t, int64_t phases) {
  for (int64_t r = 0; r < t->shape.ranks; r++)
    rank_launch(t, r, phases);
}

void team_collect(const team *t, const void *args) {
  for (int64_t r = 0; r < t->shape.ranks; r++)
    call_collect(t->calls[r], (const char *)args + (size_t)r * t->calls[r]->op->args_size);
}

bool team_run(team *t, const operation *op, const void *args, layout arrangement) {
  if (!team_prepare(t, op, args, arrangement))
    return false;
  team_launch(t, FM_PHASE_SEND);
  team_launch(t, FM_PHASE_RECEIVE);
  team_collect(t, args);
  return true;
}

void expect_healthy(const team *t) {
  for (int64_t r = 0; r < t->shape.ranks; r++) {
    int32_t culprit = 0;
    EXPECT_OK(fm_group_status(t->groups[r], &t->context, &culprit));
    EXPECT(culprit == -1);
  }
}

void expect_failure(const team *t, int64_t rank, fm_status status, int32_t culprit) {
  int32_t blamed = -1;
  const fm_status got = fm_group_status(t->groups[rank], &t->context, &blamed);
  char name[32];
  snprintf(name, sizeof name, "rank %d ", culprit);
  if (got != status || blamed != culprit || (culprit >= 0 && !strstr(fm_last_error(), name)))
    fail("rank %" PRId64 ": expected %s of rank %d, got %s of rank %d: %s", rank,
         fm_status_name(status), culprit, fm_status_name(got), blamed, fm_last_error());
}
