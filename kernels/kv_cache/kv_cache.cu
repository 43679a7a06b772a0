// Appends a chunk of keys and values to a cache, for every batch entry or for none.
//
// `reserve` is one block, and the only code that touches the lengths: it checks every entry, then advances them all and
// leaves each entry's span, or empties every span. `copy` runs after it and reads only the spans, so no block can see
// a length that another has changed. A chunk as small as a decoding step's is copied by `reserve` itself (FUSED).
#include "kernels/common/device.cuh"
#include "kernels/kv_cache/params.h"

// A head's key and then its value, in vectors of WIDTH elements.
constexpr i64 K_VECTORS = D / WIDTH, HEAD_VECTORS = K_VECTORS + DV / WIDTH;

TIDE_SHARED i64 offset_in(const kv_rows &x, i64 entry, i64 row, i64 head, i64 vector) {
  return entry * x.stride[0] + row * x.stride[1] + head * x.stride[2] + vector * (WIDTH > 1 ? WIDTH : x.stride[3]);
}

TIDE_SHARED i64 vector_count(const kv_params &p) { return p.batch * p.rows * HEADS * HEAD_VECTORS; }

TIDE_SHARED void copy_vector(const kv_params &p, i64 index) {
  i64 vector = index % HEAD_VECTORS, head = index / HEAD_VECTORS % HEADS, token = index / HEAD_VECTORS / HEADS;
  i64 entry = token / p.rows, row = token - entry * p.rows;
  kv_span span = p.spans[entry];
  if (row >= span.count) return;
  bool is_key = vector < K_VECTORS;
  const kv_rows &from = is_key ? p.k : p.v, &to = is_key ? p.cache_k : p.cache_v;
  if (!is_key) vector -= K_VECTORS;
  T values[WIDTH];
  load<T>(values, from.data, offset_in(from, entry, row, head, vector));
  store<T>(to.data, offset_in(to, entry, span.first + row, head, vector), values);
}

KERNEL(reserve, kv_params, KV_RESERVE_THREADS) {
  bool fits = true;
  for (i64 entry = threadIdx.x; fits && entry < p.batch; entry += KV_RESERVE_THREADS) fits = kv_find_span(&p, entry);
  fits = __syncthreads_and(fits);
  for (i64 entry = threadIdx.x; entry < p.batch; entry += KV_RESERVE_THREADS) {
    if (fits)
      *kv_length(&p, entry) = p.spans[entry].first + p.spans[entry].count;
    else
      p.spans[entry] = {};
  }
  if (FUSED && fits) {
    for (i64 index = threadIdx.x; index < vector_count(p); index += KV_RESERVE_THREADS) copy_vector(p, index);
  }
}

KERNEL(copy, kv_params, KV_COPY_THREADS) {
  if (global_thread() < vector_count(p)) copy_vector(p, global_thread());
}
