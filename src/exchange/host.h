/* A round on the CPU. The plans in *_host.c walk the tables and hand rows to one back end's
 * fm_row_kernels. */
#ifndef FM_EXCHANGE_HOST_H
#define FM_EXCHANGE_HOST_H

#include "exchange/exchange.h"

/* out = 0 + weights[0] * rows[0] + ... + addend, in fp32 and in that order. */
typedef struct fm_terms {
  int32_t count;
  fm_dtype dtype, addend_dtype;
  const void *addend; /* optional */
  const void *rows[FM_MAX_CHOICES];
  float weights[FM_MAX_CHOICES];
} fm_terms;

/* Leaves the arrays alone, as they are large. */
static inline void fm_terms_begin(fm_terms *terms, fm_dtype dtype) {
  terms->count = 0;
  terms->dtype = dtype;
  terms->addend = NULL;
}

typedef struct fm_row_kernels {
  void (*quantize)(const uint16_t *x, fm_dtype dtype, int64_t width, bool power_of_two,
                   uint8_t *codes, float *scales);
  void (*sum)(const fm_terms *terms, int64_t width, fm_dtype dtype, void *out);
  /* Optional: a non-temporal copy, and what must follow such copies before others read them. */
  void (*stream)(void *to, const void *from, size_t bytes);
  void (*fence)(void);
  bool threaded;
} fm_row_kernels;

typedef struct fm_host_job {
  const void *problem;
  const fm_row_kernels *kernels;
  const fm_exec *exec;
  uint64_t round;
  bool streams;      /* set by fm_host_for */
  uint32_t checksum; /* for the notices */
} fm_host_job;

/* What a plan does in each phase. */
typedef struct fm_host_plan {
  /* Fills in every peer's rows, table and count, or returns false if they overflow. */
  bool (*send)(fm_host_job *job);
  /* All peers have sent. Returns false if their rows overflow. */
  bool (*receive)(fm_host_job *job);
  /* Writes what the outputs of a failed group hold. */
  void (*blank)(const fm_host_job *job);
} fm_host_plan;

extern const fm_host_plan fm_all_to_all_plan, fm_dispatch_plan, fm_combine_plan;

/* Runs any exchange's problem. */
fm_status fm_host_run(const void *problem, const fm_exec *exec, const fm_row_kernels *kernels);

/* Calls `run` for items 0 to items - 1 of each of `parts`, which write about `bytes` in all. */
typedef void fm_host_item(const fm_host_job *job, int64_t part, int64_t item);
void fm_host_for(fm_host_job *job, int64_t parts, int64_t items, int64_t bytes, fm_host_item *run);

/* Before any thread writes the rows: gives a slot its place if the peer is staged, or returns false
 * if its message is full. */
bool fm_host_reserve(const fm_host_job *job, int64_t peer, int64_t slot);

/* Where a rank first occurs in a list that has it. */
static inline int32_t fm_host_find(const int32_t *ranks, int32_t rank) {
  int32_t i = 0;
  while (ranks[i] != rank)
    i++;
  return i;
}

void fm_host_copy(const fm_host_job *job, void *to, const void *from, int64_t bytes);

/* A tensor's row, and its scales if the round has any. */
typedef struct fm_host_row {
  char *values, *scales;
  int64_t scale_size, scale_step; /* in bytes */
} fm_host_row;

/* Row [i, j] of tensors whose last dimension is number `last`. */
fm_host_row fm_host_row_of(const fm_view *values, const fm_view *scales, int last, int64_t i,
                           int64_t j);
void fm_host_pack(const fm_host_job *job, char *slot, fm_host_row from);
void fm_host_unpack(const fm_host_job *job, fm_host_row to, const char *slot);

/* The transport's part: gives each peer its notice, and waits for theirs. */
void fm_host_post(const fm_exchange *exchange, uint64_t round, uint32_t checksum);
void fm_host_await(const fm_exchange *exchange, uint64_t round);

#endif
