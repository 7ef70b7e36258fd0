#define _POSIX_C_SOURCE 200809L
#include "exchange/group.h"

#include "core/device.h"
#include "core/numbers.h"
#include "moe/permute.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

/* Changes whenever mail.h's layout does, so that two releases refuse each other. */
enum { ADDRESS_FORMAT = 2 };

#define MAX_GROUP_BYTES 0x1p46

_Static_assert(sizeof(fm_address) <= sizeof(fm_group_address), "an address must fit");

static const char *const agreed_names[FM_GROUP_AGREED] = {
    "ranks",         "experts",     "max_tokens",         "max_choices",
    "max_row_bytes", "synchronize", "context.device_type"};

static fm_status read_args(const fm_group_args *given, fm_group_args *args) {
  FM_TRY(
      fm_read_struct("args", given, args, sizeof *args, FM_SIZE_THROUGH(fm_group_args, messenger)));
  FM_TRY(fm_check_count("ranks", args->ranks, 1, FM_MAX_RANKS));
  if (args->rank < 0 || args->rank >= args->ranks)
    return fm_fail(FM_INVALID_ARGUMENT, "rank: expected 0 to %" PRId64 ", got %" PRId64,
                   args->ranks - 1, args->rank);
  FM_TRY(fm_check_count("experts", args->experts, 0, args->ranks * FM_PERMUTE_MAX_GROUPS));
  if (args->experts % args->ranks)
    return fm_fail(FM_INVALID_ARGUMENT,
                   "experts: expected a multiple of the %" PRId64 " ranks, got %" PRId64,
                   args->ranks, args->experts);
  FM_TRY(fm_check_count("max_choices", args->max_choices, 0, FM_MAX_CHOICES));
  args->max_choices = fm_max(args->max_choices, 1);
  FM_TRY(fm_check_count("max_tokens", args->max_tokens, 1,
                        FM_MAX_ROWS / args->ranks / args->max_choices));
  FM_TRY(fm_check_count("max_row_bytes", args->max_row_bytes, 1, FM_MAX_ROWS));
  if (!(args->timeout >= 0 && args->timeout <= 1e6))
    return fm_fail(FM_INVALID_ARGUMENT, "timeout: expected 0 to 1e6 seconds, got %g",
                   args->timeout);
  if (!args->messenger.post != !args->messenger.poll)
    return fm_fail(FM_INVALID_ARGUMENT, "messenger: expected both post and poll, got one");
  args->timeout = args->timeout == 0 ? 60 : args->timeout;
  args->synchronize = args->synchronize != 0;
  return FM_OK;
}

static fm_status lay_out(const fm_group_args *given, fm_group *group) {
  FM_TRY(read_args(given, &group->args));
  const fm_group_args *args = &group->args;
  const int64_t ranks = args->ranks;
  const int64_t local_experts = fm_max(args->experts / ranks, 1);
  const int64_t choices = args->max_tokens * args->max_choices;
  const int64_t pitch = fm_round_up(args->max_row_bytes + FM_SCALES_ALIGNMENT - 1, FM_MAIL_LINE);
  const int64_t table_bytes = fm_round_up(4 * fm_max(3 * choices, local_experts), FM_MAIL_LINE);
  const int64_t tables_at = (1 + 2 * ranks) * (int64_t)sizeof(fm_notice);
  group->mail = (fm_mail){.tables_at = tables_at,
                          .table_bytes = table_bytes,
                          .rows_at = tables_at + 2 * ranks * table_bytes,
                          .half_bytes = fm_max(ranks * args->max_tokens, choices) * pitch,
                          .timeout_ns = (int64_t)(args->timeout * 1e9),
                          .rank = (int32_t)args->rank,
                          .ranks = (int32_t)ranks,
                          .local_experts = (int32_t)local_experts};
  group->block_bytes = (size_t)(group->mail.rows_at + 2 * group->mail.half_bytes);
  group->message_bytes =
      sizeof(fm_notice) +
      (size_t)(table_bytes + fm_round_up(4 * choices, FM_MAIL_LINE) +
               args->max_tokens * fm_min(args->max_choices, local_experts) * pitch);
  if ((double)group->block_bytes > MAX_GROUP_BYTES)
    return fm_fail(FM_UNSUPPORTED,
                   "max_tokens, max_row_bytes: expected at most 2^46 bytes in all, got %zu",
                   group->block_bytes);
  return FM_OK;
}

