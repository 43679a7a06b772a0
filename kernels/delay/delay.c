// Keeps the GPU busy for a while. tide.bench queues work behind it, which then runs with no wait for the host.
#include "kernels/common/host.h"

typedef struct {
  double seconds;
} delay_args;

static void delay(const delay_args *args, tide_tensor *results) {
  (void)results;
  if (!(args->seconds >= 0 && args->seconds <= 1)) tide_fail("seconds must be from 0 to 1, got %g", args->seconds);
  tide_gpu();
  int64_t nanoseconds = (int64_t)(args->seconds * 1e9);
  tide_launch(&(tide_kernel){"kernels/delay/delay.cu", "delay", .blocks = 1, .threads = 1}, &nanoseconds);
}

TIDE_OP(delay, delay_args, TIDE_ARG(seconds))
