// One thread that waits, so that the host can fill the queue behind it.
#include "kernels/common/device.cuh"

__device__ int64_t nanoseconds_now() {
  int64_t now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

extern "C" __global__ void delay(uint64_t nanoseconds) {
  int64_t start = nanoseconds_now();
  while (uint64_t(nanoseconds_now() - start) < nanoseconds) continue; // also ends if the clock is set back
}
