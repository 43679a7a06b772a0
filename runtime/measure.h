// Measuring the GPU's work: runtime/cuda implements it, or runtime/no_cuda in a build without CUDA.
#pragma once
#include "runtime/tide.h"

enum { TIDE_MARKS = 1024 };
void tide_gpu_mark(int mark);              // notes when the GPU reaches this point of its queue
double tide_gpu_between(int from, int to); // seconds; waits for both marks
int tide_gpu_cuda_version(void);           // the newest that the driver supports, such as 13000

// A kernel, a copy or a fill that the GPU ran.
typedef struct {
  const char *name;
  double start, seconds; // from the start of the trace
  uint32_t launch;       // numbers the call that queued it; a graph's kernels share one
  int64_t blocks, threads, registers, shared_bytes;
} tide_activity;

typedef struct {
  void (*activity)(void *data, const tide_activity *activity);
  void (*launch)(void *data, uint32_t launch, uint64_t tag); // may come before or after the launch's activities
  void *data;
} tide_trace_reader;

void tide_trace_start(void);
void tide_trace_tag(uint64_t tag); // for the launches that follow; 0 for none
void tide_trace_stop(void);
void tide_trace_read(const tide_trace_reader *reader); // the last trace, once; never fails
