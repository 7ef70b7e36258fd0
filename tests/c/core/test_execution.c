/* How and where a call runs must not change its result. */
#include "examples.h"

#include "harness/gpu.h"

#include <pthread.h>
#include <string.h>

static void check_thread_counts(const operation *op, const void *args) {
  const int32_t counts[] = {1, 2, 3, 16, 67};
  for (int i = 0; i < COUNT(counts); i++) {
    const call *prepared = prepare_example(op, args, (call_options){.threads = counts[i]});
    describe_variant("%d threads", counts[i]);
    EXPECT_OK(call_launch(prepared));
    expect_plain_result(prepared, args, "against the default thread count");
  }
}

TEST(calls_give_the_same_bits_on_any_number_of_threads, CPU_ONLY) {
  check_every_example(check_thread_counts);
}

typedef struct caller {
  pthread_t thread;
  const void *args;
  const call *prepared;
  fm_status status;
} caller;

static void *launch_repeatedly(void *any) {
  caller *self = any;
  for (int i = 0; i < 5 && self->status == FM_OK; i++)
    self->status = call_launch(self->prepared);
  return NULL;
}

static void check_concurrent_calls(const operation *op, const void *args) {
  caller callers[4] = {0};
  for (int i = 0; i < COUNT(callers); i++) {
    callers[i].args = i ? op->example() : args;
    callers[i].prepared = prepare_example(op, callers[i].args, (call_options){0});
  }
  for (int i = 0; i < COUNT(callers); i++)
    if (pthread_create(&callers[i].thread, NULL, launch_repeatedly, &callers[i]))
      fail_fatally("could not start a thread");
  for (int i = 0; i < COUNT(callers); i++)
    pthread_join(callers[i].thread, NULL);
  for (int i = 0; i < COUNT(callers); i++) {
    EXPECT(callers[i].status == FM_OK);
    expect_plain_result(callers[i].prepared, callers[i].args, "among concurrent calls");
  }
}

TEST(calls_may_run_concurrently, 0) { check_every_example(check_concurrent_calls); }

/* A thread that OpenMP gives a team of one must still do all the work. */
static void check_nested_call(const operation *op, const void *args) {
  const call *prepared = prepare_example(op, args, (call_options){.threads = 4});
#pragma omp parallel num_threads(2)
#pragma omp single
  EXPECT_OK(call_launch(prepared));
  expect_plain_result(prepared, args, "inside a parallel region");
}

TEST(calls_may_run_inside_a_parallel_region, CPU_ONLY) { check_every_example(check_nested_call); }

static void check_distant_rows(const operation *op, const void *args) {
  FOR_EACH_FIELD(f, op) {
    const scope begun = scope_begin();
    describe_variant("%s spread over 2^32 elements", f->name);
    const call *prepared =
        prepare_example(op, args, (call_options){.layout = FAR, .only = f->name});
    EXPECT_OK(call_launch(prepared));
    expect_plain_result(prepared, args, "against dense tensors");
    scope_end(begun);
  }
}

TEST(calls_use_64_bit_offsets, 0) { check_every_example(check_distant_rows); }

/* Each new example brings new ranges, lengths and indices, and meets a used workspace. */
static void check_graph_replay(const operation *op, const void *args) {
  const call *prepared = prepare_example(op, args, (call_options){0});
  gpu_capture_begin(prepared->context.stream);
  EXPECT_OK(call_launch(prepared));
  void *graph = gpu_capture_end(prepared->context.stream);
  call_collect(prepared, NULL); /* nothing ran outside the graph */
  for (int replay = 0; replay < 3; replay++) {
    const void *contents = op->example();
    call_store(prepared, contents);
    gpu_replay(graph, prepared->context.stream);
    expect_plain_result(prepared, contents, "replayed from a graph");
  }
}

TEST(calls_replay_from_a_graph, GPU_ONLY) { check_every_example(check_graph_replay); }

static const char *kernel_on(const call *prepared, fm_backend backend) {
  fm_context context = prepared->context;
  context.backend = backend;
  const char *name = NULL;
  return prepared->op->kernel(prepared->args, &context, &name) == FM_OK ? name : NULL;
}

/* On each device, a back end with a higher number is faster. */
static void check_automatic_choice(const operation *op, const void *args) {
  for (layout arrangement = DENSE; arrangement <= UNALIGNED; arrangement++) {
    const call *prepared = call_prepare(op, args, (call_options){.layout = arrangement});
    if (!prepared)
      continue;
    const char *fastest = "";
    for (fm_backend backend = FM_BACKEND_REFERENCE; fm_backend_name(backend); backend++)
      fastest = kernel_on(prepared, backend) ? kernel_on(prepared, backend) : fastest;
    const char *chosen = kernel_on(prepared, FM_BACKEND_AUTO);
    if (!chosen || strcmp(chosen, fastest) != 0)
      fail("chose %s over %s", chosen ? chosen : "nothing", fastest);
    const char *forced = kernel_on(prepared, prepared->context.backend);
    EXPECT(forced && strstr(forced, fm_backend_name(prepared->context.backend)));
  }
}

TEST(calls_choose_the_fastest_kernel, 0) { check_every_example(check_automatic_choice); }

static void check_query_without_data(const operation *op, const void *args) {
  const call *prepared = prepare_example(op, args, (call_options){0});
  FOR_EACH_FIELD(f, op)
    tensor_in(prepared->args, f)->data = NULL;
  size_t bytes = 1;
  EXPECT_OK(op->workspace(prepared->args, &prepared->context, &bytes));
  EXPECT(bytes == prepared->context.workspace_bytes);
}

TEST(calls_are_sized_without_data, 0) { check_every_example(check_query_without_data); }
