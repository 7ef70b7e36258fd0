/* Sparse attention on Hopper over rows that are all codes: V4.1's, and V3.2's without RoPE. */
#include "attention/sparse/sm90/launch.cuh"

namespace {

fm_status launch_for_heads(const job &work, const fm_exec *exec) {
  const int heads = work.split.tile_heads;
  return (heads == 8    ? launch<VALUE_DIM, 8, CODE_ROWS>
          : heads == 16 ? launch<VALUE_DIM, 16, CODE_ROWS>
          : heads == 32 ? launch<VALUE_DIM, 32, CODE_ROWS>
                        : launch<VALUE_DIM, 64, CODE_ROWS>)(work, exec);
}

const char *cannot_implement(const void *problem) {
  const fm_sparse_problem &p = *(const fm_sparse_problem *)problem;
  bool suits = widens(p) && p.value_dim == VALUE_DIM;
  for (const fm_sparse_list &list : p.lists)
    suits &= !list.cache.codes ||
             (list.cache.codes == p.dim && list.cache.encoding.scale_type != FM_KV_NO_SCALES);
  return suits ? fm_sparse_misalignment(p) : "value_dim of 512, and caches of codes and scales";
}

size_t workspace(const void *problem, const fm_exec *exec) {
  const fm_sparse_problem &p = *(const fm_sparse_problem *)problem;
  return fm_split_kv_workspace(p, choose_tile(p), exec->num_sms, FM_BF16);
}

fm_status run(const void *problem, const fm_exec *exec) {
  return run_in_one_pass(*(const fm_sparse_problem *)problem, exec, launch_for_heads);
}

} // namespace

const fm_kernel fm_sparse_attention_codes_sm90 = {"sparse_attention.sm90", FM_BACKEND_SM90,
                                                  cannot_implement, workspace, run};
