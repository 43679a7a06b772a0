// Appends a chunk of keys and values to a cache, for every batch entry or for none.
//
// `reserve` is one block, and the only code that touches the lengths: it checks every entry, then advances them all and
// leaves each entry's start and count, or counts of 0. `copy` runs after it and reads only those, so no block can see
// a length that another has changed. A chunk as small as a decoding step's is copied by `reserve` itself (FUSED).
#include "kernels/common/device.cuh"
#include "kernels/kv_cache/params.h"

#ifdef HEADS // a model reserves once for all its layers, with no keys at hand
// A head's key and then its value, in vectors of WIDTH elements.
constexpr i64 K_VECTORS = D / WIDTH, HEAD_VECTORS = K_VECTORS + DV / WIDTH;

TIDE_INLINE i64 offset_in(const tide_heads &x, i64 entry, i64 row, i64 head, i64 vector) {
  return entry * x.stride[0] + row * x.stride[1] + head * x.stride[2] + vector * (WIDTH > 1 ? WIDTH : x.stride[3]);
}

TIDE_INLINE i64 vector_count(const kv_params &p) {
  return i64(PACKED ? 1 : p.chunk.count) * p.chunk.rows * HEADS * HEAD_VECTORS;
}

TIDE_INLINE void copy_vector(const kv_params &p, i64 index) {
  i64 vector = index % HEAD_VECTORS, head = index / HEAD_VECTORS % HEADS, token = index / HEAD_VECTORS / HEADS;
  int batch = PACKED ? 0 : token / p.chunk.rows, row = token - i64(batch) * p.chunk.rows;
  int entry = PACKED ? tide_bisect(p.chunk.offsets, p.chunk.count, row, 1, 0) : batch;
  if (entry == p.chunk.count) return;
  unsigned position = row - (PACKED ? p.chunk.offsets[entry] : 0);
  if (position >= kv_rows_to_copy(&p, entry)) return;
  bool is_key = vector < K_VECTORS;
  const tide_heads &from = is_key ? p.k : p.v, &to = is_key ? p.cache_k : p.cache_v;
  if (!is_key) vector -= K_VECTORS;
  T values[WIDTH];
  load<T>(values, from.data, offset_in(from, batch, row, head, vector));
  store<T>(to.data, offset_in(to, entry, i64(p.starts[entry]) + position, head, vector), values);
}

KERNEL(copy, kv_params, KV_COPY_THREADS) {
  if (global_thread() < vector_count(p)) copy_vector(p, global_thread());
}
#endif

KERNEL(reserve, kv_params, KV_RESERVE_THREADS) {
  bool fits = true;
  for (i64 entry = threadIdx.x; fits && entry < p.chunk.count; entry += KV_RESERVE_THREADS)
    fits = kv_find_room(&p, entry);
  fits = __syncthreads_and(fits);
  for (i64 entry = threadIdx.x; entry < p.chunk.count; entry += KV_RESERVE_THREADS) {
    if (fits)
      kv_advance(&p, entry);
    else
      p.starts[entry] = *kv_entry(&p.lengths, entry), p.counts[entry] = 0;
  }
#if FUSED
  for (i64 index = threadIdx.x; fits && index < vector_count(p); index += KV_RESERVE_THREADS) copy_vector(p, index);
#endif
}
