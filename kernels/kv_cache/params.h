#ifndef TIDE_KV_CACHE_PARAMS_H
#define TIDE_KV_CACHE_PARAMS_H

#include "kernels/common/shared.h"

enum { KV_RESERVE_THREADS = 1024, KV_COPY_THREADS = 256 };

// [B,rows,H,size]
typedef struct {
  void *data;
  int64_t stride[4];
} kv_rows;

// The rows of the cache that one batch entry's chunk goes to.
typedef struct {
  int32_t first, count;
} kv_span;

typedef struct {
  kv_rows k, v, cache_k, cache_v;
  tide_strided lengths, used; // i32 [B]: rows in the cache, and rows of the chunk that count (absent for all)
  kv_span *spans;
  int64_t batch, rows, capacity;
  tide_fault_site bad_length, bad_used, full;
} kv_params;

TIDE_SHARED int32_t *kv_length(const kv_params *p, int64_t entry) {
  return (int32_t *)p->lengths.data + entry * p->lengths.stride[0];
}

// Fills in an entry's span, or reports why it has none.
TIDE_SHARED bool kv_find_span(const kv_params *p, int64_t entry) {
  int64_t first = *kv_length(p, entry);
  int64_t count = p->used.data ? ((const int32_t *)p->used.data)[entry * p->used.stride[0]] : p->rows;
  if (first < 0 || first > p->capacity) {
    tide_report(p->bad_length, first, p->capacity);
  } else if (count < 0 || count > p->rows) {
    tide_report(p->bad_used, count, p->rows);
  } else if (first + count > p->capacity) {
    tide_report(p->full, first + count, p->capacity);
  } else {
    kv_span span = {(int32_t)first, (int32_t)count};
    p->spans[entry] = span;
    return true;
  }
  return false;
}

#endif