fm_status fm_group_bytes(const fm_group_args *args, size_t *bytes) {
  if (!bytes)
    return fm_fail(FM_INVALID_ARGUMENT, "fm_group_bytes: bytes: expected a pointer, got NULL");
  fm_group group;
  FM_TRY(fm_blame(lay_out(args, &group), "fm_group_bytes"));
  *bytes = group.block_bytes;
  return FM_OK;
}

/* Processes find each other's memory by their ids, so a container with ids of its own counts as a
 * machine. */
static uint64_t identify_machine(uint64_t hash) {
  char boot[64] = "";
  FILE *file = fopen("/proc/sys/kernel/random/boot_id", "r");
  if (!file || !fgets(boot, sizeof boot, file))
    gethostname(boot, sizeof boot);
  if (file)
    (void)fclose(file);
  for (size_t i = 0; i < sizeof boot; i++)
    hash = fm_hash(hash, boot[i]);
  struct stat ids;
  return stat("/proc/self/ns/pid", &ids) == 0 ? fm_hash(hash, (int64_t)ids.st_ino) : hash;
}

static void describe(fm_group *group) {
  const fm_group_args *args = &group->args;
  const fm_context *context = &group->exec.context;
  const uint64_t machine = fm_hash(0, args->machine);
  group->address = (fm_address){
      .format = ADDRESS_FORMAT,
      .rank = group->mail.rank,
      .agreed = {args->ranks, args->experts, args->max_tokens, args->max_choices,
                 args->max_row_bytes, args->synchronize, context->device_type},
      .machine = args->memory ? machine : identify_machine(machine),
      .process = (uint64_t)getpid(),
      .device_type = context->device_type,
      .device_index = context->device_index,
      .own_memory = !args->memory,
      .reaches_out = context->device_type == FM_DEVICE_CPU ? args->messenger.post != NULL
                                                           : args->nccl != NULL};
}

static fm_status adopt_memory(fm_group *group) {
  void *const *memory = group->args.memory;
  group->args.memory = NULL;
  for (int32_t r = 0; memory && r < group->mail.ranks; r++) {
    if ((uintptr_t)memory[r] % FM_MAIL_LINE || (r == group->mail.rank && !memory[r]))
      return fm_fail(FM_INVALID_ARGUMENT, "memory[%d]: expected memory aligned to %d bytes, got %p",
                     r, FM_MAIL_LINE, memory[r]);
    group->peers[r].out = memory[r];
  }
  group->mail.block = group->peers[group->mail.rank].out;
  if (!memory)
    return FM_OK;
  const fm_span block = {.name = "memory", .begin = (uintptr_t)group->mail.block};
  return fm_gpu_check_locations(&group->exec, &block, 1);
}

/* What a transport's function takes, in the form that fm_gpu_run_on_device passes on. */
typedef struct errand {
  fm_group *group;
  const fm_address *addresses;
} errand;

static fm_status open_errand(const void *given, const fm_exec *exec) {
  (void)exec;
  const errand *e = given;
  return e->group->transport->open(e->group);
}

static fm_status connect_errand(const void *given, const fm_exec *exec) {
  (void)exec;
  const errand *e = given;
  return e->group->transport->connect(e->group, e->addresses);
}

static fm_status finish_errand(const void *given, const fm_exec *exec) {
  const errand *e = given;
  return e->group->transport->finish ? e->group->transport->finish(e->group, exec) : FM_OK;
}

static fm_status on_device(fm_status (*run)(const void *, const fm_exec *), errand e,
                           const fm_exec *exec) {
  return exec->context.device_type == FM_DEVICE_CPU ? run(&e, exec)
                                                    : fm_gpu_run_on_device(run, &e, exec);
}

static fm_status out_of_memory(void) {
  return fm_fail(FM_UNSUPPORTED, "expected a little host memory, but there is none left");
}

