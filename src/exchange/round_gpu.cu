/* The wait of a receive that has nothing to number. */
#include "exchange/gpu/round.cuh"

namespace {

__global__ __launch_bounds__(FM_WARP_SIZE) void await_notices(const fm_round round,
                                                              const fm_desk desk) {
  fm_end_wait(desk, fm_await_notices<true>(round, desk));
}

} // namespace

fm_status fm_launch_wait(const fm_exchange &exchange, const fm_exec *exec) {
  FM_TRY(fm_nccl_join(exchange.group, exec));
  return fm_launch(await_notices, {dim3(1), FM_WARP_SIZE, 0, true}, exec, exchange.round,
                   fm_gpu_rank_of(exchange.group).desk);
}

fm_status fm_load_round_kernels() { return fm_load_kernels(await_notices); }
