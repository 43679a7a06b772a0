#include "runtime/cuda/driver.h"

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
