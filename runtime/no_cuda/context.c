// Without CUDA there is no context to share, and tide_gpu says so.
#include "runtime/device.h"
#include "runtime/gpu.h"

int tide_gpu_ordinal(void) { return tide_gpu(), 0; }
void tide_gpu_wait_for_all(void) { tide_gpu(); }
