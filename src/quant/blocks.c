#include "quant/blocks.h"

#include "core/convert.h"

void fm_quantize_choose_scales(fm_quantize_problem *p, fm_format format, float least_amax,
                               bool power_of_two) {
  static const float tops[] = {[FM_FORMAT_E4M3] = FM_E4M3_MAX,
                               [FM_FORMAT_E5M2] = FM_E5M2_MAX,
                               [FM_FORMAT_FP4] = 6,
                               [FM_FORMAT_INT4] = 7.5f};
  static const int fraction_bits[] = {[FM_F32] = 23, [FM_BF16] = 7, [FM_F16] = 10, [FM_U8] = 0};
  p->format = format;
  p->least_amax = least_amax;
  p->inverse_top = 1 / tops[format];
  p->dropped_bits = 0x7fffffu >> (power_of_two ? 0 : fraction_bits[p->scales.dtype]);
}

const fm_kernel *const fm_quantize_kernels[] = {
    FM_IF_GPU(fm_quantize_gpu)      //
        FM_CPU_KERNELS(fm_quantize) //
        & fm_quantize_reference,
    NULL,
};
