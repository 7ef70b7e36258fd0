/* Real processes on one GPU, which exchange rows over CUDA IPC and over NCCL. */
#ifndef RANKS_H
#define RANKS_H

#include <cuda_runtime_api.h>
#include <fulmen/exchange.h>
#include <stdbool.h>

enum { RANKS = 3, LOCAL_EXPERTS = 4, CHOICES = 3, MOST_TOKENS = 8, WIDTH = 1100 };

extern int own_rank;
extern const char *scenario; /* named by a failure */

/* Ends the process unless the condition holds. */
#define REQUIRE(condition) require(condition, #condition, __FILE__, __LINE__)
void require(bool holds, const char *condition, const char *file, int line);

/* Collective, through memory that the processes share. */
void meet(void);
void gather(const void *own, void *all, size_t bytes);

/* Dies of SIGKILL, which is a failure unless it comes from here. */
void be_killed(void);

void run_scenarios(void);

/* Collective. NULL where NCCL is not installed. */
void *nccl_communicator(void);

/* A dispatch, a combine of what came, and an all-to-all, with inputs that `stamp` determines. The
 * tensors are in host memory that the GPU reaches, so a graph's can be changed in place. */
typedef struct trip trip;
trip *trip_new(int capacity, bool prereduce);
void trip_stamp(trip *t, int stamp);
void trip_enqueue(trip *t, fm_group *group, const fm_context *context, bool in_phases);
void trip_check(const trip *t);

/* A dispatch and a combine that are to fail, and then must leave no rows and sums of NaN. */
void trip_enqueue_doomed(trip *t, int tokens, fm_group *group, const fm_context *context);
void trip_check_blank(const trip *t, int tokens);

#endif
