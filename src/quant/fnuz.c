#include "quant/fnuz.h"

#include <fulmen/quant.h>

#define FP8_TYPES \
  (FM_TYPE(FM_E4M3) | FM_TYPE(FM_E5M2) | FM_TYPE(FM_E4M3_FNUZ) | FM_TYPE(FM_E5M2_FNUZ))

static const struct {
  fm_dtype counterpart;
  uint8_t binade, largest; /* in codes */
} formats[] = {
    [FM_E4M3] = {FM_E4M3_FNUZ, 8, 0x7e},
    [FM_E5M2] = {FM_E5M2_FNUZ, 4, 0x7b},
    [FM_E4M3_FNUZ] = {FM_E4M3, 8, 0x7f},
    [FM_E5M2_FNUZ] = {FM_E5M2, 4, 0x7f},
};

static bool is_ocp(fm_dtype dtype) { return dtype == FM_E4M3 || dtype == FM_E5M2; }

static fm_fnuz_mapping mapping_of(const fm_fnuz_problem *p) {
  const bool to_fnuz = is_ocp(p->x.dtype);
  const uint8_t binade = p->keeps_bits ? 0 : formats[p->x.dtype].binade;
  const uint8_t largest = formats[p->x.dtype].largest;
  const uint8_t last_fitting =
      (uint8_t)fm_min(largest, formats[p->out.dtype].largest + (to_fnuz ? -binade : binade));
  return (fm_fnuz_mapping){to_fnuz, binade, last_fitting, p->saturates ? largest : last_fitting};
}

static fm_status check(const void *given, fm_checker *checker, void *problem) {
  fm_convert_fp8_args args;
  FM_TRY(fm_read_struct("args", given, &args, sizeof args,
                        FM_SIZE_THROUGH(fm_convert_fp8_args, saturate)));
  fm_fnuz_problem *p = problem;
  const bool has_scales = fm_is_given(&args.scales) || fm_is_given(&args.out_scales);
  *p = (fm_fnuz_problem){.keeps_bits = has_scales && is_ocp(args.x.dtype),
                         .saturates = args.saturate != 0};
  const bool known = (size_t)args.x.dtype < FM_COUNT(formats);
  const fm_tensor_rule values[] = {
      {"x", &args.x, &p->x, FP8_TYPES, FM_DENSE_ROWS, {0}},
      {"out",
       &args.out,
       &p->out,
       known ? FM_TYPE(formats[args.x.dtype].counterpart) : 0,
       FM_OUTPUT | FM_DENSE_ROWS,
       {0}},
  };
  FM_TRY(fm_check_rows(checker, values, 1, 0, &p->rows));
  const fm_tensor_rule scales[] = {
      {"scales", &args.scales, &p->scales, FM_WIDE_FLOATS | FM_TYPE(FM_U8), 0, {0}},
      {"out_scales", &args.out_scales, &p->out_scales, FM_TYPE(args.scales.dtype), FM_OUTPUT, {0}},
  };
  if (has_scales)
    FM_TRY(fm_check_rows(checker, scales, 0, 0, &p->scale_rows));
  p->mapping = mapping_of(p);
  return FM_OK;
}

static const fm_kernel *const kernels[] = {
    FM_IF_GPU(fm_fnuz_gpu)      //
        FM_CPU_KERNELS(fm_fnuz) //
        & fm_fnuz_reference,
    NULL,
};
static const fm_operation convert = {"fm_convert_fp8", check, kernels};

fm_status fm_convert_fp8(const fm_convert_fp8_args *args, const fm_context *context) {
  fm_fnuz_problem problem;
  return fm_dispatch_run(&convert, args, context, &problem);
}

fm_status fm_convert_fp8_workspace(const fm_convert_fp8_args *args, const fm_context *context,
                                   size_t *bytes) {
  fm_fnuz_problem problem;
  return fm_dispatch_workspace(&convert, args, context, &problem, bytes);
}

fm_status fm_convert_fp8_kernel(const fm_convert_fp8_args *args, const fm_context *context,
                                const char **name) {
  fm_fnuz_problem problem;
  return fm_dispatch_kernel(&convert, args, context, &problem, name);
}
