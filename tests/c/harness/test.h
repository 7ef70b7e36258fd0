/* Declaring tests and reporting their failures. A test has one outcome for each back end. */
#ifndef TEST_H
#define TEST_H

#include <fulmen.h>
#include <inttypes.h>
#include <stdbool.h>

#define COUNT(array) ((int)(sizeof(array) / sizeof((array)[0])))
#define PRINTF_LIKE(position) __attribute__((format(printf, position, (position) + 1)))

enum test_flags {
  QUICK = 1,    /* in the subset that --quick runs: small enough for racecheck */
  GPU_ONLY = 2, /* too large for a CPU, or meaningless there */
  CPU_ONLY = 4,
};

void test_register(const char *name, void (*body)(void), int flags);

#define TEST(name, flags)                                          \
  static void name(void);                                          \
  __attribute__((constructor)) static void register_##name(void) { \
    test_register(#name, name, flags);                             \
  }                                                                \
  static void name(void)

/* Runs its body on each chosen back end, and frees what each pass allocated. `work` counts the
 * case's multiply-adds: the reference sits out the cases that would take it long. Do not break. */
#define FOR_EACH_BACKEND(work) while (next_backend((double)(work)))
bool next_backend(double work);

/* The back end of this pass, forced, with its device and no workspace. */
fm_context backend_context(void);
bool backend_is_gpu(void);

/* The build's kind of GPU, and CUDA in a build that has none. */
fm_device_type gpu_type(void);

/* A failure's report names the case, such as its shape, and then the variant within it. */
PRINTF_LIKE(1) void describe_case(const char *format, ...);
PRINTF_LIKE(1) void describe_variant(const char *format, ...);

/* Records a failure and returns false; the test goes on. */
PRINTF_LIKE(1) bool fail(const char *format, ...);

/* Gives up on this test on this back end, when the process is no longer fit to go on. */
PRINTF_LIKE(1) _Noreturn void fail_fatally(const char *format, ...);

#define EXPECT(condition) ((condition) ? true : fail("%s:%d: %s", __FILE__, __LINE__, #condition))
#define EXPECT_OK(call) expect_ok(call, #call)
bool expect_ok(fm_status status, const char *what);

static inline int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t max(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t clamp(int64_t x, int64_t low, int64_t high) { return min(max(x, low), high); }

#endif
