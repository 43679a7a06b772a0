// Times the GPU's queue with events.
#include "runtime/cuda/driver.h"
#include "runtime/measure.h"

static CUevent events[TIDE_MARKS];

void tide_gpu_mark(int mark) {
  tide_gpu();
  if (!events[mark]) TIDE_DRIVER(cuEventCreate, &events[mark], CU_EVENT_DEFAULT);
  TIDE_DRIVER(cuEventRecord, events[mark], tide_stream);
}

double tide_gpu_between(int from, int to) {
  tide_gpu();
  tide_synchronize();
  float milliseconds = 0;
  TIDE_DRIVER(cuEventElapsedTime, &milliseconds, events[from], events[to]);
  return milliseconds * 1e-3;
}

int tide_gpu_cuda_version(void) {
  tide_gpu();
  int version = 0;
  TIDE_DRIVER(cuDriverGetVersion, &version);
  return version;
}
