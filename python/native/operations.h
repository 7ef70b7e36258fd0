/* The C operations, described as data so that one routine can call them all. */
#ifndef FM_PYTHON_OPERATIONS_H
#define FM_PYTHON_OPERATIONS_H

#include <fulmen.h>

enum { MAX_FIELDS = 40 };

typedef enum field_kind {
  FIELD_INPUT,
  FIELD_OUTPUT,
  FIELD_INT32,
  FIELD_INT64,
  FIELD_DOUBLE,
  FIELD_GROUP,
  FIELD_TEXT
} field_kind;

typedef struct field {
  const char *name;
  size_t offset;
  field_kind kind;
} field;

/* Fields are offsets, so the layer that the library takes by pointer lies in line here. It comes
 * first, where its fields have the offsets that they have in moe_layer. */
typedef struct fm_spread_layer_args {
  fm_moe_layer_args layer;
  fm_moe_parallel_layer_args parallel;
} fm_spread_layer_args;

typedef union any_args {
  size_t struct_size;
  fm_add_args add;
  fm_all_to_all_args all_to_all;
  fm_argsort_args argsort;
  fm_attention_mass_args attention_mass;
  fm_chained_matmul_args chained_matmul;
  fm_compress_args compress;
  fm_contract_args contract;
  fm_convert_fp8_args convert_fp8;
  fm_dequantize_args dequantize;
  fm_expand_pools_args expand_pools;
  fm_gemm_args gemm;
  fm_gemm_pack_args gemm_pack;
  fm_grouped_conv_args grouped_conv;
  fm_indexer_backward_args indexer_backward;
  fm_indexer_loss_args indexer_loss;
  fm_indexer_prepare_k_args indexer_prepare_k;
  fm_indexer_prepare_q_args indexer_prepare_q;
  fm_indexer_scores_args indexer_scores;
  fm_indexer_selected_args indexer_selected;
  fm_indexer_topk_args indexer_topk;
  fm_kv_append_args kv_append;
  fm_kv_gather_args kv_gather;
  fm_merge_attention_args merge_attention;
  fm_mhc_mix_args mhc_mix;
  fm_mhc_pre_args mhc_pre;
  fm_mhc_project_args mhc_project;
  fm_moe_combine_args moe_combine;
  fm_moe_dispatch_args moe_dispatch;
  fm_moe_layer_args moe_layer;
  fm_moe_permute_args moe_permute;
  fm_moe_route_args moe_route;
  fm_moe_unpermute_args moe_unpermute;
  fm_paged_append_args paged_append;
  fm_paged_attention_args paged_attention;
  fm_paged_indexer_scores_args paged_indexer_scores;
  fm_paged_indexer_topk_args paged_indexer_topk;
  fm_plain_matmul_args plain_matmul;
  fm_quantize_args quantize;
  fm_quantize_operand_args quantize_operand;
  fm_recent_slots_args recent_slots;
  fm_reduce_args reduce;
  fm_rms_norm_args rms_norm;
  fm_rope_args rope;
  fm_rope_and_append_args rope_and_append;
  fm_softmax_args softmax;
  fm_sparse_attention_args sparse_attention;
  fm_sparse_attention_backward_args sparse_attention_backward;
  fm_sparse_step_args sparse_step;
  fm_spread_layer_args spread_layer;
  fm_swiglu_args swiglu;
  fm_topk_args topk;
  fm_topk_blocks_args topk_blocks;
  fm_topk_logprobs_args topk_logprobs;
} any_args;

typedef struct operation {
  const char *name;
  size_t struct_size;
  fm_status (*run)(const any_args *, const fm_context *);
  fm_status (*workspace)(const any_args *, const fm_context *, size_t *);
  fm_status (*kernel)(const any_args *, const fm_context *, const char **);
  /* In the order that Python passes them, up to a NULL name. The first is a required input: it
   * decides the framework and the device. */
  field fields[MAX_FIELDS + 1];
} operation;

extern const operation operations[];
extern const int operation_count;

#endif
