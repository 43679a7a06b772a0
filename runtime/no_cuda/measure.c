// Without CUDA there is no GPU to measure, and tide_gpu says so.
#include "runtime/measure.h"

#include "runtime/gpu.h"

#pragma GCC diagnostic ignored "-Wunused-parameter"

void tide_gpu_mark(int mark) { tide_gpu(); }
double tide_gpu_between(int from, int to) { return tide_gpu(), 0; }
int tide_gpu_cuda_version(void) { return tide_gpu(), 0; }
void tide_trace_start(void) { tide_gpu(); }
void tide_trace_tag(uint64_t tag) {}
void tide_trace_stop(void) {}
void tide_trace_read(const tide_trace_reader *reader) {}