static fm_status create(const fm_group_args *args, const fm_context *context, fm_group *group) {
  if (!group)
    return out_of_memory();
  FM_TRY(lay_out(args, group));
  FM_TRY(fm_exec_from(context, &group->exec));
  const bool on_cpu = group->exec.context.device_type == FM_DEVICE_CPU;
  const fm_messenger *messenger = &group->args.messenger;
  if (on_cpu ? group->args.nccl != NULL : messenger->post || messenger->close)
    return fm_fail(FM_INVALID_ARGUMENT, "%s: expected none, as the rank is on %s",
                   on_cpu ? "nccl" : "messenger", on_cpu ? "the CPU" : "a GPU");
  group->peers = calloc((size_t)group->mail.ranks, sizeof *group->peers);
  if (!group->peers)
    return out_of_memory();
  describe(group);
  FM_TRY(adopt_memory(group));
  static const fm_transport *const transports[] = {&fm_host_transport,
                                                   FM_IF_GPU(fm_gpu_transport) NULL};
  group->transport = transports[!on_cpu];
  if (!group->transport)
    return fm_fail(FM_UNSUPPORTED, "context.device_type: expected the CPU, got a GPU");
  return on_device(open_errand, (errand){.group = group}, &group->exec);
}

fm_status fm_group_create(const fm_group_args *args, const fm_context *context, fm_group **group,
                          fm_group_address *address) {
  if (group)
    *group = NULL;
  if (address)
    *address = (fm_group_address){{0}};
  if (!group || !address)
    return fm_fail(FM_INVALID_ARGUMENT, "fm_group_create: %s: expected a pointer, got NULL",
                   group ? "address" : "group");
  fm_group *made = calloc(1, sizeof *made);
  const fm_status status = create(args, context, made);
  if (status == FM_OK) {
    memcpy(address, &made->address, sizeof made->address);
    *group = made;
  } else if (made) {
    made->args.messenger.close = NULL;
    fm_group_destroy(made);
  }
  return fm_blame(status, "fm_group_create");
}

static fm_status check_address(const fm_address *ours, const fm_address *theirs, int32_t r) {
  if (theirs->format != ADDRESS_FORMAT)
    return fm_fail(FM_INVALID_ARGUMENT, "addresses: expected one from rank %d, which %s", r,
                   theirs->format ? "runs another release" : "could not be created");
  for (int i = 0; i < FM_GROUP_AGREED; i++)
    if (theirs->agreed[i] != ours->agreed[i])
      return fm_fail(FM_INVALID_ARGUMENT,
                     "%s: expected %" PRId64 " on every rank, got %" PRId64 " on rank %d",
                     agreed_names[i], ours->agreed[i], theirs->agreed[i], r);
  if (theirs->own_memory != ours->own_memory)
    return fm_fail(FM_INVALID_ARGUMENT,
                   "memory: expected it from all ranks or none, but rank %d %s", r,
                   theirs->own_memory ? "gave none" : "gave it");
  if (theirs->rank != r)
    return fm_fail(FM_INVALID_ARGUMENT, "addresses: expected rank %d's in its place, got rank %d's",
                   r, theirs->rank);
  if (r == ours->rank && memcmp(theirs->handle, ours->handle, sizeof ours->handle) != 0)
    return fm_fail(FM_INVALID_ARGUMENT, "addresses: expected rank %d's to be this group's", r);
  return FM_OK;
}

static bool is_apart(const fm_group *group, const fm_address *addresses, int32_t r) {
  return addresses[r].machine != group->address.machine ||
         (!group->address.own_memory && !group->peers[r].out);
}

/* Every rank sees the same addresses, and so all refuse or none does. */
static fm_status check_addresses(const fm_group *group, const fm_address *addresses) {
  int32_t far = -1;
  for (int32_t r = 0; r < group->mail.ranks; r++) {
    FM_TRY(check_address(&group->address, &addresses[r], r));
    far = is_apart(group, addresses, r) ? r : far;
  }
  for (int32_t r = 0; far >= 0 && r < group->mail.ranks; r++)
    if (!addresses[r].reaches_out)
      return fm_fail(FM_INVALID_ARGUMENT,
                     "%s: expected one, as rank %d is on another machine, but rank %d has none",
                     group->address.device_type == FM_DEVICE_CPU ? "messenger" : "nccl", far, r);
  return FM_OK;
}

