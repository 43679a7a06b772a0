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

double tide_timed_launch(const tide_kernel *kernel, const void *params) {
  static CUevent events[2];
  for (int i = 0; i < 2; i++)
    if (!events[i]) TIDE_DRIVER(cuEventCreate, &events[i], CU_EVENT_DEFAULT);
  TIDE_DRIVER(cuEventRecord, events[0], tide_stream);
  tide_launch(kernel, params);
  TIDE_DRIVER(cuEventRecord, events[1], tide_stream);
  TIDE_DRIVER(cuEventSynchronize, events[1]);
  float milliseconds = 0;
  TIDE_DRIVER(cuEventElapsedTime, &milliseconds, events[0], events[1]);
  return milliseconds / 1e3;
}
