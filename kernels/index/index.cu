// Gather and scatter. A thread moves UNROLLED vectors, each of WIDTH neighbouring elements that share an index. It
// reads all its indices, then all its vectors, so that their latencies overlap.
//
// A scatter adds with atomics, in any order. A DETERMINISTIC one instead partitions the table's rows among threads:
// each walks the whole list, and handles in turn the entries that fall to it.
#include "kernels/index/entries.cuh"

TIDE_INLINE COUNTER vector_of_thread(int u) { return (COUNTER(blockIdx.x) * UNROLLED + u) * THREADS + threadIdx.x; }

// A vector past the end reads as the last does, as a branch would make each load wait for the one before.
TIDE_INLINE Position position_of(const index_params &p, COUNTER vector) {
  if (vector >= COUNTER(p.vectors)) vector = p.vectors - 1;
  COUNTER column = divide(vector, p.columns) * WIDTH, entry = divide(vector, p.entries);
  return {vector, entry, column};
}

KERNEL(gather, index_params, THREADS) {
  Position at[UNROLLED];
  i64 id[UNROLLED];
  Vector<TABLE, WIDTH> loaded[UNROLLED] = {};
  UNROLL for (int u = 0; u < UNROLLED; u++) {
    at[u] = position_of(p, vector_of_thread(u));
    id[u] = index_at(p, at[u], at[u].entry);
  }
  UNROLL for (int u = 0; u < UNROLLED; u++) {
    if (in_range(p, id[u])) loaded[u] = fetch<TABLE, WIDTH>(p.table.data, offset_in(p.table, at[u], id[u]));
  }
  UNROLL for (int u = 0; u < UNROLLED; u++) {
    if (vector_of_thread(u) >= COUNTER(p.vectors)) return;
    store<LISTED>(p.listed.data, offset_in(p.listed, at[u], at[u].entry), loaded[u].at);
    if (!in_range(p, id[u])) tide_report(p.fault, id[u], p.limit);
  }
}

TIDE_INLINE void put_at(const index_params &p, Position at, i64 id, const Vector<LISTED, WIDTH> &loaded) {
  if (!in_range(p, id)) return tide_report(p.fault, id, p.limit);
  TABLE values[WIDTH];
  widen(values, loaded);
  put(static_cast<TABLE *>(p.table.data) + offset_in(p.table, at, id), values);
}

KERNEL(scatter, index_params, THREADS) {
  Position at[UNROLLED];
  i64 id[UNROLLED];
  Vector<LISTED, WIDTH> loaded[UNROLLED];
  UNROLL for (int u = 0; u < UNROLLED; u++) {
    at[u] = position_of(p, vector_of_thread(u));
    id[u] = index_at(p, at[u], at[u].entry);
    loaded[u] = fetch<LISTED, WIDTH>(p.listed.data, offset_in(p.listed, at[u], at[u].entry));
  }
  UNROLL for (int u = 0; u < UNROLLED; u++) {
    if (vector_of_thread(u) < COUNTER(p.vectors)) put_at(p, at[u], id[u], loaded[u]);
  }
}

// No two threads write one row of a partitioned table, so each row's sum is made in the list's order.
KERNEL(scatter_in_order, index_params, THREADS) {
  if (vector_of_thread(0) >= COUNTER(p.vectors)) return;
  Position at = position_of(p, vector_of_thread(0));
  for (i64 entry = 0; entry < p.count; entry++) {
    i64 id = index_at(p, at, entry);
    if ((id & (p.entries.size - 1)) != at.entry) continue;
    put_at(p, at, id, fetch<LISTED, WIDTH>(p.listed.data, offset_in(p.listed, at, entry)));
  }
}
