/* Sparse attention's part in the portable backward pass (chunks.cuh). A CTA takes 64 heads and 64
 * keys of one query, recomputes S = Q K^T and dP = dO V^T, and stores the factors a (dS) and p
 * (P). */
#include "train/chunks.cuh"
#include "train/head_factors.cuh"

namespace {

__global__ __launch_bounds__(FM_SQUARE_THREADS,
                             3) void make_factors(const fm_attention_gradients p,
                                                  const fm_chunk chunk,
                                                  const fm_head_factors *all_heads) {
  __shared__ fm_square_shared shared;
  __shared__ fm_head_factors heads[FM_SQUARE];
  const fm_factor_cta cta = {p.base, chunk};
  if (!cta.find_keys(shared))
    return;
  if (const int h = cta.first_head + (int)threadIdx.x; threadIdx.x < FM_SQUARE)
    heads[threadIdx.x] =
        h < p.base.heads ? all_heads[(int64_t)cta.t * p.base.heads + h] : fm_no_head_factors();
  fm_square scores = cta.dots(shared, p.base.q, p.base.dim);
  fm_square grad_probs = cta.dots(shared, p.base.grad_out, p.base.value_dim);
  scores.for_each([&](int tile, int i, float &score) {
    const fm_head_factors head = heads[fm_square::row(i)];
    const float e = fm_recompute_probability(score, p.scale, head.lse);
    float &grad_prob = grad_probs.tiles[tile].value[i];
    const bool has_key = shared.keys[fm_square::column(tile, i)] >= 0;
    score = has_key ? e * p.scale * fmaf(head.gate, grad_prob, head.offset) : 0;
    grad_prob = e * head.gate;
  });
  cta.store(shared, 0, scores);
  cta.store(shared, 1, grad_probs);
}

size_t workspace(const void *problem, const fm_exec *) {
  const fm_attention_gradients &p = *(const fm_attention_gradients *)problem;
  fm_arena arena = {};
  fm_plan_head_factors(p, &arena);
  fm_plan_chunks(p.base, &arena);
  return fm_arena_bytes(&arena);
}

fm_status run(const void *problem, const fm_exec *exec) {
  const fm_attention_gradients &p = *(const fm_attention_gradients *)problem;
  fm_arena arena = fm_arena_of(exec);
  fm_head_factors *heads = fm_plan_head_factors(p, &arena);
  FM_TRY(fm_make_head_factors(p, heads, exec));
  return fm_run_chunks(p.base, fm_plan_chunks(p.base, &arena), exec, [&](const fm_chunk &chunk) {
    return fm_launch(make_factors, chunk.factor_grid(p.base), exec, p, chunk,
                     (const fm_head_factors *)heads);
  });
}

} // namespace

FM_HOST_DATA const fm_kernel fm_sparse_attention_backward_gpu = {
    "sparse_attention_backward.gpu", FM_BACKEND_GPU, nullptr, workspace, run};
