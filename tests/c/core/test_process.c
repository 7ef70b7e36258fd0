/* Calls that are interrupted, and calls in a forked process. */
#include "examples.h"
#include "tensor/basic/fixture.h"

#include <sys/wait.h>
#include <unistd.h>

static int32_t count_and_stop(void *asked) { return ++*(int *)asked; }

/* Hours of work on a few bytes. */
TEST(a_long_call_stops_when_it_is_interrupted, CPU_ONLY) {
  float one = 1;
  const fm_plain_matmul_args args = {
      .struct_size = sizeof args,
      .a = {&one, FM_F32, 2, {256, 1 << 30}, .flags = FM_TENSOR_EXACT_STRIDES},
      .b = {&one, FM_F32, 2, {1 << 30, 256}, .flags = FM_TENSOR_EXACT_STRIDES},
      .out = TENSOR(FM_F32, 256, 256)};
  FOR_EACH_BACKEND(0) {
    int asked = 0;
    fm_context context = backend_context();
    context.threads = 3;
    context.interrupted = count_and_stop;
    context.user = &asked;
    EXPECT_OK(fm_plain_matmul_workspace(&args, &context, &context.workspace_bytes));
    context.workspace = scope_alloc(context.workspace_bytes);
    EXPECT(fm_plain_matmul(&args, &context) == FM_INTERRUPTED && asked == 1);
    EXPECT(run(&softmax_op, softmax_op.example(), DENSE));
  }
}

/* OpenMP's threads are not in the child, whose runtime would wait for them. */
TEST(a_forked_process_can_use_threads, CPU_ONLY) {
  const fm_tensor x = TENSOR(FM_F32, 64, 65536), sum = tensor_copy(&x);
  const fm_add_args args = {sizeof args, x, x, sum};
  fill(&x, 2);
  FOR_EACH_BACKEND(0) {
    fm_context context = backend_context();
    context.threads = 4;
    EXPECT_OK(fm_add(&args, &context));
    const pid_t child = fork();
    if (child == 0) {
      alarm(60);
      set(&x, element_count(&x) - 1, 3);
      _exit(fm_add(&args, &context) != FM_OK || get(&sum, element_count(&x) - 1) != 6);
    }
    int ending = -1;
    EXPECT(child > 0 && waitpid(child, &ending, 0) == child && ending == 0);
  }
}
