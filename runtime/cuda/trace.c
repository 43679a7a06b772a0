// Records what the GPU runs, through CUPTI's activity API.
//
// CUPTI asks for buffers and returns them from threads of its own, so those callbacks only allocate and link. The
// records are read on our thread, once the trace has stopped.
#include <cupti.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "runtime/cuda/driver.h"
#include "runtime/measure.h"

// clang-format off
#define CUPTI_SYMBOLS(X)                                                                                               \
  X(cuptiGetResultString) X(cuptiGetTimestamp) X(cuptiActivityRegisterCallbacks) X(cuptiActivityEnable)                \
  X(cuptiActivityDisable) X(cuptiActivityFlushAll) X(cuptiActivityGetNextRecord) X(cuptiActivityGetNumDroppedRecords)  \
  X(cuptiActivityPushExternalCorrelationId) X(cuptiActivityPopExternalCorrelationId)
// clang-format on

static struct cupti_symbols { CUPTI_SYMBOLS(TIDE_DECLARE_SYMBOL) } cupti;

// Tags are reported only for calls that are themselves recorded. cuBLASLt launches through both APIs.
static const CUpti_ActivityKind KINDS[] = {CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL,
                                           CUPTI_ACTIVITY_KIND_MEMCPY,
                                           CUPTI_ACTIVITY_KIND_MEMSET,
                                           CUPTI_ACTIVITY_KIND_DRIVER,
                                           CUPTI_ACTIVITY_KIND_RUNTIME,
                                           CUPTI_ACTIVITY_KIND_EXTERNAL_CORRELATION};
enum { KIND_COUNT = sizeof KINDS / sizeof *KINDS, BUFFER_BYTES = 4 << 20 };

typedef struct buffer {
  _Alignas(8) uint8_t records[BUFFER_BYTES]; // first, so that its address is the buffer's
  size_t used;
  struct buffer *next;
} buffer;

static buffer *_Atomic filled;
static uint64_t origin;
static bool tracing, tagged;

static void CUPTIAPI lend_buffer(uint8_t **records, size_t *bytes, size_t *most_records) {
  buffer *fresh = calloc(1, sizeof *fresh);
  *records = (uint8_t *)fresh;
  *bytes = fresh ? BUFFER_BYTES : 0;
  *most_records = 0;
}

static void CUPTIAPI keep_buffer(CUcontext context, uint32_t stream, uint8_t *records, size_t bytes, size_t used) {
  (void)context, (void)stream, (void)bytes;
  buffer *full = (buffer *)records;
  if (!full) return;
  full->used = used;
  full->next = atomic_load(&filled);
  while (!atomic_compare_exchange_weak(&filled, &full->next, full)) continue;
}

static void check(CUptiResult result) {
  if (result == CUPTI_SUCCESS) return;
  const char *reason = NULL;
  cupti.cuptiGetResultString(result, &reason);
  tide_fail("CUPTI failed: %s (is another profiler attached?)", reason ? reason : "unknown error");
}

static void load(void) {
  if (cupti.cuptiActivityEnable) return;
  void *library = tide_open_library("libcupti.so." TIDE_CUDA_MAJOR,
                                    "cannot load CUPTI; add the CUDA Toolkit's extras/CUPTI/lib64 to LD_LIBRARY_PATH");
  struct cupti_symbols loaded;
  CUPTI_SYMBOLS(TIDE_LOAD_SYMBOL)
  cupti = loaded;
}

static void disable(void) {
  for (int i = 0; i < KIND_COUNT; i++) cupti.cuptiActivityDisable(KINDS[i]);
}

void tide_trace_start(void) {
  tide_gpu();
  tide_synchronize();
  if (tide_compile_only) return;
  load();
  tide_trace_read(NULL);
  check(cupti.cuptiActivityRegisterCallbacks(lend_buffer, keep_buffer));
  for (int i = 0; i < KIND_COUNT; i++) {
    CUptiResult result = cupti.cuptiActivityEnable(KINDS[i]);
    if (result != CUPTI_SUCCESS) disable();
    check(result);
  }
  cupti.cuptiGetTimestamp(&origin);
  tracing = true;
}

