// How a kernel reports a bad id without trapping, which would ruin the CUDA context. Shared by host and device code.
#pragma once

typedef struct {
  int raised;
  const char *op, *format; // host strings; the format takes the value and the limit as %lld
  long long value, limit;
} tide_fault;

typedef struct {
  tide_fault *record;
  const char *op, *format;
} tide_fault_site;

#ifdef __CUDACC__
#define TIDE_INLINE __device__ __forceinline__
#define TIDE_CLAIM(flag) (atomicExch(flag, 1) == 0)
#else
#define TIDE_INLINE static inline
#define TIDE_CLAIM(flag) (__atomic_exchange_n(flag, 1, __ATOMIC_RELAXED) == 0)
#endif

// The first report stands until it has been raised.
TIDE_INLINE void tide_report(tide_fault_site site, long long value, long long limit) {
  if (*(volatile int *)&site.record->raised || !TIDE_CLAIM(&site.record->raised)) return;
  site.record->op = site.op;
  site.record->format = site.format;
  site.record->value = value;
  site.record->limit = limit;
}
