#include "operations.h"

/* Calling through a cast function pointer is undefined, so each entry point gets an adapter. */
#define ADAPTERS(op)                                                               \
  static fm_status op##_run(const any_args *args, const fm_context *context) {     \
    return fm_##op(&args->op, context);                                            \
  }                                                                                \
  static fm_status op##_workspace(const any_args *args, const fm_context *context, \
                                  size_t *bytes) {                                 \
    return fm_##op##_workspace(&args->op, context, bytes);                         \
  }                                                                                \
  static fm_status op##_kernel(const any_args *args, const fm_context *context,    \
                               const char **name) {                                \
    return fm_##op##_kernel(&args->op, context, name);                             \
  }

#define OPERATION(op, ...)                                                              \
  {                                                                                     \
    #op, sizeof(fm_##op##_args), op##_run, op##_workspace, op##_kernel, { __VA_ARGS__ } \
  }

#define KIND_OF(value)          \
  _Generic((value),             \
      fm_tensor: FIELD_INPUT,   \
      int32_t: FIELD_INT32,     \
      uint32_t: FIELD_INT32,    \
      int64_t: FIELD_INT64,     \
      double: FIELD_DOUBLE,     \
      const char *: FIELD_TEXT, \
      fm_group *: FIELD_GROUP)
#define IN(op, name) {#name, offsetof(fm_##op##_args, name), KIND_OF(((fm_##op##_args *)0)->name)}
#define OUT(op, name) {#name, offsetof(fm_##op##_args, name), FIELD_OUTPUT}

/* A member's name cannot take parentheses. NOLINTBEGIN(bugprone-macro-parentheses) */
#define BLOCK(op, name) IN(op, name.block_rows), IN(op, name.block_k)
#define OPERAND(op, name) \
  IN(op, name.values), IN(op, name.scales), BLOCK(op, name), IN(op, name.layout)
#define SCALED_OPERAND(op, name) OPERAND(op, name), IN(op, name##_global_scale)
#define WEIGHTS(op, name) SCALED_OPERAND(op, name), IN(op, name##_zero_points)
#define EPILOGUE(op, name)                                                                       \
  IN(op, name.input_scale), IN(op, name.weight_scale), IN(op, name.addend), IN(op, name.bias),   \
      IN(op, name.multiplier), IN(op, name.out_scale), IN(op, name.scale),                       \
      IN(op, name.addend_scale), IN(op, name.alpha), IN(op, name.beta), IN(op, name.activation), \
      IN(op, name.invert_scales)
#define SPATIAL(name) \
  IN(grouped_conv, name[0]), IN(grouped_conv, name[1]), IN(grouped_conv, name[2])
#define REDUCTIONS(op, name) \
  OUT(op, name.sum), OUT(op, name.mean), OUT(op, name.max), OUT(op, name.min), OUT(op, name.squares)
/* NOLINTEND(bugprone-macro-parentheses) */
#define GATING(op) IN(op, limit), IN(op, alpha), IN(op, up_offset), IN(op, interleaved)
#define INDEXER_INPUTS(op)                                                                 \
  IN(op, q), IN(op, k), IN(op, weights), IN(op, q_scale), IN(op, k_scale), IN(op, starts), \
      IN(op, ends)
#define QUERY_KEYS(op) IN(op, starts), IN(op, ends), IN(op, indices)
#define TRAINED_INDEXER(op) IN(op, q), IN(op, k), IN(op, weights), QUERY_KEYS(op)
#define INDEXER_GRADIENTS(op) OUT(op, grad_q), OUT(op, grad_k), OUT(op, grad_weights)
#define PAGED_INDEXER_INPUTS(op)                                                   \
  IN(op, q), IN(op, cache), IN(op, weights), IN(op, q_scale), IN(op, block_table), \
      IN(op, lengths), IN(op, sequences)
#define PREPARE_INPUTS(op)                                                                        \
  IN(op, x), IN(op, norm_weight), IN(op, norm_bias), IN(op, cos), IN(op, sin), IN(op, positions), \
      IN(op, norm), IN(op, epsilon), IN(op, flags)
