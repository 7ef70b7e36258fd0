/* A lane runs until it needs another, and a wave until all of it is at a barrier. So a missing
 * barrier shows as a wrong result, whichever side it would have held back: every other block runs
 * its lanes and waves from the last to the first. */
#include "fibers.h"

#include <memory>
#include <stdio.h>
#include <string.h>
#include <thread>

/* swapcontext makes a system call at every switch. */
extern "C" void switch_stacks(void **leaving, void *entering);
asm(R"(.pushsection .text
switch_stacks:
  push %rbx; push %rbp; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi); mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbp; pop %rbx
  ret
.popsection)");

namespace emulator {
namespace {

constexpr int SAVED_REGISTERS = 6;
constexpr size_t STACK_BYTES = (128 << 10) + 192; /* the rest spreads them over the cache's sets */

struct wave {
  uint64_t ready, at_meeting, at_barrier; /* lanes; the others run, or have returned */
  const char *instruction;
  meeting meetings[2];
  int next;
};

struct grid {
  const kernel &code;
  void *const *arguments;
  dim3 blocks;
  int threads;
  size_t shared_bytes;
  uint64_t started = 0;

  bool has_more() const { return started < (uint64_t)blocks.x * blocks.y * blocks.z; }
};

struct block {
  char *const stacks = map_guarded(MOST_THREADS * STACK_BYTES);
  char *const shared = map_guarded(MOST_SHARED_BYTES);
  grid *of = nullptr;
  void *host = nullptr, *suspended[MOST_THREADS] = {};
  wave waves[MOST_THREADS / WAVE] = {};
  int wave_count = 0;
  bool backwards = false;
  two<int> votes = {}, outcome = {};

  ~block() {
    unmap_guarded(stacks, MOST_THREADS * STACK_BYTES);
    unmap_guarded(shared, MOST_SHARED_BYTES);
  }

  bool opens_meeting(wave &w) {
    if (!w.at_meeting)
      return false;
    if (w.at_barrier)
      fault("some lanes of a wave are at a barrier, and others at an instruction of the wave");
    w.meetings[w.next].present = w.ready = std::exchange(w.at_meeting, 0);
    w.next ^= 1;
    w.meetings[w.next].given = 0;
    return true;
  }

  /* -1 when all have returned. */
  int next_thread(int index) {
    for (bool released = false;; index += backwards ? -1 : 1) {
      if (index < 0 || index == wave_count) {
        if (std::exchange(released, true))
          return -1;
        outcome = std::exchange(votes, {});
        for (index = 0; index < wave_count; index++)
          waves[index].ready = std::exchange(waves[index].at_barrier, 0);
        index = backwards ? wave_count - 1 : 0;
      }
      if (wave &w = waves[index]; w.ready || opens_meeting(w)) {
        const int chosen = backwards ? 63 - __builtin_clzll(w.ready) : __builtin_ctzll(w.ready);
        w.ready ^= uint64_t{1} << chosen;
        return index * WAVE + chosen;
      }
    }
  }

  void pass_on(void **leaving, int wave_index) {
    const int thread = next_thread(wave_index);
    threadIdx.x = thread;
    if (thread < 0)
      switch_stacks(leaving, host);
    else if (leaving != &suspended[thread])
      switch_stacks(leaving, suspended[thread]);
  }

  void yield() { pass_on(&suspended[threadIdx.x], (int)(threadIdx.x / WAVE)); }
};

thread_local block *running;

void run_thread() {
  running->of->code.call(running->of->code.function, running->of->arguments);
  running->yield();
}

void run_block(block &b) {
  const int threads = b.of->threads;
  memset(dynamic_shared(), 0xff, b.of->shared_bytes);
  b.wave_count = (threads + WAVE - 1) / WAVE;
  for (int thread = 0; thread < threads; thread++) {
    void **entry = (void **)(b.stacks + (thread + 1) * STACK_BYTES) - 2;
    *entry = (void *)run_thread;
    b.suspended[thread] = (void *)(entry - SAVED_REGISTERS);
    b.waves[thread / WAVE].ready |= uint64_t{1} << thread % WAVE;
  }
  b.pass_on(&b.host, b.backwards ? b.wave_count - 1 : 0);
  b.backwards = !b.backwards;
}

void run_remaining(grid &all) {
  static thread_local const auto own = std::make_unique<block>();
  running = own.get();
  running->of = &all;
  gridDim = all.blocks;
  blockDim = all.threads;
  while (all.has_more()) {
    const uint64_t number = all.started++;
    blockIdx =
        dim3(number % gridDim.x, number / gridDim.x % gridDim.y, number / gridDim.x / gridDim.y);
    run_block(*running);
  }
}

} // namespace

void fault(const char *what) {
  fprintf(stderr, "emulator: thread %u of block (%u, %u, %u): %s\n", threadIdx.x, blockIdx.x,
          blockIdx.y, blockIdx.z, what);
  abort();
}

void *dynamic_shared() {
  return running->shared + (MOST_SHARED_BYTES - running->of->shared_bytes) / 16 * 16;
}

meeting &next_meeting() {
  wave &own = running->waves[threadIdx.x / WAVE];
  return own.meetings[own.next];
}

const meeting &attend(const char *instruction) {
  wave &own = running->waves[threadIdx.x / WAVE];
  if (own.at_meeting && own.instruction != instruction)
    fault("the lanes of a wave are at different instructions");
  own.instruction = instruction;
  own.at_meeting |= uint64_t{1} << lane();
  const meeting &attended = own.meetings[own.next];
  running->yield();
  return attended;
}

two<int> barrier(bool vote) {
  ++(vote ? running->votes.y : running->votes.x);
  running->waves[threadIdx.x / WAVE].at_barrier |= uint64_t{1} << lane();
  running->yield();
  return running->outcome;
}

void run_grid(const kernel &code, void *const *arguments, dim3 blocks, int threads,
              size_t shared_bytes) {
  grid all = {code, arguments, blocks, threads, shared_bytes};
  run_remaining(all);
}

/* Another thread of the host has shared memory of its own. */
void wait_a_little() {
  if (running->of->has_more())
    std::thread(run_remaining, std::ref(*running->of)).join();
  std::this_thread::yield();
}

} // namespace emulator
