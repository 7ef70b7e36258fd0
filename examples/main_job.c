/* One layer's sparse attention at DeepSeek-V3.2's sizes: quantize the indexer's queries and keys,
 * choose each query's best keys, and attend to those alone. Runs on the GPU if there is one. */
#include "check.h"
#include "machine.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { CONTEXT = 32768, INDEX_HEADS = 64, INDEX_DIM = 128, TOPK = 2048 };
enum { HEADS = 128, DIM = 576, VALUE_DIM = 512 };

/* Every operation is called this way: size the workspace, then run. The first run warms up. */
#define RUN(operation, args, label)                                                      \
  do {                                                                                   \
    const char *kernel = NULL;                                                           \
    require(operation##_kernel(args, &context, &kernel));                                \
    require(operation##_workspace(args, &context, &context.workspace_bytes));            \
    context.workspace = device_alloc(context.workspace_bytes);                           \
    require(operation(args, &context));                                                  \
    const double start = milliseconds_when_idle();                                       \
    require(operation(args, &context));                                                  \
    printf("  %-12s %-32s %9.3f ms\n", label, kernel, milliseconds_when_idle() - start); \
  } while (0)

static fm_quantize_args quantization_of(fm_tensor x) {
  return (fm_quantize_args){.struct_size = sizeof(fm_quantize_args),
                            .x = x,
                            .out = device_tensor(FM_E4M3, x.ndim, x.shape),
                            .scales = device_tensor(FM_F32, x.ndim - 1, x.shape)};
}

int main(void) {
  fm_context context = {.struct_size = sizeof context, .device_type = choose_device()};
  const int64_t queries = context.device_type != FM_DEVICE_CPU ? 4096 : 32;
  printf("%d queries at the end of %d tokens attend to %d keys each, on the %s\n", (int)queries,
         CONTEXT, TOPK, context.device_type != FM_DEVICE_CPU ? "GPU" : "CPU");

  const fm_quantize_args q =
      quantization_of(randomized(TENSOR(FM_BF16, queries, INDEX_HEADS, INDEX_DIM)));
  const fm_quantize_args k = quantization_of(randomized(TENSOR(FM_BF16, CONTEXT, INDEX_DIM)));
  RUN(fm_quantize, &q, "quantize q");
  RUN(fm_quantize, &k, "quantize k");

  const fm_indexer_topk_args indexer = {
      .struct_size = sizeof indexer,
      .q = q.out,
      .q_scale = q.scales,
      .k = k.out,
      .k_scale = k.scales,
      .weights = randomized(TENSOR(FM_BF16, queries, INDEX_HEADS)),
      .ends = counting_from(CONTEXT - queries + 1, TENSOR(FM_I32, queries)), /* causal */
      .indices = TENSOR(FM_I32, queries, TOPK),
  };
  RUN(fm_indexer_topk, &indexer, "select");

  const fm_sparse_attention_args attention = {
      .struct_size = sizeof attention,
      .q = randomized(TENSOR(FM_BF16, queries, HEADS, DIM)),
      .kv = randomized(TENSOR(FM_BF16, CONTEXT, DIM)),
      .indices = indexer.indices,
      .out = TENSOR(FM_BF16, queries, HEADS, VALUE_DIM),
      .scale = 1 / sqrt(192), /* the model's head width, before its projections are absorbed */
  };
  RUN(fm_sparse_attention, &attention, "attend");

  puts("Sample rows against the reference back end");
  bool right = check_quantization("quantize q", &q);
  right &= check_quantization("quantize k", &k);
  right &= check_selection("select", &indexer);
  right &= check_attention("attend", &attention);
  free_everything();
  return right ? EXIT_SUCCESS : EXIT_FAILURE;
}