#define LAYER_FIELDS(op)                                                                      \
  IN(op, x), IN(op, x_scales), IN(op, ids), IN(op, weights), WEIGHTS(op, gate_up),            \
      WEIGHTS(op, down), IN(op, gate_up_bias), IN(op, down_bias), IN(op, addend), GATING(op), \
      IN(op, activations), IN(op, power_of_two), IN(op, intermediate), IN(op, first_expert),  \
      IN(op, expected_rows), IN(op, batch_invariant), OUT(op, out)
#define ROUND(op) IN(op, group), IN(op, phases)

ADAPTERS(add)
ADAPTERS(all_to_all)
ADAPTERS(argsort)
ADAPTERS(attention_mass)
ADAPTERS(chained_matmul)
ADAPTERS(compress)
ADAPTERS(contract)
ADAPTERS(convert_fp8)
ADAPTERS(dequantize)
ADAPTERS(expand_pools)
ADAPTERS(gemm)
ADAPTERS(gemm_pack)
ADAPTERS(grouped_conv)
ADAPTERS(indexer_backward)
ADAPTERS(indexer_loss)
ADAPTERS(indexer_prepare_k)
ADAPTERS(indexer_prepare_q)
ADAPTERS(indexer_scores)
ADAPTERS(indexer_selected)
ADAPTERS(indexer_topk)
ADAPTERS(kv_append)
ADAPTERS(kv_gather)
ADAPTERS(merge_attention)
ADAPTERS(mhc_mix)
ADAPTERS(mhc_pre)
ADAPTERS(mhc_project)
ADAPTERS(moe_combine)
ADAPTERS(moe_dispatch)
ADAPTERS(moe_layer)
ADAPTERS(moe_permute)
ADAPTERS(moe_route)
ADAPTERS(moe_unpermute)
ADAPTERS(paged_append)
ADAPTERS(paged_attention)
ADAPTERS(paged_indexer_scores)
ADAPTERS(paged_indexer_topk)
ADAPTERS(plain_matmul)
ADAPTERS(quantize)
ADAPTERS(quantize_operand)
ADAPTERS(recent_slots)
ADAPTERS(reduce)
ADAPTERS(rms_norm)
ADAPTERS(rope)
ADAPTERS(rope_and_append)
ADAPTERS(softmax)
ADAPTERS(sparse_attention)
ADAPTERS(sparse_attention_backward)
ADAPTERS(sparse_step)
ADAPTERS(swiglu)
ADAPTERS(topk)
ADAPTERS(topk_blocks)
ADAPTERS(topk_logprobs)

static fm_spread_layer_args *linked(const any_args *args, fm_spread_layer_args *copy) {
  *copy = args->spread_layer;
  copy->layer.struct_size = sizeof copy->layer;
  copy->parallel.struct_size = sizeof copy->parallel;
  copy->parallel.layer = &copy->layer;
  return copy;
}

static fm_status spread_run(const any_args *args, const fm_context *context) {
  fm_spread_layer_args copy;
  return fm_moe_parallel_layer(&linked(args, &copy)->parallel, context);
}

static fm_status spread_workspace(const any_args *args, const fm_context *context, size_t *bytes) {
  fm_spread_layer_args copy;
  return fm_moe_parallel_layer_workspace(&linked(args, &copy)->parallel, context, bytes);
}

static fm_status spread_kernel(const any_args *args, const fm_context *context, const char **name) {
  fm_spread_layer_args copy;
  return fm_moe_parallel_layer_kernel(&linked(args, &copy)->parallel, context, name);
}

