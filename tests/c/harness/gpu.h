/* The little of the GPU runtime that the tests need. A runtime error is fatal, and what these
 * functions create is released with the scope. */
#ifndef GPU_H
#define GPU_H

#include <stddef.h>

void *gpu_alloc(size_t bytes);
void gpu_fill(void *memory, int byte, size_t bytes);
void gpu_copy(void *to, const void *from, size_t bytes); /* in either direction */
void gpu_wait(void);

void *gpu_stream(void);
void gpu_capture_begin(void *stream);
void *gpu_capture_end(void *stream); /* returns the graph */
void gpu_replay(void *graph, void *stream);

#endif
