// Gather and scatter. A thread moves UNROLLED vectors, each of WIDTH neighbouring elements that share an index. It
// reads all its indices, then all its vectors, so that their latencies overlap.
//
// A scatter adds with atomics, in any order. A DETERMINISTIC one instead gets its indices stably sorted, and
// gives each run of equal ones to one thread, so each row's sum is made in the list's order.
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

#if DETERMINISTIC
// The entry of the list that is at this place once it is sorted.
TIDE_INLINE i64 origin_at(const index_params &p, Position at, i64 place) {
  if (WIDTH > 1) at.column = 0;
  return load_one<i64, i64>(p.origins.data, offset_in(p.origins, at, place));
}

// A sum falls to the first thread of its run. Of plain writes, only the last counts.
KERNEL(scatter_in_order, index_params, THREADS) {
  if (vector_of_thread(0) >= COUNTER(p.vectors)) return;
  Position at = position_of(p, vector_of_thread(0));
  i64 id = index_at(p, at, at.entry), neighbour = i64(at.entry) + (ADD ? -1 : 1);
  if (neighbour >= 0 && neighbour < p.count && index_at(p, at, neighbour) == id) return;
  if (!in_range(p, id)) return tide_report(p.fault, id, p.limit);
#if ADD
  constexpr int BATCH = 4; // loads in flight
  TABLE sums[WIDTH];
  load<TABLE>(sums, p.table.data, offset_in(p.table, at, id));
  for (i64 first = at.entry;; first += BATCH) {
    bool in_run[BATCH];
    Vector<LISTED, WIDTH> loaded[BATCH];
    UNROLL for (int i = 0; i < BATCH; i++) {
      i64 place = tide_min(first + i, p.count - 1), origin = origin_at(p, at, place);
      in_run[i] = index_at(p, at, place) == id && first + i < p.count;
      if (in_run[i]) loaded[i] = fetch<LISTED, WIDTH>(p.listed.data, offset_in(p.listed, at, origin));
    }
    UNROLL for (int i = 0; i < BATCH; i++) {
      if (!in_run[i]) continue;
      TABLE values[WIDTH];
      widen(values, loaded[i]);
      UNROLL for (int k = 0; k < WIDTH; k++) sums[k] += values[k];
    }
    if (!in_run[BATCH - 1]) break;
  }
  store<TABLE>(p.table.data, offset_in(p.table, at, id), sums);
#else
  put_at(p, at, id, fetch<LISTED, WIDTH>(p.listed.data, offset_in(p.listed, at, origin_at(p, at, at.entry))));
#endif
}
#endif
