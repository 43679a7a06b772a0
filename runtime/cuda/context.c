// The CUDA context, which tide shares with the other libraries in its process.
#include "runtime/cuda/driver.h"
#include "runtime/ranks.h"

static void *driver_function(const char *name) {
  static void *library;
  if (!library) library = tide_open_library("libcuda.so.1", "no NVIDIA driver is installed");
  return tide_find_symbol(library, name);
}

int tide_gpu_ordinal(void) {
  tide_gpu();
  CUdevice card = 0;
  if (!tide_compile_only)
    tide_check_driver(((CUresult(*)(CUdevice *))driver_function("cuCtxGetDevice"))(&card), "cuCtxGetDevice");
  return card;
}

void tide_gpu_wait_for_all(void) {
  tide_gpu();
  if (!tide_compile_only)
    tide_check_driver(((CUresult(*)(void))driver_function("cuCtxSynchronize"))(), "cuCtxSynchronize");
  tide_nccl_check();
}
