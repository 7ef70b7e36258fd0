/* The product of an a that arrives while it runs. */
#include "fixture.h"

#include "core/examples.h"
#include "harness/gpu.h"

#include <pthread.h>
#include <string.h>
#include <unistd.h>

static fm_gemm_args with_chunks(gemm_case c, int64_t chunk_rows, int64_t first_chunk) {
  fm_gemm_args args = gemm_inputs(c);
  const int64_t rows = c.by == BY_COUNTS ? c.groups * c.m : c.m;
  args.chunk_signals = TENSOR(FM_I32, (rows + chunk_rows - 1) / chunk_rows);
  args.late_chunk = TENSOR(FM_I32, 1);
  args.chunk_rows = chunk_rows;
  args.first_chunk = first_chunk;
  return args;
}

static const buffer *memory_of(const call *prepared, const char *name) {
  const placement *placed = prepared->tensors;
  while (strcmp(placed->of->name, name) != 0)
    placed++;
  return &placed->memory;
}

static void deliver(const call *prepared, const fm_gemm_args *args, int64_t chunk) {
  const int64_t rows = element_count(&args->out) / args->out.shape[args->out.ndim - 1];
  const size_t first = (size_t)(chunk * args->chunk_rows);
  const size_t count = (size_t)min(args->chunk_rows, rows - (int64_t)first);
  const fm_tensor *const parts[] = {&args->a.values, &args->a.scales};
  for (int i = 0; i < COUNT(parts); i++) {
    const size_t each = byte_count(parts[i]) / (size_t)rows;
    buffer_write(memory_of(prepared, i ? "a.scales" : "a.values"), first * each,
                 (char *)parts[i]->data + first * each, count * each);
  }
  __atomic_thread_fence(__ATOMIC_RELEASE);
  buffer_write(memory_of(prepared, "chunk_signals"), (size_t)chunk * 4, &(int32_t){-7}, 4);
}

/* Whether the row halfway through the chunk gets a result, within ten seconds. */
static bool gets_a_result(const call *prepared, const fm_gemm_args *args, int64_t chunk) {
  const int64_t row = chunk * args->chunk_rows + args->chunk_rows / 2;
  const size_t offset = (size_t)(row * args->out.shape[1]) * fm_dtype_size(args->out.dtype);
  uint16_t result = OUTPUT_POISON * 0x101;
  for (int i = 0; i < 10000 && result == OUTPUT_POISON * 0x101; i++) {
    usleep(1000);
    buffer_read(memory_of(prepared, "out"), offset, &result, sizeof result);
  }
  return result != OUTPUT_POISON * 0x101;
}

static void *launch(void *prepared) { return call_launch(prepared) == FM_OK ? prepared : NULL; }

/* a is full of NaN until its chunks come, one by one. */
static void check_arrival(gemm_case c, int64_t chunk_rows, int64_t first_chunk, bool starts_early) {
  describe_case("%" PRId64 " rows in chunks of %" PRId64 ", grouping %d", c.m, chunk_rows, c.by);
  const fm_gemm_args args = with_chunks(c, chunk_rows, first_chunk);
  const int64_t chunks = element_count(&args.chunk_signals);
  fm_gemm_args plain = args;
  plain.chunk_signals = plain.late_chunk = (fm_tensor){0};
  plain.chunk_rows = plain.first_chunk = 0;
  const call_options options = {.threads = starts_early ? 1 : 2};
  FOR_EACH_BACKEND(element_count(&args.out) * c.k) {
    const fm_tensor expected = run_gemm(&plain, (gemm_options){.call = options});
    call *prepared = call_prepare(&gemm_chunked_op, &args, options);
    buffer_fill(memory_of(prepared, "a.values"), 0xff);
    buffer_fill(memory_of(prepared, "a.scales"), 0xff);
    if (backend_is_gpu())
      gpu_wait();
    pthread_t thread;
    if (pthread_create(&thread, NULL, launch, prepared) != 0)
      fail_fatally("could not start a thread");
    for (int64_t i = 0; i < chunks; i++) {
      usleep(1000);
      deliver(prepared, &args, (first_chunk + i) % chunks);
      if (i == 0 && starts_early)
        EXPECT(gets_a_result(prepared, &args, first_chunk));
    }
    void *launched = NULL;
    EXPECT(pthread_join(thread, &launched) == 0 && launched);
    if (backend_is_gpu())
      gpu_wait();
    int32_t late = -1;
    buffer_read(memory_of(prepared, "late_chunk"), 0, &late, sizeof late);
    EXPECT(late == 0);
    buffer_read(memory_of(prepared, "out"), 0, args.out.data, byte_count(&args.out));
    expect_same_bits("out", &args.out, &expected);
  }
}

