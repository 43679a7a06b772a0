// Checks matrices on the device, a thread for each element, so that the host need not wait for the verdict.
#include "kernels/common/device.cuh"
#include "kernels/linalg/params.h"

KERNEL(screen, screen_params, 256) {
  T *data = static_cast<T *>(p.data);
  i64 at = global_thread();
  if (at < p.count && screen_element(&p, at, data[at])) data[at] = 0;
}
