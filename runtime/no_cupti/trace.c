// Stands in for runtime/cuda/trace.c when the Toolkit has no CUPTI.
#include "runtime/measure.h"

void tide_trace_start(void) { tide_fail("this tide was built without CUPTI; add it to the Toolkit and build again"); }
void tide_trace_tag(uint64_t tag) { (void)tag; }
void tide_trace_stop(void) {}
void tide_trace_read(const tide_trace_reader *reader) { (void)reader; }
