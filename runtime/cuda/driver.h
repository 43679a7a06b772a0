// The CUDA driver, loaded at run time so that one binary works with or without it.
#pragma once
#include <cuda.h>

#include "runtime/device.h"
#include "runtime/gpu.h"

// CUDA's headers rename some functions (cuMemAlloc is cuMemAlloc_v2), so names are expanded before they are quoted.
#define TIDE_QUOTE(name) #name
#define TIDE_DECLARE_SYMBOL(name) __typeof__(&(name)) name; // NOLINT(bugprone-macro-parentheses)
#define TIDE_LOAD_SYMBOL(name) loaded.name = (__typeof__(&(name)))tide_find_symbol(library, TIDE_QUOTE(name));

// clang-format off
#define TIDE_DRIVER_SYMBOLS(X)                                                                                         \
  X(cuInit) X(cuDriverGetVersion) X(cuGetErrorString) X(cuDeviceGet) X(cuDeviceGetName) X(cuDeviceGetAttribute)        \
  X(cuDeviceTotalMem) X(cuDevicePrimaryCtxRetain) X(cuCtxSetCurrent) X(cuStreamCreate) X(cuStreamSynchronize)          \
  X(cuMemAlloc) X(cuMemFree) X(cuMemHostAlloc) X(cuMemcpyHtoDAsync) X(cuMemcpyDtoHAsync) X(cuDeviceGetCount)           \
  X(cuModuleLoadData) X(cuModuleGetFunction) X(cuFuncSetAttribute) X(cuLaunchKernelEx) X(cuEventCreate)                \
  X(cuEventRecord) X(cuEventSynchronize) X(cuEventElapsedTime) X(cuStreamBeginCapture) X(cuStreamEndCapture)           \
  X(cuGraphInstantiateWithFlags) X(cuGraphLaunch) X(cuGraphDestroy) X(cuGraphExecDestroy) X(cuTensorMapEncodeTiled)  \
  X(cuStreamWaitEvent) X(cuMemGetInfo)
// clang-format on

typedef struct {
  TIDE_DRIVER_SYMBOLS(TIDE_DECLARE_SYMBOL)
} tide_driver_symbols;

extern tide_driver_symbols tide_driver;
extern CUstream tide_stream;
extern bool tide_compile_only;
extern bool tide_emulating; // the card stands in for an older one, so kernels go through that one's PTX

// NCCL's watchdog thread sets this to the cause, and tide_nccl_check raises it.
extern const char *_Atomic tide_link_error;
#define TIDE_BROKEN_LINK "NCCL lost its link to another rank: %s. NCCL_DEBUG=WARN says more"

// Makes the ranks agree before each replay of the graph that is being recorded.
void tide_graph_note_transfers(uint64_t digest);
void tide_graphs_destroy(void); // all of them, as the process ends

void tide_check_driver(CUresult result, const char *call);
// Calls the driver and fails if it does. Does nothing when only compiling.
#define TIDE_DRIVER(name, ...) (tide_compile_only ? (void)0 : tide_check_driver(tide_driver.name(__VA_ARGS__), #name))
// The same, for a call that takes GPU memory: if the pool's cache has all of that, it is released for a second try.
#define TIDE_DRIVER_WITH_MEMORY(name, ...)                                                                             \
  do {                                                                                                                 \
    CUresult first = tide_compile_only ? CUDA_SUCCESS : tide_driver.name(__VA_ARGS__);                                 \
    if (first == CUDA_ERROR_OUT_OF_MEMORY) tide_reclaim_gpu_memory();                                                  \
    tide_check_driver(first == CUDA_ERROR_OUT_OF_MEMORY ? tide_driver.name(__VA_ARGS__) : first, #name);               \
  } while (0)
