#include "attention/step/slots.h"

#include "core/device.h"

#include <fulmen/step.h>
#include <inttypes.h>

static fm_status check(const void *given, fm_checker *checker, void *problem) {
  fm_recent_slots_args args;
  FM_TRY(fm_read_struct("args", given, &args, sizeof args,
                        FM_SIZE_THROUGH(fm_recent_slots_args, ratio)));
  FM_TRY(fm_check_count("page_size", args.page_size, 1, FM_MAX_ROWS));
  FM_TRY(fm_check_count("ratio", args.ratio, 0, FM_MAX_ROWS));
  if (!fm_is_given(&args.indices) && !fm_is_given(&args.lengths) && !fm_is_given(&args.slots))
    return fm_fail(FM_INVALID_ARGUMENT, "indices, lengths, slots: expected an output, got none");
  fm_slots_problem *p = problem;
  *p = (fm_slots_problem){.list_count = 1};
  fm_slot_list *list = &p->lists[0];
  fm_dim t = FM_DIM("T", 0, FM_MAX_ROWS);
  fm_dim b = FM_DIM("B", 0, FM_MAX_ROWS);
  fm_dim n = FM_DIM("n", 0, FM_MAX_ROWS);
  const uint32_t i32 = FM_TYPE(FM_I32);
  const uint32_t optional = FM_SPLIT_ROWS | FM_OPTIONAL;
  const fm_tensor_rule rules[] = {
      {"positions", &args.positions, &p->positions, FM_INDICES, FM_SPLIT_ROWS, {&t}},
      {"sequences", &args.sequences, &list->table.sequences, FM_INDICES, optional, {&t}},
      {"indices",
       &args.indices,
       &list->indices,
       i32,
       optional | FM_OUTPUT | FM_DENSE_ROWS,
       {&t, &n}},
      {"lengths", &args.lengths, &list->lengths, i32, optional | FM_OUTPUT, {&t}},
      {"slots", &args.slots, &list->slots, i32, optional | FM_OUTPUT, {&t}},
  };
  FM_TRY(fm_check_tensors(checker, rules, FM_COUNT(rules)));
  FM_TRY(fm_check_block_table(checker, "block_table", &args.block_table, &b,
                              (int32_t)args.page_size, &list->table, &list->capacity));
  p->tokens = (int32_t)t.size;
  list->ratio = (int32_t)fm_max(args.ratio, 1);
  list->reach = list->width = (int32_t)n.size;
  list->pads = true;
  return fm_check_grouping("block_table", b.size, &t, &list->table);
}

static const fm_kernel *const kernels[] = {
    FM_IF_GPU(fm_recent_slots_gpu)      //
        FM_CPU_KERNELS(fm_recent_slots) //
        & fm_recent_slots_reference,
    NULL,
};
static const fm_operation recent_slots = {"fm_recent_slots", check, kernels};

fm_status fm_list_slots(const fm_slots_problem *problem, const fm_exec *exec) {
  const bool on_gpu = exec->context.device_type != FM_DEVICE_CPU;
  const uint32_t backends = on_gpu ? 1u << FM_BACKEND_GPU : exec->backends;
  const fm_kernel *const *kernel = kernels;
  while (kernel[1] && !(backends >> (*kernel)->backend & 1))
    kernel++;
  return on_gpu ? fm_gpu_run_on_device((*kernel)->run, problem, exec)
                : (*kernel)->run(problem, exec);
}

fm_status fm_recent_slots(const fm_recent_slots_args *args, const fm_context *context) {
  fm_slots_problem problem;
  return fm_dispatch_run(&recent_slots, args, context, &problem);
}

fm_status fm_recent_slots_workspace(const fm_recent_slots_args *args, const fm_context *context,
                                    size_t *bytes) {
  fm_slots_problem problem;
  return fm_dispatch_workspace(&recent_slots, args, context, &problem, bytes);
}

fm_status fm_recent_slots_kernel(const fm_recent_slots_args *args, const fm_context *context,
                                 const char **name) {
  fm_slots_problem problem;
  return fm_dispatch_kernel(&recent_slots, args, context, &problem, name);
}
