/* A block's threads, as fibers that take turns. */
#ifndef EMULATOR_FIBERS_H
#define EMULATOR_FIBERS_H

#include <hip/hip_runtime.h>

namespace emulator {

constexpr int WAVE = FM_HIP_WAVE, MOST_THREADS = 1024;
#ifdef __gfx950__
constexpr size_t MOST_SHARED_BYTES = 160 << 10;
#else
constexpr size_t MOST_SHARED_BYTES = 64 << 10;
#endif

/* What lanes bring to an instruction of the whole wave. */
struct meeting {
  uint64_t present; /* a lane that has returned is not */
  int words[WAVE];
  float a[32][16], b[16][32]; /* [k][row] and [column][k] */
  uint64_t given;             /* the lanes that have put in operands */
};

/* A lane fills in its part of the next meeting, attends it, and may read all parts until it has
 * attended another. Lanes that come for different instructions end the process. */
meeting &next_meeting();
const meeting &attend(const char *instruction);

inline int lane() { return (int)(threadIdx.x % WAVE); }

/* Lets the grid's other blocks run, and the host's other threads. */
void wait_a_little();

[[noreturn]] void fault(const char *what);

void run_grid(const kernel &code, void *const *arguments, dim3 blocks, int threads,
              size_t shared_bytes);

/* Memory that ends within 16 bytes of a page that faults. NULL if there is none. */
char *map_guarded(size_t bytes);
void unmap_guarded(char *memory, size_t bytes);

} // namespace emulator

#endif
