#include "ranks.h"

#include <stdio.h>
#include <unistd.h>

#define PATIENT 30.0
#define IMPATIENT 1.0

typedef struct transport {
  const char *name;
  int ranks_per_machine;
  bool synchronize;
} transport;

static const transport ipc = {"CUDA IPC", RANKS, false}, nccl = {"NCCL", 1, false},
                       counted = {"NCCL with counts first", 1, true},
                       mixed = {"CUDA IPC and NCCL", 2, false};

static fm_context context = {.struct_size = sizeof context};
static trip *wide, *narrow;
static bool nccl_has_lost_a_process; /* and so may not know which */

static void begin(const char *what, const transport *over) {
  static char name[100];
  (void)snprintf(name, sizeof name, "%s, over %s", what, over->name);
  scenario = name;
  if (own_rank == 0)
    puts(name);
}

static fm_group *create_group(const transport *over, void *communicator, double timeout,
                              fm_group_address *all) {
  const fm_group_args args = {sizeof args,
                              own_rank,
                              RANKS,
                              .experts = (int64_t)RANKS * LOCAL_EXPERTS,
                              .max_tokens = MOST_TOKENS,
                              .max_choices = CHOICES,
                              .max_row_bytes = WIDTH * sizeof(float),
                              .synchronize = over->synchronize,
                              .timeout = timeout,
                              .machine = own_rank / over->ranks_per_machine,
                              .nccl = communicator};
  fm_group *group = NULL;
  fm_group_address own;
  REQUIRE(fm_group_create(&args, &context, &group, &own) == FM_OK);
  gather(&own, all, sizeof own);
  return group;
}

static fm_group *connect_group(const transport *over, void *communicator, double timeout) {
  fm_group_address all[RANKS];
  fm_group *group = create_group(over, communicator, timeout, all);
  REQUIRE(fm_group_connect(group, all) == FM_OK);
  meet();
  return group;
}

static void stamp_both(void) {
  static int stamp;
  trip_stamp(wide, ++stamp);
  trip_stamp(narrow, ++stamp);
}

static void enqueue_both(fm_group *group, bool in_phases) {
  trip_enqueue(wide, group, &context, in_phases);
  trip_enqueue(narrow, group, &context, !in_phases);
}

static void check_both(fm_group *group) {
  REQUIRE(fm_group_status(group, &context, NULL) == FM_OK);
  trip_check(wide);
  trip_check(narrow);
}

/* Each rank in turn comes late, so that its peers send before it has begun. */
static void run_rounds(fm_group *group) {
  for (int late = 0; late < RANKS; late++) {
    stamp_both();
    if (own_rank == late)
      usleep(20000);
    enqueue_both(group, late % 2);
    check_both(group);
  }
}

/* An odd number of rounds between replays moves the graph to the other halves of the buffers. */
static void replay_rounds(fm_group *group) {
  cudaGraph_t graph = NULL;
  cudaGraphExec_t executable = NULL;
  REQUIRE(cudaStreamBeginCapture(context.stream, cudaStreamCaptureModeGlobal) == cudaSuccess);
  enqueue_both(group, true);
  REQUIRE(cudaStreamEndCapture(context.stream, &graph) == cudaSuccess);
  REQUIRE(cudaGraphInstantiate(&executable, graph, 0) == cudaSuccess);
  for (int i = 0; i < 3; i++) {
    stamp_both();
    REQUIRE(cudaGraphLaunch(executable, context.stream) == cudaSuccess);
    check_both(group);
    trip_enqueue(narrow, group, &context, false);
    check_both(group);
  }
  REQUIRE(cudaGraphExecDestroy(executable) == cudaSuccess);
  REQUIRE(cudaGraphDestroy(graph) == cudaSuccess);
}

static void expect_failure(fm_group *group, int tokens, fm_status expected, int at_fault) {
  trip_stamp(narrow, 0);
  trip_enqueue_doomed(narrow, tokens, group, &context);
  int32_t rank = -1;
  REQUIRE(fm_group_status(group, &context, &rank) == expected);
  REQUIRE(rank == at_fault || (rank == -1 && nccl_has_lost_a_process));
  fm_group_destroy(group);
  REQUIRE(cudaStreamSynchronize(context.stream) == cudaSuccess);
  trip_check_blank(narrow, tokens);
}

static void exchange_and_overflow(const transport *over, void *communicator) {
  begin("rounds", over);
  fm_group *group = connect_group(over, communicator, PATIENT);
  run_rounds(group);
  if (!over->synchronize) {
    begin("graph replay", over);
    replay_rounds(group);
  }
  begin("too many tokens on one rank", over);
  expect_failure(group, own_rank == 1 ? 2 : 1, FM_OVERFLOW, 1);
  meet();
}

static void miss_a_rank(const transport *over, void *communicator) {
  begin("a rank that never calls", over);
  fm_group *group = connect_group(over, communicator, IMPATIENT);
  if (own_rank != 1)
    expect_failure(group, 1, FM_TIMEOUT, 1);
  meet();
  if (own_rank == 1)
    fm_group_destroy(group);
}

static void miss_a_connection(void *communicator) {
  begin("a rank that never connects", &nccl);
  fm_group_address all[RANKS];
  fm_group *group = create_group(&nccl, communicator, IMPATIENT, all);
  REQUIRE(own_rank == 1 || fm_group_connect(group, all) == FM_TIMEOUT);
  meet();
  fm_group_destroy(group);
}

static void kill_a_rank(void *communicator) {
  const transport *const over[] = {&ipc, &nccl};
  const int count = communicator ? 2 : 1;
  fm_group *groups[2];
  for (int i = 0; i < count; i++) {
    groups[i] = connect_group(over[i], communicator, IMPATIENT);
    stamp_both();
    enqueue_both(groups[i], false);
    check_both(groups[i]);
  }
  meet();
  if (own_rank == RANKS - 1)
    be_killed();
  for (int i = 0; i < count; i++) {
    begin("a rank that is killed", over[i]);
    nccl_has_lost_a_process = over[i] == &nccl;
    expect_failure(groups[i], 1, FM_TIMEOUT, RANKS - 1);
  }
}

void run_scenarios(void) {
  context.device_type = fm_gpu_type();
  REQUIRE(cudaStreamCreateWithFlags((cudaStream_t *)&context.stream, cudaStreamNonBlocking) ==
          cudaSuccess);
  wide = trip_new(MOST_TOKENS, true);
  narrow = trip_new(1, false);
  exchange_and_overflow(&ipc, NULL);
  miss_a_rank(&ipc, NULL);
  void *communicator = nccl_communicator();
  if (communicator) {
    exchange_and_overflow(&nccl, communicator);
    exchange_and_overflow(&counted, communicator);
    exchange_and_overflow(&mixed, communicator);
    miss_a_rank(&nccl, communicator);
    miss_a_connection(nccl_communicator());
  } else if (own_rank == 0) {
    puts("skipping NCCL: found no libnccl.so.2");
  }
  kill_a_rank(nccl_communicator());
  REQUIRE(cudaDeviceSynchronize() == cudaSuccess);
}
