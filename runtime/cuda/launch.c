// Launches kernels, loading each variant on first use.
#include <inttypes.h>

#include "runtime/cuda/compiler.h"
#include "runtime/cuda/driver.h"
#include "runtime/cuda/table.h"

typedef struct {
  bool loaded;
  CUfunction function;
  int shared_bytes; // what the driver has been told to allow
} variant;

static variant *find_variant(const tide_kernel *kernel) {
  static tide_table variants;
  size_t defines = 0;
  while (defines < TIDE_MAX_DEFINES && kernel->defines[defines].name) defines++;
  size_t key_bytes = offsetof(tide_kernel, defines) + defines * sizeof(tide_define);
  variant *found = tide_table_record(&variants, kernel, key_bytes, sizeof *found);
  if (!found->loaded) {
    tide_cubin cubin = tide_compile(kernel);
    CUmodule module = NULL;
    TIDE_DRIVER_WITH_MEMORY(cuModuleLoadData, &module, cubin.data);
    TIDE_DRIVER_WITH_MEMORY(cuModuleGetFunction, &found->function, module, kernel->entry);
    found->loaded = true;
  }
  return found;
}

void tide_launch(const tide_kernel *kernel, const void *params) {
  if (kernel->blocks == 0) return;
  if (kernel->blocks > INT32_MAX)
    tide_fail("the input is too large: it needs %" PRId64 " blocks of threads, and the limit is 2^31 - 1",
              kernel->blocks);
  variant *found = find_variant(kernel);
  if (kernel->shared_bytes > found->shared_bytes) {
    if (kernel->shared_bytes > tide_gpu()->shared_bytes)
      tide_fail("%s needs %d bytes of shared memory, and %s has %d", kernel->entry, kernel->shared_bytes,
                tide_gpu()->name, tide_gpu()->shared_bytes);
    TIDE_DRIVER(cuFuncSetAttribute, found->function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                kernel->shared_bytes);
    found->shared_bytes = kernel->shared_bytes;
  }
  // In a graph, a kernel may start before the last one ends: see await_earlier_kernels. Its blocks then crowd onto the
  // multiprocessors that free up first, which slows the kernels with few, long blocks: those with tiles in shared
  // memory.
  bool overlaps = tide_graph_recording() && tide_gpu()->architecture == 90 && kernel->shared_bytes == 0;
  CUlaunchAttribute overlap = {CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
                               .value.programmaticStreamSerializationAllowed = 1};
  CUlaunchConfig config = {.gridDimX = (unsigned)kernel->blocks,
                           .gridDimY = 1,
                           .gridDimZ = 1,
                           .blockDimX = (unsigned)kernel->threads,
                           .blockDimY = 1,
                           .blockDimZ = 1,
                           .sharedMemBytes = (unsigned)kernel->shared_bytes,
                           .hStream = tide_stream,
                           .attrs = &overlap,
                           .numAttrs = overlaps};
  TIDE_DRIVER_WITH_MEMORY(cuLaunchKernelEx, &config, found->function, (void *[]){(void *)params},
                          NULL); // for its stack
}