static fm_status connect_to(fm_group *group, const fm_group_address *given, fm_address *addresses) {
  if (!addresses)
    return out_of_memory();
  for (int32_t r = 0; r < group->mail.ranks; r++)
    memcpy(&addresses[r], &given[r], sizeof *addresses);
  FM_TRY(check_addresses(group, addresses));
  for (int32_t r = 0; r < group->mail.ranks; r++)
    if (is_apart(group, addresses, r)) {
      group->peers[r] = (fm_peer){.staged = true};
      group->staged = true;
    }
  group->spent = true;
  FM_TRY(on_device(connect_errand, (errand){group, addresses}, &group->exec));
  group->connected = true;
  return FM_OK;
}

fm_status fm_group_connect(fm_group *group, const fm_group_address *addresses) {
  if (!group || !addresses)
    return fm_fail(FM_INVALID_ARGUMENT, "fm_group_connect: %s: expected a pointer, got NULL",
                   group ? "addresses" : "group");
  if (group->spent)
    return fm_fail(FM_INVALID_ARGUMENT,
                   "fm_group_connect: group: expected a new one, got one that %s",
                   group->connected ? "is connected" : "failed to connect");
  fm_address *copies = calloc((size_t)group->mail.ranks, sizeof *copies);
  const fm_status status = connect_to(group, addresses, copies);
  free(copies);
  return fm_blame(status, "fm_group_connect");
}

fm_status fm_group_check_device(const fm_group *group, const fm_exec *exec) {
  const fm_context *ours = &group->exec.context;
  const fm_context *theirs = &exec->context;
  if (ours->device_type == theirs->device_type && ours->device_index == theirs->device_index)
    return FM_OK;
  return fm_fail(FM_INVALID_ARGUMENT, "context: expected the group's device, %s %d, got %s %d",
                 ours->device_type == FM_DEVICE_CPU ? "CPU" : "GPU", ours->device_index,
                 theirs->device_type == FM_DEVICE_CPU ? "CPU" : "GPU", theirs->device_index);
}

fm_status fm_group_report(const fm_group *group, int32_t *culprit) {
  const fm_failure failure = *group->failure;
  if (!failure)
    return FM_OK;
  const int32_t rank = (int32_t)(failure & 0xffff);
  if (failure >> 16 == FM_FAILED_CHECKSUM)
    return fm_fail(FM_MISMATCH, "the ranks combined with the results of different dispatches");
  if (rank == FM_UNKNOWN_RANK)
    return fm_fail(FM_TIMEOUT, "NCCL lost a rank on another machine, and cannot tell which");
  if (culprit)
    *culprit = rank;
  switch (failure >> 16) {
  case FM_FAILED_SILENT:
    return fm_fail(FM_TIMEOUT, "rank %d did not answer in time, or cannot be reached", rank);
  case FM_FAILED_INTERRUPTED:
    return fm_fail(FM_TIMEOUT, "rank %d was interrupted in a round", rank);
  case FM_FAILED_SENDING:
    return fm_fail(FM_OVERFLOW, "rank %d was to send more rows than the capacity, or than x has",
                   rank);
  case FM_FAILED_RECEIVING:
    return fm_fail(FM_OVERFLOW, "rank %d received a row that its output has no room for", rank);
  default:
    return fm_fail(FM_MISMATCH,
                   "rank %d disagrees on the call, its capacity, k, row format or options", rank);
  }
}

static fm_status status_of(fm_group *group, const fm_context *context, int32_t *rank) {
  if (!group)
    return fm_fail(FM_INVALID_ARGUMENT, "group: expected a pointer, got NULL");
  if (context) {
    fm_exec exec;
    FM_TRY(fm_exec_from(context, &exec));
    FM_TRY(fm_group_check_device(group, &exec));
    FM_TRY(on_device(finish_errand, (errand){.group = group}, &exec));
  }
  return fm_group_report(group, rank);
}

fm_status fm_group_status(fm_group *group, const fm_context *context, int32_t *rank) {
  if (rank)
    *rank = -1;
  return fm_blame(status_of(group, context, rank), "fm_group_status");
}

void fm_group_destroy(fm_group *group) {
  if (!group)
    return;
  if (group->transport)
    group->transport->close(group);
  free(group->peers);
  free(group);
}
