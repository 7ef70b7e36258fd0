/* Memory, timing and graphs for the examples, on the GPU or the CPU. Any failure ends the program.
 */
#ifndef EXAMPLES_MACHINE_H
#define EXAMPLES_MACHINE_H

#include <fulmen.h>

void require(fm_status status);

/* The GPU if Fulmen can run on it. From here on, "device" means the one chosen. */
fm_device_type choose_device(void);
double milliseconds_when_idle(void);

/* A stream that can be captured, and that keeps its order with the copies below. NULL on a CPU. */
void *device_stream(void);

/* On a GPU, a graph of what work(data) puts on that stream. On a CPU, a replay calls it. */
typedef struct recording {
  void (*work)(const void *data);
  const void *data;
  void *graph;
} recording;

recording record(void (*work)(const void *data), const void *data);
void replay(recording recorded);
void forget(recording recorded);

void *device_alloc(size_t bytes);
void free_everything(void);

#define TENSOR(dtype, ...)                                                        \
  device_tensor(dtype, (int)(sizeof((int64_t[]){__VA_ARGS__}) / sizeof(int64_t)), \
                (int64_t[]){__VA_ARGS__})
fm_tensor device_tensor(fm_dtype dtype, int ndim, const int64_t *shape);
fm_tensor host_tensor(fm_dtype dtype, int ndim, const int64_t *shape);
size_t tensor_bytes(fm_tensor tensor);

/* These fill a tensor on the device and return it: from the host, with bf16 of unit variance, and
 * with consecutive i32. */
fm_tensor filled(fm_tensor tensor, const void *values);
fm_tensor randomized(fm_tensor tensor);
fm_tensor counting_from(int64_t first, fm_tensor tensor);

/* Copies of a tensor on the device, or of one index of its first dimension. */
fm_tensor to_host(fm_tensor tensor);
fm_tensor row_to_host(fm_tensor tensor, int64_t row);

#endif
