/* The GPU runtime of a build that has no GPU code. */
#include "core/device.h"
#include "core/status.h"

static fm_status refuse(void) {
  return fm_fail(FM_UNSUPPORTED, "context.device_type: this build of Fulmen has no GPU code");
}

fm_device_type fm_gpu_type(void) { return FM_DEVICE_CPU; }

int fm_gpu_count(void) { return 0; }

fm_status fm_gpu_describe(fm_exec *exec) {
  (void)exec;
  return refuse();
}

fm_status fm_gpu_check_locations(const fm_exec *exec, const fm_span *spans, int count) {
  (void)exec, (void)spans, (void)count;
  return FM_OK;
}

fm_status fm_gpu_run_on_device(fm_status (*run)(const void *, const fm_exec *), const void *problem,
                               const fm_exec *exec) {
  (void)run, (void)problem, (void)exec;
  return refuse();
}