const operation operations[] = {
    OPERATION(add, IN(add, a), IN(add, b), OUT(add, out)),
    OPERATION(all_to_all, IN(all_to_all, x), IN(all_to_all, x_scales), IN(all_to_all, counts),
              IN(all_to_all, capacity), OUT(all_to_all, out), OUT(all_to_all, out_scales),
              OUT(all_to_all, out_counts), ROUND(all_to_all)),
    OPERATION(argsort, IN(argsort, x), IN(argsort, descending), OUT(argsort, indices)),
    OPERATION(attention_mass, IN(attention_mass, q), IN(attention_mass, k), IN(attention_mass, lse),
              QUERY_KEYS(attention_mass), IN(attention_mass, scale), OUT(attention_mass, mass)),
    OPERATION(chained_matmul, IN(chained_matmul, a), IN(chained_matmul, b), IN(chained_matmul, c),
              EPILOGUE(chained_matmul, hidden_epilogue), EPILOGUE(chained_matmul, epilogue),
              OUT(chained_matmul, out)),
    OPERATION(compress, IN(compress, x), IN(compress, gate), IN(compress, bias),
              IN(compress, norm_weight), IN(compress, cos), IN(compress, sin),
              IN(compress, positions), IN(compress, sequences), IN(compress, slots),
              IN(compress, epsilon), IN(compress, overlap), IN(compress, format),
              IN(compress, ratio), IN(compress, skip_norm), OUT(compress, state),
              OUT(compress, out)),
    OPERATION(contract, IN(contract, a), IN(contract, b), IN(contract, a_addend),
              IN(contract, a_multiplier), IN(contract, b_addend), IN(contract, b_multiplier),
              IN(contract, equation), EPILOGUE(contract, epilogue), OUT(contract, out),
              REDUCTIONS(contract, rows)),
    OPERATION(convert_fp8, IN(convert_fp8, x), IN(convert_fp8, scales), IN(convert_fp8, saturate),
              OUT(convert_fp8, out), OUT(convert_fp8, out_scales)),
    OPERATION(dequantize, WEIGHTS(dequantize, x), OUT(dequantize, out)),
    OPERATION(expand_pools, IN(expand_pools, pools), IN(expand_pools, positions),
              IN(expand_pools, block_table), IN(expand_pools, sequences),
              IN(expand_pools, page_size), IN(expand_pools, ratio), OUT(expand_pools, indices)),
    OPERATION(gemm, SCALED_OPERAND(gemm, a), WEIGHTS(gemm, b), IN(gemm, bias), IN(gemm, row_groups),
              IN(gemm, group_ends), IN(gemm, group_counts), IN(gemm, expected_rows),
              IN(gemm, accumulate), IN(gemm, batch_invariant), IN(gemm, zero_skipped),
              OUT(gemm, out), IN(gemm, chunk_signals), OUT(gemm, late_chunk), IN(gemm, chunk_rows),
              IN(gemm, first_chunk), IN(gemm, timeout)),
    OPERATION(gemm_pack, OPERAND(gemm_pack, weights), BLOCK(gemm_pack, packed),
              IN(gemm_pack, packed.layout), OUT(gemm_pack, packed.values),
              OUT(gemm_pack, packed.scales)),
    OPERATION(grouped_conv, IN(grouped_conv, x), IN(grouped_conv, weight), IN(grouped_conv, groups),
              SPATIAL(stride), SPATIAL(padding), SPATIAL(dilation),
              EPILOGUE(grouped_conv, epilogue), OUT(grouped_conv, out)),
    OPERATION(indexer_backward, TRAINED_INDEXER(indexer_backward),
              IN(indexer_backward, grad_scores), IN(indexer_backward, deterministic),
              IN(indexer_backward, accumulate), INDEXER_GRADIENTS(indexer_backward)),
    OPERATION(indexer_loss, TRAINED_INDEXER(indexer_loss), IN(indexer_loss, attention_q),
              IN(indexer_loss, attention_k), IN(indexer_loss, attention_lse),
              IN(indexer_loss, attention_scale), IN(indexer_loss, grad_loss),
              IN(indexer_loss, deterministic), OUT(indexer_loss, loss),
              INDEXER_GRADIENTS(indexer_loss)),
    OPERATION(indexer_prepare_k, PREPARE_INPUTS(indexer_prepare_k), IN(indexer_prepare_k, slots),
              OUT(indexer_prepare_k, cache), OUT(indexer_prepare_k, out),
              OUT(indexer_prepare_k, scales)),
    OPERATION(indexer_prepare_q, PREPARE_INPUTS(indexer_prepare_q), OUT(indexer_prepare_q, out),
              OUT(indexer_prepare_q, scales)),
    OPERATION(indexer_scores, INDEXER_INPUTS(indexer_scores), IN(indexer_scores, keep_outside),
              OUT(indexer_scores, scores)),
    OPERATION(indexer_selected, TRAINED_INDEXER(indexer_selected), OUT(indexer_selected, scores)),
    OPERATION(indexer_topk, INDEXER_INPUTS(indexer_topk), IN(indexer_topk, sorted),
              IN(indexer_topk, relative), IN(indexer_topk, candidates),
              IN(indexer_topk, candidate_size), OUT(indexer_topk, values),
              OUT(indexer_topk, indices), OUT(indexer_topk, blocks)),
    OPERATION(kv_append, IN(kv_append, x), IN(kv_append, tail), IN(kv_append, slots),
              IN(kv_append, format), IN(kv_append, scale), OUT(kv_append, cache)),
    OPERATION(kv_gather, IN(kv_gather, cache), IN(kv_gather, slots), IN(kv_gather, format),
              IN(kv_gather, scale), OUT(kv_gather, out)),
    OPERATION(merge_attention, IN(merge_attention, parts), IN(merge_attention, parts_lse),
              IN(merge_attention, sink), OUT(merge_attention, out), OUT(merge_attention, lse)),
    OPERATION(mhc_mix, IN(mhc_mix, streams), IN(mhc_mix, comb), IN(mhc_mix, x), IN(mhc_mix, post),
              OUT(mhc_mix, out)),
    OPERATION(mhc_pre, IN(mhc_pre, streams), IN(mhc_pre, fn), IN(mhc_pre, scale), IN(mhc_pre, base),
              IN(mhc_pre, previous_pre), IN(mhc_pre, norm_epsilon), IN(mhc_pre, epsilon),
              IN(mhc_pre, iterations), OUT(mhc_pre, out), OUT(mhc_pre, pre), OUT(mhc_pre, post),
              OUT(mhc_pre, comb)),
    OPERATION(mhc_project, IN(mhc_project, x), IN(mhc_project, fn), OUT(mhc_project, out),
              OUT(mhc_project, squares)),
    OPERATION(moe_combine, IN(moe_combine, x), IN(moe_combine, rows), IN(moe_combine, row_weights),
              IN(moe_combine, ids), IN(moe_combine, weights), IN(moe_combine, addend),
              IN(moe_combine, ticket), IN(moe_combine, prereduce), OUT(moe_combine, out),
              ROUND(moe_combine)),
    OPERATION(moe_dispatch, IN(moe_dispatch, x), IN(moe_dispatch, x_scales), IN(moe_dispatch, ids),
              IN(moe_dispatch, weights), IN(moe_dispatch, scatter), IN(moe_dispatch, capacity),
              IN(moe_dispatch, alignment), IN(moe_dispatch, quantize),
              IN(moe_dispatch, power_of_two), OUT(moe_dispatch, out), OUT(moe_dispatch, out_scales),
              OUT(moe_dispatch, out_weights), OUT(moe_dispatch, ticket), OUT(moe_dispatch, rows),
              OUT(moe_dispatch, group_counts), OUT(moe_dispatch, group_ends), ROUND(moe_dispatch)),
    OPERATION(moe_layer, LAYER_FIELDS(moe_layer)),
    {"moe_parallel_layer",
     sizeof(fm_spread_layer_args),
     spread_run,
     spread_workspace,
     spread_kernel,
     {LAYER_FIELDS(moe_layer), IN(spread_layer, parallel.capacity),
      IN(spread_layer, parallel.max_rows), IN(spread_layer, parallel.prereduce),
      IN(spread_layer, parallel.group), IN(spread_layer, parallel.phases)}},
    OPERATION(moe_permute, IN(moe_permute, ids), IN(moe_permute, x), IN(moe_permute, x_scales),
              IN(moe_permute, first_expert), IN(moe_permute, alignment),
              IN(moe_permute, power_of_two), OUT(moe_permute, out), OUT(moe_permute, out_scales),
              OUT(moe_permute, rows), OUT(moe_permute, group_ends), OUT(moe_permute, group_counts)),
    OPERATION(moe_route, IN(moe_route, logits), IN(moe_route, bias), IN(moe_route, table),
              IN(moe_route, tokens), IN(moe_route, score), IN(moe_route, groups),
              IN(moe_route, keep_groups), IN(moe_route, unnormalized), IN(moe_route, scale),
              OUT(moe_route, weights), OUT(moe_route, ids)),
    OPERATION(moe_unpermute, IN(moe_unpermute, x), IN(moe_unpermute, rows),
              IN(moe_unpermute, weights), IN(moe_unpermute, addend), OUT(moe_unpermute, out)),
    /* kv_scales comes as an input if it is fixed, and otherwise as an output. */
    OPERATION(paged_append, IN(paged_append, k), IN(paged_append, v), IN(paged_append, slots),
              IN(paged_append, live_rows), IN(paged_append, fixed_scales),
              IN(paged_append, kv_scales), OUT(paged_append, kv_scales), OUT(paged_append, k_cache),
              OUT(paged_append, v_cache)),
    OPERATION(paged_attention, IN(paged_attention, q), IN(paged_attention, k),
              IN(paged_attention, v), IN(paged_attention, q_offsets),
              IN(paged_attention, block_table), IN(paged_attention, kv_lengths),
              IN(paged_attention, page_indptr), IN(paged_attention, page_indices),
              IN(paged_attention, last_page_lengths), IN(paged_attention, kv_offsets),
              IN(paged_attention, q_scale), IN(paged_attention, kv_scales),
              IN(paged_attention, sink), IN(paged_attention, scale), IN(paged_attention, soft_cap),
              IN(paged_attention, window), IN(paged_attention, window_after),
              IN(paged_attention, causal), IN(paged_attention, batch_invariant),
              IN(paged_attention, fp8_probabilities), OUT(paged_attention, out),
              OUT(paged_attention, lse)),
    OPERATION(paged_indexer_scores, PAGED_INDEXER_INPUTS(paged_indexer_scores),
              IN(paged_indexer_scores, keep_outside), OUT(paged_indexer_scores, scores)),
    OPERATION(paged_indexer_topk, PAGED_INDEXER_INPUTS(paged_indexer_topk),
              IN(paged_indexer_topk, sorted), IN(paged_indexer_topk, slots),
              IN(paged_indexer_topk, candidates), IN(paged_indexer_topk, candidate_size),
              OUT(paged_indexer_topk, values), OUT(paged_indexer_topk, indices),
              OUT(paged_indexer_topk, blocks)),
    OPERATION(plain_matmul, IN(plain_matmul, a), IN(plain_matmul, b),
              IN(plain_matmul, batch_invariant), OUT(plain_matmul, out)),
    OPERATION(quantize, IN(quantize, x), IN(quantize, block_size), IN(quantize, power_of_two),
              OUT(quantize, out), OUT(quantize, scales)),
    OPERATION(quantize_operand, IN(quantize_operand, x), BLOCK(quantize_operand, out),
              IN(quantize_operand, power_of_two), IN(quantize_operand, least_amax),
              OUT(quantize_operand, out.values), OUT(quantize_operand, out.scales)),
    OPERATION(recent_slots, IN(recent_slots, positions), IN(recent_slots, block_table),
              IN(recent_slots, sequences), IN(recent_slots, page_size), IN(recent_slots, ratio),
              OUT(recent_slots, indices), OUT(recent_slots, lengths), OUT(recent_slots, slots)),
    OPERATION(reduce, IN(reduce, x), IN(reduce, axes), REDUCTIONS(reduce, out)),
    OPERATION(rms_norm, IN(rms_norm, x), IN(rms_norm, weight), IN(rms_norm, residual),
              IN(rms_norm, epsilon), IN(rms_norm, block_size), IN(rms_norm, power_of_two),
              OUT(rms_norm, out), OUT(rms_norm, scales), OUT(rms_norm, residual_out)),
    OPERATION(rope, IN(rope, x), IN(rope, cos), IN(rope, sin), IN(rope, positions), IN(rope, flags),
              IN(rope, epsilon), IN(rope, block_size), IN(rope, power_of_two), OUT(rope, out),
              OUT(rope, scales)),
    OPERATION(rope_and_append, IN(rope_and_append, q), IN(rope_and_append, kv),
              IN(rope_and_append, kv_weight), IN(rope_and_append, cos), IN(rope_and_append, sin),
              IN(rope_and_append, positions), IN(rope_and_append, slots),
              IN(rope_and_append, scale), IN(rope_and_append, format),
              IN(rope_and_append, normalize), IN(rope_and_append, epsilon),
              OUT(rope_and_append, cache), OUT(rope_and_append, out)),
    OPERATION(softmax, IN(softmax, x), IN(softmax, lengths), IN(softmax, log), OUT(softmax, out)),
    OPERATION(sparse_attention, IN(sparse_attention, q), IN(sparse_attention, kv),
              IN(sparse_attention, indices), IN(sparse_attention, lengths),
              IN(sparse_attention, extra_kv), IN(sparse_attention, extra_indices),
              IN(sparse_attention, extra_lengths), IN(sparse_attention, sink),
              IN(sparse_attention, q_scale), IN(sparse_attention, kv_scale),
              IN(sparse_attention, scale), IN(sparse_attention, batch_invariant),
              IN(sparse_attention, fp8_probabilities), IN(sparse_attention, format),
              IN(sparse_attention, extra_format), OUT(sparse_attention, out),
              OUT(sparse_attention, lse), OUT(sparse_attention, max_logits)),
    OPERATION(sparse_attention_backward, IN(sparse_attention_backward, q),
              IN(sparse_attention_backward, kv), IN(sparse_attention_backward, indices),
              IN(sparse_attention_backward, lengths), IN(sparse_attention_backward, sink),
              IN(sparse_attention_backward, out), IN(sparse_attention_backward, lse),
              IN(sparse_attention_backward, grad_out), IN(sparse_attention_backward, grad_lse),
              IN(sparse_attention_backward, scale), IN(sparse_attention_backward, deterministic),
              OUT(sparse_attention_backward, grad_q), OUT(sparse_attention_backward, grad_kv),
              OUT(sparse_attention_backward, grad_sink)),
    OPERATION(sparse_step, IN(sparse_step, q), IN(sparse_step, positions),
              IN(sparse_step, sequences), IN(sparse_step, kv), IN(sparse_step, block_table),
              IN(sparse_step, ratio), IN(sparse_step, index_q), IN(sparse_step, index_q_scale),
              IN(sparse_step, index_weights), IN(sparse_step, index_cache), IN(sparse_step, topk),
              IN(sparse_step, candidates), IN(sparse_step, candidate_size),
              IN(sparse_step, window_kv), IN(sparse_step, window_block_table),
              IN(sparse_step, window), IN(sparse_step, sink), IN(sparse_step, scale),
              IN(sparse_step, batch_invariant), IN(sparse_step, format),
              IN(sparse_step, window_format), IN(sparse_step, kv_scale), OUT(sparse_step, out),
              OUT(sparse_step, lse), OUT(sparse_step, indices)),
    OPERATION(swiglu, IN(swiglu, x), IN(swiglu, group_ends), IN(swiglu, group_counts),
              GATING(swiglu), IN(swiglu, power_of_two), OUT(swiglu, out), OUT(swiglu, scales)),
    OPERATION(topk, IN(topk, x), IN(topk, starts), IN(topk, ends), IN(topk, lengths),
              IN(topk, block_table), IN(topk, sequences), IN(topk, page_size), IN(topk, sorted),
              IN(topk, smallest), IN(topk, relative), OUT(topk, values), OUT(topk, indices)),
    OPERATION(topk_blocks, IN(topk_blocks, x), IN(topk_blocks, starts), IN(topk_blocks, ends),
              IN(topk_blocks, block_size), OUT(topk_blocks, indices)),
    OPERATION(topk_logprobs, IN(topk_logprobs, logits), IN(topk_logprobs, lengths),
              IN(topk_logprobs, temperatures), IN(topk_logprobs, temperature),
              IN(topk_logprobs, sorted), OUT(topk_logprobs, logprobs), OUT(topk_logprobs, indices),
              OUT(topk_logprobs, lse)),
};
const int operation_count = sizeof operations / sizeof *operations;