TEST(gemm_starts_on_the_first_chunk_alone, 0) {
  check_arrival((gemm_case){FP8_ACTIVATIONS, FP8_WEIGHTS, 3500, 8, 32, .out = FM_F32}, 1280, 1,
                true);
}

TEST(gemm_waits_for_each_chunk, 0) {
  check_arrival((gemm_case){FP8_ACTIVATIONS, FP8_WEIGHTS, 700, 8, 160, .out = FM_BF16}, 100, 6,
                false);
  check_arrival((gemm_case){FP8_ACTIVATIONS, MXFP4, 5, 8, 2048, .out = FM_BF16}, 2, 1, false);
  check_arrival((gemm_case){FP8_ACTIVATIONS, FP8_WEIGHTS, 90, 48, 4096, .out = FM_BF16}, 20, 2,
                false);
  for (grouping by = BY_IDS; by <= BY_COUNTS; by++)
    check_arrival((gemm_case){FP8_ACTIVATIONS, FP8_WEIGHTS, 150, 8, 128, .by = by, .groups = 3,
                              .sizes = {40, 0, 90}},
                  70, 0, false);
}

TEST(gemm_waits_for_chunks_with_many_tiles_a_block, GPU_ONLY) {
  check_arrival((gemm_case){FP8_ACTIVATIONS, FP8_WEIGHTS, 2900, 4096, 384, .out = FM_BF16}, 512, 4,
                false);
}

TEST(gemm_names_a_chunk_that_never_comes, 0) {
  fm_gemm_args args =
      with_chunks((gemm_case){FP8_ACTIVATIONS, FP8_WEIGHTS, 600, 8, 32, .out = FM_BF16}, 128, 1);
  args.timeout = 0.02;
  fill(&args.chunk_signals, 1);
  set(&args.chunk_signals, 3, 0);
  FOR_EACH_BACKEND(0) {
    const call *prepared = call_prepare(&gemm_chunked_op, &args, (call_options){.threads = 2});
    EXPECT_OK(call_launch(prepared));
    if (backend_is_gpu())
      gpu_wait();
    int32_t late = 0;
    buffer_read(memory_of(prepared, "late_chunk"), 0, &late, sizeof late);
    EXPECT(late == 1 + 3);
    buffer_read(memory_of(prepared, "out"), 0, args.out.data, byte_count(&args.out));
    EXPECT(isnan(get(&args.out, 0)) && isnan(get(&args.out, element_count(&args.out) - 1)));
  }
}

#define INVALID(member, value, culprit) \
  EXPECT_REFUSAL_WITH(fm_gemm_args, member, value, FM_INVALID_ARGUMENT, culprit)

TEST(gemm_refuses_chunks_that_do_not_fit, 0) {
  gemm_case c = {FP8_ACTIVATIONS, FP8_WEIGHTS, 10, 8, 32, .out = FM_BF16};
  const fm_gemm_args args = with_chunks(c, 4, 2);
  c.by = BY_ENDS;
  c.groups = 2;
  const fm_gemm_args grouped = with_chunks(c, 4, 0);
  FOR_EACH_BACKEND(0) {
    const call *prepared = call_prepare(&gemm_chunked_op, &args, (call_options){0});
    INVALID(chunk_rows, 0, "chunk_rows");
    INVALID(chunk_rows, 3, "chunk_signals");
    INVALID(first_chunk, 3, "first_chunk");
    INVALID(first_chunk, -1, "first_chunk");
    INVALID(timeout, NAN, "timeout");
    INVALID(late_chunk, (fm_tensor){0}, "late_chunk");
    INVALID(chunk_signals, (fm_tensor){0}, "chunk_signals");
    prepared = call_prepare(&gemm_chunked_op, &grouped, (call_options){0});
    INVALID(first_chunk, 1, "first_chunk");
  }
}