void tide_trace_tag(uint64_t tag) {
  uint64_t last = 0;
  if (tagged) cupti.cuptiActivityPopExternalCorrelationId(CUPTI_EXTERNAL_CORRELATION_KIND_CUSTOM0, &last);
  tagged = tracing && tag != 0;
  if (tagged) cupti.cuptiActivityPushExternalCorrelationId(CUPTI_EXTERNAL_CORRELATION_KIND_CUSTOM0, tag);
}

void tide_trace_stop(void) {
  if (!tracing) return;
  tide_trace_tag(0);
  tracing = false;
  CUresult waited = tide_driver.cuStreamSynchronize(tide_stream);
  cupti.cuptiActivityFlushAll(0);
  disable();
  check(cupti.cuptiActivityFlushAll(CUPTI_ACTIVITY_FLAG_FLUSH_FORCED));
  tide_check_driver(waited, "cuStreamSynchronize");
  size_t dropped = 0;
  cupti.cuptiActivityGetNumDroppedRecords(NULL, 0, &dropped);
  if (dropped) tide_fail("CUPTI lost %zu records; profile less work", dropped);
}

static tide_activity timed(const char *name, uint64_t start, uint64_t end, uint32_t launch) {
  return (tide_activity){name, (double)(int64_t)(start - origin) * 1e-9, (double)(int64_t)(end - start) * 1e-9, launch};
}

static void read_record(const CUpti_Activity *record, const tide_trace_reader *reader) {
  tide_activity activity = {0};
  if (record->kind == CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL) {
    const CUpti_ActivityKernel9 *kernel = (const void *)record; // CUDA 12.4's; later ones only add fields
    activity = timed(kernel->name ? kernel->name : "kernel", kernel->start, kernel->end, kernel->correlationId);
    activity.blocks = (int64_t)kernel->gridX * kernel->gridY * kernel->gridZ;
    activity.threads = (int64_t)kernel->blockX * kernel->blockY * kernel->blockZ;
    activity.registers = kernel->registersPerThread;
    activity.shared_bytes = kernel->staticSharedMemory + kernel->dynamicSharedMemory;
  } else if (record->kind == CUPTI_ACTIVITY_KIND_MEMCPY) {
    const CUpti_ActivityMemcpy5 *copy = (const void *)record;
    const char *name = copy->copyKind == CUPTI_ACTIVITY_MEMCPY_KIND_HTOD   ? "memcpy to cuda"
                       : copy->copyKind == CUPTI_ACTIVITY_MEMCPY_KIND_DTOH ? "memcpy to cpu"
                                                                           : "memcpy";
    activity = timed(name, copy->start, copy->end, copy->correlationId);
  } else if (record->kind == CUPTI_ACTIVITY_KIND_MEMSET) {
    const CUpti_ActivityMemset4 *fill = (const void *)record;
    activity = timed("memset", fill->start, fill->end, fill->correlationId);
  } else if (record->kind == CUPTI_ACTIVITY_KIND_EXTERNAL_CORRELATION) {
    const CUpti_ActivityExternalCorrelation *link = (const void *)record;
    reader->launch(reader->data, link->correlationId, link->externalId);
  }
  if (activity.seconds > 0) reader->activity(reader->data, &activity); // an unfinished one has no end
}

void tide_trace_read(const tide_trace_reader *reader) {
  for (buffer *full = atomic_exchange(&filled, NULL), *next = NULL; full; full = next) {
    CUpti_Activity *record = NULL;
    while (reader && cupti.cuptiActivityGetNextRecord(full->records, full->used, &record) == CUPTI_SUCCESS)
      read_record(record, reader);
    next = full->next;
    free(full);
  }
}
