/* A build without CUDA has no GPU back end, so no test gets here. */
#include "gpu.h"
#include "test.h"

#pragma GCC diagnostic ignored "-Wunused-parameter"

static _Noreturn void absent(void) { fail_fatally("the tests were built without CUDA"); }

// NOLINTBEGIN(misc-unused-parameters)
void *gpu_alloc(size_t bytes) { absent(); }
void gpu_fill(void *memory, int byte, size_t bytes) { absent(); }
void gpu_copy(void *to, const void *from, size_t bytes) { absent(); }
void gpu_wait(void) { absent(); }
void *gpu_stream(void) { absent(); }
void gpu_capture_begin(void *stream) { absent(); }
void *gpu_capture_end(void *stream) { absent(); }
void gpu_replay(void *graph, void *stream) { absent(); }
// NOLINTEND(misc-unused-parameters)
