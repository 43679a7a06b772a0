// Launches kernels, loading each variant on first use.
#include <inttypes.h>
#include <stdlib.h>

#include "runtime/cuda/compiler.h"
#include "runtime/cuda/driver.h"
#include "runtime/cuda/table.h"
#include "runtime/plan.h"

typedef struct {
  bool loaded;
  CUfunction function;
  int shared_bytes; // what the driver has been told to allow
} variant;

static struct {
  tide_kernel *at;
  int count;
} missed; // by a dry run

static size_t key_bytes(const tide_kernel *kernel) {
  size_t defines = 0;
  while (defines < TIDE_MAX_DEFINES && kernel->defines[defines].name) defines++;
  return offsetof(tide_kernel, defines) + defines * sizeof(tide_define);
}

static variant *find_variant(const tide_kernel *kernel) {
  static tide_table variants;
  return tide_table_record(&variants, kernel, key_bytes(kernel), sizeof(variant));
}

static void load(const tide_kernel *kernels, int count) {
  const tide_cubin *cubins = tide_compile(kernels, count);
  for (int i = 0; i < count; i++) {
    variant *found = find_variant(&kernels[i]);
    CUmodule module = NULL;
    TIDE_DRIVER_WITH_MEMORY(cuModuleLoadData, &module, cubins[i].data);
    TIDE_DRIVER_WITH_MEMORY(cuModuleGetFunction, &found->function, module, kernels[i].entry);
    if (kernels[i].wide_clusters)
      TIDE_DRIVER(cuFuncSetAttribute, found->function, CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1);
    found->loaded = true;
  }
}

static void note_missed(const tide_kernel *kernel) {
  tide_trace_log.is_cold = true;
  for (int i = 0; i < missed.count; i++)
    if (find_variant(&missed.at[i]) == find_variant(kernel)) return;
  missed.at = tide_checked(realloc(missed.at, (size_t)(missed.count + 1) * sizeof *kernel));
  missed.at[missed.count++] = *kernel;
}

void tide_settle_kernels(bool wanted) {
  int count = missed.count;
  missed.count = 0;
  if (wanted && count > 0) load(missed.at, count);
}

void tide_launch(const tide_kernel *kernel, const void *params) {
  if (kernel->blocks == 0) return;
  if (kernel->blocks > INT32_MAX)
    tide_fail("the input is too large: it needs %" PRId64 " blocks of threads, and the limit is 2^31 - 1",
              kernel->blocks);
  variant *found = find_variant(kernel);
  if (!found->loaded) {
    if (tide_dry_run && !kernel->may_not_compile) {
      note_missed(kernel);
      return;
    }
    load(kernel, 1);
  }
  if (kernel->shared_bytes > found->shared_bytes) {
    if (kernel->shared_bytes > tide_gpu()->shared_bytes)
      tide_fail("%s needs %d bytes of shared memory, and %s has %d", kernel->entry, kernel->shared_bytes,
                tide_gpu()->name, tide_gpu()->shared_bytes);
    TIDE_DRIVER(cuFuncSetAttribute, found->function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                kernel->shared_bytes);
    found->shared_bytes = kernel->shared_bytes;
  }
  if (tide_dry_run) return;
  // In a graph, a kernel may start before the last one ends: see await_earlier_kernels. Its blocks then crowd onto the
  // multiprocessors that free up first, which slows the kernels with few, long blocks: those with tiles in shared
  // memory, unless a block takes so much of it that no second one fits.
  bool may_crowd = kernel->shared_bytes > 0 && 2 * kernel->shared_bytes <= tide_gpu()->shared_bytes;
  bool overlaps = tide_graph_recording() && tide_gpu()->architecture == 90 && (!may_crowd || kernel->starts_early);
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
