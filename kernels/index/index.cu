// Gather and scatter. A thread moves WIDTH neighbouring elements that share an index.
//
// A scatter adds with atomics, in any order. A DETERMINISTIC one instead partitions the table's rows among threads:
// each walks the whole list, and handles in turn the entries that fall to it.
#include "kernels/common/device.cuh"
#include "kernels/index/params.h"

struct Position {
  i64 outer, entry, column;
};

TIDE_INLINE Position position_of_thread(const index_params &p, i64 entries) {
  i64 thread = global_thread(), columns = p.after / WIDTH, row = thread / columns, outer = row / entries;
  return {outer, row - outer * entries, (thread - row * columns) * WIDTH};
}

TIDE_INLINE i64 offset_in(const tide_strided &x, Position at, i64 entry) {
  return at.outer * x.stride[0] + entry * x.stride[1] + at.column * x.stride[2];
}

// The index, or -1 if it is bad.
TIDE_INLINE i64 checked_index(const index_params &p, Position at, i64 entry) {
  i64 id = load_one<INDEX, i64>(p.index.data, offset_in(p.index, at, entry));
  if (id >= 0 && id < p.limit) return id;
  tide_report(p.fault, id, p.limit);
  return -1;
}

KERNEL(gather, index_params, 256) {
  Position at = position_of_thread(p, p.count);
  if (at.outer >= p.before) return;
  i64 id = checked_index(p, at, at.entry);
  TABLE values[WIDTH] = {};
  if (id >= 0) load<TABLE>(values, p.table.data, offset_in(p.table, at, id));
  store<TABLE>(p.listed.data, offset_in(p.listed, at, at.entry), values);
}

template <class T, int N> TIDE_INLINE void put(T *to, T (&values)[N]) {
  if constexpr (!ADD) {
    store<T>(to, 0, values);
  } else if constexpr (DETERMINISTIC) {
    UNROLL for (int i = 0; i < N; i++) to[i] += values[i];
  } else if constexpr (is_same<T, f32> && N == 4) {
    atomic_add(to, values);
  } else if constexpr (is_same<T, i64>) {
    UNROLL for (int i = 0; i < N; i++) atomicAdd(reinterpret_cast<uint64_t *>(to) + i, values[i]);
  } else {
    UNROLL for (int i = 0; i < N; i++) atomicAdd(to + i, values[i]);
  }
}

KERNEL(scatter, index_params, 256) {
  Position at = position_of_thread(p, DETERMINISTIC ? p.partitions : p.count);
  if (at.outer >= p.before) return;
  // No two threads write one row of a partitioned table, so each row's sum is made in the list's order.
  for (i64 entry = DETERMINISTIC ? 0 : at.entry; entry < (DETERMINISTIC ? p.count : at.entry + 1); entry++) {
    i64 id = checked_index(p, at, entry);
    if (id < 0 || (DETERMINISTIC && (id & (p.partitions - 1)) != at.entry)) continue;
    TABLE values[WIDTH];
    load<LISTED>(values, p.listed.data, offset_in(p.listed, at, entry));
    put(static_cast<TABLE *>(p.table.data) + offset_in(p.table, at, id), values);
  }
}
