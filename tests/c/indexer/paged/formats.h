/* The formats of the indexer's vectors and pages, written from fulmen/paged_indexer.h alone. */
#ifndef PAGED_FORMATS_H
#define PAGED_FORMATS_H

#include "harness/harness.h"

typedef enum format { FP8, FP4, BF16, FORMAT_COUNT } format;
enum { FP4_BLOCK = 32, UE8M0_ONE = 127, UE8M0_NAN = 255 };

const char *format_name(format kind);

/* Vectors as preparation writes them: e4m3 and f32, u8 and u8, or bf16 and no scales. */
typedef struct vectors {
  fm_tensor elements, scales;
} vectors;

/* Zeros, [count, heads, dim], or [count, dim] if `heads` is 0. */
vectors vectors_new(format kind, int64_t count, int64_t heads, int64_t dim);
format format_of(const vectors *v);
int64_t dim_of(const vectors *v);

/* Normal numbers, or for FP4 every code alike; or integers that every back end sums exactly. */
void vectors_fill(const vectors *v, bool integers);
/* Sets every byte under one index of the first dimension. */
void vectors_fill_bytes(const vectors *v, int64_t row, int byte);

double e2m1_value(int code);
/* Element `index`, counted across vectors, without any scale. */
double unscaled_element(const vectors *v, int64_t index);
/* All elements, with FP4's scales applied but not FP8's. */
double *vectors_as_doubles(const vectors *v);

/* Pages for keys like these, with `byte` everywhere. */
fm_tensor cache_new(const vectors *keys, int64_t pages, int64_t page_size, int byte);
void cache_put(const fm_tensor *cache, int64_t slot, const vectors *keys, int64_t row);

#endif
